"""compare in this process: what a run records, which runs are reused, what is refused, and what the report says."""

import csv
import json
import re
import shutil
import time
from functools import partial

import experiment_tasks  # noqa: F401
import pytest
import torch as th
import yaml
from experiment_helpers import TESTS, made_up_run
from stable_baselines3 import A2C

from sb3_primaldual import MlpPolicy, PrimalDualAC, presets
from sb3_primaldual.__main__ import main
from sb3_primaldual.experiments import Arm, compare, load_runs, summarise
from sb3_primaldual.experiments.plan import plan
from sb3_primaldual.experiments.store import Outcome, save_run

TASK = "toy/Scripted-v0"
A2C_ARM = Arm("a2c", "a2c")


@pytest.fixture
def run_compare(tmp_path):
    return partial(compare, out=tmp_path, jobs=1, seeds=1, window=2, steps=30)


def folder_of(arm=A2C_ARM, env=TASK, **options):
    return plan([env], [arm], **{"seeds": 1} | options)[0].setup.folder


def stored(out):
    return {file: file.stat().st_mtime_ns for file in out.glob("runs/**/*") if file.is_file()}


def test_episodes_are_raw_and_in_true_order_across_envs(run_compare, tmp_path):
    arm = Arm("two envs", "ppo", hyperparams={"n_envs": 2, "normalize": True, "n_steps": 64, "n_epochs": 1})
    summary = run_compare(TASK, [arm], seeds=2, steps=25)
    for run in load_runs(tmp_path):
        # One env ends at its steps 3, 6, 9, 12 and the other at 5, 10. The budget cuts PPO's first rollout short.
        assert list(run.episodes["steps"]) == [6, 10, 12, 18, 20, 24]
        assert list(run.episodes["return"]) == [100, 100, 200, 300, 200, 400]
        assert list(run.episodes["length"]) == [3, 5, 3, 3, 5, 3]
        assert run.episodes["cpu_seconds"].is_monotonic_increasing and run.steps == 24
    assert list(summary.loc[0, ["solved", "steps_to_threshold", "final_return"]]) == [2, 18, 300]
    saved_arguments = [yaml.unsafe_load(file.read_text()) for file in sorted(tmp_path.rglob("args.yml"))]
    assert [arguments["seed"] for arguments in saved_arguments] == [0, 2]  # so no two envs share a seed


@pytest.mark.parametrize(("options", "episodes"), [({"stop_at_threshold": True}, 3), ({"episodes": 4, "steps": None}, 4)])
def test_stopping(run_compare, tmp_path, options, episodes):
    ars = Arm("ars", "ars", hyperparams={"n_delta": 2, "n_top": 2})  # ARS ignores callbacks
    run_compare(TASK, ["primaldual", ars], **options)
    assert [(len(run.episodes), run.steps) for run in load_runs(tmp_path)] == [(episodes, 5 * episodes)] * 2


def test_the_clock_leaves_out_first_calls_and_evaluation(run_compare, tmp_path, monkeypatch):
    clock, train, predict = [0.0], A2C.train, A2C.predict

    def slow_first_train(self):
        clock[0] += 1 if clock[0] else 1000
        train(self)

    def slow_predict(self, *args, **kwargs):
        clock[0] += 1000
        return predict(self, *args, **kwargs)

    monkeypatch.setattr(time, "process_time", lambda: clock[0])
    monkeypatch.setattr(A2C, "train", slow_first_train)
    monkeypatch.setattr(A2C, "predict", slow_predict)
    run_compare(TASK, [Arm("clocked", "a2c", hyperparams={"normalize": True})], eval_freq=10)
    (run,) = load_runs(tmp_path)
    assert list(run.episodes["cpu_seconds"]) == [1e-6, 1, 2, 3, 4, 5]  # one update after each episode of 5 steps
    assert (run.folder / "evaluations.npz").exists()


