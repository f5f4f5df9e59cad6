"""Every model and window that a release has written opens whole. Each JSON file holds what its writer computed."""

import base64
import io
import json
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from toy_envs import tiny_model, values, weights

from sb3_primaldual import MissingCodeError, PrimalDualAC

STORED = Path(__file__).parent / "stored"


def check_plays_as_it_did(model, name):
    expected = json.loads((STORED / f"{name}.json").read_text())
    observations = np.float32(expected["observations"])
    np.testing.assert_allclose(model.predict(observations, deterministic=True)[0], expected["actions"], atol=1e-5)
    np.testing.assert_allclose(values(model, observations), expected["values"], rtol=1e-4)


@pytest.mark.parametrize("name", sorted(path.stem for path in STORED.glob("*.zip") if "extractor" not in path.stem))
def test_it_plays_as_it_did_also_when_saved_again(name):
    model = PrimalDualAC.load(STORED / name)
    check_plays_as_it_did(model, name)
    model.save(file := io.BytesIO())
    check_plays_as_it_did(PrimalDualAC.load(file), name)


@pytest.mark.parametrize("name", ["first_model_format_1", "model_format_1", "replaced_optimizer_format_2", "model_format_3"])
def test_it_trains_on_with_its_optimisers_state(name):
    model = PrimalDualAC.load(STORED / name, gym.make("Pendulum-v1"))
    before, updates = weights(model), model._n_updates
    assert not th.equal(weights(model.learn(1)), before)
    assert {state["step"].item() for state in model.policy.value_optimizer.state.values()} == {model._n_updates}
    assert model._n_updates > updates > 0


def test_a_model_of_format_1_keeps_its_settings_unless_asked():
    model = PrimalDualAC.load(STORED / "model_format_1", min_std=0.2)
    assert (model.advantage_lambda, model.barrier_coef, model.min_std, model.window_size) == (0.9, 0, 0.2, 16_384)
    model = PrimalDualAC.load(STORED / "model_format_1", custom_objects={"barrier_coef": 0.5, "window_size": 99})
    assert (model.barrier_coef, model.window_size) == (0.5, 99)


def test_a_window_of_format_1():
    model = PrimalDualAC.load(STORED / "model_format_3", gym.make("Pendulum-v1"))
    model.load_replay_buffer(STORED / "window_format_1.pkl")
    window = model.rollout_buffer
    (cos, sin, speed), torque = window.observations[: window.size(), 0].T, window.actions[: window.size(), 0, 0].clip(-2, 2)
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2  # Pendulum's
    np.testing.assert_allclose(window.rewards[:256, 0], -cost, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "missing", "supplied"),
    [
        ("python_3_11_schedule", "learning_rate needs <lambda>", {"learning_rate": lambda left: 1e-3}),
        ("python_3_11_optimizer", "policy_kwargs needs OwnAdam", {"policy_kwargs": {"net_arch": [8]}}),
    ],
)
def test_another_pythons_code_stops_only_the_step_that_needs_it(name, missing, supplied):
    with pytest.raises(MissingCodeError, match=f"{missing}.*Python 3.11.*custom_objects"):
        PrimalDualAC.load(STORED / name, gym.make("Pendulum-v1")).learn(1)
    model = PrimalDualAC.load(STORED / name, gym.make("Pendulum-v1"), custom_objects=supplied)
    before = weights(model)
    assert not th.equal(weights(model.learn(1)), before)


class Narrow(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = th.nn.Linear(3, 4)

    def forward(self, observations):
        return self.layer(observations).tanh()


def test_another_pythons_extractor_is_asked_for_by_name():
    with pytest.raises(MissingCodeError, match=r"Narrow.*custom_objects"):
        PrimalDualAC.load(STORED / "python_3_11_extractor")
    supplied = {"policy_kwargs": {"net_arch": [8], "features_extractor_class": Narrow}}
    check_plays_as_it_did(
        PrimalDualAC.load(STORED / "python_3_11_extractor", custom_objects=supplied), "python_3_11_extractor"
    )


@pytest.mark.parametrize("policy", ["MlpPolicy", ActorCriticPolicy])
def test_we_store_no_bytecode_of_our_own(policy):
    tiny_model(policy=policy).learn(8).save(file := io.BytesIO())
    entries = json.loads(zipfile.ZipFile(file).read("data")).values()
    pickles = [
        base64.b64decode(entry[":serialized:"]) for entry in entries if isinstance(entry, dict) and ":serialized:" in entry
    ]
    assert pickles and not any(b"CodeType" in each for each in pickles)


def test_a_model_over_q_trains_on_and_an_older_one_stays_over_v():
    model = PrimalDualAC.load(STORED / "q_model_format_4", gym.make("Pendulum-v1")).learn(1)
    assert {state["step"].item() for state in model.policy.q_optimizer.state.values()} == {model._n_updates} != {16}
    assert PrimalDualAC.load(STORED / "model_format_3").critic == "v"
