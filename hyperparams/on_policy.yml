# A2C's networks and rhythm with the primal-dual loss.
# The values are those of sb3_primaldual.presets.ON_POLICY.
default:
  preset: ON_POLICY
  policy: MlpPolicy
  n_timesteps: !!float 5e5
