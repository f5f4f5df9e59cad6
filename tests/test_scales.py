"""The scales never undo learning, and no outlier or choice of units sets them."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from toy_envs import (
    ACTION_SPACES,
    IMAGE,
    VECTOR,
    Bandit,
    Extractor,
    Noise,
    OwnPolicy,
    on_path,
    pendulum_return,
    tiny_model,
    values,
)

from sb3_primaldual import PrimalDualAC

BOX = ACTION_SPACES["Box"]
FAR = spaces.Box(np.float32([900, -1e-3, -50]), np.float32([1100, 1e-3, 0]))
POLICIES = {
    "default": ("MlpPolicy", FAR, {}),
    "stock": (ActorCriticPolicy, FAR, {}),
    "no hidden layer": ("MlpPolicy", FAR, {"net_arch": []}),
    "own network": (OwnPolicy, FAR, {}),
    "own extractor": ("MlpPolicy", FAR, {"features_extractor_class": Extractor}),
    "Dict": ("MultiInputPolicy", spaces.Dict(a=FAR, b=spaces.Discrete(3), c=VECTOR), {}),
    "Dict with an image": (
        "MultiInputPolicy",
        spaces.Dict(a=FAR, b=IMAGE),
        {"features_extractor_kwargs": {"cnn_output_dim": 4}},
    ),
}


def outputs(model, observations):
    """V, and the mean or the probabilities of π."""
    with th.no_grad():
        found = model.policy.get_distribution(model.policy.obs_to_tensor(observations)[0]).distribution
    parts = [part.mean if hasattr(part, "loc") else part.probs for part in (found if isinstance(found, list) else [found])]
    return values(model, observations), th.cat(parts, dim=1).numpy()


def seen_by(env):
    states = [step["state"] for step in env.log[-50:]]
    return (
        {key: np.array([each[key] for each in states]) for key in states[0]}
        if isinstance(states[0], dict)
        else np.array(states)
    )


def drifted(space, action_space):
    """The same spaces, with other observations and rewards."""
    env = Noise(space, action_space)
    env.reward = lambda: 300 * env.np_random.normal() + 50
    return TransformObservation(env, lambda x: x | {"a": 3 * x["a"]} if isinstance(x, dict) else 3 * x, space)


@pytest.mark.parametrize("trained_by", ["us", "the user"])
@pytest.mark.parametrize("rate", [0.0, 1e-12])  # a rate that is not quite 0 lets the scales move
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(POLICIES)))
def test_with_rates_of_0_a_trained_policy_stays_as_it_was(path, seed, kind, rate, trained_by):
    policy, space, options = POLICIES[kind]
    action_space = list(ACTION_SPACES.values())[(seed + (trained_by == "us")) % len(ACTION_SPACES)]
    env = Noise(space, action_space)
    model = tiny_model(env, policy, policy_kwargs=options, seed=seed, n_steps=128, gradient_steps=2)
    if path == "general":
        on_path(model, path)
    if trained_by == "us":
        model.learn(2176)
    else:
        tiny_model(env, policy, policy_kwargs=options).learn(56)  # only so that the env has a log
        for parameter in model.policy.parameters():
            parameter.data += 0.01 * th.randn_like(parameter)
    known, scales = seen_by(env), copy.deepcopy(model.policy.scales.state_dict())
    before = outputs(model, known)

    model.learning_rate = model.value_learning_rate = rate
    model.set_env(drifted(space, action_space))
    model.learn(768)
    for found, expected in zip(outputs(model, known), before, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-3 * abs(expected).max() * bool(rate))
    assert (model.policy.scales.value_unit != scales["value_unit"]) == bool(rate)


def clone_an_expert(policy):
    observations = th.randn(2000, 4) * th.tensor([0.5, 0.5, 0.05, 0.5])
    actions = (observations @ th.tensor([0.1, 0.5, 10, 2]) > 0).long()
    optimizer = th.optim.Adam(policy.parameters(), 3e-3)
    for _ in range(150):
        optimizer.zero_grad()
        (-policy.evaluate_actions(observations, actions)[1].mean()).backward()
        optimizer.step()


def cloned_model(how, env, seed):
    if how == "cloned":
        model = PrimalDualAC("MlpPolicy", env, seed=seed)
        clone_an_expert(model.policy)
        return model
    ppo, model = PPO("MlpPolicy", gym.make("CartPole-v1"), seed=seed), PrimalDualAC(ActorCriticPolicy, env, seed=seed)
    clone_an_expert(ppo.policy)
    if how == "assigned":
        model.policy = ppo.policy
    else:
        model.set_parameters(ppo.get_parameters())
    return model


@pytest.mark.parametrize("how", ["cloned", "copied from PPO", "assigned"])
def test_an_expert_stays_one_and_goes_on_learning(how):
    env = Monitor(gym.make("CartPole-v1"))
    model = cloned_model(how, env, seed=0)
    first = model.policy.action_net.weight.clone()
    model.learn(6000)
    assert env.episode_returns[:4] == [500] * 4 and np.mean(env.episode_returns) > 475
    assert not th.equal(model.policy.action_net.weight, first) and values(model, np.zeros((1, 4), "f")) > 50


def showing_gravity(g):
    return TransformObservation(gym.make("Pendulum-v1", g=g), lambda x: np.append(x, np.float32(g)), spaces.Box(-20, 20, (4,)))


def test_a_feature_that_never_varied_has_no_say_when_it_first_does():
    model = PrimalDualAC("MlpPolicy", showing_gravity(10), seed=0).learn(8000)
    before = pendulum_return(model, showing_gravity(10))
    model.set_env(showing_gravity(10.1))
    assert min(pendulum_return(model.learn(steps), showing_gravity(10.1)) for steps in (0, 32, 2500)) > before - 30 > -250


class Glitch(gym.Wrapper):
    def __init__(self, at, observation=0.0, reward=0.0):
        super().__init__(gym.make("Pendulum-v1"))
        self.left, self.errors = at, (np.float32(observation), reward)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.left -= 1
        return observation + self.errors[0] * (self.left == 0), reward + self.errors[1] * (self.left == 0), *rest


ODD_PENDULUMS = {
    "an early glitch": lambda: Glitch(5, observation=9999),
    "a late glitch": lambda: Glitch(2500, observation=9999),
    "one huge reward": lambda: Glitch(700, reward=1e7),
    "rewards + 1000": lambda: TransformReward(gym.make("Pendulum-v1"), lambda r: r + 1000),
    "rewards − 1000": lambda: TransformReward(gym.make("Pendulum-v1"), lambda r: r - 1000),
}


@pytest.mark.parametrize("oddity", ODD_PENDULUMS)
def test_pendulum_is_learnt_as_without_the_oddity(oddity):
    assert pendulum_return(PrimalDualAC("MlpPolicy", ODD_PENDULUMS[oddity](), seed=0).learn(8000)) > -250


@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_short_window_has_the_scales_of_a_long_one(n_envs):
    """One rollout shows only a part of Pendulum's swing. π does not learn here, so both models see much the same."""
    short, long = (
        PrimalDualAC("MlpPolicy", make_vec_env("Pendulum-v1", n_envs), 0.0, window_size=size, gradient_steps=1, seed=0).learn(
            4000
        )
        for size in (1, 10_000)
    )
    assert float(short.policy.scales.value_unit) == pytest.approx(float(long.policy.scales.value_unit), rel=0.2)
    np.testing.assert_allclose(*(model.policy.scales.observations[0].std for model in (short, long)), rtol=0.2)


