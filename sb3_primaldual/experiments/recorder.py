"""Record the episodes of a training run as they end, and stop the run when it is over."""

import math
import time
from collections import deque

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EventCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_primaldual.experiments.goal import Goal

EPISODE_COLUMNS = ["steps", "cpu_seconds", "return", "length"]


class StopTraining(Exception):
    """Ends ``learn()``. An exception, because some algorithms (ARS) ignore a callback that returns False."""


class EpisodeRecorder(VecEnvWrapper):
    """Keeps one row of ``EPISODE_COLUMNS`` for each episode, in the order in which they ended.

    Returns come from the ``Monitor`` next to the environment, so no wrapper has clipped or normalised them.

    :param kept_observations: Also keep the observations of this many latest steps.
    """

    def __init__(self, venv: VecEnv, kept_observations: int = 0):
        super().__init__(venv)
        self.observations: deque[VecEnvObs] = deque(maxlen=kept_observations)
        self.start()

    def start(self, max_steps: float = math.inf, max_episodes: int | None = None, goal: Goal | None = None) -> None:
        """Start the clock, and say what stops the run.

        :param max_steps: Stop before the total over all envs passes this. An algorithm alone would finish its rollout.
        :param max_episodes: Stop after this many episodes.
        :param goal: Stop when this is reached.
        """
        self.max_steps = max_steps
        self.max_episodes = max_episodes
        self.goal = goal
        self.steps = 0
        self.rows: list[tuple[int, float, float, int]] = []
        self.started_at = time.process_time()

    def cpu_seconds(self) -> float:
        # Never 0, which a coarse clock can give: times are divided by, and drawn on a log scale.
        return max(round(time.process_time() - self.started_at, 6), 1e-6)

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        if self.steps + self.num_envs > self.max_steps:
            raise StopTraining
        observations, rewards, dones, infos = self.venv.step_wait()
        self.steps += self.num_envs
        self.observations.append(observations)
        for index in dones.nonzero()[0]:
            # Losing a life in Atari sets done without ending the episode.
            if episode := infos[index].get("episode"):
                self._record(float(episode["r"]), int(episode["l"]))
        return observations, rewards, dones, infos

    def _record(self, episode_return: float, length: int) -> None:
        self.rows.append((self.steps, self.cpu_seconds(), episode_return, length))
        if len(self.rows) == self.max_episodes:
            raise StopTraining
        if self.goal is not None:
            latest_returns = np.array([row[2] for row in self.rows[-self.goal.window :]])
            if self.goal.episodes_to_reach(latest_returns) is not None:
                raise StopTraining


class OffTheClock(EventCallback):
    """Runs ``callback`` without adding its time to the recorder's."""

    def __init__(self, callback: BaseCallback, recorder: EpisodeRecorder):
        super().__init__(callback)
        self.recorder = recorder

    def _on_step(self) -> bool:
        paused_at = time.process_time()
        keep_going = self._on_event()
        self.recorder.started_at += time.process_time() - paused_at
        return keep_going