def test_finished_runs_are_kept_and_other_settings_stay_apart(run_compare, tmp_path):
    run_compare(TASK, ["a2c"])
    first = stored(tmp_path)
    assert list(run_compare(TASK, ["a2c"], thresholds={TASK: 450})["steps_to_threshold"]) == [25]
    assert stored(tmp_path) == first
    assert list(run_compare(TASK, ["a2c"], seeds=2)["runs"]) == [2]
    assert list(run_compare(TASK, ["a2c"], steps=10, first_seed=1000)[["runs", "solved"]].iloc[0]) == [1, 0]
    assert first.items() < stored(tmp_path).items()

    everything = summarise(tmp_path, tmp_path / "all")
    assert sorted(zip(everything["runs"], everything["solved"], strict=True)) == [(1, 0), (2, 2)]
    assert everything["label"].str.fullmatch(r"a2c \([0-9a-f]{10}\)").all()
    assert "| 0-1 |" in (report := (tmp_path / "all/report.md").read_text(encoding="utf-8")) and "| 1000 |" in report


def test_what_the_fingerprint_covers():
    assert folder_of() == folder_of(seeds=3, first_seed=7, thresholds={TASK: 1}, window=5) == folder_of(steps=1_000_000)
    changed = [
        folder_of(),
        folder_of(steps=5),
        folder_of(episodes=5, steps=5),
        folder_of(stop_at_threshold=True),
        folder_of(stop_at_threshold=True, window=5),
        folder_of(stop_at_threshold=True, thresholds={TASK: 1}),
        folder_of(Arm("a2c", "ppo")),
        *(folder_of(Arm("a2c", "a2c", hyperparams={"learning_rate": lambda left, k=k: k * left})) for k in (1, 2)),
        *(folder_of(Arm("a2c", "a2c", hyperparams={"policy_kwargs": {"activation_fn": f}})) for f in (th.nn.ELU, th.nn.GELU)),
    ]
    assert len(set(changed)) == len(changed)


def retune_learning_rate(monkeypatch):
    monkeypatch.setattr(PrimalDualAC.__init__, "__defaults__", (0.123, *PrimalDualAC.__init__.__defaults__[1:]))


def retune_layer_norm(monkeypatch):
    monkeypatch.setitem(MlpPolicy.__init__.__kwdefaults__, "layer_norm", "retuned")


@pytest.mark.parametrize("retune", [retune_learning_rate, retune_layer_norm])
def test_a_retuned_default_is_other_settings_for_the_arms_that_use_it(retune, monkeypatch):
    arms = [Arm("ours"), Arm("images", hyperparams={"policy": "CnnPolicy"}), Arm("paper", conf_file="paper.yml")]
    before = [folder_of(arm) for arm in arms]
    retune(monkeypatch)
    assert [folder_of(arm) == folder for arm, folder in zip(arms, before, strict=True)] == [False, False, True]


def test_a_retuned_preset_is_other_settings(monkeypatch):
    before = folder_of(Arm("paper", conf_file="paper.yml"))
    monkeypatch.setitem(presets.PAPER, "next_value_grad", 0.123)
    assert folder_of(Arm("paper", conf_file="paper.yml")) != before


def test_peers_get_their_tuned_entries_or_the_report_says_so(run_compare, tmp_path):
    run_compare(["CartPole-v0", TASK], ["a2c"], steps=80)
    assert [run.settings["hyperparams"].get("n_envs") for run in load_runs(tmp_path)] == [8, None]
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "a2c.yml: CartPole-v1 (another version of this task)" in report
    assert "a2c.yml: default (no tuned entry for this task)" in report
    assert f"| torch | {th.__version__.split('+')[0]}" in report


