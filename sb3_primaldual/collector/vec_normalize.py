"""Undoing a user's ``VecNormalize`` on the way into the window, so that the window never mixes old and new scales."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, unwrap_vec_normalize

from sb3_primaldual.observations import map_parts, part_of, parts


class _Tap(VecEnvWrapper):
    """Keeps the last observation of each episode, which ``VecNormalize`` replaces with a clipped one."""

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        *outcome, infos = self.venv.step_wait()
        self.finals = [info.get("terminal_observation") for info in infos]
        return *outcome, infos


class OuterScales:
    """Converts between what the policy sees now and what the window keeps. Without a ``VecNormalize`` they are the same."""

    def __init__(self, env: VecEnv | None) -> None:
        self.wrapper: VecNormalize | None = None if env is None else unwrap_vec_normalize(env)
        self.shapes: dict[Any, tuple[int, ...]] = {}  # of each normalised part, by its key or None
        self.latest: Any = None  # the last raw observations
        if env is None or self.wrapper is None or not self.wrapper.norm_obs:
            return
        outer: Any = env.observation_space
        self.tap, seen = _Tap(self.wrapper.venv), parts(outer)
        for key, moments in self._moments().items():
            inner, shape = moments.mean.shape, seen[key].shape if key in seen else None
            # Frames stacked on the last axis are the one change that we can follow.
            if shape != inner and not (shape and inner and shape[:-1] == inner[:-1] and shape[-1] % inner[-1] == 0):
                raise ValueError(
                    f"A wrapper outside VecNormalize reshapes its observations from {inner} to {outer}. "
                    "Make VecNormalize the outer one, or drop it: PrimalDualAC normalises by itself."
                )
            self.shapes[key] = shape

    def _moments(self) -> dict[Any, Any]:
        moments: Any = self.wrapper and self.wrapper.obs_rms
        return moments if isinstance(moments, dict) else {None: moments}

    def step(self, env: VecEnv, actions: np.ndarray) -> Any:
        if self.wrapper is None or not self.shapes:
            return env.step(actions)
        inner, self.wrapper.venv = self.wrapper.venv, self.tap
        try:
            return env.step(actions)
        finally:
            self.wrapper.venv = inner

    def _scale(self, key: Any) -> tuple[np.ndarray, np.ndarray, float]:
        """The mean, deviation and clip of a part, as the policy sees it."""
        assert self.wrapper is not None
        moments = self._moments()[key]
        mean, std = moments.mean, np.sqrt(moments.var + self.wrapper.epsilon)
        if self.shapes[key] != mean.shape:
            mean, std = (np.tile(moment, self.shapes[key][-1] // moment.shape[-1]) for moment in (mean, std))
        return mean, std, self.wrapper.clip_obs

    def current_observations(self, raw: Any) -> Any:
        def normalized(key: Any, part: np.ndarray) -> np.ndarray:
            if key not in self.shapes:
                return part
            mean, std, clip = self._scale(key)
            return np.clip((part - mean) / std, -clip, clip).astype(np.float32)

        return map_parts(normalized, raw) if self.shapes else raw

    def raw_observations(self, seen: Any, dones: np.ndarray | None) -> Any:
        """What the envs returned last. ``dones`` is None after a reset."""
        if self.wrapper is None or not self.shapes:
            return seen
        self.latest = self._raw(seen, self.wrapper.old_obs, None if dones is None else self.latest, dones)
        return self.latest

    def raw_final(self, seen: Any, env: int) -> Any:
        """The last observation of the episode that just ended. This must come before ``raw_observations``."""
        if seen is None or not self.shapes:
            return seen
        return self._raw(seen, self.tap.finals[env], map_parts(lambda _, part: part[env], self.latest), None)

    def _raw(self, seen: Any, original: Any, earlier: Any, dones: np.ndarray | None) -> Any:
        def raw(key: Any, part: np.ndarray) -> np.ndarray:
            if key not in self.shapes:
                return part
            stacked = self.shapes[key] != self._moments()[key].mean.shape
            mean, std, clip = self._scale(key)
            result = np.asarray(part * std + mean)
            # The original was not clipped. To it we add whatever a later wrapper changed.
            newest = np.asarray(part_of(original, key))
            columns = np.s_[..., -newest.shape[-1] :] if stacked else ...
            mean, std = np.asarray(mean)[columns], np.asarray(std)[columns]
            result[columns] = newest + std * (part[columns] - np.float32(np.clip((newest - mean) / std, -clip, clip)))
            if stacked and earlier is not None:  # older frames were normalised with older statistics
                going_on, width = slice(None) if dones is None else ~np.asarray(dones, bool), newest.shape[-1]
                result[..., :-width][going_on] = part_of(earlier, key)[..., width:][going_on]
            return result.astype(np.float32)

        return map_parts(raw, seen)

    @property
    def scales_rewards(self) -> bool:
        return self.wrapper is not None and self.wrapper.norm_reward

    def reward_restorer(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function from the last step's rewards to raw ones. It keeps whatever a later wrapper or a callback changes."""
        if self.wrapper is None or not self.wrapper.norm_reward:
            return np.asarray
        original = self.wrapper.get_original_reward()  # which was not clipped
        normalized, unit = self.wrapper.normalize_reward(original), self.wrapper.unnormalize_reward(np.ones(1))
        return lambda rewards: original + unit * (rewards - normalized)
