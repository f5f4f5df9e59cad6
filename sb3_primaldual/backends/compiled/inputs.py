"""From observations to the first layer's input, as SB3's stock extractors and ``Scales`` would do it."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_primaldual.distributions import choice_edges
from sb3_primaldual.jit import inner_kernel, kernel
from sb3_primaldual.observations import part_of, parts
from sb3_primaldual.scales import Moments, standardized

_standardized = inner_kernel(standardized)


@kernel
def _numbers(observations: np.ndarray, mean: np.ndarray, std: np.ndarray, reach: np.ndarray) -> np.ndarray:
    out = np.empty_like(observations)
    for i in range(len(out)):
        for j in range(len(mean)):
            out[i, j] = _standardized(observations[i, j], mean[j], std[j], reach[j])
    return out


@kernel
def _one_hot(observations: np.ndarray, edges: np.ndarray) -> np.ndarray:
    out = np.zeros((len(observations), edges[-1]), np.float32)
    for i in range(len(observations)):
        for j in range(len(edges) - 1):
            if not 0 <= observations[i, j] < edges[j + 1] - edges[j]:
                raise ValueError("An observation lies outside its Discrete or MultiDiscrete space.")
            out[i, edges[j] + observations[i, j]] = 1
    return out


class Inputs:
    def __init__(self, space: spaces.Space, scales: dict[Any, Moments]) -> None:
        self.parts: list[tuple[Any, ...]] = []
        for key, part in parts(space).items():
            width = int(np.prod(part.shape))
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
                self.parts.append((key, np.int64, width, _one_hot, [choice_edges(part)]))
            else:
                self.parts.append((key, np.float32, width, _numbers, (scales.get(key) or Moments(part.shape)).views()))

    def __call__(self, observations: Any) -> np.ndarray:
        columns = [
            convert(np.ascontiguousarray(part_of(observations, key), dtype).reshape(-1, width), *constants)
            for key, dtype, width, convert, constants in self.parts
        ]
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)
