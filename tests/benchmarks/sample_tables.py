"""Print the tables of docs/results.md, and write its data and figure: ``python tests/benchmarks/sample_tables.py OUT``."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from markdown_tables import print_header, print_row
from matplotlib.figure import Figure
from sample_runs import A2C_SHAPE, ABLATIONS, CAPS, FINITE, HELD_OUT, PEERS, THRESHOLDS
from scipy.stats import gmean

from sb3_primaldual.experiments import load_runs
from sb3_primaldual.experiments.formats import intervals, number, write_csv
from sb3_primaldual.experiments.statistics import estimate, median
from sb3_primaldual.experiments.tables import run_table

DOCS = Path(__file__).parents[2] / "docs"
OURS = "primaldual"
NAMES = {OURS: "PrimalDualAC"} | {peer: peer.upper() for peer in PEERS}
# Each cost, and what an unsolved run had spent of it.
SPENT = {"steps_to_threshold": "steps", "seconds_to_threshold": "cpu_seconds"}


def by_task(runs, tasks=THRESHOLDS):
    return [(env, dict(list(runs[runs["env"] == env].groupby("label")))) for env in tasks if env in set(runs["env"])]


def least_cost(arm, cost):
    """The median, or a lower bound on it if unsolved runs leave it open."""
    return arm[cost].clip(upper=arm[SPENT[cost]]).median() if np.isinf(arm[cost].median()) else arm[cost].median()


def cell(arm, cost, unit):
    if np.isinf(arm[cost].median()):
        return f"over {number(least_cost(arm, cost) / unit)}"
    found = pd.DataFrame([estimate(median, arm[cost] / unit).columns(cost)])
    return intervals(found, cost)[0]


def solved(arm):
    return f"{arm['solved'].sum()}/{len(arm)}"


def best_peer(env, arms, cost):
    """The lowest cost of a peer, and whether it is only a bound: no peer got there, or a capped one still might beat it."""
    peers = [peer for peer in PEERS if peer in arms]
    there = [peer for peer in peers if np.isfinite(arms[peer][cost].median())]
    best = min(
        [peer for peer in peers if not there or peer in there or (env, peer) in CAPS],
        key=lambda peer: least_cost(arms[peer], cost),
    )
    return least_cost(arms[best], cost), best not in there


def benchmark(runs):
    print_header("Task", "Threshold", "Solved", "Steps", "Best peer's", "Ratio", "CPU s", "Fastest peer's", "Ratio")
    ratios = []
    for env, arms in by_task(runs):
        cells = []
        for cost in SPENT:
            ours, (peer, bound) = arms[OURS][cost].median(), best_peer(env, arms, cost)
            ratios.append(peer / ours)
            cells += [number(ours), "over " * bound + number(peer), "at least " * bound + f"{peer / ours:.1f}×"]
        print_row(env, THRESHOLDS[env], solved(arms[OURS]), *cells)
    print_row("Geometric mean", "", "", "", "", f"{gmean(ratios[::2]):.1f}×", "", "", f"{gmean(ratios[1::2]):.1f}×")

    print_header("Task", "Algorithm", "Solved", "Thousands of steps", "CPU s")
    for env, arms in by_task(runs):
        for label in filter(arms.__contains__, NAMES):
            costs = (cell(arms[label], cost, unit) for cost, unit in zip(SPENT, (1000, 1), strict=True))
            print_row(env * (label == OURS), NAMES[label] + " (capped)" * ((env, label) in CAPS), solved(arms[label]), *costs)
    draw(runs)


def draw(runs):
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    panels, tasks = figure.subplots(1, 2, sharey=True), by_task(runs)
    for axes, (cost, spent), name in zip(panels, SPENT.items(), ("Environment steps", "CPU seconds"), strict=True):
        for row, (_, arms) in enumerate(tasks):
            axes.axhspan(row - 0.5, row + 0.5, color="0.95" if row % 2 else "white")
            for index, label in enumerate(NAMES):
                if (arm := arms.get(label)) is not None:
                    y, colour, done = row + 0.2 * (index - 1.5), f"C{index}", arm["solved"]
                    axes.plot(arm[cost][done], [y] * done.sum(), "o", color=colour, alpha=0.6, ms=5, label=NAMES[label])
                    axes.plot(arm[spent][~done], [y] * (~done).sum(), ">", color=colour, mfc="none", ms=6)
                    axes.plot(arm[cost].median(), y, "k|", ms=8)
        axes.set(xscale="log", xlabel=f"{name} to the threshold (fewer is better)", ylim=(len(tasks) - 0.5, -0.5))
        axes.set_yticks(range(len(tasks)), [env for env, _ in tasks])
        axes.grid(axis="x", alpha=0.4)
    panels[0].plot([], [], ">", color="k", mfc="none", label="stopped unsolved")
    panels[0].plot([], [], "k|", label="median")
    handles = dict(zip(*panels[0].get_legend_handles_labels()[::-1], strict=True))
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.savefig(DOCS / "figures" / "benchmark.png", dpi=120)


def hopper_over_q(runs):
    final_returns(runs, THRESHOLDS, ["over Q"])


def long(runs):
    print_header("Task", "Threshold", "Seeds", "Return at five times the steps", "Steps in all", "Final return", "Worst")
    for env, arms in by_task(runs):
        arm = arms[OURS]
        later, final = arm["return_at_five_times"].median(), arm["final_return"]
        print_row(env, THRESHOLDS[env], len(arm), *map(number, (later, arm["steps"].max(), final.median(), final.min())))


def ablation(runs):
    tasks = by_task(runs)
    print_header("Arm", *(env for env, _ in tasks))
    for label in dict.fromkeys([*(arm.label for arm in ABLATIONS), *runs["label"]]):
        found = [arms.get(label) for _, arms in tasks]
        cells = ("" if arm is None else f"{cell(arm, 'steps_to_threshold', 1000)}, {solved(arm)}" for arm in found)
        print_row(label, *cells)


def final_returns(runs, tasks, labels):
    print_header("Task", "First episodes", *labels)
    for env, arms in by_task(runs, tasks):
        returns = ("; ".join(map(number, arms[label]["final_return"].sort_values())) for label in labels if label in arms)
        print_row(env, number(arms[labels[0]]["first_return"].median()), *returns)


def loss(runs):
    final_returns(runs, THRESHOLDS, [arm.label for arm in A2C_SHAPE])


def finite(runs):
    print_header("Task", "Threshold", "Solved", "Steps of each seed")
    for env, arms in by_task(runs, FINITE):
        print_row(
            env, FINITE[env][0], solved(arms[OURS]), "; ".join(map(number, arms[OURS]["steps_to_threshold"].sort_values()))
        )


def held_out(runs):
    final_returns(runs, HELD_OUT, [OURS, "ppo"])


def read(folder):
    runs = load_runs(folder)
    table = run_table(runs)
    if folder.name == "long":
        horizon = 5 * table.groupby("env")["steps_to_threshold"].median()
        table["return_at_five_times"] = [
            run.episodes["return"][run.episodes["steps"] <= horizon[run.env]].tail(run.window).mean() for run in runs
        ]
    return table.assign(part=folder.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    tables = {
        show: read(out / show.__name__)
        for show in (benchmark, hopper_over_q, long, ablation, loss, finite, held_out)
        if (out / show.__name__).exists()
    }
    write_csv(pd.concat(tables.values()).drop(columns="largest_value").round(3), DOCS / "data" / "benchmark_runs.csv")
    for show, table in tables.items():
        show(table)
