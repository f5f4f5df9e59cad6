"""It learns, with default settings, on every kind of space and through ordinary oddities."""

from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import ACTION_SPACES, IMAGE, VECTOR, Cue, Noise, picture, tiny_model, weights

from sb3_primaldual import DivergenceError, PrimalDualAC, upkeep
from sb3_primaldual.tabular import MDP, solve_exact


def score(model, env):
    """The mean reward of a step of ``Cue``: 1 at best, and about 0.5 by chance."""
    return evaluate_policy(model, Monitor(env), 5)[0] / 10


def recent_return(model, episodes=20):
    return np.mean([episode["r"] for episode in list(model.ep_info_buffer)[-episodes:]])


def test_the_first_line_of_the_readme():
    model = PrimalDualAC("MlpPolicy", "CartPole-v0", seed=0).learn()
    assert evaluate_policy(model, Monitor(gym.make("CartPole-v0")), 5)[0] >= 195


@pytest.mark.parametrize("space", ACTION_SPACES)
def test_each_kind_of_action(space):
    env = Cue(action_space=ACTION_SPACES[space])
    assert score(PrimalDualAC("MlpPolicy", env, seed=0).learn(14_000 if space == "Box" else 1000), env) > 0.85


@pytest.mark.parametrize(("low", "high"), [(-0.001, 0.001), (200, 1000)])
def test_actions_in_any_units(low, high):
    env = Cue(action_space=spaces.Box(low, high, (1,)))
    assert score(PrimalDualAC("MlpPolicy", env, seed=0).learn(8000), env) > 0.85


def test_gsde():
    env = Cue(action_space=spaces.Box(-1, 1, (1,)))
    assert (
        score(
            PrimalDualAC("MlpPolicy", env, seed=0, use_sde=True, sde_sample_freq=2, policy_kwargs={"log_std_init": -3}).learn(
                1500
            ),
            env,
        )
        > 0.8
    )


@pytest.mark.parametrize(
    ("policy", "space", "show"),
    [
        ("MlpPolicy", spaces.Discrete(2), int),
        ("MlpPolicy", spaces.Box(0, 1e6, (2,), np.float64), lambda cue: np.array([1e5 + cue, 7])),
        ("MlpPolicy", spaces.Box(0, 9, (1,), np.int16), lambda cue: np.int16([cue])),
        ("MlpPolicy", spaces.Box(0, 9, (1,), np.float16), lambda cue: np.float16([cue])),
        ("MultiInputPolicy", spaces.Dict(a=VECTOR, b=spaces.Discrete(2)), lambda cue: {"a": np.ones(3, "f"), "b": cue}),
        ("CnnPolicy", IMAGE, picture),
    ],
    ids=["Discrete", "float64 with a constant", "integers", "float16", "Dict", "pixels"],
)
def test_each_kind_of_observation(policy, space, show):
    env = Cue(show, space)
    assert score(PrimalDualAC(policy, env, seed=0).learn(400 if policy == "CnnPolicy" else 800), env) == 1


@pytest.mark.parametrize(("observation_scale", "reward_scale"), [(1024, 1), (1 / 1024, 1), (1, 1024), (1, 1 / 1024)])
def test_units_do_not_change_what_is_learnt(observation_scale, reward_scale):
    """Powers of two scale floats exactly. Only the first rollout, taken before any statistic exists, could differ."""

    def actions(observation_scale, reward_scale):
        env = TransformObservation(gym.make("CartPole-v1"), lambda x: x * observation_scale, None)
        model = PrimalDualAC("MlpPolicy", TransformReward(env, lambda r: r * reward_scale), seed=0)
        model.policy.action_net.weight.data.zero_()
        model._pace.own_weights = upkeep.checksums(model.policy)  # or it would count as trained by the user
        return weights(model.learn(640))

    th.testing.assert_close(actions(observation_scale, reward_scale), actions(1, 1))


def test_under_vec_normalize():
    model = PrimalDualAC("MlpPolicy", VecNormalize(DummyVecEnv([lambda: Monitor(gym.make("CartPole-v0"))])), seed=0)
    assert recent_return(model.learn(8000), 10) > 170


