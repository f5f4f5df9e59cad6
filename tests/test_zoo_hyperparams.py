"""How the Zoo's experiment manager reads hyperparameters once ``primaldual`` is registered."""

from argparse import Namespace

import pytest
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_primaldual import PrimalDualAC, presets
from sb3_primaldual.experiments.fingerprint import default_arguments
from sb3_primaldual.zoo import HYPERPARAMS_FOLDER, register
from sb3_primaldual.zoo.hyperparams import resolve_entry


@pytest.fixture
def build(tmp_path):
    """Build a model as ``rl_zoo3.train`` does, from a file name or from the lines of an entry."""
    register()

    def build(*lines, algo="primaldual", config=None):
        if lines:
            config = str(tmp_path / "mine.yml")
            entry = "\n  ".join(["default:", "policy: MlpPolicy", "n_timesteps: 1e3", *lines])
            (tmp_path / "mine.yml").write_text(entry)
        manager = ExperimentManager(Namespace(), algo, "CartPole-v1", str(tmp_path), eval_freq=-1, verbose=0, config=config)
        return manager.setup_experiment()[0]

    return build


@pytest.mark.parametrize("rate", ["learning_rate", "value_learning_rate"])
@pytest.mark.parametrize(("spelling", "halfway"), [("lin_3e-4", 1.5e-4), ("1e-3", 1e-3), ("!!float 1e-3", 1e-3)])
def test_both_rates_take_every_spelling(build, rate, spelling, halfway):
    value = getattr(build(f"{rate}: {spelling}"), rate)
    assert (value(0.5) if callable(value) else value) == halfway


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
