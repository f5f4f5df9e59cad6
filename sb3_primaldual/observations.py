"""Observations as named parts. A space that is not a Dict has one part, whose key is None."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


def parts(space: spaces.Space) -> dict[Any, Any]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def part_of(observations: Any, key: Any) -> Any:
    return observations if key is None else observations[key]


def map_parts(convert: Callable[[Any, Any], Any], observations: Any) -> Any:
    """Return ``observations`` with ``convert(key, part)`` in place of each part."""
    if isinstance(observations, dict):
        return {key: convert(key, part) for key, part in observations.items()}
    return convert(None, observations)


def observation_bytes(space: spaces.Space) -> int:
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in parts(space).values())


def batch_shape(observation: Any, space: Any) -> tuple[int, ...] | None:
    """Return () for one observation and (n,) for n. None is for anything but arrays or numbers of just the right shapes."""
    if isinstance(observation, (np.ndarray, np.generic, int)):
        shape = getattr(observation, "shape", ())
        return () if shape == space.shape else shape[:1] if shape and shape[0] and shape[1:] == space.shape else None
    if isinstance(observation, dict) and isinstance(space, spaces.Dict) and observation.keys() == space.keys():
        found = {batch_shape(observation[key], part) for key, part in space.items()}
        return found.pop() if len(found) == 1 else None
    return None


def tuple_as_dict(items: Any) -> dict[str, Any]:
    """Keys are places, padded so that they sort in order."""
    return {str(place).zfill(len(str(len(items) - 1))): item for place, item in enumerate(items)}


class VecTupleAsDict(VecEnvWrapper):
    """Shows Tuple observations as a Dict, which SB3's policies can read."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, spaces.Dict(tuple_as_dict(venv.observation_space)))

    def reset(self) -> Any:
        return tuple_as_dict(self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if isinstance(info.get("terminal_observation"), tuple):
                info["terminal_observation"] = tuple_as_dict(info["terminal_observation"])
        return tuple_as_dict(observations), rewards, dones, infos
