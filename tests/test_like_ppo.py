"""What scripts do to a PPO model beyond SB3's documentation. Where both algorithms can run a test, both do."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3 import PPO, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.policies import ActorCriticPolicy
from toy_envs import ACTION_SPACES, VECTOR, Cue, Noise, OwnPolicy, noise_envs, on_path, tiny_model, weights

from sb3_primaldual import PrimalDualAC

BOX = ACTION_SPACES["Box"]
OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


def tiny_ppo(env=None, policy="MlpPolicy", **kwargs):
    return PPO(policy, env or Noise(), n_steps=8, batch_size=8, n_epochs=1, seed=0, **kwargs)


@pytest.fixture(params=[tiny_ppo, tiny_model], ids=["PPO", "ours"])
def build(request):
    return request.param


def actions(model):
    return model.predict(OBSERVATIONS, deterministic=True)[0]


def test_many_threads_may_predict(path):
    model = tiny_model(Noise(action_space=BOX), path=path).learn(16)
    batches = [np.tile(OBSERVATIONS[index], (1 + 7 * index, 1)) for index in range(20)] * 20
    expected = [model.predict(batch, deterministic=True)[0] for batch in batches]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda batch: model.predict(batch, deterministic=True)[0], batches))
    assert all(map(np.array_equal, found, expected, strict=True))


@pytest.mark.parametrize("options", [{}, {"use_sde": True}], ids=["Gaussian", "gSDE"])
def test_models_trained_in_turns_or_in_threads_give_what_each_gives_alone(path, options):
    def new(seed):
        return tiny_model(Noise(copy.deepcopy(VECTOR), BOX), path=None if options else path, seed=seed, **options)

    alone, in_turns = [weights(new(seed).learn(96)) for seed in (1, 2)], [new(1), new(2)]
    for model in in_turns * 12:
        model.learn(8, reset_num_timesteps=False)
    with ThreadPoolExecutor(2) as pool:
        in_threads = list(pool.map(lambda seed: new(seed).learn(96), (1, 2)))
    assert all(map(th.equal, alone * 2, map(weights, in_turns + in_threads), strict=True))


def test_every_entry_of_the_state_dict_can_be_averaged_and_perturbed(build):
    model = build(Noise(action_space=BOX)).learn(16)
    state, before = copy.deepcopy(model.policy.state_dict()), actions(model)
    model.policy.load_state_dict({name: th.stack([value, value]).mean(dim=0) for name, value in state.items()})
    np.testing.assert_array_equal(actions(model), before)
    model.policy.load_state_dict({name: value + 0.01 * th.randn_like(value) for name, value in state.items()})
    assert 0 < abs(actions(model) - before).max() < 1 and weights(model.learn(8)).isfinite().all()


@pytest.mark.parametrize("policy", ["MlpPolicy", ActorCriticPolicy, OwnPolicy])
def test_a_policy_can_be_pickled(build, policy):
    model = build(Noise(action_space=BOX), policy).learn(16)
    expected = actions(model)
    np.testing.assert_allclose(actions(pickle.loads(pickle.dumps(model.policy))), expected, atol=1e-5)


def test_a_stock_policy_can_be_assigned_trained_and_saved():
    model, policy = tiny_model(Noise(action_space=BOX)).learn(8), ActorCriticPolicy(VECTOR, BOX, lambda _: 1e-3, [5])
    expected, model.policy = actions(policy), policy
    np.testing.assert_allclose(actions(model), expected, atol=1e-6)
    model.learn(64).save(file := io.BytesIO())
    assert abs(actions(policy) - expected).max() > 0
    np.testing.assert_array_equal(actions(PrimalDualAC.load(file)), actions(model))


@pytest.mark.parametrize("kind", [th.optim.Adam, th.optim.RMSprop])
def test_a_replaced_optimiser_is_used_and_saved(kind):
    model = tiny_model().learn(8)
    model.policy.optimizer = kind(model.policy.parameters())
    model.learn(8).save(file := io.BytesIO())
    for optimizer in PrimalDualAC.load(file, Noise()).learn(8).policy.optimizers.values():
        assert type(optimizer) is kind and [state["step"] for state in optimizer.state.values()] == [4] * 6


def test_load_under_inference_mode_and_with_n_envs(build):
    model = build(Noise(action_space=BOX)).learn(8)
    model.save(file := io.BytesIO())
    with th.inference_mode():
        np.testing.assert_array_equal(actions(type(model).load(file, n_envs=3)), actions(model))


def test_a_dict_of_one_box_learns_as_the_box(path):
    keyed = TransformObservation(Noise(), lambda x: {"x": x}, spaces.Dict(x=VECTOR))
    assert th.equal(
        *(weights(tiny_model(*each, path).learn(64)) for each in ((keyed, "MultiInputPolicy"), (None, "MlpPolicy")))
    )


@pytest.mark.parametrize("policy", ["MlpPolicy", "MultiInputPolicy"])
def test_tuple_observations(policy):
    env = Cue(lambda cue: (1, cue, np.ones(3, "f")), spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2), VECTOR]))
    PrimalDualAC(policy, env, seed=0).learn(800).save(file := io.BytesIO())
    model = PrimalDualAC.load(file, env).learn(1)
    assert [model.predict(env.show(cue), deterministic=True)[0] for cue in (0, 1)] == [0, 1]
    blackjack = gym.make("Blackjack-v1")
    assert PrimalDualAC(policy, blackjack).learn(64).predict(blackjack.reset()[0])[0] in (0, 1)


@pytest.mark.parametrize("eps", [0, th.tensor(1e-8)])
def test_any_epsilon_of_adam(path, eps):
    model = tiny_model(path=path, policy_kwargs={"optimizer_kwargs": {"eps": eps}})
    before = weights(model)
    assert 0 < (weights(model.learn(32)) - before).abs().max() < 0.1


@pytest.mark.parametrize(("steps", "logged"), [(40, [40]), (512, [512]), (520, [512, 520])])
def test_the_end_of_a_run_is_logged_once(tmp_path, steps, logged):
    model = tiny_model()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(steps)
    rows = np.atleast_1d(np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True))
    assert rows["timetotal_timesteps"].tolist() == logged and rows["trainn_updates"][-1] > 0


def test_locals_at_the_end_of_a_rollout_are_those_of_ppo(path):
    class Look(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            self.seen = dict(self.locals)

    ours, theirs = Look(), Look()
    on_path(tiny_model(noise_envs(2, p_truncate=0)[0]), path).learn(1, ours)
    tiny_ppo(noise_envs(2, p_truncate=0)[0]).learn(1, theirs)
    assert set(theirs.seen) <= set(ours.seen) and ours.seen["n_steps"] == theirs.seen["n_steps"]
    for name in ("values", "actions", "log_probs", "new_obs", "dones"):
        assert np.shape(ours.seen[name]) == np.shape(theirs.seen[name])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "MlpLstmPolicy"}, "RecurrentPPO"),
        ({"replay_buffer_class": HerReplayBuffer}, "For HER, use SAC"),
        ({"one_minus_gamma": 0.01}, "gamma=1 - one_minus_gamma"),
    ],
)
def test_a_refusal_points_the_right_way(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(**arguments)
