"""Solve the Bellman linear program exactly, by policy iteration: the simplex method with a pivot in every state at once.

A general LP solver's tolerances are absolute, so one huge reward would hide the differences between all the others.
"""

import time

import numpy as np

from sb3_primaldual.tabular.linear import smallest_size, solve_linear
from sb3_primaldual.tabular.mdp import MDP
from sb3_primaldual.tabular.solution import Solution, certify

# An action must gain this share of its own terms to replace another. Less could be rounding, and might go in circles.
SMALLEST_GAIN = 1e-12


def solve_exact(mdp: MDP, *, time_limit: float = 60.0) -> Solution:
    """The optimal policy, values and occupancy.

    :param mdp: The problem
    :param time_limit: Seconds after which to give up with a ``TimeoutError``
    """
    if not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}")
    deadline = time.monotonic() + time_limit

    def check_time() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{mdp} was not solved in {time_limit:g} s. Raise time_limit, or use solve().")

    # Where episodes never end, a constant in all rewards changes no choice, but would use up digits.
    offset = 0.0 if mdp.episodic else mdp.typical_reward
    rewards = mdp.rewards - offset
    states, actions = np.arange(mdp.n_states), rewards.argmax(axis=1)
    while True:
        system = mdp.bellman_matrix(actions)
        values = solve_linear(system, rewards[states, actions], check_time)
        improved, backed_up = _improve(mdp, rewards, actions, values)
        if np.array_equal(improved, actions):
            break
        # A change moves one state along a corridor with each backup, and a backup costs far less than a solve.
        while not np.array_equal(improved, actions):
            check_time()
            actions = improved
            improved, backed_up = _improve(mdp, rewards, actions, backed_up)

    occupancy = np.zeros(rewards.shape)
    occupancy[states, actions] = solve_linear(system.T, np.full(mdp.n_states, (1 - mdp.gamma) / mdp.n_states), check_time)
    return certify(mdp, values + offset / (1 - mdp.gamma), occupancy)


def _improve(mdp: MDP, rewards: np.ndarray, actions: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The greedy actions, keeping ``actions`` in a tie, and their values after one backup."""
    states = np.arange(mdp.n_states)
    action_values = rewards + mdp.discounted_next(values)
    rounding = SMALLEST_GAIN * (abs(rewards) + mdp.discounted_next(abs(values)) + smallest_size(rewards[states, actions]))
    at_least, at_most = action_values - rounding, action_values + rounding
    best = at_least.argmax(axis=1)
    improved = np.where(at_least[states, best] > at_most[states, actions], best, actions)
    return improved, action_values[states, improved]
