"""Run a sampling method to its budget, and certify the result."""

from numbers import Real
from typing import Literal

import numpy as np
from tqdm import tqdm

from sb3_primaldual.tabular.mdp import MDP
from sb3_primaldual.tabular.penalised import PenalisedMethod
from sb3_primaldual.tabular.solution import Solution, certify
from sb3_primaldual.tabular.wang import WangMethod

# Compiled code does not see Ctrl-C, so it hands control back after about this many samples.
SAMPLES_PER_CALL = 2**16


def solve(
    mdp: MDP,
    n_samples: int = 10_000_000,
    seed: int | None = None,
    *,
    method: Literal["penalised", "theory"] = "penalised",
    progress_bar: bool = True,
) -> Solution:
    """Seek the saddle point of the Bellman LP's Lagrangian, from sampled next states.

    :param mdp: The problem. Its transition probabilities serve only to draw from, and for the final ``duality_gap``.
    :param n_samples: How many next states to draw. The default method draws equally often from every state-action pair,
        so it rounds this down to a multiple of their number.
    :param seed: Seed of the draws
    :param method: ``"penalised"``, or ``"theory"`` for Wang's method with the step sizes of its analysis, which needs far
        more samples
    :param progress_bar: Whether to show progress
    """
    if not (isinstance(n_samples, Real) and n_samples >= 1 and n_samples % 1 == 0):
        raise ValueError(f"n_samples must be a positive whole number, not {n_samples!r}")
    if method not in ("penalised", "theory"):
        raise ValueError(f"method must be 'penalised' or 'theory', not {method!r}")
    rng = np.random.default_rng(seed)
    learner = PenalisedMethod(mdp, rng, n_samples=n_samples) if method == "penalised" else WangMethod(mdp, rng, n_samples)
    return run(mdp, learner, int(n_samples), progress_bar)


def run(mdp: MDP, learner: PenalisedMethod | WangMethod, n_samples: int, progress_bar: bool) -> Solution:
    """Give ``learner`` as many whole steps as ``n_samples`` pays for."""
    step_cost = learner.samples_per_step
    if n_samples < step_cost:
        raise ValueError(f"n_samples is {n_samples}, but {mdp} needs at least {step_cost}: one for each state-action pair")
    n_steps, steps_per_call = n_samples // step_cost, max(SAMPLES_PER_CALL // step_cost, 1)
    with tqdm(total=n_steps * step_cost, unit=" samples", unit_scale=True, disable=not progress_bar) as progress:
        for done in range(0, n_steps, steps_per_call):
            steps = min(steps_per_call, n_steps - done)
            learner.advance(steps)
            progress.update(steps * step_cost)
    return certify(mdp, *learner.averages())
