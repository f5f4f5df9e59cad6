"""Print the tables of docs/tabular.md and redraw its figure, in about 4 minutes of one core.

OMP_NUM_THREADS=1 python tests/benchmarks/tabular.py [quality] [terms] [figure] [speed]
"""

import argparse
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

import gymnasium
import numba
import numpy as np
from markdown_tables import print_header, print_row
from matplotlib.figure import Figure
from scipy import sparse

from sb3_primaldual.tabular import MDP, Solution, solve, solve_exact
from sb3_primaldual.tabular.penalised import PenalisedMethod
from sb3_primaldual.tabular.sampler import Sampler
from sb3_primaldual.tabular.solver import run

FIGURE = Path(__file__).parents[2] / "docs" / "figures" / "tabular.png"
SEEDS = range(5)
BUDGET = 10**7
Q_STEP_DECAYS = (0.7, 0.85, 1.0)


def toy_text(env_id: str, gamma: float, seed: int) -> MDP:
    return MDP.from_env(gymnasium.make(env_id), gamma)


def random_mdp(n_states: int, n_actions: int, n_successors: int, gamma: float, seed: int) -> MDP:
    """Uniform rewards, and Dirichlet(1) probabilities on successors drawn with replacement."""
    rng, n_pairs = np.random.default_rng([seed, n_states]), n_states * n_actions
    probabilities = rng.dirichlet(np.ones(n_successors), n_pairs).ravel()
    places = np.repeat(np.arange(n_pairs), n_successors), rng.integers(n_states, size=probabilities.size)
    return MDP(sparse.coo_array((probabilities, places), shape=(n_pairs, n_states)), rng.random((n_states, n_actions)), gamma)


def faint_mdp(gamma: float, seed: int) -> MDP:
    """Rewards ignore the action and every row is near uniform, so actions differ by little against the noise."""
    rng = np.random.default_rng([seed, 1])
    weights = rng.random((100, 5, 100))
    return MDP(weights / weights.sum(axis=2, keepdims=True), rng.random((100, 1)).repeat(5, axis=1), gamma)


PROBLEMS: dict[str, Callable[[float, int], MDP]] = {
    "FrozenLake 4×4": partial(toy_text, "FrozenLake-v1"),
    "FrozenLake 8×8": partial(toy_text, "FrozenLake8x8-v1"),
    "Random 20×4": partial(random_mdp, 20, 4, 20),
    "Random 100×5": partial(random_mdp, 100, 5, 100),
    "Sparse 100×5": partial(random_mdp, 100, 5, 3),
    "Faint 100×5": faint_mdp,
}


@numba.njit
def q_learning_sweeps(q, mean_q, next_states, rewards, gamma, decay, sweeps_done):
    values = np.zeros(len(q) + 1)
    for s in range(len(q)):
        values[s] = q[s].max()
    for sweep in range(len(next_states)):
        t = sweeps_done + sweep
        step, averaging = (1 + (1 - gamma) * t) ** -decay, 2 / (t + 2)
        for s in range(len(q)):
            best = -np.inf
            for a in range(q.shape[1]):
                q[s, a] += step * (rewards[s, a] + gamma * values[next_states[sweep, s, a]] - q[s, a])
                mean_q[s, a] += averaging * (q[s, a] - mean_q[s, a])
                best = max(best, q[s, a])
            values[s] = best


def q_learning(mdp: MDP, n_samples: int, seed: int) -> list[np.ndarray]:
    """Greedy policies of the last and the averaged Q for each step decay, from the very draws that ``solve`` gets."""
    sampler, rng, n_sweeps = Sampler.from_mdp(mdp), np.random.default_rng(seed), n_samples // mdp.rewards.size
    start = np.median(mdp.rewards.max(axis=1)) / (1 - mdp.gamma)
    tables = np.full((len(Q_STEP_DECAYS), 2, *mdp.rewards.shape), start)
    for done in range(0, n_sweeps, 1000):
        next_states = sampler.sweep(min(1000, n_sweeps - done), rng).reshape(-1, *mdp.rewards.shape)
        for (q, mean_q), decay in zip(tables, Q_STEP_DECAYS, strict=True):
            q_learning_sweeps(q, mean_q, next_states, mdp.rewards, mdp.gamma, decay, done)
    return list(tables.argmax(axis=-1).reshape(-1, mdp.n_states))


