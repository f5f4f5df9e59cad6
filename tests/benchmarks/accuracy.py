"""Print the checks of the defaults in docs/results.md: ``python tests/benchmarks/accuracy.py``, in about 15 minutes."""

import io
import sys
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.wrappers import TransformObservation, TransformReward
from markdown_tables import print_header, print_row
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from test_learning import frozen_lake_gaps_closed, recent_return
from test_resuming import BREAKS, CHANGES, changed_cartpole, reloaded
from test_scales import ODD_PENDULUMS
from test_values import SLOW_TASKS, TASKS, value_error
from toy_envs import pendulum_return

from sb3_primaldual import PrimalDualAC
from sb3_primaldual.experiments.goal import Goal
from sb3_primaldual.experiments.recorder import EpisodeRecorder, StopTraining


def steps_to_solve_pendulum(seed, n_envs=1, observations=1, rewards=1):
    def rescale(env):  # outside the Monitor, so the recorded returns stay in the task's own units
        return TransformReward(TransformObservation(env, lambda x: x * observations, None), lambda r: r * rewards)

    env = EpisodeRecorder(make_vec_env("Pendulum-v1", n_envs, wrapper_class=rescale))
    env.start(goal=Goal(-250, 20))
    with suppress(StopTraining):
        PrimalDualAC("MlpPolicy", env, seed=seed * n_envs).learn(50_000)
        return np.inf
    return env.steps


def first_line(seed):
    model = PrimalDualAC("MlpPolicy", "CartPole-v0", seed=seed).learn()
    return evaluate_policy(model, make_vec_env("CartPole-v0", seed=seed))[0]


def share_kept(seed, reload):
    model, file = PrimalDualAC("MlpPolicy", "CartPole-v1", seed=seed).learn(20_000), io.BytesIO()
    model.save(file)
    before, model = recent_return(model, 10), PrimalDualAC.load(file, gym.make("CartPole-v1")) if reload else model
    return recent_return(model.learn(5000), 10) / before


@cache
def cartpole_expert(seed):
    return PrimalDualAC("MlpPolicy", "CartPole-v1", seed=seed).learn(30_000)


def on_changed_cartpole(change, fine_tune, seed):
    """The mean return of the episodes that the last 3,000 steps fell in."""
    env = changed_cartpole(**CHANGES[change])
    model = reloaded(cartpole_expert(seed), env, with_window=False) if fine_tune else PrimalDualAC("MlpPolicy", env, seed=seed)
    model.learn(15_000)
    return np.repeat(env.episode_returns, env.episode_lengths)[-3000:].mean()


def on_pendulum(seed, make_env=lambda: "Pendulum-v1", pause=None):
    model = PrimalDualAC("MlpPolicy", make_env(), seed=seed)
    for _ in range(20 if pause else 1):
        model = pause(model.learn(512)) if pause else model.learn(20 * 512)
    return pendulum_return(model)


def on_frozen_lake(gamma, steps, seed):
    return next(frozen_lake_gaps_closed(gamma, steps, seed))


def show(name, measure, seeds, worst, form):
    found = [measure(seed) for seed in range(seeds)]
    print_row(name, seeds, format(np.median(found), form), format(worst(found), form))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    th.set_num_threads(1)
    print_header("Check", "Seeds", "Median", "Worst")
    show("CartPole-v0 after `learn()`: deterministic return", first_line, 10, min, ".0f")
    for name, reload in {"after a `load`": True, "with no `load`": False}.items():
        show(f"CartPole-v1: return kept over 5,000 more steps, {name}", partial(share_kept, reload=reload), 10, min, ".0%")
    variants = {"as it is": {}, "with 8 envs": {"n_envs": 8}}
    variants |= {f"{part} × {factor:,}": {part: factor} for part in ("observations", "rewards") for factor in (1000, 0.001)}
    for name, options in variants.items():
        show(f"Steps to solve Pendulum-v1, {name}", partial(steps_to_solve_pendulum, **options), 5, max, ",.0f")
    pendulums = {"in one run": {}} | {f"with {name}": {"make_env": make} for name, make in ODD_PENDULUMS.items()}
    pendulums |= {f"with {name} every 512": {"pause": pause} for name, pause in BREAKS.items()}
    for name, options in pendulums.items():
        show(f"Pendulum-v1: deterministic return after 10,240 steps, {name}", partial(on_pendulum, **options), 5, min, ".0f")
    for change in CHANGES:
        for name, fine_tune in {"fine-tuned": True, "afresh": False}.items():
            measure = partial(on_changed_cartpole, change, fine_tune)
            show(f"CartPole-v1 with {change}: return after 15,000 steps, {name}", measure, 10, min, ".0f")
    for task in TASKS:
        show(f"Error of V: {task}", partial(value_error, task), 5, max, ".1%")
    show(f"Error of V: {SLOW_TASKS[0]}, early", partial(value_error, SLOW_TASKS[0], steps=30_000), 10, max, ".1%")
    for gamma, steps in ((0.9, 400_000), (0.9, 100_000), (0.99, 100_000)):
        show(
            f"FrozenLake, gap closed at γ = {gamma} in {steps:,} steps",
            partial(on_frozen_lake, gamma, steps),
            3,
            min,
            ".1%",
        )
