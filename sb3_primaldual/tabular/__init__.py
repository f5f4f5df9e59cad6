"""Finite MDPs: a primal-dual solver that learns from sampled transitions, and an exact one to check it against."""

from sb3_primaldual.tabular.exact import solve_exact
from sb3_primaldual.tabular.mdp import MDP
from sb3_primaldual.tabular.solution import Solution
from sb3_primaldual.tabular.solver import solve

__all__ = ["MDP", "Solution", "solve", "solve_exact"]