@cache
def instance(problem: str, gamma: float, seed: int) -> tuple[MDP, np.ndarray, np.ndarray]:
    """The MDP, its optimal values and those of the uniform policy."""
    mdp = PROBLEMS[problem](gamma, seed)
    return mdp, solve_exact(mdp).values, mdp.evaluate(np.full(mdp.rewards.shape, 1 / mdp.n_actions))


def gap_left(problem: str, gamma: float, seed: int, policy: np.ndarray, states: slice = slice(None)) -> float:
    """The policy's loss as a share of the uniform policy's, summed over ``states``."""
    mdp, optimal, uniform = instance(problem, gamma, seed)
    return (optimal - mdp.evaluate(policy))[states].sum() / (optimal - uniform)[states].sum()


@cache
def solutions(problem: str, gamma: float, n_samples: int, method: str) -> list[Solution]:
    return [solve(instance(problem, gamma, seed)[0], n_samples, seed, method=method, progress_bar=False) for seed in SEEDS]


@cache
def policies(problem: str, gamma: float, n_samples: int, method: str) -> list[np.ndarray]:
    """One policy for each seed. Q-learning gets whichever of its variants did best here, in hindsight."""
    if method != "q-learning":
        return [solution.policy for solution in solutions(problem, gamma, n_samples, method)]
    variants = zip(*(q_learning(instance(problem, gamma, seed)[0], n_samples, seed) for seed in SEEDS), strict=True)
    return list(min(variants, key=lambda found: gaps_left(problem, gamma, found).sum()))


def gaps_left(problem: str, gamma: float, found: Iterable[np.ndarray], states: slice = slice(None)) -> np.ndarray:
    return np.array([gap_left(problem, gamma, seed, policy, states) for seed, policy in zip(SEEDS, found, strict=True)])


def closed(gaps: np.ndarray) -> str:
    return f"{100 * (1 - gaps.mean()):.2f} ({100 * (1 - gaps.max()):.2f})"


def quality() -> None:
    print_header("MDP", "γ", "`solve`", "Q-learning", '`method="theory"`', "Largest loss", "Its bound")
    for gamma in (0.9, 0.99):
        for problem in PROBLEMS:
            found = [policies(problem, gamma, BUDGET, method) for method in ("penalised", "q-learning", "theory")]
            cases = [instance(problem, gamma, seed) for seed in SEEDS]
            loss = max((best - mdp.evaluate(policy)).max() for (mdp, best, _), policy in zip(cases, found[0], strict=True))
            bound = max(solution.duality_gap for solution in solutions(problem, gamma, BUDGET, "penalised")) / (1 - gamma)
            print_row(problem, gamma, *(closed(gaps_left(problem, gamma, f)) for f in found), f"{loss:.2g}", f"{bound:.2g}")

    print_header("From the start square", "γ", "`solve`", "Q-learning")
    for gamma in (0.9, 0.99):
        for problem in ("FrozenLake 4×4", "FrozenLake 8×8"):
            found = [policies(problem, gamma, BUDGET, method) for method in ("penalised", "q-learning")]
            print_row(problem, gamma, *(closed(gaps_left(problem, gamma, f, slice(1))) for f in found))


def occupancy_error(mdp: MDP, solution: Solution) -> float:
    """How far ξ is from the true occupancy of the solution's own policy, in L1 and relative to it."""
    chain = (mdp.sum_over_actions(solution.policy) @ mdp.transitions).toarray()
    truth = np.linalg.solve(np.eye(mdp.n_states) - mdp.gamma * chain.T, np.full(mdp.n_states, (1 - mdp.gamma) / mdp.n_states))
    return abs(solution.occupancy.sum(axis=1) - truth).sum() / truth.sum()


