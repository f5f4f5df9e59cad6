"""With default settings, ``predict_values`` is the exact V^π of the policy that was learnt, in reward units."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from toy_envs import values

from sb3_primaldual import PrimalDualAC
from sb3_primaldual.tabular import MDP


class Finite(gym.Env):
    """Plays ``mdp`` from state 0. A state is shown by its row of ``features``."""

    def __init__(self, mdp, time_limit=np.inf, features=None, noise=0.0):
        self.mdp, self.time_limit, self.noise = mdp, time_limit, noise
        self.features = np.float32(np.eye(mdp.n_states) if features is None else features)
        self.cumulative = mdp.transitions.toarray().cumsum(axis=1)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.features.shape[1:])
        self.action_space = gym.spaces.Discrete(mdp.n_actions)
        self.visits = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.time = 0
        return self.features[0], {}

    def step(self, action):
        self.visits.append(self.state)
        reward, self.time = self.mdp.rewards[self.state, action], self.time + 1
        reward += self.noise and self.np_random.normal(0, self.noise)
        self.state = self.cumulative[self.state * self.mdp.n_actions + action].searchsorted(self.np_random.random(), "right")
        ended = self.state == self.mdp.n_states
        return self.features[0 if ended else self.state], reward, ended, self.time >= self.time_limit, {}


def table(successors, rewards):
    """``successors[s][a]`` lists the equally likely next states, and none ends the episode."""
    transitions = np.zeros((len(successors), 2, len(successors)))
    for s, a in np.ndindex(transitions.shape[:2]):
        transitions[s, a, successors[s][a]] = 1 / max(len(successors[s][a]), 1)
    return MDP(transitions, np.broadcast_to(rewards, transitions.shape[:2]), 0.99, terminations=1 - transitions.sum(axis=2))


def chain(length):
    return [[[s + 1]] * 2 for s in range(length - 1)] + [[[], []]]


def random_chain(seed, ending, time_limit):
    """Six states in which the action does nothing, with noise on the rewards as large as their spread."""
    rng = np.random.default_rng(seed)
    endings = np.tile(rng.uniform(0, 2 * ending, (6, 1)), 2)
    transitions = rng.dirichlet(np.full(6, 0.5), (6, 1)) * (1 - endings[..., None])
    return Finite(MDP(transitions, np.tile(rng.uniform(0, 100, (6, 1)), 2), 0.99, terminations=endings), time_limit, noise=30)


def fork():
    """Chance sends an episode down a poor branch or a rich one, for good. A gradient through V(s′) draws them together."""
    return Finite(table([[[1, 2]] * 2, [[1]] * 2, [[2]] * 2], [[0], [10], [30]]), time_limit=10, noise=5)


TASKS = {
    "a random chain that ends": lambda: random_chain(0, 0.05, np.inf),
    "a random chain with a time limit": lambda: random_chain(1, 0, 50),
    "a random chain with both": lambda: random_chain(2, 0.1, 15),
    "a fork": fork,
    "terminates": lambda: Finite(table(chain(5), [[30], [-10], [0], [20], [50]])),
    "time limit only": lambda: Finite(table([[[(s + 1) % 3]] * 2 for s in range(3)], [[1], [2], [0]]), time_limit=20),
    "500-step chain": lambda: Finite(table(chain(500), 1), features=np.arange(500)[:, None]),
    "random transitions": lambda: Finite(
        table([[[1, 2]] * 2, [[3]] * 2, [[4]] * 2, [[], []], [[], []]], [[0], [0], [0], [1], [0]])
    ),
    "the action picks the state": lambda: Finite(
        table([[[1], [2]], [[3]] * 2, [[]] * 2, [[]] * 2], [[0, 0.9], [0, 0], [0.1, 0.1], [1, 1]])
    ),
}
# These get the default budget. In 30,000 steps, the first ends so seldom that its mean return is itself uncertain by 2.6%.
SLOW_TASKS = ("a random chain that ends", "500-step chain")


def value_error(task, seed, steps=None, **settings):
    """The largest error over the states of the last 5,000 steps, as a share of the largest value."""
    env = TASKS[task]()
    model = PrimalDualAC("MlpPolicy", env, seed=seed, **settings).learn(steps or (100_000 if task in SLOW_TASKS else 30_000))
    with th.no_grad():
        exact = env.mdp.evaluate(model.policy.get_distribution(th.as_tensor(env.features)).distribution.probs.numpy())
    visited = np.unique(env.visits[-5000:])
    return abs(values(model, env.features) - exact)[visited].max() / abs(exact[visited]).max()


@pytest.mark.parametrize("task", TASKS)
def test_values_are_true(task):
    assert value_error(task, seed=0) < 0.05


@pytest.mark.parametrize(("task", "share"), [("a random chain with both", 0.2), ("terminates", 1.0)])
def test_noisy_targets_get_a_longer_window_and_a_lower_rate(task, share):
    model = PrimalDualAC("MlpPolicy", TASKS[task](), seed=0).learn(24_000)
    assert model.rollout_buffer.span == pytest.approx(6000 / share)
    assert model.logger.name_to_value["train/value_learning_rate"] == pytest.approx(share * 1.3e-3 / 13**0.5)


def test_the_logged_initial_value_is_the_first_term_of_the_lagrangian():
    env = TASKS["terminates"]()
    model = PrimalDualAC("MlpPolicy", env, seed=0).learn(3000)
    logged = model.logger.name_to_value["train/initial_value"]
    assert logged == pytest.approx(0.01 * values(model, env.features)[0], rel=1e-4)
    assert logged == pytest.approx(0.01 * np.polyval([50, 20, 0, -10, 30], 0.99), rel=0.05)
