"""The reproduce command, at a size far too small to learn anything."""

import io
import math

import pandas as pd
import pytest
import torch as th
from experiment_helpers import made_up_run

from sb3_primaldual import PrimalDualAC, presets
from sb3_primaldual.__main__ import main
from sb3_primaldual.experiments import draw_trials, figures, load_runs
from sb3_primaldual.experiments.formats import trial_table
from sb3_primaldual.experiments.reproduction import best_cells, trial_returns


def reproduce(out, flags):
    return main(["reproduce", "--out", str(out), "--jobs", "1", "--episodes", "2", *flags.split()])


def test_the_main_arms_are_the_presets_and_the_returns_redraw_the_figure(tmp_path):
    assert reproduce(tmp_path, "--trials 2") == 0
    runs = {(run.label, run.seed): run for run in load_runs(tmp_path)}
    assert len(runs) == 4
    for label, preset in {"primal-dual": presets.PAPER, "TD actor-critic": presets.TD_ACTOR_CRITIC}.items():
        run = runs[label, 1]
        assert (run.env, run.threshold, run.window, run.settings["stop_goal"]) == ("CartPole-v0", 195, 100, None)
        model = PrimalDualAC.load(run.folder / "CartPole-v0.zip")
        assert (model.linear_coef, model.next_value_grad) == (preset["linear_coef"], preset["next_value_grad"])
        # Every episode starts within 0.05 of this state.
        assert 0.5 * abs(model.policy.predict_values(th.zeros(1, 4)).item()) < run.largest_value < 100

    returns = pd.read_csv(tmp_path / "returns.csv")
    assert list(returns.columns) == ["label", "seed", "1", "2"]
    for label, seed, *episodes in returns.itertuples(index=False):
        assert episodes == list(runs[label, seed].episodes["return"])
    draw_trials(returns, 195, tmp_path / "redrawn.png")
    assert (tmp_path / "redrawn.png").read_bytes() == (tmp_path / "reproduction.png").read_bytes()


def test_the_other_arms(tmp_path):
    flags = "--trials 1 --also no-penalty literal a2c defaults rates --policy-rates 1e-5 2e-5 --value-rates 1e-3"
    assert reproduce(tmp_path, flags) == 0
    runs = load_runs(tmp_path)
    hyperparams = {run.label: run.settings["hyperparams"] for run in runs}
    assert hyperparams["no penalty"] == hyperparams["primal-dual"] | {"penalty_coef": 0}
    assert hyperparams["literal"] == hyperparams["primal-dual"] | {"next_value_grad": 1, "discount_occupancy": False}
    assert hyperparams["TD actor-critic, policy 2e-05, value 0.001"] == hyperparams["TD actor-critic"] | {
        "learning_rate": 2e-5
    }
    assert set(hyperparams["our defaults"]) == {"policy", "n_timesteps"}
    assert {run.label for run in runs if not run.settings["stop_goal"]} == {"primal-dual", "TD actor-critic"}

    reported, grid = pd.read_csv(tmp_path / "runs.csv"), pd.read_csv(tmp_path / "rates/runs.csv")
    assert (len(reported), len(grid)) == (2 + 4 + 2, 2 * 2)
    assert set(reported["label"][-2:]) < set(grid["label"]) and not set(reported["seed"]) & set(grid["seed"])
    assert (tmp_path / "rates.png").exists()


def test_the_band_is_half_a_deviation_and_keeps_a_diverged_trial(tmp_path, monkeypatch):
    bands = []
    monkeypatch.setattr(figures, "_draw_band", lambda axes, *band: bands.append([list(part) for part in band[:4]]))
    runs = [made_up_run([10, 10]), made_up_run([20, 50]), made_up_run([30], status="diverged")]
    draw_trials(trial_returns(runs), 195, tmp_path / "figure.png")
    # 10, 20, 30 have mean 20 and deviation 10. 10, 50, (30) have mean 30 and deviation 20.
    assert bands == [[[1, 2], [15, 20], [20, 30], [25, 40]]]


def test_returns_saved_by_a_spreadsheet_are_the_same_trials():
    table = trial_table(pd.read_csv(io.StringIO("Label, seed, 1.0, 2,\na,0,10,20,\na,1,30,40,\n,,,,\n")))
    assert table.to_dict("split") == {"index": ["a", "a"], "columns": [1, 2], "data": [[10, 20], [30, 40]]}
    for text, message in {"label,seed,1\na,0,10\nTotal,,10": "'Total' needs", "label;seed;1\na;0;10": "the columns"}.items():
        with pytest.raises(ValueError, match=message):
            draw_trials(pd.read_csv(io.StringIO(text)), 195, "unused.png")


def test_the_best_cell_is_the_fastest_or_else_the_closest():
    cells = pd.DataFrame(
        [
            ("a", 300, 3, 199),
            ("a", 250, 2, 195),
            ("b", math.inf, 0, 150),
            ("b", math.inf, 1, 90),
            ("b", math.inf, 1, 120),
        ],
        columns=["method", "episodes_to_threshold", "solved", "final_return"],
    )
    assert list(best_cells(cells).index) == [1, 4]


@pytest.mark.parametrize(("flags", "message"), [("--trials 0", "trials must be"), ("--value-rates 1", "--also rates")])
def test_a_bad_request_is_refused(tmp_path, capsys, flags, message):
    assert reproduce(tmp_path, flags) == 2
    assert message in capsys.readouterr().err
