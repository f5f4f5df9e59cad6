"""Cho and Wang's CartPole experiment, and the arms that test its claims."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

lazy import numpy as np
lazy import pandas as pd

from sb3_primaldual.experiments.plan import Arm, Job, check_whole_numbers, plan
from sb3_primaldual.zoo import HYPERPARAMS_FOLDER
lazy from sb3_primaldual import presets
lazy from sb3_primaldual.experiments.figures import draw_rate_grid, draw_trials
lazy from sb3_primaldual.experiments.formats import intervals, markdown_table, number, write_csv
lazy from sb3_primaldual.experiments.pool import run_jobs
lazy from sb3_primaldual.experiments.report import write_report
lazy from sb3_primaldual.experiments.statistics import estimate, median_difference
lazy from sb3_primaldual.experiments.store import Run
lazy from sb3_primaldual.experiments.tables import run_table

ENV = "CartPole-v0"
THRESHOLD = 195
WINDOW = 100

PRIMAL_DUAL = Arm("primal-dual", conf_file=HYPERPARAMS_FOLDER / "paper.yml")
TD = Arm("TD actor-critic", conf_file=HYPERPARAMS_FOLDER / "td_actor_critic.yml")
MAIN_ARMS = (PRIMAL_DUAL, TD)
# Each with the most trials that it gets.
EXTRA_ARMS = {
    "no-penalty": (replace(PRIMAL_DUAL, label="no penalty", hyperparams={"penalty_coef": 0}), 20),
    "literal": (replace(PRIMAL_DUAL, label="literal", hyperparams={"next_value_grad": 1, "discount_occupancy": False}), 20),
    "a2c": (Arm("A2C at the paper's shape", "a2c", HYPERPARAMS_FOLDER / "a2c_paper.py"), 5),
    "defaults": (Arm("our defaults"), 100),
}
EXTRAS = (*EXTRA_ARMS, "rates")

POLICY_RATE_FACTORS = (1, 3, 10)
VALUE_RATE_FACTORS = (0.3, 1, 3)
GRID_TRIALS = 3
BEST_RATES_TRIALS = 10
# The best cell is the luckiest too, so it is chosen on seeds that are not reported.
GRID_SEED_OFFSET = 100_000


def reproduce(
    out: str | Path = "results",
    *,
    trials: int = 100,
    also: Sequence[str] = (),
    episodes: int = 500,
    first_seed: int = 0,
    policy_rates: Sequence[float] | None = None,
    value_rates: Sequence[float] | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
) -> pd.DataFrame:
    """Run the primal-dual method and TD actor-critic, draw the paper's figure, and return the table of ``summary.csv``.

    :param trials: Trials of each main arm, and the most of any other.
    :param also: More arms, out of ``EXTRAS``. Their trials stop once solved.
    :param episodes: The most episodes in a trial.
    :param policy_rates: The columns of the ``rates`` grid. By default the paper's rate times ``POLICY_RATE_FACTORS``.
    :param value_rates: Its rows, likewise.
    """
    if unknown := set(also) - set(EXTRAS):
        raise ValueError(f"Unknown arms {sorted(unknown)}. Choose from {', '.join(EXTRAS)}.")
    if (policy_rates or value_rates) and "rates" not in also:
        raise ValueError("--policy-rates and --value-rates set the grid of --also rates, which was not asked for.")
    check_whole_numbers(1, trials=trials)
    out = Path(out)
    run = partial(run_jobs, out=out, n_jobs=jobs, cluster=cluster)

    def plan_trials(arms: Sequence[Arm], most: int, stop: bool = True, seed_offset: int = 0) -> list[Job]:
        return plan(
            [ENV],
            arms,
            seeds=min(trials, most),
            first_seed=first_seed + seed_offset,
            episodes=episodes,
            thresholds={ENV: THRESHOLD},
            window=WINDOW,
            stop_at_threshold=stop,
            measure_values=True,
        )

    planned = plan_trials(MAIN_ARMS, trials, stop=False)
    for name, (arm, most) in EXTRA_ARMS.items():
        planned += plan_trials([arm], most) if name in also else []
    runs = run(planned)
    pairs = [(PRIMAL_DUAL.label, TD.label)]
    grid_findings = []
    if "rates" in also:
        grid = _rate_grid(policy_rates, value_rates)
        grid_runs = run(plan_trials(list(grid["arm"]), GRID_TRIALS, seed_offset=GRID_SEED_OFFSET))
        cells = grid.merge(write_report(grid_runs, out / "rates", "Learning rates"), on="label")
        draw_rate_grid(cells, out / "rates.png")
        best = best_cells(cells)
        runs += run(plan_trials(list(best["arm"]), BEST_RATES_TRIALS))
        # The grid's crashes belong in the table and the exit status; its other runs have a report of their own.
        runs += [replace(each, label=f"grid: {each.label}") for each in grid_runs if each.status == "crashed"]
        pairs.append(tuple(best["label"]))
        grid_findings = [
            "## Learning rates",
            "![Episodes to solve at each pair of rates](rates.png)",
            "The best cell of each method is in the tables above, rerun on fresh seeds. See `rates/report.md` for the grid.",
        ]

    returns = trial_returns(runs)
    write_csv(returns, out / "returns.csv")
    draw_trials(returns[returns["label"].isin(pairs[0])], THRESHOLD, out / "reproduction.png")
    per_run = run_table(runs)
    findings = [
        "## The paper's figure",
        "![Cumulative reward per episode](reproduction.png)",
        "## Differences",
        "The first arm's median cost of solving less the second's, so a negative number favours the first.",
        markdown_table(_differences(per_run, pairs)),
        "## Range and size of V",
        "Largest |V| is that of the final network over the last 1,000 states visited. No true value exceeds 1 / (1 − γ).",
        markdown_table(_ranges(per_run)),
        *grid_findings,
    ]
    return write_report(runs, out, "Reproduction of Cho and Wang's CartPole experiment", findings)


def trial_returns(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each trial and a column for each episode, counted from 1. A cell is empty once the trial has stopped."""
    rows = [{"label": run.label, "seed": run.seed} | dict(enumerate(run.episodes["return"], start=1)) for run in runs]
    return pd.DataFrame(rows)


