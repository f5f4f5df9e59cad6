"""Map rewards into [0, 1] for the solvers, and values back into the user's units."""

import numpy as np

from sb3_primaldual.tabular.mdp import MDP

TIER_RATIO = 100


class UnitScale:
    """The rewards of an MDP, shifted and scaled into [0, 1].

    Only the ``candidates`` set the scale, and the solvers must give every other action a probability of 0.

    A shift keeps the best policy only if it applies for ever, so the reward of 0 that follows the end of an episode
    is shifted too. It becomes ``end_reward``, and its discounted sum ``end_value``.

    :param origin: The reward that becomes 0, in place of the lowest. Those near it keep their digits beside a huge one.
    """

    def __init__(self, mdp: MDP, origin: float | None = None) -> None:
        self.candidates = candidate_actions(mdp)
        paid = _with_end(mdp, mdp.rewards[self.candidates])
        self._origin, self._span = paid.min() if origin is None else origin, np.ptp(paid) or 1.0
        self._horizon = 1 / (1 - mdp.gamma)
        self.rewards = (mdp.rewards.clip(min=paid.min()) - self._origin) / self._span
        self.end_reward = float(-self._origin / self._span) if mdp.episodic else 0.0
        self.end_value = self.end_reward * self._horizon

    def ordinary_size(self) -> float:
        """1, unless the rewards fall into tiers of very different sizes. Then the size of the lowest tier."""
        sizes = np.unique(abs(np.append(self.rewards[self.candidates], self.end_reward)))
        sizes = sizes[sizes * self._span > 1e-12 * abs(self._origin)]  # smaller ones are the origin, rounded another way
        tier_tops = sizes[:-1][sizes[1:] > TIER_RATIO * sizes[:-1]]
        return float(tier_tops[0]) if len(tier_tops) else 1.0

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Values of the scaled rewards, in the user's units."""
        return values * self._span + self._origin * self._horizon


def candidate_actions(mdp: MDP) -> np.ndarray:
    """An (S, A) mask without the actions that cost more than any future could repay, judged by the rewards alone.

    Optimal values lie between those of earning the least and the greatest of the states' best rewards for ever.
    """
    best = mdp.rewards.max(axis=1, keepdims=True)
    return best - mdp.rewards <= mdp.gamma * np.ptp(_with_end(mdp, best)) / (1 - mdp.gamma)


def _with_end(mdp: MDP, rewards: np.ndarray) -> np.ndarray:
    return np.append(rewards, 0.0) if mdp.episodic else rewards
