"""Exploration noise on continuous actions. It starts correlated in time and becomes independent.

With few actions it starts large and sustained. With many, such noise throws a body into states that it cannot leave, and
the policy settles for the best that can be done from there.
"""

import math

import numpy as np

from sb3_primaldual.jit import kernel

NEGLIGIBLE_CORRELATION = 0.01
# The noise on a single action starts this many times wider than π's own. A π that wide would push its mean to the bounds.
FIRST_WIDENING = 2.0


def correlation_schedule(n_actions: int) -> tuple[float, float]:
    """The first correlation, and its lifetime in units of ``noise_decay_steps``.

    A single action needs long pushes at first, to find a distant reward. A gait goes on gaining from changes of a few steps.
    """
    return (0.97, 5 / 3) if n_actions == 1 else (min(max(1 - 0.03 * n_actions**2, 0.0), 0.6), 100.0)


@kernel
def _advance(last: np.ndarray, fresh: np.ndarray, correlation: float, widening: float) -> tuple[np.ndarray, np.ndarray]:
    """Move the process on in place. Return the noise, and by env its log density less that of a standard normal."""
    noise, excess = np.empty_like(last), np.zeros(len(last), np.float32)
    for i, j in np.ndindex(last.shape):
        last[i, j] = np.float32(correlation) * last[i, j] + math.sqrt(1 - correlation**2) * fresh[i, j]
        noise[i, j] = np.float32(widening) * last[i, j]
        excess[i] += last[i, j] ** 2
    excess *= np.float32(0.5 * (widening**2 - 1))
    excess -= np.float32(last.shape[1] * math.log(widening))
    return noise, excess


@kernel
def add_excess(log_probs: np.ndarray, excess: np.ndarray) -> None:
    """Quicker than NumPy on so few numbers."""
    for i in range(len(excess)):
        log_probs[i] += excess[i]


class FadingNoise:
    """An autoregressive process for each env and action, whose every draw is normal.

    Independent pushes cancel out, and never find a reward that takes a sustained one. But the update treats actions as
    independent draws, which is true only once the correlation has faded.
    """

    def __init__(self, n_envs: int, n_actions: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.last = rng.standard_normal((n_envs, n_actions)).astype(np.float32)
        self.first_correlation, self.lifetime = correlation_schedule(n_actions)
        self.first_widening = FIRST_WIDENING if n_actions == 1 else 1.0

    def draw(self, steps_so_far: int, decay_steps: int | None) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the next noise in deviations of π, and by env its log density less that under π. None once it has faded."""
        age = steps_so_far / decay_steps if decay_steps else math.inf
        correlation = self.first_correlation * math.exp(-age / self.lifetime)
        if correlation < NEGLIGIBLE_CORRELATION:
            return None
        widening = 1 + (self.first_widening - 1) * math.exp(-age)
        return _advance(self.last, self.rng.standard_normal(self.last.shape), correlation, widening)
