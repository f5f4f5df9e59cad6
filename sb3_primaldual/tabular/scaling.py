"""Map rewards into [0, 1] for the solvers, and values back into the user's units."""

import numpy as np

from sb3_primaldual.tabular.mdp import MDP


class UnitScale:
    """The rewards of an MDP, shifted and scaled into [0, 1].

    A shift keeps the best policy only if it applies for ever, so the reward of 0 that follows the end of an episode
    is shifted too. It becomes ``end_reward``, and its discounted sum ``end_value``.
    """

    def __init__(self, mdp: MDP) -> None:
        paid = np.append(mdp.rewards, 0.0) if mdp.episodic else mdp.rewards
        self._lowest, self._span = paid.min(), np.ptp(paid) or 1.0
        self._horizon = 1 / (1 - mdp.gamma)
        self.rewards = (mdp.rewards - self._lowest) / self._span
        self.end_reward = float(-self._lowest / self._span) if mdp.episodic else 0.0
        self.end_value = self.end_reward * self._horizon

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Values of the scaled rewards, in the user's units."""
        return values * self._span + self._lowest * self._horizon
