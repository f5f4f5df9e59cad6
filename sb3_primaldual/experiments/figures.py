"""The figures. They use no pyplot, so they need no display and leave the caller's figures alone."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sb3_primaldual.experiments.formats import number, trial_table
from sb3_primaldual.experiments.store import Run
from sb3_primaldual.experiments.tables import group_runs

CURVE_POINTS = 300
X_AXES = {"steps": "Environment steps", "cpu_seconds": "CPU seconds of training"}
THRESHOLD_STYLE: dict[str, Any] = {"color": "0.3", "linestyle": ":", "linewidth": 1}


def curve_quartiles(runs: Sequence[Run], axis: str) -> tuple[np.ndarray, np.ndarray]:
    """Points on ``axis``, and the three quartiles there of the runs' moving averages. An ended run keeps its last value."""
    x = np.geomspace(max(run.episodes[axis].iloc[0] for run in runs), max(getattr(run, axis) for run in runs), CURVE_POINTS)
    curves = []
    for run in runs:
        averages = run.episodes["return"].rolling(run.window, min_periods=1).mean().to_numpy()
        curves.append(averages[np.searchsorted(run.episodes[axis], x, side="right") - 1])
    return x, np.quantile(curves, [0.25, 0.5, 0.75], axis=0)


def draw_curves(runs: Sequence[Run], path: Path) -> None:
    """A row for each task: return against steps and against CPU seconds."""
    tasks = group_runs(runs)
    styles = _styles(run.label for run in runs)
    figure = Figure(figsize=(10, 0.6 + 3 * len(tasks)), layout="constrained")
    for row, (env, arms) in zip(figure.subplots(len(tasks), 2, sharey="row", squeeze=False), tasks.items(), strict=True):
        first_run = next(iter(arms.values()))[0]
        row[0].set_ylabel(f"Return, mean of {first_run.window} episodes")
        for axes, (axis, axis_name) in zip(row, X_AXES.items(), strict=True):
            for label, arm in arms.items():
                if with_episodes := [run for run in arm if len(run.episodes)]:
                    x, (low, middle, high) = curve_quartiles(with_episodes, axis)
                    _draw_band(axes, x, low, middle, high, styles[label])
            if first_run.threshold is not None:
                axes.axhline(first_run.threshold, **THRESHOLD_STYLE)
            axes.set_title(env, parse_math=False)
            axes.set(xlabel=axis_name, xscale="log" if axes.collections else "linear")
    _save(figure, styles, path)


def draw_trials(returns: pd.DataFrame, threshold: float, path: str | Path) -> None:
    """The paper's figure: each arm's return per episode, mean ± 0.5σ over trials.

    :param returns: As in ``returns.csv``: label, seed and a column for each episode.
    """
    trials = trial_table(returns)
    styles = _styles(trials.index)
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    # A trial that diverged keeps its last return. Leaving it out would flatter its arm.
    for label, episodes in trials.ffill(axis="columns").groupby("label", sort=False):
        mean, half_deviation = episodes.mean(), episodes.std() / 2
        _draw_band(axes, episodes.columns, mean - half_deviation, mean, mean + half_deviation, styles[label])
    axes.axhline(threshold, **THRESHOLD_STYLE)
    axes.set(xlabel="Episode", ylabel="Cumulative reward, mean ± 0.5σ over trials")
    _save(figure, styles, path)


def draw_rate_grid(cells: pd.DataFrame, path: Path) -> None:
    """A heat map for each method of the median episodes to the threshold. Grey where the median run is unsolved."""
    methods = cells.groupby("method", sort=False)
    costs = cells["episodes_to_threshold"].replace(np.inf, np.nan)
    figure = Figure(figsize=(4.5 * len(methods), 4), layout="constrained")
    for axes, (method, rows) in zip(figure.subplots(1, len(methods), squeeze=False)[0], methods, strict=True):
        grid = rows.pivot(index="value_learning_rate", columns="learning_rate")
        episodes = grid["episodes_to_threshold"]
        colours = mpl.colormaps["summer"].with_extremes(bad="0.85")
        axes.imshow(episodes, cmap=colours, vmin=costs.min(), vmax=costs.max(), origin="lower", aspect="auto")
        for (y, x), cost in np.ndenumerate(episodes):
            solved = f"{grid['solved'].iat[y, x]} of {grid['runs'].iat[y, x]} solved"
            axes.text(x, y, f"{number(cost)}\n{solved}" if np.isfinite(cost) else solved, ha="center", va="center")
        axes.set_xticks(range(len(episodes.columns)), [f"{rate:g}" for rate in episodes.columns])
        axes.set_yticks(range(len(episodes.index)), [f"{rate:g}" for rate in episodes.index])
        axes.set(title=method, xlabel="Policy learning rate", ylabel="Value learning rate")
    figure.suptitle("Median episodes to solve (greener is fewer)")
    figure.savefig(path, dpi=150)


def _styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    dashes = ["-", "--", "-."]
    return {label: {"color": f"C{i % 10}", "linestyle": dashes[i // 10 % 3]} for i, label in enumerate(dict.fromkeys(labels))}


def _draw_band(axes: Axes, x: Any, low: Any, middle: Any, high: Any, style: dict[str, Any]) -> None:
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.plot(x, middle, **style)
    axes.grid(True, alpha=0.3)


def _save(figure: Figure, styles: dict[str, dict[str, Any]], path: str | Path) -> None:
    lines = [Line2D([], [], **style) for style in styles.values()]
    legend = figure.legend(lines, [""] * len(lines), loc="outside upper center", ncols=min(len(lines), 4), frameon=False)
    # Given to legend(), a label could be hidden for its leading underscore, or parsed as mathematics.
    for text, label in zip(legend.get_texts(), styles, strict=True):
        text.set(text=label, parse_math=False)
    figure.savefig(path, dpi=150)
