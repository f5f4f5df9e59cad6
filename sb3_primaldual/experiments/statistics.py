"""Statistics over runs, and their bootstrap intervals. Each reduces the last axis, so that it can be resampled in bulk.

An unsolved run has taken infinitely many steps: it counts, and it is worse than any solved run.
"""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 2000
# No resample leaves the range of the runs, and that of 4 runs misses the true median one time in 8.
FEWEST_RUNS_FOR_AN_INTERVAL = 5


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def median(runs: np.ndarray) -> np.ndarray:
    return np.median(runs, axis=-1)


def median_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """NaN where both medians are infinite."""
    return median(first) - median(second)


def interquartile_mean(*tasks: np.ndarray) -> np.ndarray:
    """The mean of the middle half of all scores. Every task weighs the same, however many runs it has."""
    scores = np.concatenate(tasks, axis=-1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / (task.shape[-1] * len(tasks))) for task in tasks])
    order = np.argsort(scores, axis=-1)
    weight_up_to = np.clip(np.cumsum(weights[order], axis=-1), 0.25, 0.75)
    weight_in_middle = np.diff(weight_up_to, axis=-1, prepend=0.25)
    return 2 * np.sum(weight_in_middle * np.take_along_axis(scores, order, axis=-1), axis=-1)


def probability_of_improvement(*samples: np.ndarray) -> np.ndarray:
    """The chance that a run of ours scores above one of theirs on a random task. A tie counts half.

    :param samples: Our scores on the first task, theirs on it, ours on the second, and so on.
    """
    chances = []
    for ours, theirs in zip(samples[::2], samples[1::2], strict=True):
        n, m = ours.shape[-1], theirs.shape[-1]
        our_ranks = stats.rankdata(np.concatenate([ours, theirs], axis=-1), axis=-1)[..., :n]
        chances.append((our_ranks.sum(axis=-1) - n * (n + 1) / 2) / (n * m))  # Mann-Whitney's U, per pair
    return np.mean(chances, axis=0)


def share(successes: ArrayLike) -> Estimate:
    """The share of successes, with its exact binomial interval. Resampling 5 of 5 would claim certainty."""
    outcomes = np.asarray(successes, dtype=bool)
    if not len(outcomes):
        return Estimate(math.nan, math.nan, math.nan)
    test = stats.binomtest(int(outcomes.sum()), len(outcomes))
    return Estimate(float(test.statistic), *map(float, test.proportion_ci(CONFIDENCE)))


def estimate(statistic: Callable[..., np.ndarray], *samples: ArrayLike) -> Estimate:
    """``statistic`` with its percentile interval, resampling each sample on its own. Too few runs give no interval."""
    arrays = [np.asarray(sample, dtype=float) for sample in samples]
    fewest_runs = min(map(len, arrays))
    if fewest_runs == 0:
        return Estimate(math.nan, math.nan, math.nan)
    # SciPy's own interval interpolates, which turns infinity into NaN with a warning. Only its resamples are used.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        value = float(statistic(*arrays))
        if fewest_runs < FEWEST_RUNS_FOR_AN_INTERVAL:
            return Estimate(value, math.nan, math.nan)
        resampled = stats.bootstrap(
            arrays, lambda *drawn, axis: statistic(*drawn), n_resamples=RESAMPLES, method="percentile", rng=0
        ).bootstrap_distribution
    # A resample with no answer could lie on either side.
    tail = (1 - CONFIDENCE) / 2
    low = np.quantile(np.where(np.isnan(resampled), -np.inf, resampled), tail, method="lower")
    high = np.quantile(np.where(np.isnan(resampled), np.inf, resampled), 1 - tail, method="higher")
    return Estimate(value, float(low), float(high))
