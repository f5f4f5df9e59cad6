"""The statistics of compare, on made-up curves whose answers are worked out in the comments."""

import math

import numpy as np
import pytest
from experiment_helpers import made_up_run
from scipy import stats

from sb3_primaldual.experiments.figures import curve_quartiles
from sb3_primaldual.experiments.goal import Goal
from sb3_primaldual.experiments.statistics import (
    estimate,
    interquartile_mean,
    median,
    median_difference,
    probability_of_improvement,
)
from sb3_primaldual.experiments.tables import aggregate_table, run_table, summary_table

INF = math.inf


def solved_at(episode, **details):
    """With a window of 2 and a threshold of 10, the run is solved by its last episode. None never is."""
    return made_up_run([0, 0, 4] if episode is None else [0] * (episode - 2) + [10, 10], **details)


@pytest.mark.parametrize(
    ("returns", "episodes"),
    [
        ([0, 9, 12, 9, 0], 4),  # means of three: 7, 10, 7. Reaching the threshold exactly counts, and so does a later fall.
        ([99, 99], None),  # the window never fills
        ([99, -99, 0, 9], None),  # 0, -30: the first episode alone is no window
        ([10, 10, 10], 3),
        ([], None),
    ],
)
def test_episodes_to_reach(returns, episodes):
    assert Goal(10, window=3).episodes_to_reach(np.array(returns, float)) == episodes


def test_a_run_is_measured_where_its_window_first_passes():
    row = run_table([made_up_run([2, 4, 16, 30, 0])]).iloc[0]  # means of two: 3, 10, 23, 15
    assert (row.episodes_to_threshold, row.steps_to_threshold, row.seconds_to_threshold) == (3, 300, 0.3)
    assert (row.first_return, row.final_return) == (3, 15)


def test_unsolved_diverged_and_crashed_runs_count():
    runs = [solved_at(2), solved_at(3), solved_at(9), solved_at(None), solved_at(2, status="diverged")]
    row = summary_table(run_table(runs)).iloc[0]
    # The median of 200, 300, 900, inf, inf. Dropping the last two would give 300.
    assert (row.runs, row.solved, row.diverged, row.steps_to_threshold, row.steps_to_threshold_high) == (5, 3, 1, 900, INF)
    assert row.share_solved == 0.6
    row = summary_table(run_table([*runs, made_up_run([], status="crashed")])).iloc[0]
    assert (row.runs, row.solved, row.crashed, row.steps_to_threshold, row.final_return) == (6, 3, 1, INF, 10)


def test_without_a_threshold_only_the_return_is_measured():
    per_run = run_table([made_up_run([1, 5, 7], threshold=None)])
    row = summary_table(per_run).iloc[0]
    assert math.isnan(row.steps_to_threshold) and row.final_return == 6
    assert list(aggregate_table(per_run)["measure"]) == ["final_return"]


def test_interval_of_a_median():
    # The resampled median of 1..7 is at most k when 4 or more of 7 draws are: P(Binomial(7, k/7) >= 4).
    # That is 1.0% for k = 1 and 10.8% for k = 2, so the 2.5% point is 2, and by symmetry the other is 6.
    assert estimate(median, [1, 2, 3, 4, 5, 6, 7]) == (4, 2, 6)
    assert estimate(median, [1, 2, 3, 4, 5, 6, INF]) == (4, 2, 6)
    assert estimate(median, [1, 2, 3, 4, 5, INF, INF]) == (4, 2, INF)


def test_too_few_runs_have_no_interval():
    # The range of n runs holds the true median with a chance of 1 − 2 / 2ⁿ: 88% for 4, and 94% for 5.
    np.testing.assert_equal(tuple(estimate(median, [1, 4, 6, 7])), (5, math.nan, math.nan))
    assert estimate(median, [1, 4, 6, 7, 9]) == (6, 1, 9)


def test_five_solved_runs_of_five_are_no_certainty():
    row = summary_table(run_table([solved_at(2)] * 5)).iloc[0]
    assert (row.share_solved, row.share_solved_low**5, row.share_solved_high) == pytest.approx((1, 0.025, 1))


def test_difference_of_medians():
    # The first resampled median is 1 or 6 about a third of the time each, and the second 10 or 40.
    assert estimate(median_difference, [1, 1, 2, 6, 6], [10, 10, 30, 40, 40]) == (-28, 1 - 40, 6 - 10)
    assert estimate(median_difference, [1, 2, 3, 4, 5], [INF] * 5) == (-INF, -INF, -INF)
    np.testing.assert_equal(tuple(estimate(median_difference, [INF] * 5, [INF] * 5)), (math.nan, -INF, INF))


def test_interquartile_mean():
    scores = np.array([100, 0, 1, 2, 3, 5, 14, 35.0])  # mean 20, median 4, middle half 2, 3, 5, 14
    assert interquartile_mean(scores) == pytest.approx(6)
    assert interquartile_mean(scores[:4], scores[4:]) == pytest.approx(stats.trim_mean(scores, 0.25))
    # Weights 1/8 for each of 0, 1, 2, 7 and 1/2 for 10: the middle half holds 2 and 7 at 1/8, and 10 at 1/4.
    assert interquartile_mean(np.array([0, 1, 2, 7.0]), np.array([10.0])) == pytest.approx(2 * (9 / 8 + 10 / 4))


def test_probability_of_improvement():
    # First task: 3 beats both, 1 ties one and loses one, so 2.5 of 4. Second: 1 of 3.
    samples = map(np.array, ([3, 1], [1, 2], [5], [4, 6, 7]))
    assert probability_of_improvement(*samples) == pytest.approx((2.5 / 4 + 1 / 3) / 2)


def test_across_tasks():
    episodes = {("A", "ours"): [2, 4], ("A", "peer"): [8, None], ("B", "ours"): [10, None], ("B", "peer"): [5, None]}
    episodes["C", "ours"] = [2, 2]  # left out: the peer did not run it
    runs = [solved_at(each, env=env, label=label) for (env, label), seeds in episodes.items() for each in seeds]
    table = aggregate_table(run_table(runs)).set_index(["measure", "label"])
    # Fastest over own. Ours: 1, 1/2 | 1/2, 0. Peer: 1/4, 0 | 1, 0.
    assert list(table.loc["steps_to_threshold", "iqm"]) == pytest.approx([1 / 2, 1 / 8])
    # On A we win all 4 pairs. On B we win 1, and the two unsolved runs tie.
    assert table.loc[("steps_to_threshold", "peer"), "improvement"] == pytest.approx((1 + 1.5 / 4) / 2)
    # Returns start at 0, and end at 10 or, unsolved, at 2. Ours: 1, 1 | 1, 0.2. Peer: 1, 0.2 | 1, 0.2.
    assert list(table.loc["final_return", "iqm"]) == pytest.approx([1, 0.6])


def test_a_curve_keeps_the_last_value_of_a_run_that_ended():
    runs = [made_up_run([0, 20]), made_up_run([2, 2, 2, 6]), made_up_run([4, 4, 0, 0])]
    steps, (_, middle, _) = curve_quartiles(runs, "steps")
    # Means of two at step 100: 0, 2, 4. At 200: 10, 2, 4. At 300: (10), 2, 2. At 400: (10), 4, 0.
    assert (steps[0], steps[-1]) == (100, 400)
    assert [middle[np.searchsorted(steps, step)] for step in (100, 200, 300, 400)] == [2, 4, 2, 4]
