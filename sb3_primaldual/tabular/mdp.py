"""A finite, discounted Markov decision process."""

from numbers import Real

import gymnasium
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import bicgstab, spsolve

from sb3_primaldual.tabular import checks
from sb3_primaldual.tabular.env_table import read_table


class MDP:
    """A finite, discounted MDP with S states and A actions. The arguments are checked and copied.

    :param transitions: ``transitions[s, a, s']``, dense or SciPy sparse. The shape may also be (S·A, S), with row
        ``s * A + a``, which is how the attribute of this name holds it.
    :param rewards: ``rewards[s, a]``, the expected reward of a step, of any sign and scale
    :param gamma: Discount factor, in [0, 1)
    :param terminal_states: States in which the episode is over. Their value is 0, so their rewards count for nothing
        and their rows need not sum to 1.
    :param terminations: ``terminations[s, a]``, the probability that a step ends the episode after its reward is paid.
        Each row of ``transitions`` then sums to 1 minus this.
    """

    gamma: float
    n_states: int
    n_actions: int
    rewards: np.ndarray
    transitions: sparse.csr_array
    terminations: np.ndarray

    def __init__(
        self,
        transitions: ArrayLike | sparse.sparray | sparse.spmatrix,
        rewards: ArrayLike,
        gamma: float,
        *,
        terminal_states: ArrayLike = (),
        terminations: ArrayLike | None = None,
    ) -> None:
        if not (isinstance(gamma, Real) and 0 <= float(gamma) < 1):
            raise ValueError(f"gamma must be a number that is at least 0 and below 1, not {gamma!r}")
        self.gamma = float(gamma)
        self.rewards = checks.reward_table(rewards)
        self.n_states, self.n_actions = shape = self.rewards.shape
        self.transitions = checks.transition_matrix(transitions, *shape)
        self.terminations = (
            np.zeros(shape) if terminations is None else checks.probability_table("terminations", terminations, shape)
        )

        terminal = checks.index_list("terminal_states", terminal_states, self.n_states)
        sums = self.transitions.sum(axis=1).reshape(shape) + self.terminations
        sums[terminal] = 1
        checks.refuse_sums("transitions" if terminations is None else "terminations and transitions", sums)

        # Rounding in the sums is divided out: values would magnify it by 1 / (1−γ).
        row_scale = 1 / sums
        self.terminations *= row_scale
        row_scale[terminal], self.rewards[terminal], self.terminations[terminal] = 0, 0, 1
        self.transitions.data *= np.repeat(row_scale, np.diff(self.transitions.indptr))
        self.transitions.eliminate_zeros()

    @classmethod
    def from_env(cls, env: gymnasium.Env, gamma: float) -> MDP:
        """The MDP in the table ``env.unwrapped.P``. Wrappers, the time limit among them, are not part of it."""
        transitions, rewards, terminations = read_table(env)
        return cls(transitions, rewards, gamma, terminations=terminations)

    def __repr__(self) -> str:
        return f"MDP({self.n_states} states, {self.n_actions} actions, gamma={self.gamma})"

    @property
    def episodic(self) -> bool:
        """Whether some step can end the episode."""
        return bool(self.terminations.any())

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """The expected Bellman residual δ(s, a) = r + γ E[v(s′)] − v(s), of shape (S, A)."""
        return self.rewards + self.gamma * (self.transitions @ values).reshape(self.rewards.shape) - values[:, None]

    def sum_over_actions(self, weights: np.ndarray) -> sparse.csr_array:
        """The (S, S·A) matrix that sums the rows of each state, with the given (S, A) weights."""
        pairs = np.arange(weights.size)
        return sparse.csr_array((weights.ravel(), (pairs // self.n_actions, pairs)))

    def evaluate(self, policy: ArrayLike) -> np.ndarray:
        """The true value of each state under a policy.

        :param policy: Action probabilities of shape (S, A), or one action for each state
        """
        average = self.sum_over_actions(checks.policy_table(policy, self.n_states, self.n_actions))
        system = sparse.eye_array(self.n_states) - self.gamma * (average @ self.transitions)
        return _solve_linear(system.tocsr(), average @ self.rewards.ravel())


def _solve_linear(system: sparse.csr_array, target: np.ndarray) -> np.ndarray:
    """Factorising a large, well-mixed chain fills memory, but iteration is quick there. Long chains are the reverse."""
    if len(target) > 500:
        scale = abs(target).max() or 1.0
        with np.errstate(all="ignore"):  # a breakdown fails the check below
            guess = scale * bicgstab(system, target / scale, rtol=1e-14, maxiter=1000)[0]
            if abs(system @ guess - target).max() <= 1e-11 * abs(guess).max() < np.inf:
                return guess
    return spsolve(system, target)