def test_a_resumed_run_keeps_its_return(tmp_path):
    model = PrimalDualAC("MlpPolicy", "CartPole-v0", seed=0).learn(12_000)
    model.save(tmp_path / "model")
    resumed = PrimalDualAC.load(tmp_path / "model", gym.make("CartPole-v0")).learn(4000)
    assert recent_return(resumed) >= 0.9 * recent_return(model) > 170


def frozen_lake_gaps_closed(gamma, steps, seed):
    """After each further ``steps`` of one run."""
    env = gym.make("FrozenLake-v1")
    mdp, model = MDP.from_env(env, gamma), PrimalDualAC("MlpPolicy", env, gamma=gamma, seed=seed)
    uniform = mdp.evaluate(np.full((16, 4), 0.25))
    while model.learn(steps, reset_num_timesteps=False):
        learnt = mdp.evaluate(model.predict(np.arange(16), deterministic=True)[0])
        yield (learnt - uniform).sum() / (solve_exact(mdp).values - uniform).sum()


def test_it_closes_the_gap_to_the_optimum_on_frozen_lake():
    # Two actions beside the goal differ by far less than the noise, so the choice between them changes from window to window.
    assert np.median([*islice(frozen_lake_gaps_closed(gamma=0.9, steps=64_000, seed=0), 5)]) >= 0.95


class Odd(Cue):
    """``Cue``, with each step passed through ``change(step number, observation, reward, terminated, truncated)``."""

    def __init__(self, change):
        super().__init__()
        self.change, self.n_steps = change, 0

    def step(self, action):
        self.n_steps += 1
        return *self.change(self.n_steps, *super().step(action)[:4]), {}


ODDITIES = {
    "the cue first moves late": lambda n, x, r, *ends: (x * (n > 1000), r, *ends),
    "another feature first moves late": lambda n, x, r, *ends: (x + np.float32([0, 0, 1e3 * (n > 1000) * (n % 3)]), r, *ends),
    "no reward at first": lambda n, x, r, *ends: (x, r * (n > 1000), *ends),
    "one huge reward": lambda n, x, r, *ends: (x, r + 1e6 * (n == 100), *ends),
    "one huge first reward": lambda n, x, r, *ends: (x, r + 1e6 * (n == 1), *ends),
    "one-step episodes": lambda n, x, r, *_: (x, r, True, False),
    "episodes never end": lambda n, x, r, *_: (x, r, False, False),
    "NaN after the end": lambda n, x, r, _, end: (x * (np.nan if end else 1), r, end, False),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_oddities_train_normally(oddity):
    model = PrimalDualAC("MlpPolicy", Odd(ODDITIES[oddity]), seed=0).learn(5000)
    with th.no_grad():
        chances = model.policy.get_distribution(th.tensor([[0.0, 1, 0], [1, 1, 0]])).distribution.probs.diag()
    assert chances.min() > 0.9


def test_a_budget_shorter_than_one_rollout():
    model = PrimalDualAC("MlpPolicy", Cue())
    before = weights(model)
    assert th.equal(weights(model.learn(0)), before)
    assert not th.equal(weights(model.learn(1)), before) and model.num_timesteps == model.n_steps


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("where", ["reward", "observation"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_bad_number_is_refused_before_anything_changes(path, where, bad):
    def change(n, x, r, *ends):
        return (
            x + np.float64(bad if n == 13 and where == "observation" else 0),
            bad if n == 13 and where == "reward" else r,
            *ends,
        )

    model = tiny_model(Odd(change), path=path).learn(8)
    before = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
    with pytest.raises(ValueError, match=f"{where} that is NaN or infinite"):
        model.learn(8)
    th.testing.assert_close(model.policy.state_dict(), before, rtol=0, atol=0)
    assert weights(model.learn(16)).isfinite().all()


@pytest.mark.parametrize(
    ("path", "optimizer"), [("compiled", th.optim.Adam), ("general", th.optim.Adam), ("general", th.optim.SGD)]
)
def test_divergence_stops_with_finite_weights(path, optimizer):
    settings = {"learning_rate": 1e6, "value_learning_rate": 1e6, "max_grad_norm": np.inf, "normalize_advantage": False}
    networks = {"layer_norm": False, "optimizer_class": optimizer, "net_arch": [16] * 4}
    model = tiny_model(Noise(action_space=ACTION_SPACES["Box"]), path=path, policy_kwargs=networks, **settings)
    with pytest.raises(DivergenceError, match="diverged"):
        model.learn(5000)
    assert weights(model).isfinite().all()
