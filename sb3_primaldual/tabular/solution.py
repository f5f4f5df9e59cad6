"""What a solver returns, and the certificate of its quality."""

from dataclasses import dataclass

import numpy as np

from sb3_primaldual.tabular.mdp import MDP


@dataclass(frozen=True, eq=False)
class Solution:
    """A point of the Bellman linear program and of its dual.

    :param policy: Action probabilities, (S, A): the occupancy, normalised in each state
    :param values: The primal variable v, (S,), in the units of the rewards
    :param occupancy: The dual variable μ, (S, A): the discounted share of time spent in each pair, from a uniformly
        drawn first state. It sums to 1, less the share that falls after the end of the episode.
    :param duality_gap: In every state, the policy's value is within ``duality_gap / (1 - gamma)`` of the optimum
    """

    policy: np.ndarray
    values: np.ndarray
    occupancy: np.ndarray
    duality_gap: float


def certify(mdp: MDP, values: np.ndarray, occupancy: np.ndarray) -> Solution:
    """Read the policy off ``occupancy``, and bound its loss with one pass over the model.

    With δ the residuals of any v, v + max δ / (1−γ) is feasible in the primal, so it lies above the optimal values,
    and v + min_s E_π[δ] / (1−γ) lies below the values of π. The gap is the distance between the two, times 1−γ.
    """
    weights = np.where(occupancy.any(axis=1, keepdims=True), occupancy, 1.0)  # uniform in a state never visited
    policy = weights / weights.sum(axis=1, keepdims=True)
    residuals = mdp.residuals(values)
    highest, lowest = residuals.max(), (policy * residuals).sum(axis=1).min()
    if mdp.episodic:  # the end of the episode is one more state, whose residual is 0
        highest, lowest = max(highest, 0.0), min(lowest, 0.0)
    return Solution(policy, values, occupancy, float(max(highest - lowest, 0.0)))
