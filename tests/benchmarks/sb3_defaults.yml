default:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
