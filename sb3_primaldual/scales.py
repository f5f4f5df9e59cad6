"""Scales of observations, values and actions. They are buffers of the policy, so they go wherever its weights go.

``rescaling.py`` decides what they should be.
"""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_primaldual import anatomy
from sb3_primaldual.observations import map_parts, parts

NO_LIMIT = 1e30  # finite, so that state dicts can be averaged
# SB3 wants finite bounds on actions, so people write the largest float32 or int64 for none. Nobody means a range this wide.
UNBOUNDED = 1e18


def standardized(x: Any, mean: Any, std: Any, reach: Any) -> Any:
    """For tensors, and in a kernel for numbers. With a ``reach`` of 0, a feature has no say."""
    return ((x - mean) / std).clip(-reach, reach)


class Moments(nn.Module):
    """Standardises each feature, and clips it ``reach`` deviations from the mean. At first it changes nothing."""

    mean: th.Tensor
    std: th.Tensor
    reach: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name, value in {"mean": 0.0, "std": 1.0, "reach": NO_LIMIT}.items():
            self.register_buffer(name, th.full(shape, value))

    def views(self) -> list[np.ndarray]:
        """The mean, deviation and reach as flat arrays. On the CPU they share the buffers' memory."""
        return [buffer.cpu().numpy().reshape(-1) for buffer in (self.mean, self.std, self.reach)]

    def forward(self, x: th.Tensor) -> th.Tensor:
        return standardized(x, self.mean, self.std, self.reach)


class ActionUnits(nn.Module):
    """Lets the policy's head work between -1 and 1 whatever the bounds of the actions."""

    centre: th.Tensor
    radius: th.Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        radius = high / 2 - low / 2
        self.bounded = (radius > 0) & (radius < UNBOUNDED)
        centre = np.where(self.bounded, low + radius, np.clip(0, low, high))
        self.register_buffer("centre", th.as_tensor(centre, dtype=th.float32))
        self.register_buffer("radius", th.as_tensor(np.where(self.bounded, radius, 1), dtype=th.float32))

    def to_action_units(self, _head: nn.Module, _inputs: Any, means: th.Tensor) -> th.Tensor:
        return self.centre + self.radius * means


class Scales(nn.Module):
    """Lets the networks work near unit scale while the policy takes raw observations and gives values in reward units.

    They apply through hooks, so that they also hold in a subclass that replaces ``forward`` or its kin, and in any part of
    the policy that is called alone. Images and discrete observations pass unchanged.
    """

    value_unit: th.Tensor
    value_origin: th.Tensor

    def __init__(self, observation_space: spaces.Space, normalize_images: bool) -> None:
        super().__init__()
        boxes = {
            key: space
            for key, space in parts(observation_space).items()
            if isinstance(space, spaces.Box) and not is_image_space(space, normalized_image=not normalize_images)
        }
        self.keys = list(boxes)
        self.observations: Any = nn.ModuleList(Moments(space.shape) for space in boxes.values())
        self.register_buffer("value_unit", th.ones(1))
        self.register_buffer("value_origin", th.zeros(1))
        # Where the observation is standardised. If there are none, it is before the features extractors.
        self.first_layers: list[nn.Linear] = []
        self.columns: dict[Any, slice] = {}  # of each part of the observation, in their input
        self.attached: list[tuple[nn.Module, Any, Any]] = []  # each hook's module, function and handle

    def by_key(self) -> dict[Any, Moments]:
        return dict(zip(self.keys, self.observations, strict=True))

    def hooks(self) -> dict[nn.Module, list[Any]]:
        return {module: [hook for each, hook, _ in self.attached if each is module] for module, _, _ in self.attached}

    def attach(self, policy: Any, first_layers: list[nn.Linear]) -> None:
        """Put the hooks on ``policy``, in place of any earlier ones."""
        for _, _, handle in self.attached:
            handle.remove()
        self.first_layers, self.columns, start = first_layers, {}, 0
        for key, space in parts(policy.observation_space).items() if first_layers else ():
            part = None if key is None else policy.features_extractor.extractors[key]
            self.columns[key] = slice(start, start := start + (getattr(part, "features_dim", 0) or spaces.flatdim(space)))

        before = self.standardize_features if first_layers else self.standardize_observation
        after = [(policy.value_net, self.to_reward_units)]
        if policy.action_units and not policy.q_net:  # over Q, the distribution does this after its tanh
            after.append((policy.action_net, policy.action_units.to_action_units))
        readers: Any = first_layers or anatomy.extractors(policy)
        self.attached = [(each, before, each.register_forward_pre_hook(before, prepend=True)) for each in readers]
        self.attached += [(head, hook, head.register_forward_hook(hook, prepend=True)) for head, hook in after]

    def standardize_observation(self, _extractor: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        moments = self.by_key()
        return map_parts(lambda key, part: moments[key](part) if key in moments else part, inputs[0]), *inputs[1:]

    def standardize_features(self, layer: nn.Linear, inputs: tuple[th.Tensor]) -> th.Tensor:
        moments, pieces = self.by_key(), []
        for key, columns in self.columns.items():
            piece = inputs[0] if columns == slice(0, layer.in_features) else inputs[0][..., columns]
            pieces.append(standardized(piece, *map(th.flatten, moments[key].buffers())) if key in moments else piece)
        if columns.stop < layer.in_features:  # Q reads the action too
            pieces.append(inputs[0][..., columns.stop :])
        return pieces[0] if len(pieces) == 1 else th.cat(pieces, dim=-1)

    def to_reward_units(self, _head: nn.Module, _inputs: Any, values: th.Tensor) -> th.Tensor:
        return self.value_origin + self.value_unit * values

    @th.no_grad()
    def move_observations(self, key: Any, mean: np.ndarray, std: np.ndarray, reach: np.ndarray, fold: bool) -> None:
        """Set the scales of one part. With ``fold``, the first layers change to compute what they did, clipping aside."""
        moments = self.by_key()[key]
        old_mean, old_std, old_reach = (buffer.flatten().double() for buffer in moments.buffers())
        for buffer, value in zip(moments.buffers(), (mean, std, reach), strict=True):
            buffer.copy_(th.from_numpy(value.reshape(buffer.shape)))
        gain = (old_reach > 0) / old_std
        for layer in self.first_layers if fold else ():
            weight = layer.weight[:, self.columns[key]]
            layer.bias.add_(weight.double() @ (gain * (moments.mean.flatten() - old_mean)))
            weight *= gain * moments.std.flatten()

    @th.no_grad()
    def move_values(self, unit: float, origin: float, fold_into: list[tuple[nn.Linear, int]]) -> None:
        """Set the scales of V and Q. These last layers change so that a sum of this many of their outputs keeps its value."""
        old_unit, old_origin = float(self.value_unit), float(self.value_origin)
        unit, origin = float(self.value_unit.fill_(unit)), float(self.value_origin.fill_(origin))
        for head, n_summed in fold_into:
            head.weight.mul_(old_unit / unit)
            head.bias.copy_((old_unit * head.bias.double() + (old_origin - origin) / n_summed) / unit)
