"""Write ``summary.csv``, ``runs.csv``, ``curves.png`` and ``report.md``."""

import os
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import yaml

from sb3_primaldual.experiments.figures import draw_curves
from sb3_primaldual.experiments.formats import intervals, markdown_table, markdown_text, number, ranges, write_csv
from sb3_primaldual.experiments.statistics import CONFIDENCE, FEWEST_RUNS_FOR_AN_INTERVAL, RESAMPLES
from sb3_primaldual.experiments.store import Run
from sb3_primaldual.experiments.tables import aggregate_table, common_tasks, group_runs, run_table, summary_table
from sb3_primaldual.zoo import ALGO

HEADINGS = {
    "episodes_to_threshold": "Episodes to threshold",
    "steps_to_threshold": "Steps to threshold",
    "seconds_to_threshold": "CPU s to threshold",
    "final_return": "Final return",
    "cpu_seconds": "CPU s in all",
}
METHOD = f"""\
- A run is solved once its last {{window}} training episodes average the threshold. Returns are raw, and steps are summed
  over parallel envs. CPU seconds are those of `learn()` alone, on one thread, after a warm-up.
- Cells are medians over seeds, with {CONFIDENCE:.0%} percentile bootstrap intervals ({RESAMPLES:,} resamples). Fewer
  than {FEWEST_RUNS_FOR_AN_INTERVAL} seeds give none.
- An unsolved, diverged or crashed run counts as infinitely slow, so `inf` means that half the runs or more were unsolved.
- The final return is the mean of a run's last {{window}} episodes, wherever it stopped: see "Stops at" below."""
CURVES = """\
Median over seeds, with the interquartile band. The dotted line is the threshold. Until its window is full a run shows the
mean of its episodes so far, and after it has ended, its last value."""
SCORES = """\
Each run gets a score from 0 to 1 on its task. For steps and seconds it is the fastest run's cost over its own, and 0 if
unsolved. For the return, 1 is the best final return and 0 the worst first or final one. IQM is the mean of the middle
half of the scores. P is the probability that a run of the first arm beats a run of this one, with ties counted half.
Tasks weigh equally, and the intervals resample seeds within each task."""


def write_report(runs: Sequence[Run], out: Path, title: str = "Comparison", findings: Sequence[str] = ()) -> pd.DataFrame:
    """Write the four files and return the table of ``summary.csv``.

    :param findings: Markdown paragraphs to follow the main table.
    """
    per_run = run_table(runs)
    summary = summary_table(per_run)
    out.mkdir(parents=True, exist_ok=True)
    write_csv(summary, out / "summary.csv")
    write_csv(per_run, out / "runs.csv")
    draw_curves(runs, out / "curves.png")
    arms = [arm for task in group_runs(runs).values() for arm in task.values()]
    paragraphs = [
        f"# {title}",
        markdown_table(readable_summary(summary)),
        METHOD.format(window=runs[0].window),
        *findings,
        "## Learning curves",
        "![Return against steps and against CPU seconds](curves.png)",
        CURVES,
        *_across_tasks(per_run, stopped_early=any(run.settings["stop_goal"] for run in runs)),
        *_failures(per_run),
        "## Settings",
        markdown_table(pd.DataFrame(map(_overview, arms))),
        *(paragraph for arm in arms for paragraph in _details(arm, out)),
        "## Versions",
        markdown_table(_versions(runs)),
    ]
    (out / "report.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
    return summary


def readable_summary(summary: pd.DataFrame) -> pd.DataFrame:
    """The summary as text, as the report shows it and the commands print it."""
    solved = summary["solved"].astype(str) + "/" + summary["runs"].astype(str)
    table = pd.DataFrame({"Task": summary["env"], "Arm": summary["label"], "Threshold": summary["threshold"].map(number)})
    table["Solved"] = solved.where(summary["threshold"].notna(), "n/a")
    for column, heading in HEADINGS.items():
        table[heading] = intervals(summary, column)
    if summary["error"].any():
        table["Failures"] = [_failure_note(row) for _, row in summary.iterrows()]
    return table


def _failure_note(row: pd.Series) -> str:
    counts = ", ".join(f"{row[status]} {status}" for status in ("diverged", "crashed") if row[status])
    return f"{counts}: {' '.join(row['error'].split())[:120]}" if counts else ""


def _across_tasks(per_run: pd.DataFrame, stopped_early: bool) -> list[str]:
    aggregate = aggregate_table(per_run)
    if stopped_early:  # every solved run then ends at the threshold, and the rest is noise
        aggregate = aggregate[aggregate["measure"] != "final_return"]
    if aggregate.empty:
        return []
    table = pd.DataFrame({"Measure": aggregate["measure"].map(HEADINGS), "Arm": aggregate["label"]})
    table["IQM of scores"] = intervals(aggregate, "iqm")
    table[f"P({aggregate['label'].iloc[0]} is better)"] = intervals(aggregate, "improvement")
    tasks = f"Over the tasks that every arm ran: {markdown_text(', '.join(common_tasks(per_run)))}."
    return ["## Across tasks", tasks, markdown_table(table), SCORES]


def _failures(per_run: pd.DataFrame) -> list[str]:
    failed = per_run.loc[per_run["status"] != "finished", ["env", "label", "seed", "status", "steps", "error"]]
    failed.columns = ["Task", "Arm", "Seed", "Status", "At step", "Error"]
    return ["## Failures", markdown_table(failed), "Each run's `run.json` has the traceback."] if len(failed) else []


def _overview(arm: Sequence[Run]) -> dict[str, str]:
    run, settings = arm[0], arm[0].settings
    source = f"{run.conf_file}: {run.entry}"
    if run.entry == "default" and settings["algo"] != ALGO:
        source += " (no tuned entry for this task)"
    elif run.entry not in (run.env, "default", "atari"):
        source += " (another version of this task)"
    limits = [
        settings["stop_goal"] and "the threshold",
        settings["episodes"] and f"{settings['episodes']:,} episodes",
        f"{settings['hyperparams']['n_timesteps']:,} steps",
    ]
    return {
        "Task": run.env,
        "Arm": run.label,
        "Algorithm": settings["algo"],
        "Entry": source,
        "Stops at": " or ".join(filter(None, limits)),
        "Seeds": ranges([each.seed for each in arm]),
    }


def _details(arm: Sequence[Run], out: Path) -> list[str]:
    run, settings = arm[0], arm[0].settings
    # The first release stored the rule behind an unset default, and not the number that it gave.
    defaults = {name: None if "<lambda>" in str(rule) else rule for name, rule in settings.get("defaults", {}).items()}
    values = defaults | settings["hyperparams"] | run.derived
    enjoy = ["python", "-m", "rl_zoo3.enjoy", "--algo", settings["algo"], "--env", run.env]
    enjoy += ["--gym-packages", *run.gym_packages] if run.gym_packages else []
    enjoy += ["-f", os.path.relpath(run.log_folder, out), "--exp-id", str(run.seed + 1)]
    block = (
        f"# From the folder of this report: {shlex.join(enjoy)}\n{yaml.safe_dump(values, default_flow_style=True, width=110)}"
    )
    # Indented, not fenced: nothing in the text can close it.
    return [f"On {markdown_text(run.env)}, {markdown_text(run.label)}:", textwrap.indent(block.strip(), "    ")]


def _versions(runs: Sequence[Run]) -> pd.DataFrame:
    versions = pd.DataFrame([run.versions for run in runs])
    rows = [(name, ", ".join(found.dropna().unique())) for name, found in versions.items()]
    return pd.DataFrame(rows, columns=["Component", "Version"])
