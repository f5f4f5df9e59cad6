"""Stochastic descent-ascent on the Lagrangian of the Bellman LP plus a penalty on the residual.

The dual variable is μ(s, a) = ξ(s) π(a|s). A sweep draws one next state for every pair, and steps v, ξ and π in one
state after another, so a sample costs O(1) once it is drawn. No sample is kept. ``docs/tabular.md`` has the equations.
"""

from typing import NamedTuple

import numpy as np

from sb3_primaldual.jit import kernel
from sb3_primaldual.tabular.mdp import MDP
from sb3_primaldual.tabular.sampler import Sampler
from sb3_primaldual.tabular.scaling import UnitScale

STEP_DECAY = 0.55
# Alone, v and ξ circle the saddle point. At this rate of ξ, a penalty of 1 damps them critically.
SHARE_RATE = 0.25
POLICY_RATE = 8.0
# No action falls further behind the best, so one that early values condemned can come back.
LOGIT_RANGE = 20.0
# Below that range lie only ruinous actions. They climb this slowly, so that a few lucky draws cannot bring one back.
DEEP_GAIN = 0.1
# A step of v is sized by the residuals and feeds them in turn; without a ceiling the two run away when γ is near 1.
MAX_RESIDUAL_SCALE = 0.3
# Huge costs grow by a factor of e in each 1 / (1−γ) sweeps, or faster if that would take more than this share of the run.
COST_GROWTH_SHARE = 0.2
# The running means that size the steps give sweep t the weight t ** (FORGETTING − 1).
FORGETTING = 4.0


class Iterate(NamedTuple):
    """What the method carries from sweep to sweep. ``values`` and ``inflow`` have a last entry for the episode's end."""

    values: np.ndarray  # v
    shares: np.ndarray  # ξ
    policy: np.ndarray  # π
    logits: np.ndarray  # −∞ for an action that is no candidate
    inflow: np.ndarray  # γ μ, summed over the draws that led to the state since its last step
    mean_traffic: np.ndarray  # running mean of the flow through the state
    mean_square_residual: np.ndarray
    mean_ending: np.ndarray  # one number: running mean of the flow into the episode's end, for each unit of ξ
    mean_values: np.ndarray
    mean_occupancy: np.ndarray


class PenalisedMethod:
    """The default method of ``solve``. One step is one sweep.

    :param linear_coef: Weight of the Lagrangian in the step of v
    :param penalty_coef: Weight of the penalty in it
    :param n_samples: The budget, if it is known
    """

    def __init__(
        self,
        mdp: MDP,
        rng: np.random.Generator,
        linear_coef: float = 1.0,
        penalty_coef: float = 1.0,
        n_samples: float = np.inf,
    ) -> None:
        self.samples_per_step = mdp.rewards.size
        self._sampler, self._scale, self._rng = Sampler.from_mdp(mdp), UnitScale(mdp, mdp.typical_reward), rng
        ordinary_size = self._scale.ordinary_size()
        sweeps_to_full_cost = min(-np.log(ordinary_size) / (1 - mdp.gamma), COST_GROWTH_SHARE * n_samples / mdp.rewards.size)
        self._constants = mdp.gamma, ordinary_size, sweeps_to_full_cost, float(linear_coef), float(penalty_coef)
        self._sweeps_done = 0
        candidates = self._scale.candidates
        uniform = np.full(mdp.n_states, 1 / mdp.n_states)
        # With sparse rewards this starts at the value of earning nothing, which is nearly right far from them.
        typical_value = np.median(self._scale.rewards.max(axis=1)) / (1 - mdp.gamma)
        self._iterate = Iterate(
            values=np.append(np.full(mdp.n_states, typical_value), self._scale.end_value),
            shares=uniform,
            policy=candidates / candidates.sum(axis=1, keepdims=True),
            logits=np.where(candidates, 0.0, -np.inf),
            inflow=np.append(mdp.gamma * uniform, 0.0),
            mean_traffic=np.zeros(mdp.n_states),
            mean_square_residual=np.zeros(mdp.n_states),
            mean_ending=np.zeros(1),
            mean_values=np.zeros(mdp.n_states),
            mean_occupancy=np.zeros(mdp.rewards.shape),
        )

    def advance(self, n_steps: int) -> None:
        """Draw and learn from ``n_steps`` more sweeps."""
        next_states = self._sampler.sweep(n_steps, self._rng).reshape(n_steps, *self._scale.rewards.shape)
        _descend_ascend(self._iterate, next_states, self._scale.rewards, self._sweeps_done, *self._constants)
        self._sweeps_done += n_steps

    def averages(self) -> tuple[np.ndarray, np.ndarray]:
        """The averaged v, in the user's units, and μ."""
        return self._scale.restore(self._iterate.mean_values), self._iterate.mean_occupancy.copy()


