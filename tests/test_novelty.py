"""The early exploration of finite tasks."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_primaldual import PrimalDualAC
from sb3_primaldual.novelty import Novelty
from sb3_primaldual.pace import FADE_END


@pytest.mark.parametrize(("seed", "unit"), [(0, 1), (1, 1e-3), (2, 1e3)])
def test_it_finds_the_goal_past_the_cliff_in_any_unit(seed, unit):
    env = gym.wrappers.TransformReward(gym.wrappers.RecordEpisodeStatistics(gym.make("CliffWalking-v1")), lambda r: unit * r)
    model = PrimalDualAC("MlpPolicy", env, seed=seed).learn(6000)
    assert len(env.env.return_queue) >= 20 and np.median([*env.env.return_queue][-20:]) >= -30
    assert Novelty.of(model)
    model._pace.age = FADE_END
    assert Novelty.of(model) is None


class Doors(gym.Env):
    """Each episode is one choice, in one of 200 rooms. Opening the door costs 10, except in a few rooms."""

    observation_space, action_space = spaces.MultiDiscrete([20, 10]), spaces.Discrete(2)
    good = np.array([[3, 4], [7, 1], [12, 8], [18, 5]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = self.np_random.integers(self.observation_space.nvec)
        return self.room, {}

    def step(self, action):
        return self.room, action * (10.0 if (self.room == self.good).all(axis=1).any() else -10.0), True, False, {}


def test_an_action_that_is_bad_nearly_everywhere_is_still_found_where_it_is_good():
    model = PrimalDualAC("MlpPolicy", Doors(), seed=0).learn(8000)
    with th.no_grad():
        opens = model.policy.get_distribution(th.as_tensor(Doors.good)).distribution.probs[:, 1]
    assert opens.min() > 0.15  # without the barrier on counts, some room stays near 0.01
