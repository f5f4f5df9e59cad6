"""Early exploration where states and actions are few enough to count: two regularisers on μ = α(s) π(a|s).

A bonus draws α to rare states, and a barrier keeps π trying an action until it has been tried in that very state. Without
them, a network carries a penalty over to states where it never tried the action, and stays away from all that lies past one.
The counts are the window's own, so nothing more is saved. Both terms fade to 0, which leaves V true.
"""

import math
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_primaldual.buffers import Batch, WindowBuffer
from sb3_primaldual.distributions import Categorical
from sb3_primaldual.observations import part_of, parts
from sb3_primaldual.pace import FADE_END, FIRST_WINDOW

BONUS = 0.3  # for a state seen once, in V's unit, so the reward's own does not matter
BARRIER = 1.0  # at a state where nothing has been tried, in the units of ``barrier_coef``
STEPS_A_PAIR = 32  # both fade over this many steps for each (s, a), or over ``FADE_END`` if that is more
MOST_PAIRS = 4_096  # with more, trying each costs more than a usual run has


def _sizes(space: spaces.Space) -> list[int]:
    """How many values each number of an observation can take. Empty unless they are all finite."""
    found = parts(space).values()
    if not all(isinstance(part, spaces.Discrete | spaces.MultiDiscrete) for part in found):
        return []
    return [int(size) for part in found for size in (part.nvec if isinstance(part, spaces.MultiDiscrete) else [part.n])]


class Novelty:
    """The two terms for one ``train()``, at this ``share`` of their first strength."""

    def __init__(self, window: WindowBuffer, sizes: list[int], n_actions: int, share: float) -> None:
        self.window, self.sizes = window, sizes
        # All the steps that are held, and not only the span that is trained on: what has been tried stays so.
        slots, actions = window.states_and_actions()
        pairs = self._states(slots) * n_actions + actions[:, 0]
        counts = np.bincount(pairs, minlength=math.prod(sizes) * n_actions).reshape(-1, n_actions)
        self.bonus = share * BONUS / np.sqrt(np.maximum(counts.sum(axis=1), 1))
        self.barrier = share * BARRIER / n_actions / (1 + counts)

    @classmethod
    def of(cls, model: Any) -> Self | None:
        """None where they do not apply, or have faded."""
        window, pace, actions = model.rollout_buffer, model._pace, model.action_space
        if not isinstance(actions, spaces.Discrete) or not (sizes := _sizes(model.observation_space)):
            return None
        n_pairs = math.prod(sizes) * int(actions.n)
        share = 1 - pace.age / max(FADE_END, STEPS_A_PAIR * n_pairs)
        # A short window forgets what was tried, and a π that someone else has trained knows more than the counts show.
        countable = n_pairs <= MOST_PAIRS and window.buffer_size * window.n_envs >= FIRST_WINDOW and "pi" in pace.own_weights
        wanted = model.noise_decay_steps and model.normalize_reward
        return cls(window, sizes, int(actions.n), share) if wanted and countable and share > 0 else None

    def _states(self, slots: np.ndarray) -> np.ndarray:
        seen, keys = self.window.observations_at(slots), parts(self.window.observation_space)
        columns = [column for key in keys for column in part_of(seen, key).reshape(len(slots), -1).T]
        return columns[0].astype(np.int64, copy=False) if len(columns) == 1 else np.ravel_multi_index(columns, self.sizes)

    def add_bonus(self, batches: list[Batch]) -> None:
        """Add it to these copies of the rewards. Its mean is 0, or it would be a reason not to end an episode."""
        bonuses = self.bonus[[self._states(slots[: len(steps)]) for steps, _, slots in batches]]
        for batch, bonus in zip(batches, bonuses - bonuses.mean(), strict=True):
            batch.steps["reward"] += bonus

    def add_barrier(self, pi: Any, slots: np.ndarray, d_pi: tuple[np.ndarray, ...]) -> None:
        """Add the derivative of −E[Σₐ barrier(s, a) log π(a|s)] in the logits."""
        if isinstance(pi, Categorical):
            weights, (d_logits,) = self.barrier[self._states(slots)] * pi.allowed, d_pi
            d_logits += (weights.sum(axis=1, keepdims=True) * pi.softmax[1] - weights) / len(slots)
