"""Solve the Bellman linear program exactly."""

import numpy as np
from scipy.optimize import linprog

from sb3_primaldual.tabular.mdp import MDP
from sb3_primaldual.tabular.scaling import UnitScale
from sb3_primaldual.tabular.solution import Solution, certify


def solve_exact(mdp: MDP, *, time_limit: float = 60.0) -> Solution:
    """The optimal policy, values and occupancy, from SciPy's LP solver.

    :param mdp: The problem
    :param time_limit: Seconds after which to give up with a ``TimeoutError``. The LP solver does not answer Ctrl-C.
    """
    if not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}")
    scale = UnitScale(mdp)
    rewards = scale.rewards + mdp.gamma * mdp.terminations * scale.end_value
    # The dual, with one unit of flow starting in each state: (1−γ)/S would drown in the solver's absolute tolerances.
    program = linprog(
        -rewards.ravel(),
        A_eq=mdp.sum_over_actions(np.ones_like(rewards)) - mdp.gamma * mdp.transitions.T,
        b_eq=np.ones(mdp.n_states),
        method="highs-ipm",
        options={"time_limit": time_limit, "dual_feasibility_tolerance": 1e-10},
    )
    if program.status == 1:
        raise TimeoutError(f"The LP of {mdp} was not solved in {time_limit:g} s. Raise time_limit, or use solve().")
    if not program.success:
        raise RuntimeError(f"The LP solver failed on {mdp}: {program.message}")
    occupancy = program.x.clip(min=0).reshape(rewards.shape) * (1 - mdp.gamma) / mdp.n_states
    return certify(mdp, scale.restore(-program.eqlin.marginals), occupancy)