def best_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Each method's cell with the fewest episodes. Ties go to more trials solved, then to the higher return."""
    ranked = cells.sort_values(["episodes_to_threshold", "solved", "final_return"], ascending=[True, False, False])
    return ranked.drop_duplicates("method").sort_index()


def _rate_grid(policy_rates: Sequence[float] | None, value_rates: Sequence[float] | None) -> pd.DataFrame:
    policy_rates = policy_rates or [presets.PAPER["learning_rate"] * factor for factor in POLICY_RATE_FACTORS]
    value_rates = value_rates or [presets.PAPER["value_learning_rate"] * factor for factor in VALUE_RATE_FACTORS]
    rows = []
    for method, policy_rate, value_rate in product(MAIN_ARMS, policy_rates, value_rates):
        rates = {"learning_rate": policy_rate, "value_learning_rate": value_rate}
        arm = replace(method, label=f"{method.label}, policy {policy_rate:g}, value {value_rate:g}", hyperparams=rates)
        rows.append({"method": method.label, "label": arm.label, "arm": arm, **rates})
    return pd.DataFrame(rows)


def _differences(per_run: pd.DataFrame, pairs: Sequence[tuple[str, str]]) -> pd.DataFrame:
    arms = per_run.groupby("label")
    table = pd.DataFrame(pairs, columns=["First", "Second"])
    for heading, cost in {"Episodes": "episodes_to_threshold", "Steps": "steps_to_threshold"}.items():
        estimates = [estimate(median_difference, *(arms.get_group(label)[cost] for label in pair)) for pair in pairs]
        table[heading] = intervals(pd.DataFrame([each.columns(cost) for each in estimates]), cost)
    return table


def _ranges(per_run: pd.DataFrame) -> pd.DataFrame:
    arms = per_run.replace({"episodes_to_threshold": {np.inf: np.nan}}).groupby("label", sort=False)
    columns = {
        "Fewest episodes to solve": arms["episodes_to_threshold"].min(),
        "Most, among the solved": arms["episodes_to_threshold"].max(),
        "Largest |V|, median trial": arms["largest_value"].median(),
        "Largest |V|, any trial": arms["largest_value"].max(),
    }
    return pd.DataFrame(columns).map(number).reset_index(names="Arm")
