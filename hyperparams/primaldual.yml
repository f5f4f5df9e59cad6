# Each entry says only how it differs from the defaults of PrimalDualAC. None is tuned for its task.

default: &defaults
  policy: MlpPolicy
  n_timesteps: !!float 1e5

atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_envs: 8
  policy: CnnPolicy
  # A run this long would end at a seventieth of its rates.
  learning_rate: lin_2.5e-4
  value_learning_rate: lin_2.5e-4
  n_timesteps: !!float 1e7

# Classic control
CartPole-v1: &classic-control
  <<: *defaults
  n_timesteps: !!float 5e4
Acrobot-v1: *classic-control
Pendulum-v1: *classic-control
MountainCar-v0: *defaults
MountainCarContinuous-v0: *defaults

# Box2D
LunarLander-v3: &lunar-lander
  <<: *defaults
  n_timesteps: !!float 3e5
LunarLanderContinuous-v3: *lunar-lander
BipedalWalker-v3: &locomotion
  <<: *defaults
  n_timesteps: !!float 1e6

# MuJoCo
Ant-v4: *locomotion
HalfCheetah-v4: *locomotion
Hopper-v4: *locomotion
Humanoid-v4: *locomotion
Swimmer-v4: *locomotion
Walker2d-v4: *locomotion
Ant-v5: *locomotion
HalfCheetah-v5: *locomotion
Hopper-v5: *locomotion
Humanoid-v5: *locomotion
Swimmer-v5: *locomotion
Walker2d-v5: *locomotion
