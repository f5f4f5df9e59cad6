# The paper's baseline: one-step TD actor-critic.
# The values are those of sb3_primaldual.presets.TD_ACTOR_CRITIC.
default:
  preset: TD_ACTOR_CRITIC
  policy: MlpPolicy
  n_timesteps: !!float 1e5
