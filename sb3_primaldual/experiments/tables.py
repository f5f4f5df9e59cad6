"""From runs to numbers: a row for each run, for each arm on each task, and for each arm across tasks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from sb3_primaldual.experiments.goal import Goal
from sb3_primaldual.experiments.statistics import estimate, interquartile_mean, median, probability_of_improvement, share
from sb3_primaldual.experiments.store import Run

COSTS = ("episodes_to_threshold", "steps_to_threshold", "seconds_to_threshold")
SCORED = ("steps_to_threshold", "seconds_to_threshold", "final_return")


def group_runs(runs: Sequence[Run]) -> dict[str, dict[str, list[Run]]]:
    """Runs by task and then by label, in order of appearance."""
    tasks: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        tasks[run.env][run.label].append(run)
    return tasks


def run_table(runs: Sequence[Run]) -> pd.DataFrame:
    """One row for each run. Its costs are infinite if it never solved the task, and NaN if the task has no threshold."""
    return pd.DataFrame(_run_row(run) for arms in group_runs(runs).values() for arm in arms.values() for run in arm)


def summary_table(per_run: pd.DataFrame) -> pd.DataFrame:
    """One row for each arm on each task: counts, and medians with their intervals."""
    rows = []
    for (env, label), runs in per_run.groupby(["env", "label"], sort=False):
        first = runs.iloc[0]
        row = {"env": env, "label": label, "algo": first["algo"], "threshold": first["threshold"], "runs": len(runs)}
        row["solved"] = runs["solved"].sum()
        row |= {status: (runs["status"] == status).sum() for status in ("diverged", "crashed")}
        row |= share(runs["solved"][runs["threshold"].notna()]).columns("share_solved")
        for column in (*COSTS, "final_return", "cpu_seconds"):
            row |= estimate(median, runs[column].dropna()).columns(column)
        rows.append(row | {"error": "; ".join(filter(None, runs["error"].unique()))})
    return pd.DataFrame(rows)


def common_tasks(per_run: pd.DataFrame) -> list[str]:
    """The tasks on which every arm has runs."""
    arms_per_task = per_run.groupby("env", sort=False)["label"].nunique()
    return list(arms_per_task.index[arms_per_task == per_run["label"].nunique()])


def aggregate_table(per_run: pd.DataFrame) -> pd.DataFrame:
    """For each measure and arm: the interquartile mean of its scores, and the chance that the first arm beats it."""
    per_run = per_run[per_run["env"].isin(common_tasks(per_run))]
    labels = per_run["label"].unique()
    rows = []
    for measure in SCORED:
        scores: dict[str, list[pd.Series]] = defaultdict(list)
        for _, task in per_run.groupby("env", sort=False):
            if task[measure].notna().any():
                for label, arm_scores in _scores(task, measure).groupby(task["label"]):
                    scores[label].append(arm_scores)
        for label in labels if scores else ():
            row = {"measure": measure, "label": label} | estimate(interquartile_mean, *scores[label]).columns("iqm")
            if label != labels[0]:
                pairs = [sample for pair in zip(scores[labels[0]], scores[label], strict=True) for sample in pair]
                row |= estimate(probability_of_improvement, *pairs).columns("improvement")
            rows.append(row)
    estimates = [f"{name}{end}" for name in ("iqm", "improvement") for end in ("", "_low", "_high")]
    return pd.DataFrame(rows, columns=["measure", "label", *estimates])


def _scores(task: pd.DataFrame, measure: str) -> pd.Series:
    """Put one task's runs on a scale from 0 to 1, the best run's score, so that tasks can be pooled."""
    values = task[measure]
    if measure in COSTS:
        return (values.min() / values).fillna(0.0)
    worst = min(task["first_return"].min(), values.min())
    return ((values - worst) / (values.max() - worst)).fillna(0.0)


def _run_row(run: Run) -> dict[str, Any]:
    returns = run.episodes["return"]
    costs = [math.nan if run.threshold is None else math.inf] * len(COSTS)
    if run.threshold is not None and run.status == "finished":
        if count := Goal(run.threshold, run.window).episodes_to_reach(returns.to_numpy()):
            costs = [count, *run.episodes[["steps", "cpu_seconds"]].iloc[count - 1]]
    return {
        "env": run.env,
        "label": run.label,
        "algo": run.settings["algo"],
        "seed": run.seed,
        "status": run.status,
        "threshold": math.nan if run.threshold is None else run.threshold,
        "solved": math.isfinite(costs[0]),
        **dict(zip(COSTS, costs, strict=True)),
        "first_return": returns.head(run.window).mean(),
        "final_return": returns.tail(run.window).mean(),
        "episodes": len(returns),
        "steps": run.steps,
        "cpu_seconds": run.cpu_seconds,
        "largest_value": math.nan if run.largest_value is None else run.largest_value,
        "error": run.error,
    }
