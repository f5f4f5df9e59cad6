"""Print the tables of docs/returns.md, and draw its figure: ``python tests/benchmarks/return_tables.py [--times]``.

It reads the CSV files in docs/data. ``--times`` first measures each algorithm's time a step again, in a few minutes.
"""

import argparse
from pathlib import Path

import pandas as pd
from markdown_tables import print_header, print_row
from matplotlib.figure import Figure
from return_runs import TASKS
from scipy.stats import gmean
lazy import sbx
lazy import speed
lazy from sb3_contrib import CrossQ
lazy from stable_baselines3 import PPO, SAC

from sb3_primaldual import PrimalDualAC

DOCS = Path(__file__).parents[2] / "docs"
TIMES = DOCS / "data" / "step_times.csv"
# Each curve's name, and whose time a step it is charged.
CURVES = {
    "defaults": ("PrimalDualAC", "PrimalDualAC"),
    "V": ('PrimalDualAC, critic="v"', 'PrimalDualAC, critic="v"'),
    "PPO": ("SB3 PPO", "SB3 PPO"),
    "published SAC": ("SAC, published", "SB3 SAC"),
    "published CrossQ": ("CrossQ, published", "sb3-contrib CrossQ"),
    "published FlashSAC": ("FlashSAC, published", None),
    "SAC": ("SB3 SAC", None),
}


def measure_times():
    contestants = {
        "PrimalDualAC": (PrimalDualAC, {}, 2048),
        'PrimalDualAC, critic="v"': (PrimalDualAC, {"critic": "v"}, 2048),
        "SB3 PPO": (PPO, {}, 2048),
        "SB3 SAC": (SAC, {}, 200),
        "SBX SAC": (sbx.SAC, {}, 200),
        "sb3-contrib CrossQ": (CrossQ, {}, 20),
    }
    works = [
        speed.learning(algorithm("MlpPolicy", speed.gym.make("Walker2d-v4"), seed=0, **settings).learn(110), steps)
        for algorithm, settings, steps in contestants.values()
    ]
    pd.Series(speed.race(*works), pd.Index(contestants, name="agent"), name="microseconds").round().to_csv(TIMES)


def mean_returns():
    """By agent and steps: the mean return on each task, the fewest seeds of a task, and the score."""
    runs, published = (pd.read_csv(DOCS / "data" / name) for name in ("returns.csv", "published_returns.csv"))
    published = published.assign(agent="published " + published["agent"], steps=published["steps"].round(-3))
    own = runs.groupby(["agent", "env", "steps"], as_index=False).agg(
        **{"return": ("return", "mean"), "seeds": ("seed", "size")}
    )
    both = pd.concat([own, published])
    table = both.pivot(index=["agent", "steps"], columns="env", values="return")[list(TASKS)]
    shares = table / table.loc["published SAC", 1_000_000]
    return table.assign(seeds=both.groupby(["agent", "steps"])["seeds"].min(), score=gmean(shares.clip(lower=0.01), axis=1))


def print_tables(table, times):
    print_header("Steps", "Algorithm", "Seeds", *(task.removesuffix("-v4") for task in TASKS), "Score")
    for steps in (100_000, 300_000, 1_000_000):
        for agent, (name, _) in CURVES.items():
            if (agent, steps) in table.index:
                *returns, seeds, score = table.loc[agent, steps]
                cells = ("" if pd.isna(each) else f"{each:,.0f}" for each in returns)
                print_row(f"{steps:,}", name, int(seeds), *cells, "" if pd.isna(score) else f"{score:.2f}")
    print_header("Algorithm", "ms a step", "As a multiple of ours")
    for name, time in times.items():
        print_row(name, f"{time / 1000:.2f}", f"{time / times['PrimalDualAC']:.1f}×")


def draw(table, times):
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for index, (agent, (name, charged)) in enumerate(CURVES.items()):
        if len(score := table["score"].dropna().get(agent, ())):
            style = {"color": f"C{index}", "marker": "o", "ms": 4, "ls": "--" if "published" in agent else "-"}
            by_steps.plot(score, label=name, lw=2.5 if index == 0 else 1.2, **style)
            if charged:
                by_time.plot(score.index * times[charged] / 6e7, score, lw=2.5 if index == 0 else 1.2, **style)
    by_steps.set(xscale="log", xlabel="Environment steps", ylabel="Score (SAC at a million steps is 1)", ylim=(0, None))
    by_time.set(xscale="log", xlabel="CPU minutes, at the time of a step on Walker2d")
    for axes in (by_steps, by_time):
        axes.grid(alpha=0.4)
        axes.xaxis.set_major_formatter("{x:,.0f}")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "figures" / "returns.png", dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", action="store_true")
    if parser.parse_args().times:
        measure_times()
    found = mean_returns(), pd.read_csv(TIMES, index_col="agent")["microseconds"]
    print_tables(*found)
    draw(*found)
