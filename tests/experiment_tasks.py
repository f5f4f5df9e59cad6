"""Tiny tasks for the tests of the Zoo and of compare. ``--gym-packages experiment_tasks`` registers them."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Scripted(gym.Env):
    """Episode k (from 1) always returns 100 k. It lasts 5 steps under an even seed and 3 under an odd one."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault = fault
        self.episode = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first_seed = self.first_seed if seed is None else seed
        self.steps_left = 3 if self.first_seed % 2 else 5
        return self.observe(), {}

    def step(self, action):
        if self.fault and self.first_seed == 1 and self.episode == 3:
            self.fault()
        self.steps_left -= 1
        ended = self.steps_left == 0
        reward = 100.0 * self.episode * ended
        self.episode += ended
        return self.observe(), reward, ended, False, {}

    def observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)


def break_down():
    raise RuntimeError("the simulator | broke")


def diverge():
    from sb3_primaldual import DivergenceError

    raise DivergenceError


def die():
    os._exit(3)


def stall_once():
    """The first process to get here writes its id to $STALL_FILE and waits to be killed."""
    marker = Path(os.environ["STALL_FILE"])
    if not marker.exists():
        marker.write_text(str(os.getpid()))
        time.sleep(120)


gym.register("toy/Scripted-v0", Scripted, max_episode_steps=10, reward_threshold=250)
gym.register("Endless-v0", Scripted)
# Each of these goes wrong under seed 1 alone, in the third episode.
for name, fault in {"Breaks": break_down, "Diverges": diverge, "Dies": die, "Stalls": stall_once}.items():
    gym.register(f"{name}-v0", Scripted, max_episode_steps=10, reward_threshold=250, kwargs={"fault": fault})
