"""The steps that the scales are measured on."""

from collections import deque
from typing import Any

import numpy as np

from sb3_primaldual.buffers import WindowBuffer
from sb3_primaldual.observations import map_parts, observation_bytes, part_of

SAMPLE_STEPS, SAMPLE_BYTES, REWARD_STEPS = 4_096, 2**24, 65_536


class Recall:
    """They are the window's own, unless it is so short that it shows only a part of the task. Copies then outlast it."""

    def __init__(self, window: WindowBuffer) -> None:
        self.n_states = max(64, min(SAMPLE_STEPS, SAMPLE_BYTES // observation_bytes(window.observation_space)))
        self.rollouts: deque[tuple[Any, ...]] = deque()

    def follow(self, window: WindowBuffer, n_steps: int) -> None:
        """Take note of the last ``n_steps`` of each env."""
        if window.buffer_size * window.n_envs >= self.n_states:
            self.rollouts.clear()
            return
        self.rollouts.append((window.recent(n_steps)[0], *window.recent_rewards(n_steps)))
        while (len(self.rollouts) - 1) * n_steps * window.n_envs >= self.n_states:
            self.rollouts.popleft()

    def covers(self, age: int) -> bool:
        """The copies are not saved, so a loaded model has too few at first."""
        return not self.rollouts or 2 * sum(rollout[1].size for rollout in self.rollouts) >= min(age, self.n_states)

    def states(self, window: WindowBuffer) -> Any:
        if not self.rollouts:
            return window.observations_at(window.sample_states(self.n_states))

        def joined(key: Any, part: np.ndarray) -> np.ndarray:
            return np.concatenate([part_of(rollout[0], key) for rollout in self.rollouts]).reshape(-1, *part.shape[2:])

        return map_parts(joined, self.rollouts[0][0])

    def rewards(self, window: WindowBuffer) -> tuple[np.ndarray, ...]:
        """As ``WindowBuffer.recent_rewards`` gives them."""
        if not self.rollouts:
            return window.recent_rewards(max(1, REWARD_STEPS // window.n_envs))
        return tuple(np.concatenate([rollout[column] for rollout in self.rollouts]) for column in (1, 2, 3))
