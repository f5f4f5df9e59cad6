"""A run that stops and goes on loses nothing, and what the user assigns in between counts."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from toy_envs import ACTION_SPACES, Noise, noise_envs, path_of, pendulum_return, tiny_model, weights

from sb3_primaldual import PrimalDualAC
from sb3_primaldual.task_change import History


def reloaded(model, env, with_window):
    file, window = io.BytesIO(), io.BytesIO()
    model.save(file)
    loaded = PrimalDualAC.load(file, env)
    if with_window:
        model.save_replay_buffer(window)
        loaded.load_replay_buffer(window)
    return loaded


BREAKS = {
    "learn": lambda model: model,
    "set_env": lambda model: model.set_env(gym.make("Pendulum-v1")) or model,
    "save and load": lambda model: reloaded(model, gym.make("Pendulum-v1"), with_window=True),
}


@pytest.mark.parametrize("kind", BREAKS)
def test_a_run_in_pieces_learns_as_an_unbroken_one(kind):
    model = PrimalDualAC("MlpPolicy", "Pendulum-v1", seed=0)
    for _ in range(20):
        model = BREAKS[kind](model.learn(512))
    assert pendulum_return(model) > -250


def test_resuming_without_the_window_does_no_harm():
    model = PrimalDualAC("MlpPolicy", "Pendulum-v1", seed=0).learn(10_000)
    before = pendulum_return(model)
    for _ in range(8):
        model = reloaded(model, gym.make("Pendulum-v1"), with_window=False).learn(512)
    assert pendulum_return(model) > before - 15 > -250


def test_a_checkpoint_holds_the_window_and_the_models_own_file_does_not(tmp_path):
    model = tiny_model(noise_envs(2)[0], window_size=4000, n_steps=500, gradient_steps=1)
    model.learn(4000, CheckpointCallback(1000, tmp_path, save_replay_buffer=True))
    sizes = [(tmp_path / f"rl_model_{steps}_steps.zip").stat().st_size for steps in (2000, 4000)]
    assert sizes[1] - sizes[0] < 3000  # 2,000 more observations alone take 24,000 bytes

    loaded = PrimalDualAC.load(tmp_path / "rl_model_4000_steps", noise_envs(2)[0], window_size=5000)
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_4000_steps.pkl", truncate_last_traj=True)
    window = loaded.learn(1).rollout_buffer
    # The callback runs before its step is stored.
    np.testing.assert_array_equal(window.rewards[:1999], model.rollout_buffer.rewards[:1999])
    np.testing.assert_array_equal(window.observations[:1999], model.rollout_buffer.observations[:1999])
    assert window.size() == 1999 + 500


def test_a_window_of_another_task_or_a_damaged_one_is_refused_and_nothing_is_lost(tmp_path):
    tiny_model(Noise(spaces.Box(0, 1, (5,)))).learn(8).save_replay_buffer(tmp_path / "wider")
    tiny_model(Noise(action_space=ACTION_SPACES["Box"])).learn(8).save_replay_buffer(tmp_path / "continuous")
    (tmp_path / "cut.pkl").write_bytes((tmp_path / "wider.pkl").read_bytes()[:-50])
    model = tiny_model().learn(16)
    for name, message in {"wider": "this model observes", "continuous": "actions", "cut": "truncated"}.items():
        with pytest.raises(ValueError, match=message):
            model.load_replay_buffer(tmp_path / name)
    assert model.rollout_buffer.size() == 16


def test_an_assigned_env_is_a_set_one():
    trained = []
    for attach in (PrimalDualAC.set_env, lambda model, env: setattr(model, "env", env)):
        model = reloaded(tiny_model().learn(8), None, with_window=False)
        attach(model, make_vec_env(Noise, 2, seed=0))
        trained.append(weights(model.learn(64)))
        assert model.rollout_buffer.size() == 32
    assert th.equal(*trained)


def changed_cartpole(**changes):
    env = gym.make("CartPole-v1")
    vars(env.unwrapped).update(changes)
    env.unwrapped.polemass_length = env.unwrapped.masspole * env.unwrapped.length
    return Monitor(env)


CHANGES = {"a long pole and a weak push": {"length": 2.0, "force_mag": 4.0}, "reversed controls": {"force_mag": -10.0}}


@pytest.fixture(scope="module")
def cartpole_expert():
    return PrimalDualAC("MlpPolicy", "CartPole-v1", seed=0).learn(30_000)


def test_a_changed_task_is_learnt_at_the_rates_of_a_new_model(cartpole_expert):
    env = changed_cartpole(**CHANGES["reversed controls"])
    model = reloaded(cartpole_expert, env, with_window=True).learn(16_000)
    assert model.logger.name_to_value["train/learning_rate"] >= 8e-4 / (1 + 16_000 / 2000) ** 0.5
    assert np.convolve(env.episode_returns, np.full(5, 0.2)).max() > 475


@pytest.mark.parametrize(
    ("lapses", "after", "changed"),
    [
        (0, [50, 50], 2),
        (0, [70, 70], 0),
        (0, [70] * 4, 4),
        (0, [80] * 4, 0),
        (2, [50, 50], 0),
        (2, [50] * 4, 4),
        (5, [50] * 4, 0),
    ],
)
def test_a_call_that_begins_with_a_loss_is_of_another_task(lapses, after, changed):
    """π had gone from a level of 20 to one of 100, and fell back to 30 now and then."""
    history = History()
    for level in [20] + [100] * 8 + [30] * lapses + [100] * 7:
        history.add(0, 1.0, level, 1.0)
    history.begin_call(0)
    for level in after:
        history.add(0, 1.0, level, 1.0)
    assert history.changed_blocks() == changed


def test_other_units_of_reward_do_not_cost_the_policy(cartpole_expert):
    env = changed_cartpole()
    reloaded(cartpole_expert, gym.wrappers.TransformReward(env, lambda r: r / 100), with_window=False).learn(3000)
    assert np.mean(env.episode_returns) > 400


def test_forgetting_keeps_the_deterministic_actions(cartpole_expert):
    model, observations = reloaded(cartpole_expert, None, with_window=False), np.random.default_rng(0).normal(size=(99, 4))
    model.policy.forget_preferences()
    assert not th.equal(weights(model), weights(cartpole_expert))
    np.testing.assert_array_equal(*(each.predict(observations, deterministic=True)[0] for each in (model, cartpole_expert)))


@pytest.mark.parametrize("n_envs", [1, 64])
def test_the_same_task_restarts_nothing(n_envs):
    """Many envs pass through the same part of an episode together."""
    model = PrimalDualAC("MlpPolicy", make_vec_env("Pendulum-v1", n_envs), seed=0)
    steps = sum(model.learn(n_envs * 400 if n_envs > 1 else 7000).num_timesteps for _ in range(2))
    assert model.logger.name_to_value["train/learning_rate"] == pytest.approx(8e-4 / (1 + steps / 2000) ** 0.5)


def test_an_assigned_window_size_is_used():
    model = tiny_model().learn(64)
    newest = model.rollout_buffer.rewards[56:64].copy()
    model.window_size = 16
    window = model.learn(8).rollout_buffer
    assert window.size() == 16 and (window.rewards[window.latest(16)[:8]] == newest).all()


def test_an_assigned_schedule_is_used_as_it_is():
    model = tiny_model().learn(64)
    model.lr_schedule = lambda _: 0.01
    assert model.learn(8).policy.optimizer.param_groups[0]["lr"] == 0.01


class NeverTheFirst(CategoricalDistribution):
    def proba_distribution(self, action_logits):
        return super().proba_distribution(action_logits - th.tensor([1e4, 0, 0]))


def test_an_assigned_distribution_is_used():
    env = Noise()
    model = tiny_model(env).learn(8)
    model.policy.action_dist = NeverTheFirst(3)
    assert path_of(model.learn(64)) == "general"
    assert {int(step["action"]) for step in env.log[8:]} == set(model.predict(np.zeros((99, 3)))[0]) == {1, 2}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("gamma", 2, "gamma must be"), ("use_sde", True, "cannot change"), ("clip_range", 0.1, "kl_coef")],
)
def test_an_assignment_that_cannot_be_used_is_refused(name, value, message):
    model = tiny_model()
    with pytest.raises(ValueError, match=message):
        setattr(model, name, value)
    assert getattr(model, name, None) != value
