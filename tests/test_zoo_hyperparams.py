"""How the Zoo's experiment manager reads hyperparameters once ``primaldual`` is registered."""

from argparse import Namespace

import experiment_tasks  # noqa: F401
import optuna
import pytest
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_primaldual import PrimalDualAC, presets
from sb3_primaldual.experiments.fingerprint import default_arguments
from sb3_primaldual.zoo import HYPERPARAMS_FOLDER, register
from sb3_primaldual.zoo.hyperparams import resolve_entry
from sb3_primaldual.zoo.search_space import sample_params


@pytest.fixture
def build(tmp_path):
    """Build a model as ``rl_zoo3.train`` does, from a file name or from the lines of an entry."""
    register()

    def build(*lines, algo="primaldual", config=None, env="CartPole-v1", **options):
        if lines:
            config = str(tmp_path / "mine.yml")
            entry = "\n  ".join(["default:", "policy: MlpPolicy", "n_timesteps: 1e3", *lines])
            (tmp_path / "mine.yml").write_text(entry)
        manager = ExperimentManager(Namespace(), algo, env, str(tmp_path), eval_freq=-1, verbose=0, config=config, **options)
        return manager.setup_experiment()[0]

    return build


@pytest.mark.parametrize("rate", ["learning_rate", "value_learning_rate"])
@pytest.mark.parametrize(("spelling", "halfway"), [("lin_3e-4", 1.5e-4), ("1e-3", 1e-3), ("!!float 1e-3", 1e-3)])
def test_both_rates_take_every_spelling(build, rate, spelling, halfway):
    value = getattr(build(f"{rate}: {spelling}"), rate)
    assert (value(0.5) if callable(value) else value) == halfway


def rate_after_training(model):
    return model.learn(64).policy.optimizer.param_groups[0]["lr"]


def test_a_rate_that_is_a_number_decays_as_it_does_in_python(build, tmp_path):
    expected = rate_after_training(PrimalDualAC("MlpPolicy", "CartPole-v1", learning_rate=1e-3, rate_decay_steps=16))
    assert expected < 0.6e-3
    build("rate_decay_steps: 16").save(tmp_path / "agent.zip")
    for model in (
        build("learning_rate: 1e-3", "rate_decay_steps: 16"),
        build("rate_decay_steps: 16", hyperparams={"learning_rate": 1e-3}),
        build("learning_rate: 1e-3", trained_agent=str(tmp_path / "agent.zip")),
    ):
        assert model.learning_rate == 1e-3 and rate_after_training(model) == expected


def test_a_python_file_may_give_a_schedule(build, tmp_path):
    entry = "dict(policy='MlpPolicy', n_timesteps=1, learning_rate=lambda left: left / 4)"
    (tmp_path / "mine.py").write_text(f"hyperparams = dict(default={entry})")
    assert build(config=str(tmp_path / "mine.py")).learning_rate(0.5) == 0.125
    assert yaml.unsafe_load(next(tmp_path.rglob("config.yml")).read_text())["policy"] == "MlpPolicy"  # as enjoy reads it


def test_the_first_trial_and_a_copy_of_its_report_get_its_settings(build, tmp_path):
    storage = f"sqlite:///{tmp_path}/study.db"
    trial = optuna.create_study(storage=storage, study_name="mine").ask()
    settings = sample_params(trial, 0, 1, {})
    report = [f"{name}: {value}" for name, value in (trial.params | trial.user_attrs).items()]
    for model in (
        build("one_minus_gamma: 0.5", storage=storage, study_name="mine", trial_id=0),
        build("gamma: 0.5", hyperparams=trial.params),
        build(*report),
    ):
        assert {name: getattr(model, name) for name in settings} == settings
    with pytest.raises(ValueError, match=r"gamma is 0\.9, but one_minus_gamma is 0\.2"):
        build("gamma: 0.9", "one_minus_gamma: 0.2")
    with pytest.raises(ValueError, match="--trial-id needs"):
        build(trial_id=1)


@pytest.fixture
def build_beside(build, tmp_path):
    """Build from a file that has an entry of the given name beside ``default``."""

    def build_beside(name, env):
        entries = {"default": {"policy": "MlpPolicy", "n_timesteps": 1, "gamma": 0.5}, name: {}}
        (tmp_path / "two.yml").write_text(yaml.safe_dump(entries), encoding="utf-16")
        return build(config=str(tmp_path / "two.yml"), env=env)

    return build_beside