@pytest.mark.parametrize(("period", "steps"), [(100, 10_000), (1000, 20_000)])
def test_a_rare_reward_that_recurs_keeps_its_value(period, steps):
    """Most minibatches hold none of the rarer one, so a tight clip on V's gradient would hide it."""
    pulls = iter(range(1, 10**6))
    env = Bandit(spaces.Discrete(2), lambda _: 0.5 + 2.0 * period * (next(pulls) % period == 0))
    model = PrimalDualAC("MlpPolicy", env, seed=0).learn(steps)
    assert np.mean([values(model.learn(200), np.zeros((1, 3), "f")) for _ in range(25)]) == pytest.approx(2.5, rel=0.1)


@pytest.mark.parametrize(("high", "share"), [(100, 0.05), (100, 0.95), (2e6, 0.3)])
def test_the_best_action_is_found_anywhere_in_any_range(high, share):
    env = Bandit(spaces.Box(0, high, (1,)), lambda action: -abs(action / high - share))
    played = PrimalDualAC("MlpPolicy", env, seed=0).learn(20_000).predict(np.zeros(3), deterministic=True)[0]
    assert played / high == pytest.approx(share, abs=0.02)


def test_only_a_stand_in_for_infinity_is_unbounded():
    high = np.float32([1e-6, 1e12, np.finfo(np.float32).max, np.iinfo(np.int64).max])
    radius = tiny_model(Noise(action_space=spaces.Box(-high, high))).policy.action_units.radius
    assert radius.tolist() == pytest.approx([1e-6, 1e12, 1, 1])


class Embedding(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.table, self.received = nn.Embedding(50, 4), set()

    def forward(self, ids):
        self.received.update(ids.flatten().tolist())
        return self.table(ids.long()).flatten(1)


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_the_users_extractor_receives_whole_numbers_as_they_are(dtype):
    env = Noise(spaces.Box(0, 49, (2,), dtype))
    env.observe = lambda: env.np_random.integers(50, size=2).astype(dtype)
    model = tiny_model(env, policy_kwargs={"features_extractor_class": Embedding}, n_steps=64, gradient_steps=1).learn(512)
    assert model.policy.features_extractor.received == set(range(50))


def test_the_older_export_recipe_gives_the_actions_and_values_of_the_policy():
    env = Noise(FAR, BOX)
    model = tiny_model(env).learn(64)
    policy, observations = model.policy, seen_by(env)
    with th.no_grad():
        for_pi, for_v = policy.mlp_extractor(th.as_tensor(observations))
        actions, found = policy.action_net(for_pi).numpy().clip(BOX.low, BOX.high), policy.value_net(for_v).ravel()
    np.testing.assert_allclose(actions, model.predict(observations, deterministic=True)[0], atol=1e-4)
    np.testing.assert_allclose(found, values(model, observations), atol=1e-5)
