"""A finite, discounted Markov decision process."""

from numbers import Real

import gymnasium
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_primaldual.tabular import checks
from sb3_primaldual.tabular.env_table import read_table
from sb3_primaldual.tabular.linear import solve_linear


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
        """The MDP in the table ``env.unwrapped.P``, which has no time limit. An env that departs from it is refused."""
        transitions, rewards, terminations = read_table(env)
        return cls(transitions, rewards, gamma, terminations=terminations)

    def __repr__(self) -> str:
        return f"MDP({self.n_states} states, {self.n_actions} actions, gamma={self.gamma})"

    @property
    def episodic(self) -> bool:
        """Whether some step can end the episode."""
        return bool(self.terminations.any())

    @property
    def typical_reward(self) -> float:
        """The best reward of the median state."""
        return float(np.quantile(self.rewards.max(axis=1), 0.5, method="higher"))

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """The expected Bellman residual δ(s, a) = r + γ E[v(s′)] − v(s), of shape (S, A)."""
        return self.rewards + self.discounted_next(values) - values[:, None]

    def discounted_next(self, values: np.ndarray) -> np.ndarray:
        """γ E[v(s′)], of shape (S, A)."""
        return self.gamma * (self.transitions @ values).reshape(self.rewards.shape)

    def sum_over_actions(self, weights: np.ndarray) -> sparse.csr_array:
        """The (S, S·A) matrix that sums the rows of each state, with the given (S, A) weights."""
        pairs = np.arange(weights.size)
        return sparse.csr_array((weights.ravel(), (pairs // self.n_actions, pairs)))

    def evaluate(self, policy: ArrayLike) -> np.ndarray:
        """The true value of each state under a policy.

        :param policy: Action probabilities of shape (S, A), or one action for each state
        """
        table = checks.policy_table(policy, self.n_states, self.n_actions)
        return solve_linear(self.bellman_matrix(table), (table * self.rewards).sum(axis=1))

    def bellman_matrix(self, policy: ArrayLike) -> sparse.csr_array:
        """I − γ P, where P is the (S, S) chain that a policy follows. It maps the policy's values to its rewards."""
        average = self.sum_over_actions(checks.policy_table(policy, self.n_states, self.n_actions))
        return (sparse.eye_array(self.n_states) - self.gamma * (average @ self.transitions)).tocsr()
