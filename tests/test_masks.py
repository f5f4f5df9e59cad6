"""Action masks, by sb3-contrib's conventions."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch as th
from experiment_helpers import python
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv
from toy_envs import ACTION_SPACES, Noise, Rules, on_path, weights

from sb3_primaldual import PrimalDualAC
from sb3_primaldual.buffers import Terms
from sb3_primaldual.distributions import Categorical

SMALL = {"n_steps": 8, "batch_size": 16, "seed": 0, "window_size": 512, "policy_kwargs": {"net_arch": [8]}}


@pytest.mark.parametrize("critic", "vq")
@pytest.mark.parametrize("space", ["Discrete", "MultiDiscrete", "MultiBinary"])
def test_no_forbidden_action_is_played_in_training_or_evaluation(path, space, critic):
    def env(n_envs=1):
        return make_vec_env(lambda: Rules(action_space=ACTION_SPACES[space]), n_envs)

    model = on_path(PrimalDualAC("MlpPolicy", env(3), critic=critic, **SMALL), None if space == "MultiBinary" else path)
    before = weights(model)
    model.learn(
        96, [kind(env(2), eval_freq=16, deterministic=False, verbose=0) for kind in (EvalCallback, MaskableEvalCallback)]
    )
    evaluate_policy(model, env(2), 8)
    assert weights(model).isfinite().all() and not th.equal(weights(model), before)
    with pytest.raises(RuntimeError, match="forbidden"):
        model.learn(96, use_masking=False)


def test_masks_come_through_subprocesses_and_contribs_wrapper_and_policy():
    def wrapped():
        return ActionMasker(Noise(), lambda _: np.int8([0, 0, 1]))

    env = make_vec_env(wrapped, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    window = PrimalDualAC(MaskableActorCriticPolicy, env, **SMALL).learn(32).rollout_buffer
    env.close()
    assert (window.actions[:16] == 2).all() and not window.log_probs[:16].any()


def test_the_terms_are_those_of_the_allowed_actions_alone():
    rng = np.random.default_rng(0)
    (new, old), kept = rng.normal(size=(2, 6, 5)).astype(np.float32), [0, 2, 3]
    masks, taken, d_terms = (
        np.isin(np.arange(5), kept)[None].repeat(6, 0),
        rng.integers(3, size=(6, 1)),
        (rng.random(6), 2, 3, 5),
    )
    masked = [Categorical(np.array([0, 5]), each).masked(masks) for each in (new, old)]
    fewer = [Categorical(np.array([0, 3]), each[:, kept].copy()) for each in (new, old)]
    np.testing.assert_allclose(masked[0].terms(masked[1], np.take(kept, taken)), fewer[0].terms(fewer[1], taken), atol=1e-6)
    expected, d_terms = np.zeros((6, 5)), (d_terms[0], *map(float, d_terms[1:]))
    expected[:, kept] = fewer[0].derivative(fewer[1], taken, *d_terms)[0]
    np.testing.assert_allclose(masked[0].derivative(masked[1], np.take(kept, taken), *d_terms)[0], expected, atol=1e-5)
    assert masked[0].least_entropy == pytest.approx(fewer[0].least_entropy)


@pytest.mark.parametrize("critic", "vq")
def test_both_paths_take_the_same_masked_update(critic):
    compiled = PrimalDualAC("MlpPolicy", Rules(), critic=critic, **SMALL | {"batch_size": None}).learn(64)
    general, before = on_path(copy.deepcopy(compiled), "general"), weights(compiled)
    for model in (compiled, general):
        model.train()
    assert (weights(compiled) - weights(general)).norm() < 1e-2 * (weights(general) - before).norm()


def test_the_window_keeps_each_states_own_mask_and_never_lends_a_new_episodes():
    model = PrimalDualAC("MlpPolicy", make_vec_env(lambda: Rules(p_truncate=0.3), 2), **SMALL | {"window_size": 64}).learn(400)
    for _ in range(2):
        window = model.rollout_buffer
        ((steps, _, slots),) = window.sample_jumps(1, None, 1, Terms(0.9, 1.0, 0.0, False), model._rng)
        expected = [Rules.mask_of(state, model.action_space) for state in window.observations_at(slots)]
        np.testing.assert_array_equal(window.masks_at(slots), expected)
        assert 0.1 < steps["unseen"].mean() < 0.5  # the truncated ones
        model.save_replay_buffer(file := io.BytesIO())
        model = PrimalDualAC("MlpPolicy", Rules(), **SMALL)
        model.load_replay_buffer(file)


def test_a_forbidden_action_has_no_part_in_the_next_states_value():
    model = PrimalDualAC("MlpPolicy", ActionMasker(Noise(), lambda _: [True, True, False]), critic="q", **SMALL).learn(64)
    tempted = copy.deepcopy(model)
    for head, _ in tempted.policy.q_net.heads():
        head.bias.data[2] = 1e3
    for each in (model, tempted):
        each.normalize_observation = each.normalize_reward = False
        each.train()
    assert model.logger.name_to_value["train/residual"] == tempted.logger.name_to_value["train/residual"] != 0


def test_an_attribute_of_that_name_that_is_no_method_is_left_alone():
    env = Noise()
    env.action_masks = None
    assert PrimalDualAC("MlpPolicy", env, **SMALL).learn(8).rollout_buffer.masks_at(np.arange(1)) is None


def test_it_learns_contribs_task():
    env = Monitor(InvalidActionEnvDiscrete(dim=20, n_invalid_actions=10))
    assert evaluate_policy(PrimalDualAC("MlpPolicy", env, seed=0, gamma=0.4).learn(2000), env, 3)[0] > 90


@pytest.mark.parametrize(("bad", "message"), [([True] * 4, r"the shape \(4,\)"), ([0, 0, 0], "no option"), (None, "object")])
def test_a_bad_mask_names_the_env_and_the_step(bad, message):
    env = make_vec_env(Rules, 2)
    model = PrimalDualAC("MlpPolicy", env, **SMALL).learn(16)
    env.envs[1].unwrapped.action_masks = lambda: bad
    with pytest.raises(ValueError, match=f"env 1 at step 16 .*{message}"):
        model.learn(16, reset_num_timesteps=False)
    del env.envs[1].unwrapped.action_masks
    assert model.learn(16).rollout_buffer.size() == 16


def test_predict_takes_one_mask_or_many_and_asks_once_for_a_missing_one(path):
    PrimalDualAC("MlpPolicy", Rules(), **SMALL).learn(8).save(file := io.BytesIO())
    model, observations = on_path(PrimalDualAC.load(file), path), np.zeros((3, 3), "f")
    assert model.predict(observations[0], action_masks=[0, 1, 0])[0].tolist() == 1
    assert model.predict(observations, action_masks=[0, 0, 1])[0].tolist() == [2] * 3
    assert model.predict(observations, deterministic=True, action_masks=np.eye(3))[0].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="2 action masks for 3"):
        model.predict(observations, action_masks=np.ones((2, 3)))
    with warnings.catch_warnings(record=True, action="always") as told:
        for _ in range(2):
            model.predict(observations)
    assert ["trained with action masks" in str(each.message) for each in told] == [True]


def test_the_zoo_evaluates_and_enjoys_with_masks(tmp_path):
    script = """
import gymnasium, sys, toy_envs
from rl_zoo3 import enjoy, train
gymnasium.register("Rules-v0", toy_envs.Rules)
sys.argv[1:] = "--algo primaldual --env Rules-v0 -n 64 --eval-freq 32".split()
train.train()
sys.argv[1:] = "--algo primaldual --env Rules-v0 -n 200 -f logs --no-render".split()
enjoy.enjoy()
"""
    printed = python("-c", script, cwd=tmp_path)
    assert "Eval num_timesteps=64" in printed and "Mean reward" in printed