@pytest.mark.parametrize(("task", "status", "exit_status"), [("Breaks-v0", "crashed", 1), ("Diverges-v0", "diverged", 0)])
def test_a_failed_run_is_in_the_table_and_the_others_finish(tmp_path, capsys, task, status, exit_status):
    command = f"compare --env {task} --algos a2c --seeds 3 --steps 3e1 --window 2 --jobs 1 --out".split()
    assert main([*command, str(tmp_path)]) == exit_status
    printed = capsys.readouterr().out
    runs = load_runs(tmp_path)
    assert [run.status for run in runs] == ["finished", status, "finished"]
    assert list(runs[1].episodes["return"]) == [100, 200]
    assert "2/3" in printed and f"1 {status}: {runs[1].error[:30]}" in printed

    before = stored(tmp_path)
    main([*command, str(tmp_path)])
    repeated = {file.parent for file, _ in stored(tmp_path).items() - before.items() if file.name == "run.json"}
    assert repeated == ({runs[1].folder} if status == "crashed" else set())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env CartPole-v1 Acrobat-v1", "Unknown environment 'Acrobat-v1'. Did you mean 'Acrobot-v1'?"),
        ("--env ../x", "Unknown environment '../x'"),
        ("--env CartPole-v1 --algos a2c pp0", "Unknown algorithm 'pp0'"),
        ("--env CartPole-v1 --algos a2c a2c", "'a2c' is given twice"),
        ("--env CartPole-v1 --seeds 0", "seeds must be a whole number of at least 1"),
        ("--env CartPole-v1 --jobs 0", "jobs must be"),
        ("--env CartPole-v1 --threshold 1 2", "one for each of the 1 tasks"),
        ("--env CartPole-v1 --threshold nan", "finite"),
        ("--env CartPole-v1 --gym-packages no_such_module", "no_such_module"),
        ("--env Pendulum-v1 --stop-at-threshold", "Pendulum-v1 has no threshold"),
        ("--env Endless-v0 --episodes 5", "no time limit"),
        ("--env CartPole-v1 --variant mine primaldual missing.yml", "missing.yml"),
    ],
)
def test_a_bad_request_is_refused_before_any_run(tmp_path, capsys, flags, message):
    assert main(["compare", *flags.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must map environment ids"),
        ("default:\n\tpolicy: MlpPolicy", "line 2"),
        ("default:\npolicy: MlpPolicy", "indented"),
        ("policy: MlpPolicy", "no entry for 'CartPole-v1'"),
        ("default: {policy: MlpPolicy, n_timesteps: 1}\nCartpole-v1: {}", "one for 'Cartpole-v1'"),
        ("default: {policy: MlpPolicy}", "lack 'n_timesteps'"),
        ("default: {policy: MlpPolicy, n_timesteps: 1, kl_coeff: 1}", "'kl_coeff'"),
    ],
)
def test_a_bad_variant_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yml").write_text(text)
    with pytest.raises(ValueError, match=rf"(?s)mine\.yml.*{message}"):
        folder_of(Arm("mine", conf_file=tmp_path / "mine.yml"), "CartPole-v1")


def test_a_variant_file_saved_on_windows_reads_the_same(tmp_path):
    text = "# γ\ndefault:\n  policy: MlpPolicy\n  n_timesteps: 1e3\n"
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "mine.yml").write_text(text, encoding=encoding, newline="\r\n")
        (job,) = plan([TASK], [Arm("mine", conf_file=tmp_path / "mine.yml")], seeds=1)
        assert job.setup.hyperparams == {"policy": "MlpPolicy", "n_timesteps": 1000}


def test_labels_stay_text(run_compare, tmp_path):
    labels = ["../x", "=1+1", "a|b", "a_b", r"_$\bad{$ <b>[x](y)"]
    out = tmp_path / "out"
    assert list(run_compare(TASK, [Arm(label, "a2c") for label in labels], out=out)["label"]) == labels
    assert list(tmp_path.iterdir()) == [out] and len(list(out.glob("runs/*"))) == len(labels)
    for name in ("summary.csv", "runs.csv"):
        with open(out / name, newline="") as file:
            assert [row["label"] for row in csv.DictReader(file)] == ["../x", "'=1+1", *labels[2:]]
    report = (out / "report.md").read_text(encoding="utf-8")
    assert r"| a\|b |" in report and r"| \_\$\\bad{\$ \<b\>[x]\(y) |" in report


