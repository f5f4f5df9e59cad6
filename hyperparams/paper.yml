# The paper's online primal-dual update.
# The values are those of sb3_primaldual.presets.PAPER.
default:
  preset: PAPER
  policy: MlpPolicy
  n_timesteps: !!float 1e5