def terms() -> None:
    print_header("MDP", "Terms in the step of v", "Gap closed, %", "Error of the occupancy, %")
    for problem in ("FrozenLake 4×4", "Sparse 100×5"):
        mdps = [instance(problem, 0.9, seed)[0] for seed in SEEDS]
        for name, weights in {"both": (1, 1), "Lagrangian only": (1, 0), "penalty only": (0, 1)}.items():
            found = [
                run(mdp, PenalisedMethod(mdp, np.random.default_rng(seed), *weights), BUDGET, progress_bar=False)
                for seed, mdp in zip(SEEDS, mdps, strict=True)
            ]
            gaps = gaps_left(problem, 0.9, [solution.policy for solution in found])
            errors = list(map(occupancy_error, mdps, found, strict=True))
            print_row(problem, name, closed(gaps), f"{100 * np.mean(errors):.1f}")


def figure() -> None:
    floor, budgets = 1e-6, [10**4, 3 * 10**4, 10**5, 3 * 10**5, 10**6, 3 * 10**6, 10**7, 3 * 10**7]
    curves = {"penalised": ("solve", "o-"), "q-learning": ("Q-learning", "s--"), "theory": ('method="theory"', "^:")}
    canvas = Figure(figsize=(10, 3.6), layout="constrained")
    panels = canvas.subplots(1, 3, sharey=True)
    for panel, problem in zip(panels, ("FrozenLake 4×4", "FrozenLake 8×8", "Sparse 100×5"), strict=True):
        for method, (label, style) in curves.items():
            reach = budgets[:-1] if method == "theory" else budgets
            gaps = np.array([gaps_left(problem, 0.9, policies(problem, 0.9, n, method)) for n in reach]).clip(min=floor)
            panel.plot(reach, gaps.mean(axis=1), style, label=label, markersize=4)
            panel.fill_between(reach, gaps.min(axis=1), gaps.max(axis=1), alpha=0.15)
        panel.axhline(0.05, color="grey", linewidth=0.8, label="95% closed")
        panel.set(title=problem, xscale="log", yscale="log", xlabel="Samples")
    panels[0].set_ylabel("Share of the gap left")
    canvas.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    canvas.savefig(FIGURE, dpi=120)


def cpu_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return float(np.median([once() for _ in range(repeats)]))


def value_iteration(mdp: MDP) -> None:
    values = np.zeros(mdp.n_states)
    while abs(change := mdp.residuals(values).max(axis=1)).max() > 1e-6:
        values += change


def speed() -> None:
    print_header("MDP", "`solve`, samples/s", '`method="theory"`, samples/s', "`solve_exact`", "Value iteration")
    mdps = {"FrozenLake 4×4": toy_text("FrozenLake-v1", 0.9, 0), "Random 100×5": random_mdp(100, 5, 100, 0.9, 0)}
    mdps |= {f"Sparse {n_states:,}×5": random_mdp(n_states, 5, 3, 0.9, 0) for n_states in (100, 10_000, 200_000)}
    for name, mdp in mdps.items():
        times = [cpu_seconds(partial(solve, mdp, BUDGET, 0, method=m, progress_bar=False)) for m in ("penalised", "theory")]
        try:
            exact = f"{cpu_seconds(partial(solve_exact, mdp, time_limit=30), repeats=1):.2g} s"
        except TimeoutError:
            exact = "over 30 s"
        rates = [f"{BUDGET / seconds / 1e6:.1f} million" for seconds in times]
        print_row(name, *rates, exact, f"{cpu_seconds(partial(value_iteration, mdp)):.2g} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (quality, terms, figure, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in [parts[name] for name in parser.parse_args().parts]:
        part()