def test_summarise_does_not_judge_runs_by_a_goal_they_never_had(run_compare, tmp_path):
    run_compare(TASK, ["a2c"], stop_at_threshold=True)
    assert list(summarise(tmp_path, tmp_path, thresholds={TASK: 150})["episodes_to_threshold"]) == [2]
    with pytest.raises(ValueError, match="was stopped at"):
        summarise(tmp_path, tmp_path, thresholds={TASK: 300})
    with pytest.raises(ValueError, match="Choose one with thresholds"):
        summarise([made_up_run([1], threshold=1), made_up_run([1], threshold=2)], tmp_path)


def test_a_damaged_or_newer_run_is_named(tmp_path):
    (job,) = plan([TASK], [A2C_ARM], seeds=1)
    save_run(tmp_path, job, Outcome())
    (tmp_path / job.folder / "episodes.csv").write_text("steps;return\n")
    with pytest.raises(ValueError, match=r"Cannot read .*episodes\.csv"):
        load_runs(tmp_path)
    (tmp_path / job.folder / "run.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="is in format 2"):
        load_runs(tmp_path)
    shutil.rmtree(tmp_path / "runs")
    with pytest.raises(ValueError, match="no runs"):
        load_runs(tmp_path)


def rewrite_episodes(tmp_path, change):
    shutil.copytree(TESTS / "stored/results_format_1", tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.rglob("episodes.csv")
    file.write_text(change(file.read_text()))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text + ",,,\n, , ,\n\n",
        lambda text: text.replace("\n40,", "\n,,,\n40,"),
        lambda text: "\ufeff" + text.title().replace(",", ", ").replace("\n", ",\r\n"),
    ],
)
def test_episodes_saved_by_a_spreadsheet_are_the_same_episodes(tmp_path, change):
    rewrite_episodes(tmp_path, change)
    assert list(load_runs(tmp_path)[0].episodes["return"]) == [19, 21, 17, 15, 24]
    assert list(summarise(tmp_path, tmp_path)["final_return"]) == [19.5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text + "284,0.03,96,96\n", "row 6 below the header lies beyond"),
        (lambda text: text + ",,19.2,\n", "row 6 below the header lacks a number"),
        (lambda text: text.replace("\n57,", "\n7,"), "row 3 below the header is out of the order"),
    ],
)
def test_a_row_that_is_no_episode_is_named(tmp_path, change, message):
    rewrite_episodes(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        load_runs(tmp_path)


def test_what_a_killed_command_was_writing_is_removed(run_compare, tmp_path):
    (tmp_path / "runs/.writing123/run").mkdir(parents=True)
    (tmp_path / "runs/.writing123/run/run.json").write_text("{")
    run_compare(TASK, ["a2c"])
    assert not list(tmp_path.rglob(".writing*"))


def test_the_command_takes_a_negative_exponent_and_shows_derived_settings(tmp_path):
    command = f"compare --env {TASK} --algos primaldual --threshold -1e3 --seeds 1 --steps 10 --jobs 1 --out"
    assert main([*command.split(), str(tmp_path)]) == 0
    (run,) = load_runs(tmp_path)
    model, report = PrimalDualAC.load(run.folder / "toy-Scripted-v0.zip"), (tmp_path / "report.md").read_text()
    assert run.threshold == -1000 and "<lambda>" not in report
    assert re.search(rf"\bn_steps: {model.n_steps}\b", report)


def test_cpu_time_is_shown_without_a_threshold(tmp_path):
    summary = summarise([made_up_run([1] * n, threshold=None) for n in (3, 7, 20)], tmp_path)
    assert list(summary["cpu_seconds"]) == [0.7]
    assert "| 1 | 0.7 |" in (tmp_path / "report.md").read_text()


def test_a_result_folder_of_format_1_opens_whole(tmp_path):
    stored = TESTS / "stored/results_format_1"
    (run,) = load_runs(stored)
    assert (run.label, run.env, run.seed, run.steps, run.status) == ("primaldual", "CartPole-v1", 0, 128, "finished")
    assert list(run.episodes["return"]) == [19, 21, 17, 15, 24]
    assert list(summarise(stored, tmp_path, thresholds={"CartPole-v1": 20})["steps_to_threshold"]) == [40]
    assert "<lambda>" not in (tmp_path / "report.md").read_text()
