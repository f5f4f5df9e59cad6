"""Exploration noise on continuous actions. It starts correlated in time and becomes independent.

With few actions it starts large and sustained. With many, such noise throws a body into states that it cannot leave, and
the policy settles for the best that can be done from there.
"""

import math

import numpy as np

NEGLIGIBLE_CORRELATION = 0.01


def first_deviation(n_actions: int) -> float:
    return max(2 / n_actions, 0.25)


def first_correlation(n_actions: int) -> float:
    return max(1 - 0.03 * n_actions**2, 0.0)


class FadingNoise:
    """An autoregressive process for each env and action, whose every draw is standard normal.

    Independent pushes cancel out, and never find a reward that takes a sustained one. But the update treats actions as
    independent draws from π, which is true only once the correlation has faded.
    """

    def __init__(self, n_envs: int, n_actions: int) -> None:
        self.last = np.random.standard_normal((n_envs, n_actions)).astype(np.float32)
        self.first_correlation = first_correlation(n_actions)

    def draw(self, steps_so_far: int, decay_steps: int | None) -> np.ndarray | None:
        """Return the next noise, or None once the policy should draw its own."""
        correlation = self.first_correlation * math.exp(-steps_so_far / decay_steps) if decay_steps else 0.0
        if correlation < NEGLIGIBLE_CORRELATION:
            return None
        self.last *= correlation
        self.last += np.random.normal(0, math.sqrt(1 - correlation**2), self.last.shape)
        return self.last