@kernel
def _descend_ascend(
    iterate: Iterate,
    next_states: np.ndarray,
    rewards: np.ndarray,
    sweeps_done: int,
    gamma: float,
    ordinary_size: float,
    sweeps_to_full_cost: float,
    linear_coef: float,
    penalty_coef: float,
) -> None:
    values, shares, policy, logits, inflow, mean_traffic, mean_square, mean_ending, mean_values, mean_occupancy = iterate
    n_sweeps, n_states, n_actions = next_states.shape
    source = (1 - gamma) / n_states  # (1−γ) q
    residuals = np.empty(n_actions)

    for sweep in range(n_sweeps):
        t = sweeps_done + sweep
        step = (1 + (1 - gamma) * t) ** -STEP_DECAY
        policy_step = POLICY_RATE / np.sqrt(1 + t)
        recency = FORGETTING / (t + FORGETTING)
        # Weighs sweep t by about t², so the early ones fade from the result.
        averaging = 3 / (max(t - sweeps_to_full_cost, 0.0) + 3)
        # Huge costs come in by degrees, so that π has learnt to avoid them before they can swamp v. The floor under π
        # sinks with them, or the rare choice of a ruinous action would outweigh all other rewards.
        growth = -np.log(ordinary_size) * min((t + 1) / (sweeps_to_full_cost + 1), 1.0)
        largest_cost, logit_range = ordinary_size * np.exp(growth), LOGIT_RANGE + 2 * growth

        for s in range(n_states):
            # The Lagrangian's gradients: the Bellman residual δ in μ, and the imbalance of the flow in v.
            residual = square = 0.0
            for a in range(n_actions):
                residuals[a] = max(rewards[s, a], -largest_cost) + gamma * values[next_states[sweep, s, a]] - values[s]
                residual += policy[s, a] * residuals[a]
                square += policy[s, a] * residuals[a] ** 2
            imbalance = source + inflow[s] - shares[s]

            # Each state steps in its own units, since values and flows differ between states by orders of magnitude.
            mean_square[s] += recency * (square - mean_square[s])
            mean_traffic[s] += recency * ((source + inflow[s] + shares[s]) / 2 - mean_traffic[s])
            inflow[s] = 0.0
            residual_scale = np.sqrt(mean_square[s]) + 1e-12 * ordinary_size
            value_scale = min(residual_scale, MAX_RESIDUAL_SCALE * largest_cost)

            # Primal descent. The clip, which loosens as steps shrink, stops a rare draw from a busy state wrecking v.
            linear_step = value_scale * min(step * imbalance / mean_traffic[s], 1.0)
            values[s] += penalty_coef * step * residual - linear_coef * linear_step

            # Dual ascent. A feasible ξ is at least `source`; a floor that close would bias the states that sit on it.
            shares[s] = max(shares[s] + SHARE_RATE * step * mean_traffic[s] * residual / value_scale, source / 10)
            best = -np.inf
            for a in range(n_actions):
                gain = policy_step / residual_scale * residuals[a]
                logits[s, a] += gain if logits[s, a] >= -LOGIT_RANGE else min(gain, DEEP_GAIN)
                best = max(best, logits[s, a])
            total = 0.0
            for a in range(n_actions):
                if logits[s, a] > -np.inf:
                    logits[s, a] = max(logits[s, a] - best, -logit_range)
                policy[s, a] = np.exp(logits[s, a])
                total += policy[s, a]

            for a in range(n_actions):
                policy[s, a] /= total
                occupancy = shares[s] * policy[s, a]
                inflow[next_states[sweep, s, a]] += gamma * occupancy
                mean_occupancy[s, a] += averaging * (occupancy - mean_occupancy[s, a])
            mean_values[s] += averaging * (values[s] - mean_values[s])

        # Rescale ξ so that as much flow leaves as enters. Where episodes never end, that makes it sum to 1.
        mass = shares.sum()
        mean_ending[0] += recency * (inflow[n_states] / mass - mean_ending[0])
        inflow[n_states] = 0.0
        shares *= (1 - gamma) / (1 - gamma + mean_ending[0]) / mass
