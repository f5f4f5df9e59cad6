!!python/object/apply:collections.OrderedDict
- - - n_timesteps
    - 128
  - - policy
    - MlpPolicy