@pytest.mark.parametrize(
    ("name", "env"),
    [
        *((name, "CartPole-v1") for name in ("Cartpole-v1", "CartPole", "CartPole_v1", "CartPole-v2", "CratPole-v1")),
        ("Acrobat-v1", "Acrobot-v1"),
        ("Scripted-v0", "toy/Scripted-v0"),
    ],
)
def test_a_mistyped_id_is_named(build_beside, name, env):
    with pytest.raises(ValueError, match=f"no entry for '{env}', but there is one for '{name}'"):
        build_beside(name, env)


@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("CartPole-v1", "CartPole-v0"),
        ("MountainCarContinuous-v0", "MountainCar-v0"),
        ("CartPoleSwingUp-v0", "CartPole-v1"),
        ("FrozenLake9x9-v1", "FrozenLake8x8-v1"),
    ],
)
def test_the_entry_of_another_task_is_no_mistake(build_beside, name, env):
    assert build_beside(name, env).gamma == 0.5


def test_the_shipped_file_serves_a_task_that_it_does_not_list(build):
    assert build(env="CartPole-v0").n_envs == 1


def test_other_numbers_take_every_spelling(build):
    model = build("window_size: !!float 1e3", "n_steps: 1e2", "ent_coef: 1e-3", "n_envs: !!float 2")
    assert [repr(each) for each in (model.window_size, model.n_steps, model.ent_coef, model.n_envs)] == [
        "1000",
        "100",
        "0.001",
        "2",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("penalty_coeff: 1", "'penalty_coeff'.*Did you mean penalty_coef"),
        ("n_epochs: 4", "gradient_steps"),
        ("seed: 4", "'seed' is set on the command line"),
        ("preset: paper", "Unknown preset 'paper'.*PAPER"),
        ("learning_rate: cos_1e-3", "learning_rate must be a number"),
        ("value_learning_rate: lin_fast", "value_learning_rate must be a number"),
        ("n_timesteps: 5", "'n_timesteps' is given twice"),
        ("learning_rate: -1e-3", "learning_rate must be a number"),
        ("gamma: 0,99", "gamma must be a number"),
        ("batch_size: 2.5", "batch_size must be a whole number"),
        ("normalize_reward: 'false'", "normalize_reward must be True or False"),
    ],
)
def test_a_bad_line_is_refused_by_name(build, line, message):
    with pytest.raises(ValueError, match=message):
        build(line)


@pytest.mark.parametrize("name", ["PAPER", "TD_ACTOR_CRITIC", "ON_POLICY"])
def test_each_preset_has_a_file_that_repeats_none_of_its_values(name):
    entry = yaml.safe_load((HYPERPARAMS_FOLDER / f"{name.lower()}.yml").read_text())["default"]
    preset = getattr(presets, name)
    assert not entry.keys() & preset.keys()
    assert preset.items() <= resolve_entry(entry).items()


def test_explicit_keys_win_over_the_preset(build):
    model = build("preset: ON_POLICY", "gae_lambda: 0.125")
    assert (model.gae_lambda, model.n_steps) == (0.125, presets.ON_POLICY["n_steps"])


def test_the_users_file_wins_over_a_shipped_one(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "paper.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 1, gamma: 0.5}")
    assert build(config="paper.yml").gamma == 0.5


def test_a2c_at_the_papers_shape_has_the_papers_networks(build):
    a2c, paper = build(algo="a2c", config=str(HYPERPARAMS_FOLDER / "a2c_paper.py")), build(config="paper.yml")
    assert (a2c.n_steps, repr(a2c.policy.mlp_extractor)) == (1, repr(paper.policy.mlp_extractor))


def test_entries_are_valid_and_say_only_how_they_differ_from_the_defaults():
    defaults = default_arguments(PrimalDualAC)
    for entry in yaml.safe_load((HYPERPARAMS_FOLDER / "primaldual.yml").read_text()).values():
        assert not [key for key, value in resolve_entry(entry).items() if key in defaults and defaults[key] == value]


def test_other_algorithms_keep_their_own_files(build):
    model = build(algo="ppo")
    assert (model.n_envs, model.n_epochs, model.clip_range(0.5)) == (8, 20, 0.1)


def test_registering_again_changes_nothing():
    register()
    before = dict(vars(ExperimentManager))
    register()
    assert dict(vars(ExperimentManager)) == before
