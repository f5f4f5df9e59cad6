"""Undoing a user's ``VecNormalize`` on the way into the window, so that the window never mixes old and new scales."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize


class OuterScales:
    """Converts between what the policy sees now and what the window keeps. Without a ``VecNormalize`` they are the same."""

    def __init__(self, env: VecEnv | None) -> None:
        self.wrapper: VecNormalize | None = None if env is None else unwrap_vec_normalize(env)
        self.shapes: dict[Any, tuple[int, ...]] = {}  # of each normalised part, by its key or None
        if env is None or self.wrapper is None or not self.wrapper.norm_obs:
            return
        outer: Any = env.observation_space
        parts = getattr(outer, "spaces", {None: outer})
        for key, moments in self._moments().items():
            inner, shape = moments.mean.shape, parts[key].shape if key in parts else None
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

    def _convert(self, observations: Any, to_raw: bool) -> Any:
        if self.wrapper is None or not self.shapes:
            return observations
        for key, moments in self._moments().items():
            mean, std = moments.mean, np.sqrt(moments.var + self.wrapper.epsilon)
            if mean.shape != self.shapes[key]:
                mean, std = (np.tile(moment, self.shapes[key][-1] // mean.shape[-1]) for moment in (mean, std))
            part, clip = observations if key is None else observations[key], self.wrapper.clip_obs
            part = (part * std + mean if to_raw else np.clip((part - mean) / std, -clip, clip)).astype(np.float32)
            observations = part if key is None else {**observations, key: part}
        return observations

    def raw_observations(self, observations: Any) -> Any:
        return self._convert(observations, to_raw=True)

    def current_observations(self, raw: Any) -> Any:
        return self._convert(raw, to_raw=False)

    @property
    def scales_rewards(self) -> bool:
        return self.wrapper is not None and self.wrapper.norm_reward

    def raw_rewards(self, rewards: np.ndarray) -> np.ndarray:
        if self.wrapper is None or not self.wrapper.norm_reward:
            return rewards
        # The original was not clipped; to it we add whatever a later wrapper or a callback changed.
        original = self.wrapper.get_original_reward()
        return original + self.wrapper.unnormalize_reward(rewards - self.wrapper.normalize_reward(original))
