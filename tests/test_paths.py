"""The compiled path is one model with the general one, and runs only where it computes what the policy would."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from toy_envs import ACTION_SPACES, VECTOR, Noise, noise_envs, on_path, tiny_model, weights

from sb3_primaldual import MlpPolicy, PrimalDualAC, presets

OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


def torch_actions(model):
    return ActorCriticPolicy.predict(model.policy, OBSERVATIONS, deterministic=True)[0]


@pytest.mark.parametrize("seed", range(24))
def test_both_paths_take_the_same_update(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def widths():
        return [pick(3, 11, 16, 64, 70, 130) for _ in range(rng.integers(4))]

    observation_space = pick(VECTOR, spaces.Box(-1, 9, (2, 40)), spaces.Box(-5, 5, (1,), np.int32), spaces.Discrete(7))
    action_space = pick(*list(ACTION_SPACES.values())[:3], spaces.Discrete(20), spaces.Box(-3, 1, (2, 7)))
    env, _ = noise_envs(pick(1, 2, 5), observation_space=observation_space, action_space=action_space)
    settings = {
        name: rng.random()
        for name in ("gamma", "gae_lambda", "linear_coef", "next_value_grad", "kl_coef", "ent_coef", "barrier_coef")
    }
    switches = ("normalize_advantage", "normalize_observation", "normalize_reward", "discount_occupancy")
    settings |= {name: pick(True, False) for name in switches}
    settings |= {"batch_size": pick(1, 7, 48, None), "sequence_length": pick(1, 5), "max_grad_norm": pick(0.1, np.inf)}
    settings["policy_kwargs"] = {
        "net_arch": {"pi": widths(), "vf": widths()},
        "activation_fn": pick(nn.ReLU, nn.Tanh, nn.ELU, nn.SiLU, nn.GELU, nn.LeakyReLU),
        "layer_norm": pick(True, False),
        "share_features_extractor": pick(True, False),
        "optimizer_kwargs": {"eps": 1e-4, "betas": pick((0.9, 0.999), (0.5, 0.9))},
    }
    compiled = PrimalDualAC("MlpPolicy", env, n_steps=9, gradient_steps=3, seed=seed, **settings).learn(60)
    general, before = on_path(copy.deepcopy(compiled), "general"), weights(compiled)
    for model in (compiled, general):
        model.set_random_seed(seed)
        model.train()
    assert compiled._backends.path.startswith("compiled") and general._backends.path.startswith("general")
    step, expected = weights(compiled) - before, weights(general) - before
    assert expected.norm() > 0 and (step - expected).norm() < 2e-3 * expected.norm()
    assert compiled.logger.name_to_value == pytest.approx(general.logger.name_to_value, rel=2e-3, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("space", ["Discrete", "MultiDiscrete", "Box"])
def test_compiled_acting_follows_the_policys_distribution(space):
    model = tiny_model(Noise(action_space=ACTION_SPACES[space]), learning_rate=1e-2).learn(64)
    np.testing.assert_allclose(model.predict(OBSERVATIONS, deterministic=True)[0], torch_actions(model), atol=1e-5)
    assert model.predict(OBSERVATIONS[0])[0] in ACTION_SPACES[space]

    same = OBSERVATIONS[:1].repeat(20_000, axis=0)
    actions, _, log_probs, values = model._backends.for_acting(model.policy).act(same, model._rng, None, with_values=True)
    with th.no_grad():
        expected_values, expected_log_probs, _ = model.policy.evaluate_actions(th.as_tensor(same), th.as_tensor(actions))
        expected_actions = model.policy(th.as_tensor(same))[0].numpy()
    np.testing.assert_allclose(log_probs, expected_log_probs, atol=1e-4)
    np.testing.assert_allclose(values, expected_values, atol=1e-4)
    for moment in (np.mean, np.std):
        assert (abs(moment(actions, axis=0) - moment(expected_actions, axis=0)) < 0.05 * expected_actions.std(axis=0)).all()


class OwnForward(MlpPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(-obs, deterministic)


@pytest.mark.parametrize(
    ("arguments", "change", "reason"),
    [
        ({"policy": OwnForward}, None, "overrides forward()"),
        ({"policy_kwargs": {"activation_fn": nn.Mish}}, None, "Mish"),
        (
            {"policy_kwargs": {"activation_fn": nn.ELU}},
            lambda policy: setattr(policy.mlp_extractor.value_net[2], "alpha", 2),
            "ELU",
        ),
        ({"policy_kwargs": {"optimizer_class": th.optim.SGD}}, None, "SGD"),
        ({"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.1}}}, None, "weight_decay"),
        ({}, lambda policy: policy.value_net.register_forward_hook(lambda *_: None), "value_net has a hook"),
        ({}, lambda policy: policy.action_net.bias.register_hook(lambda grad: grad), "action_net.bias has a hook"),
        ({}, lambda policy: policy.optimizer.register_step_post_hook(lambda *_: None), "optimiser has a hook"),
        ({}, lambda policy: policy.action_net.bias.requires_grad_(False), "action_net.bias is frozen"),
        ({}, lambda policy: policy.mlp_extractor.policy_net.append(nn.Dropout()), "Dropout"),
        ({}, lambda policy: setattr(policy, "predict_values", policy.predict_values.__call__), "predict_values()"),
    ],
)
def test_anything_else_takes_the_general_path_and_says_why(arguments, change, reason, capsys):
    model = tiny_model(verbose=1, **arguments)
    if change:
        model.learn(8)
        assert "Using the compiled path" in capsys.readouterr().out
        change(model.policy)
    model.learn(8)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if " path" in line]
    assert line.startswith("Using the general path") and reason in line


def test_the_paper_preset_and_sb3s_own_policy_are_compiled():
    assert PrimalDualAC("MlpPolicy", Noise(), **presets.PAPER).learn(2)._backends.path.startswith("compiled")
    assert tiny_model(policy=ActorCriticPolicy).learn(8)._backends.path.startswith("compiled")


def test_a_frozen_parameter_stays():
    model = tiny_model().learn(8)
    frozen = model.policy.action_net.weight.requires_grad_(False).clone()
    assert th.equal(model.learn(16).policy.action_net.weight, frozen)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model, other: model.set_parameters(other.get_parameters()),
        lambda model, other: model.policy.load_state_dict(other.policy.state_dict()),
        lambda model, other: nn.utils.vector_to_parameters(weights(other), model.policy.parameters()),
        lambda model, other: model.policy.action_net.weight.data.mul_(-1),
        lambda model, other: model.policy.to(th.float64).to(th.float32).action_net.bias.data.add_(0.1),
        lambda model, other: model.policy.mlp_extractor.policy_net.__setitem__(2, nn.Tanh()),
    ],
)
def test_an_edit_takes_effect(edit):
    model, other = (tiny_model(Noise(action_space=ACTION_SPACES["Box"]), seed=seed).learn(16) for seed in (0, 1))
    before = model.predict(OBSERVATIONS, deterministic=True)[0]
    edit(model, other)
    after = model.predict(OBSERVATIONS, deterministic=True)[0]
    assert abs(after - before).max() > 1e-3
    np.testing.assert_allclose(after, torch_actions(model), atol=1e-5)

    general, edited = on_path(copy.deepcopy(model), "general"), weights(model)
    for each in (model, general):
        each.set_random_seed(0)
        each.train()
    assert model._backends.path.startswith("compiled")
    assert (weights(model) - weights(general)).norm() < 1e-2 * (weights(model) - edited).norm()


def test_a_callbacks_edit_applies_to_the_next_step():
    class Force(BaseCallback):
        def _on_step(self):
            self.model.policy.action_net.bias.data = th.tensor([0.0, 0.0, 0.0]).index_fill(0, th.tensor(self.n_calls % 3), 99)
            return True

    env = Noise()
    tiny_model(env).learn(8, Force())
    assert [step["action"] for step in env.log[1:]] == [1, 2, 0, 1, 2, 0, 1]


def test_a_deep_copy_shares_nothing(path):
    model = tiny_model(path=path).learn(16)
    twin, before = copy.deepcopy(model), weights(model)
    twin.learn(16)
    assert th.equal(weights(model), before) and not th.equal(weights(twin), before)


def test_a_model_resumes_on_the_other_path(path, tmp_path):
    tiny_model(path=path).learn(16).save(tmp_path / "model")
    other = {"compiled": "general", "general": "compiled"}[path]
    model = on_path(PrimalDualAC.load(tmp_path / "model", Noise()), other).learn(8)
    assert model._backends.path.startswith(other)
    for optimizer in (model.policy.optimizer, model.policy.value_optimizer):
        assert {state["step"].item() for state in optimizer.state.values()} == {model._n_updates} != {1}


def test_auto_keeps_a_small_mlp_on_the_cpu(monkeypatch):
    monkeypatch.setattr("stable_baselines3.common.base_class.get_device", lambda device: th.device("meta"))
    assert tiny_model().learn(8).device.type == "cpu"


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_images_train_on_a_gpu():
    model = tiny_model(Noise(spaces.Box(0, 255, (1, 36, 36), np.uint8)), "CnnPolicy").learn(32)
    assert model.policy.device.type == "cuda"
