"""Train the runs behind docs/returns.md: ``python tests/benchmarks/return_runs.py OUT AGENT ...``.

Each run adds its rows to the CSV file ``OUT`` when it ends, and runs that the file holds are skipped.
``return_tables.py`` turns the file into the tables and the figure.
"""

import argparse
import itertools
import time
from pathlib import Path

import gymnasium as gym
import pandas as pd
import torch as th
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_primaldual import PrimalDualAC

TASKS = ("Hopper-v4", "Walker2d-v4", "HalfCheetah-v4", "Ant-v4", "Humanoid-v4")
CHECKPOINTS = (25_000, 50_000, 100_000, 200_000, 300_000, 500_000, 1_000_000)
COLUMNS = ["agent", "env", "seed", "steps", "cpu_seconds", "return"]
AGENTS = {
    "defaults": (PrimalDualAC, {}),
    "V": (PrimalDualAC, {"critic": "v"}),
    "Q": (PrimalDualAC, {"critic": "q"}),
    "SAC": (SAC, {}),
    "PPO": (PPO, {}),
}


class Checkpoints(BaseCallback):
    """Plays 10 deterministic episodes at each checkpoint. Their time is not counted."""

    def __init__(self, env_id, seed):
        super().__init__()
        self.env, self.seed, self.rows, self.began = Monitor(gym.make(env_id)), seed, [], time.process_time()

    def _on_step(self):
        if self.num_timesteps in CHECKPOINTS:
            paused = time.process_time()
            self.env.reset(seed=10_000 + self.seed)
            self.rows.append((self.num_timesteps, paused - self.began, evaluate_policy(self.model, self.env)[0]))
            self.began += time.process_time() - paused
        return True


def run(agent, env_id, seed, steps):
    algorithm, settings = AGENTS[agent]
    algorithm("MlpPolicy", gym.make(env_id), device="cpu", **settings).learn(128)  # compiles
    model = algorithm("MlpPolicy", gym.make(env_id), seed=seed, device="cpu", **settings)
    model.learn(steps, checkpoints := Checkpoints(env_id, seed))
    return pd.DataFrame([(agent, env_id, seed, *row) for row in checkpoints.rows], columns=COLUMNS).round(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("agents", nargs="+", choices=AGENTS)
    parser.add_argument("--envs", nargs="+", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--steps", type=int, choices=CHECKPOINTS, default=300_000)
    arguments = parser.parse_args()
    th.set_num_threads(1)
    if not arguments.out.exists():
        pd.DataFrame(columns=COLUMNS).to_csv(arguments.out, index=False)
    for seed, agent, env_id in itertools.product(arguments.seeds, arguments.agents, arguments.envs):
        done = pd.read_csv(arguments.out).set_index(COLUMNS[:4]).index
        if (agent, env_id, seed, arguments.steps) not in done:
            rows = run(agent, env_id, seed, arguments.steps)
            rows[~rows.set_index(COLUMNS[:4]).index.isin(done)].to_csv(arguments.out, mode="a", header=False, index=False)
