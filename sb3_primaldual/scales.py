"""Scales of observations, returns and actions. They are buffers of the policy, so they go wherever its weights go."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_primaldual.jit import kernel

CLIP = 10.0  # in standard deviations
UNBOUNDED = 1e6  # SB3 wants finite bounds on actions, so one this wide stands in for none


@kernel
def _merge_moments(samples: np.ndarray, count: int, mean: np.ndarray, std: np.ndarray) -> None:
    """Welford's update, in float64. A feature that never moved keeps a deviation of exactly 0."""
    for j in range(len(mean)):
        centre, squares = np.float64(mean[j]), count * np.float64(std[j]) ** 2
        for i in range(len(samples)):
            gap = samples[i, j] - centre
            centre += gap / (count + i + 1)
            squares += gap * (samples[i, j] - centre)
        mean[j], std[j] = centre, np.sqrt(max(squares, 0.0) / (count + len(samples)))


@kernel
def discounted_sums(rewards: np.ndarray, starts: np.ndarray, sums: np.ndarray, gamma: float, limit: float) -> np.ndarray:
    """Return, at each step, the discounted sum of its episode's rewards so far. ``sums`` carries it between calls."""
    out = np.empty(rewards.shape, np.float32)
    for t in range(len(rewards)):
        for env in range(len(sums)):
            sums[env] = gamma * sums[env] * (1 - starts[t, env]) + min(max(rewards[t, env], -limit), limit)
            out[t, env] = sums[env]
    return out


class Moments(nn.Module):
    """The mean and deviation of each feature. As a module it standardises, once it has seen a sample."""

    count: th.Tensor
    mean: th.Tensor
    std: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", th.zeros(1, dtype=th.int64))
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("std", th.zeros(shape))

    def update(self, samples: np.ndarray) -> None:
        mean, std = self.mean.cpu().float(), self.std.cpu().float()
        samples = np.ascontiguousarray(samples, np.float32).reshape(-1, mean.numel())
        _merge_moments(samples, int(self.count), mean.numpy().reshape(-1), std.numpy().reshape(-1))
        self.mean.copy_(mean)
        self.std.copy_(std)
        self.count += len(samples)

    def forward(self, x: th.Tensor) -> th.Tensor:
        # No epsilon, which would have units: a constant feature maps to 0 instead.
        standard = th.where(self.std > 0, (x - self.mean) / self.std, th.zeros_like(x)).clamp(-CLIP, CLIP)
        return th.where(self.count > 0, standard, x)


class ActionUnits(nn.Module):
    """Lets the policy's head work between -1 and 1 whatever the bounds of the actions."""

    centre: th.Tensor
    radius: th.Tensor
    bounded: th.Tensor  # 1 or 0

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        radius = (high - low) / 2
        real = (radius > 0) & (radius < UNBOUNDED)
        for name, value in {
            "centre": np.where(real, low + radius, np.clip(0, low, high)),
            "radius": np.where(real, radius, 1),
        }.items():
            self.register_buffer(name, th.as_tensor(value, dtype=th.float32))
        self.register_buffer("bounded", th.as_tensor(real, dtype=th.float32), persistent=False)

    def to_action_units(self, _head: nn.Module, _inputs: Any, means: th.Tensor) -> th.Tensor:
        """A forward hook for the action head."""
        return self.centre + self.radius * means


class Scales(nn.Module):
    """Lets the networks work near unit scale while the policy takes raw observations and gives values in reward units.

    Images and one-hot observations pass unchanged, and so does everything until the first ``update``.
    """

    value_unit: th.Tensor

    def __init__(self, observation_space: spaces.Space, normalize_images: bool) -> None:
        super().__init__()
        parts: Any = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {None: observation_space}
        self.keys = [
            key
            for key, space in parts.items()
            if isinstance(space, spaces.Box) and not is_image_space(space, normalized_image=not normalize_images)
        ]
        self.observations: Any = nn.ModuleList(Moments(parts[key].shape) for key in self.keys)
        self.returns = Moments((1,))
        self.register_buffer("value_unit", th.ones(1))

    def update_observations(self, observations: Any) -> None:
        for key, moments in zip(self.keys, self.observations, strict=True):
            moments.update(observations if key is None else observations[key])

    def update_returns(self, rewards: np.ndarray, episode_starts: np.ndarray, sums: np.ndarray, gamma: float) -> None:
        # Rewards are clipped for the scale alone: one huge reward would otherwise drown the rest for good.
        limit = CLIP * self._return_spread()
        if not limit and rewards.any():
            limit = CLIP * float(np.quantile(abs(rewards[rewards != 0]), 0.5, method="lower"))
        self.returns.update(discounted_sums(rewards, episode_starts, sums, gamma, limit))
        self.value_unit.fill_(self._return_spread() or 1.0)

    def _return_spread(self) -> float:
        # The mean is the floor for returns that hardly vary.
        return max(float(self.returns.std), 0.1 * abs(float(self.returns.mean)))

    def standardize(self, _extractor: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """A forward pre-hook for a features extractor."""
        observation, *rest = inputs
        for key, moments in zip(self.keys, self.observations, strict=True):
            observation = moments(observation) if key is None else {**observation, key: moments(observation[key])}
        return observation, *rest

    def to_reward_units(self, _head: nn.Module, _inputs: Any, values: th.Tensor) -> th.Tensor:
        """A forward hook for the value head."""
        return values * self.value_unit
