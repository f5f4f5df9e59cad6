"""Wang's randomized primal-dual method (arXiv 1704.01869), with the step sizes of its analysis.

The weights behind μ are the leaves of a binary tree of sums, in which node n has the children 2n and 2n + 1. Actions are
padded to a power of two, so each state has one node that holds its ξ, and a draw or an update costs O(log SA).
"""

from typing import NamedTuple

import numpy as np

from sb3_primaldual.jit import kernel
from sb3_primaldual.tabular.mdp import MDP
from sb3_primaldual.tabular.sampler import Sampler
from sb3_primaldual.tabular.scaling import UnitScale

# Weights only ever shrink. The tree is scaled back up long before its total underflows, and no leaf reaches 0.
SMALLEST_TOTAL = 1e-50
SMALLEST_WEIGHT = 1e-300


class Iterate(NamedTuple):
    """What the method carries from sample to sample."""

    values: np.ndarray
    tree: np.ndarray
    visits: np.ndarray  # pairs are drawn from the dual variable, so their counts estimate its average
    timed_changes: np.ndarray  # Σ t · (change of v at step t), from which the average of v follows with no O(S) work a step


class WangMethod:
    """``solve(..., method="theory")``. One step is one sample, and the step sizes depend on how many there will be."""

    samples_per_step = 1

    def __init__(self, mdp: MDP, rng: np.random.Generator, n_samples: int) -> None:
        self._sampler, self._scale, self._rng = Sampler.from_mdp(mdp), UnitScale(mdp), rng
        self._samples_done = 0
        self._rewards = self._scale.rewards
        if mdp.episodic:  # the method knows no endings, so the end becomes an absorbing state
            self._rewards = np.vstack([self._rewards, np.full(mdp.n_actions, self._scale.end_reward)])
        n_states, n_pairs = len(self._rewards), self._rewards.size
        dual_step = (1 - mdp.gamma) * np.sqrt(np.log(n_pairs + 1) / (2 * n_pairs * n_samples))
        primal_step = n_states * dual_step / (2 * (1 - mdp.gamma) ** 2)

        leaves = np.zeros([1 << (size - 1).bit_length() for size in self._rewards.shape])
        leaves[:n_states, : mdp.n_actions] = 1 / n_pairs
        leaves[: mdp.n_states, : mdp.n_actions] *= self._scale.candidates
        self._constants = len(leaves), mdp.gamma, primal_step, dual_step
        self._iterate = Iterate(np.zeros(n_states), _sum_tree(leaves), np.zeros(self._rewards.shape), np.zeros(n_states))

    def advance(self, n_steps: int) -> None:
        """Draw and learn from ``n_steps`` more samples."""
        uniforms = self._rng.random((n_steps, 3))
        _descend_ascend(self._iterate, self._sampler, uniforms, self._rewards, self._samples_done, *self._constants)
        self._samples_done += n_steps

    def averages(self) -> tuple[np.ndarray, np.ndarray]:
        """The averaged v, in the user's units, and μ."""
        values, _, visits, timed_changes = self._iterate
        n_states = len(self._scale.rewards)
        mean_values = values - timed_changes / self._samples_done
        # Flow that starts in the absorbing state never leaves it; its share of q goes back to the others.
        occupancy = visits / self._samples_done * len(values) / n_states
        return self._scale.restore(mean_values[:n_states]), occupancy[:n_states]


def _sum_tree(leaves: np.ndarray) -> np.ndarray:
    levels = [leaves.ravel()]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0].reshape(-1, 2).sum(axis=1))
    return np.concatenate([np.zeros(1), *levels])


@kernel
def _draw_leaf(tree: np.ndarray, node: int, uniform: float) -> int:
    """A leaf under ``node``, with probability proportional to its weight."""
    remaining = uniform * tree[node]
    while 2 * node < len(tree):
        node *= 2
        if remaining >= tree[node] and tree[node + 1] > 0:  # rounding must not lead into the padding
            remaining -= tree[node]
            node += 1
    return node


@kernel
def _multiply_leaf(tree: np.ndarray, node: int, factor: float) -> None:
    tree[node] = max(tree[node] * factor, SMALLEST_WEIGHT)
    while node > 1:
        node //= 2
        tree[node] = tree[2 * node] + tree[2 * node + 1]
    if tree[1] < SMALLEST_TOTAL:
        tree /= tree[1]


@kernel
def _descend_ascend(
    iterate: Iterate,
    sampler: Sampler,
    uniforms: np.ndarray,
    rewards: np.ndarray,
    samples_done: int,
    first_state_node: int,
    gamma: float,
    primal_step: float,
    dual_step: float,
) -> None:
    values, tree, visits, timed_changes = iterate
    starts, outcomes, cumulative = sampler
    n_states, n_actions = rewards.shape
    first_leaf = len(tree) // 2
    horizon, source = 1 / (1 - gamma), (1 - gamma) / n_states

    for sample in range(len(uniforms)):
        # The state comes from γ ξ + (1−γ) q. Past γ, what is left of the first uniform picks one from q.
        restart = uniforms[sample, 0] - gamma
        top = 1 if restart < 0 else first_state_node + min(int(restart / source), n_states - 1)
        leaf = _draw_leaf(tree, top, uniforms[sample, 1])
        s, a = divmod(leaf - first_leaf, first_leaf // first_state_node)
        state_probability = gamma * tree[first_state_node + s] / tree[1] + source
        pair_probability = state_probability * (tree[leaf] / tree[first_state_node + s])
        visits[s, a] += 1

        pair, next_state = s * n_actions + a, s
        if pair < len(starts) - 1:  # not the absorbing state
            row = cumulative[starts[pair] : starts[pair + 1]]
            next_state = outcomes[starts[pair] + np.searchsorted(row, uniforms[sample, 2], side="right")]

        residual = rewards[s, a] + gamma * values[next_state] - values[s]
        _multiply_leaf(tree, leaf, np.exp(dual_step * min(residual - horizon, 0.0) / pair_probability))

        # If the state leads to itself, the two parts of the gradient meet before the clip.
        own_gradient = source / state_probability - 1 + gamma * (next_state == s)
        for state, gradient in ((s, own_gradient), (np.int64(next_state), gamma * (next_state != s))):
            moved = min(max(values[state] - primal_step * gradient, 0.0), horizon)
            timed_changes[state] += (samples_done + sample) * (moved - values[state])
            values[state] = moved
