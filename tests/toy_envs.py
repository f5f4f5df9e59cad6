"""Small environments whose answers are known, and helpers that the tests of the algorithm share."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_primaldual import PrimalDualAC
from sb3_primaldual.buffers import Terms
from sb3_primaldual.distributions import choice_edges

VECTOR = spaces.Box(-10, 10, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
ACTION_SPACES = {
    "Discrete": spaces.Discrete(3),
    "Box": spaces.Box(np.float32([-1, 0]), np.float32([1, 5])),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(2),
}
TINY = {"n_steps": 8, "batch_size": 16, "sequence_length": 4, "seed": 0}


class Noise(gym.Env):
    """Random observations, rewards and episode ends. ``log`` lists what really happened."""

    def __init__(self, observation_space=VECTOR, action_space=ACTION_SPACES["Discrete"], p_terminate=0.1, p_truncate=0.1):
        self.observation_space, self.action_space = observation_space, action_space
        self.p_terminate, self.p_truncate = p_terminate, p_truncate
        self.log = []

    def observe(self):
        return self.observation_space.sample()

    def reward(self):
        return float(np.float32(self.np_random.normal()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.state = self.first = self.observe()
        self.time = 0
        return self.state, {}

    def step(self, action):
        state, self.state, reward = self.state, self.observe(), self.reward()
        terminated, truncated = map(bool, self.np_random.random(2) < (self.p_terminate, self.p_truncate))
        self.log.append(
            {"state": state, "action": np.copy(action), "reward": reward, "next": self.state, "first": self.first}
            | {"time": self.time, "terminated": terminated, "truncated": truncated and not terminated}
        )
        self.time += 1
        return self.state, reward, terminated, truncated, {}


class Rules(Noise):
    """Each state forbids one option of each choice, and playing it is an error."""

    @staticmethod
    def mask_of(state, space):
        return np.concatenate([np.arange(size) != int(abs(state[0]) * 10) % size for size in np.diff(choice_edges(space))])

    def action_masks(self):
        return self.mask_of(self.state, self.action_space)

    def step(self, action):
        starts = choice_edges(self.action_space)[:-1]
        if not self.mask_of(self.state, self.action_space)[starts + np.int64(action)].all():
            raise RuntimeError(f"{action} is forbidden")
        return super().step(action)


class Cue(gym.Env):
    """Each observation shows one of two cues, and each cue has one right action, which pays 1. Episodes last 10 steps."""

    def __init__(self, show=lambda cue: np.float32([cue, 1, 0]), observation_space=VECTOR, action_space=None):
        self.show, self.observation_space = show, observation_space
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def draw(self):
        self.cue = int(self.np_random.integers(2))
        return self.show(self.cue)

    def reward(self, action):
        if isinstance(self.action_space, spaces.Box):  # a quarter or three quarters of the way up each range
            share = (action - self.action_space.low) / (self.action_space.high - self.action_space.low)
            return 1 - 2 * float(abs(share - 0.25 - 0.5 * self.cue).mean())
        return float(np.mean(action == self.cue))

    def step(self, action):
        reward = self.reward(action)
        self.time += 1
        return self.draw(), reward, False, self.time == 10, {}


class Bandit(gym.Env):
    observation_space = VECTOR

    def __init__(self, action_space, reward):
        self.action_space, self.reward = action_space, reward

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), float(np.sum(self.reward(action))), True, False, {}


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, extra=nn.Identity):
        super().__init__(observation_space, 8)
        self.layers = nn.Sequential(nn.Linear(3, 8), extra(), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


class OwnNetwork(nn.Module):
    """In the manner of SB3's "advanced example", under names that say nothing of which side they serve."""

    latent_dim_pi = latent_dim_vf = 8

    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right = nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, features):
        return self.forward_actor(features), self.forward_critic(features)

    def forward_actor(self, features):
        return self.left(self.trunk(features).tanh())

    def forward_critic(self, features):
        return self.right(self.trunk(features).tanh())


class OwnPolicy(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = OwnNetwork()


def picture(cue):
    image = np.zeros(IMAGE.shape, np.uint8)
    image[8:28, 4 + 16 * cue : 16 + 16 * cue] = 255
    return image


def noise_envs(n_envs, **kwargs):
    """A VecEnv of ``Noise``, and the envs inside it."""
    env = make_vec_env(lambda: Noise(**kwargs), n_envs)
    return env, [each.unwrapped for each in env.envs]


def on_path(model, path):
    """Any hook sends a model down the general path."""
    if path == "general":
        model.policy.action_net.register_forward_hook(pass_through)
    assert path is None or path_of(model) == path
    return model


def pass_through(*_):
    return None


def path_of(model):
    model._backends.for_training(model.policy, verbose=0)
    return model._backends.path.split()[0]


def batches(model, n_batches, batch_size, length, gamma=0.9, unit=1.0, with_first=False):
    terms = Terms(gamma, unit, 0.0, with_first)
    return model.rollout_buffer.sample_batches(n_batches, batch_size, length, terms, model._rng)


def tiny_model(env=None, policy="MlpPolicy", path=None, **kwargs):
    return on_path(PrimalDualAC(policy, env or Noise(), **(TINY | kwargs)), path)


def weights(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


def values(model, observations):
    with th.no_grad():
        return model.policy.predict_values(model.policy.obs_to_tensor(observations)[0]).numpy().ravel()


def pendulum_return(model, env=None):
    """The mean of 10 deterministic episodes, always from the same starts. A good policy has about −180, and chance −1,200."""
    env, total = env or gym.make("Pendulum-v1"), 0.0
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        for _ in range(200):
            observation, reward, *_ = env.step(model.predict(observation, deterministic=True)[0])
            total += reward
    return total / 10
