"""The stock Zoo's commands with ``--algo primaldual``, as real processes outside the checkout."""

import re
import shlex
import shutil

import pandas as pd
import pytest
import yaml
from experiment_helpers import python

from sb3_primaldual import PrimalDualAC, presets
from sb3_primaldual.experiments import Arm, compare

TRAIN = ("-m", "rl_zoo3.train", "--algo", "primaldual")
TASK = ("--env", "toy/Scripted-v0", "--gym-packages", "experiment_tasks")


def zoo(command, cwd, flags):
    return python("-m", f"rl_zoo3.{command}", *flags.split(), cwd=cwd)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A working folder after one run on the Zoo's default task, with checkpoints and evaluation."""
    folder = tmp_path_factory.mktemp("zoo")
    flags = "-n 640 --save-freq 320 --eval-freq 320 --eval-episodes 2 --save-replay-buffer"
    python(*TRAIN, *flags.split(), "-params", "value_learning_rate:'lin_2e-3'", "kl_coef:2", cwd=folder)
    return folder


def test_train_and_continue(trained, tmp_path):
    run = trained / "logs/primaldual/CartPole-v1_1"
    assert {"best_model.zip", "rl_model_320_steps.zip", "evaluations.npz"} < {file.name for file in run.iterdir()}
    model = PrimalDualAC.load(run / "CartPole-v1.zip")
    assert (model.kl_coef, model.value_learning_rate(0.5)) == (2, 1e-3)

    python(
        *TRAIN,
        "-n",
        64,
        "--trained-agent",
        run / "CartPole-v1.zip",
        "-params",
        "ent_coef:0.25",
        "--save-replay-buffer",
        cwd=tmp_path,
    )
    continued = PrimalDualAC.load(tmp_path / "logs/primaldual/CartPole-v1_1/CartPole-v1.zip")
    assert (continued.kl_coef, continued.ent_coef) == (2, 0.25)
    assert continued._n_updates > model._n_updates
    continued.load_replay_buffer(tmp_path / "logs/primaldual/CartPole-v1_1/replay_buffer.pkl")
    assert continued.rollout_buffer.size() == 640 + 64


def test_record_video(trained):
    pytest.importorskip("moviepy")
    pytest.importorskip("pygame")
    zoo("record_video", trained, "--algo primaldual --env CartPole-v1 -f logs -n 5 --load-checkpoint 320 -o videos")
    (video,) = trained.glob("videos/*.mp4")
    assert video.stat().st_size > 1000


def test_plots(trained):
    shutil.copytree(*(trained / f"logs/primaldual/CartPole-v1_{n}" for n in (1, 2)))  # the Zoo plots no single run
    assert "PRIMALDUAL" in zoo("plots.all_plots", trained, "-a primaldual -e CartPole-v1 -f logs -o plotted --no-display")
    zoo("plots.plot_from_file", trained, "-i plotted.pkl -o figure --format png --skip-timesteps")
    assert list(trained.glob("figure*"))


def test_enjoy_and_plot_train_open_a_run_of_compare(tmp_path):
    paper = Arm("paper", conf_file="paper.yml", hyperparams={"policy_kwargs": {"net_arch": [8]}, "normalize": True})
    compare("toy/Scripted-v0", [paper], out=tmp_path, seeds=1, first_seed=4, steps=30, jobs=1, gym_packages=TASK[-1:])
    (command,) = re.findall(r"python (-m rl_zoo3.enjoy .*)", (tmp_path / "report.md").read_text(encoding="utf-8"))
    assert "Episode Reward: 200.00" in python(*shlex.split(command), "--no-render", "-n", 10, cwd=tmp_path)

    (log_folder,) = tmp_path.glob("runs/*")
    count_points = "from rl_zoo3.plots.plot_train import *; plot_train(); print(len(plt.gca().lines[0].get_xdata()), 'points')"
    assert "6 points" in python(
        "-c", count_points, "-a", "primaldual", "-e", "Scripted", "-f", log_folder, "-w", 1, cwd=tmp_path
    )


def test_a_shipped_preset_on_the_users_task_in_subprocesses(tmp_path):
    python(
        *TRAIN,
        *TASK,
        *"--conf-file on_policy.yml --vec-env subproc -n 40 --eval-freq -1 -params n_envs:2".split(),
        cwd=tmp_path,
    )
    run = tmp_path / "logs/primaldual/toy-Scripted-v0_1"
    saved = yaml.unsafe_load((run / "toy-Scripted-v0/config.yml").read_text())
    assert saved == presets.ON_POLICY | {"policy": "MlpPolicy", "n_timesteps": saved["n_timesteps"], "n_envs": 2}
    assert PrimalDualAC.load(run / "toy-Scripted-v0.zip").n_envs == 2


def test_the_tuner_keeps_q_where_the_entry_gets_it(tmp_path):
    script = """
import gymnasium, runpy, toy_envs
gymnasium.register("Four-v0", lambda: toy_envs.Cue(action_space=gymnasium.spaces.Box(-1, 1, (4,))))
runpy.run_module("rl_zoo3.train", run_name="__main__")
"""
    options = "--algo primaldual --env Four-v0 -n 64 -optimize --n-trials 1 --n-evaluations 1 --no-optim-plots"
    python("-c", script, *options.split(), cwd=tmp_path)
    (trial,) = pd.read_csv(*tmp_path.glob("logs/primaldual/report_*.csv")).to_dict("records")
    assert (trial["state"], trial["user_attrs_critic"]) == ("COMPLETE", "q") and "params_kl_coef" not in trial


def test_optimize_and_train_from_a_trial(tmp_path):
    study = "-n 128 --eval-episodes 1 --storage study.log --study-name mine".split()
    python(*TRAIN, *TASK, *study, *"-optimize --n-trials 2 --n-evaluations 1 --no-optim-plots".split(), cwd=tmp_path)
    (report,) = tmp_path.glob("logs/primaldual/report_*.csv")
    trials = pd.read_csv(report)
    assert list(trials["state"]) == ["COMPLETE"] * 2

    python(*TRAIN, *TASK, *study, "--trial-id", 1, "-f", "best", cwd=tmp_path)
    model = PrimalDualAC.load(tmp_path / "best/primaldual/toy-Scripted-v0_1/toy-Scripted-v0.zip")
    assert model.learning_rate == pytest.approx(trials["params_learning_rate"][1])
    assert (model.gamma, model.kl_coef) == pytest.approx(
        (1 - trials["params_one_minus_gamma"][1], trials["params_kl_coef"][1])
    )
