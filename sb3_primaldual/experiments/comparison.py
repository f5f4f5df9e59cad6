"""Compare algorithms on tasks, over seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

lazy import pandas as pd

from sb3_primaldual.experiments.goal import DEFAULT_WINDOW
from sb3_primaldual.experiments.plan import Arm, check_thresholds, check_whole_numbers, plan
from sb3_primaldual.zoo import ALGO
lazy from sb3_primaldual.experiments.pool import run_jobs
lazy from sb3_primaldual.experiments.report import write_report
lazy from sb3_primaldual.experiments.store import Run, load_runs
lazy from sb3_primaldual.experiments.tables import group_runs

DEFAULT_ALGOS = (ALGO, "a2c")


def compare(
    envs: str | Sequence[str],
    algos: Sequence[str | Arm] = DEFAULT_ALGOS,
    *,
    out: str | Path = "results",
    seeds: int = 5,
    first_seed: int = 0,
    steps: int | None = None,
    episodes: int | None = None,
    thresholds: Mapping[str, float] | None = None,
    window: int = DEFAULT_WINDOW,
    stop_at_threshold: bool = False,
    eval_freq: int | None = None,
    gym_packages: Sequence[str] = (),
    jobs: int | None = None,
    cluster: str | None = None,
) -> pd.DataFrame:
    """Train what ``out`` does not hold yet, write the report there, and return the table of ``summary.csv``.

    :param envs: Environment ids.
    :param algos: Zoo algorithms, or :class:`Arm` for a labelled variant. The first is set against each of the others.
    :param seeds: How many, counting from ``first_seed``.
    :param steps: The budget of a run. By default, that of each algorithm's own entry.
    :param episodes: A budget in episodes. With ``steps`` as well, whichever comes first.
    :param thresholds: The return that solves each task, by id. By default, the environment's own.
    :param window: How many episodes must average the threshold.
    :param stop_at_threshold: End each run once it is solved.
    :param eval_freq: Also run the Zoo's evaluation this often, off the clock.
    :param gym_packages: Modules to import, which register environments.
    :param jobs: Runs at a time. By default, one for each physical core.
    :param cluster: The address of a Dask scheduler to run on.
    """
    planned = plan(
        [envs] if isinstance(envs, str) else envs,
        [Arm(algo, algo) if isinstance(algo, str) else algo for algo in algos],
        seeds=seeds,
        first_seed=first_seed,
        steps=steps,
        episodes=episodes,
        thresholds=thresholds,
        window=window,
        stop_at_threshold=stop_at_threshold,
        eval_freq=eval_freq,
        gym_packages=gym_packages,
    )
    return write_report(run_jobs(planned, Path(out), jobs, cluster), Path(out))


def summarise(
    runs: str | Path | Sequence[Run],
    out: str | Path,
    *,
    thresholds: Mapping[str, float] | None = None,
    window: int | None = None,
    first: str = ALGO,
) -> pd.DataFrame:
    """Write the report of existing runs into ``out``, training nothing, and return the table of ``summary.csv``.

    :param runs: An output folder, for everything in it, or a selection from :func:`load_runs`.
    :param thresholds: In place of those that the runs were started with.
    :param window: Likewise.
    :param first: The label to list first and set against each of the others.
    """
    runs = load_runs(runs) if isinstance(runs, str | Path) else runs
    if not runs:
        raise ValueError("There are no runs to summarise.")
    check_whole_numbers(1, window=window)
    thresholds = check_thresholds(thresholds, [run.env for run in runs])
    judged = [replace(run, threshold=thresholds.get(run.env, run.threshold), window=window or run.window) for run in runs]
    _check_goals(judged)
    return write_report(_keep_settings_apart(sorted(judged, key=lambda run: run.label != first)), Path(out))


def _check_goals(runs: Sequence[Run]) -> None:
    if len(windows := {run.window for run in runs}) > 1:
        raise ValueError(f"The runs were started with the windows {sorted(windows)}. Choose one with window=.")
    for env, arms in group_runs(runs).items():
        if len(thresholds := {run.threshold for arm in arms.values() for run in arm}) > 1:
            raise ValueError(f"The runs on {env} were started with the thresholds {thresholds}. Choose one with thresholds=.")
    for run in runs:
        goal = run.settings["stop_goal"]
        if goal and (run.window != goal["window"] or run.threshold > goal["threshold"]):
            raise ValueError(f"{run.folder} was stopped at {goal}, so it cannot show a higher threshold or another window.")


def _keep_settings_apart(runs: Sequence[Run]) -> list[Run]:
    """Where one label ran with several settings on a task, add each one's fingerprint to it."""
    fingerprints = defaultdict(set)
    for run in runs:
        fingerprints[run.env, run.label].add(run.fingerprint)
    return [
        replace(run, label=f"{run.label} ({run.fingerprint})") if len(fingerprints[run.env, run.label]) > 1 else run
        for run in runs
    ]
