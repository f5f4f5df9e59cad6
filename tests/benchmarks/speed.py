"""Print the tables of docs/speed.md: ``make bench``, or ``python tests/benchmarks/speed.py [PART ...]``.

The contestants of a row take turns, and the row shows the median of each one's rounds, so a busy machine slows both.
"""

# ruff: noqa: E402
import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

# Before the libraries read them. JAX has no setting for its threads, so the process keeps to one core.
os.environ["OMP_NUM_THREADS"] = "1"
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from markdown_tables import print_header, print_row
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_primaldual import PrimalDualAC, presets

ROUNDS = 5


class Still(gym.Env):
    """Costs next to nothing, whatever the size of its observations."""

    action_space = spaces.Discrete(4)

    def __init__(self, observation_space):
        self.observation_space = observation_space
        self.observations = [observation_space.sample() for _ in range(16)]

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observations[0], {}

    def step(self, action):
        self.time += 1
        return self.observations[self.time % 16], float(action == self.time % 4), self.time == 200, False, {}


class OwnPolicy(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(obs, deterministic)


def race(*works, rounds=ROUNDS):
    """CPU microseconds for each unit of each work, after a warm-up. A work returns how many units it did."""

    def timed(work):
        start = time.process_time()
        return 1e6 / work() * (time.process_time() - start)

    return np.median([[timed(work) for work in works] for _ in range(rounds + 1)][1:], axis=0)


def learning(model, steps):
    def work():
        before = model.num_timesteps
        return model.learn(steps, reset_num_timesteps=False).num_timesteps - before

    return work


def repeated(call, times):
    return lambda: len([call() for _ in range(times)])


def general(model):
    model.policy.action_net.register_forward_hook(lambda *_: None)  # any hook rules out the compiled path
    return model


def show(work, peer, ours, theirs):
    print_row(work, peer, f"{ours:,.1f}", f"{theirs:,.1f}", f"{theirs / ours:.1f}×")


def peers():
    import sbx

    print_header("Work", "Against", "Ours, µs", "Theirs, µs", "Ratio")
    for env in ("CartPole-v1", "Pendulum-v1"):
        models = [algorithm("MlpPolicy", env, seed=0) for algorithm in (PrimalDualAC, PPO, sbx.PPO)]
        ours, ppo, jax_ppo = race(*(learning(model, 4096) for model in models))
        show(f"`learn` on {env}, a step", "SB3 PPO", ours, ppo)
        show(f"`learn` on {env}, a step", "SBX PPO", ours, jax_ppo)
        observation = models[0].observation_space.sample().clip(-1, 1)
        show(f"`predict` on {env}", "SB3 PPO", *race(*(repeated(partial(m.predict, observation), 2000) for m in models[:2])))

    shape = {key: presets.PAPER["policy_kwargs"][key] for key in ("net_arch", "activation_fn", "ortho_init")}
    paper, a2c = (
        PrimalDualAC("MlpPolicy", "CartPole-v1", **presets.PAPER),
        A2C("MlpPolicy", "CartPole-v1", n_steps=1, policy_kwargs=shape),
    )
    show("`learn` with `presets.PAPER`, a step", "SB3 A2C at that shape", *race(learning(paper, 1000), learning(a2c, 200)))


def paths():
    print_header("Work, a step", "Against", "Ours, µs", "Theirs, µs", "Ratio")
    cases = {
        "8 envs of CartPole-v1": ("CartPole-v1", 8, {}),
        "64 envs of CartPole-v1": ("CartPole-v1", 64, {}),
        "256×256 networks on Hopper-v4": ("Hopper-v4", 1, {"net_arch": [256, 256]}),
        "1024×1024 networks on CartPole-v1": ("CartPole-v1", 1, {"net_arch": [1024, 1024]}),
    }
    for name, (env, n_envs, shape) in cases.items():
        ours, other = (
            PrimalDualAC("MlpPolicy", make_vec_env(env, n_envs), policy_kwargs=shape, critic="v").learn(256) for _ in range(2)
        )
        steps = 128 if "1024" in name else 1024
        show(f"`learn`, {name}", "the general path", *race(learning(ours, steps), learning(general(other), steps), rounds=3))

    # The Zoo cannot add a hook, but a trace of weight decay rules out the compiled path too.
    decay = "policy_kwargs:dict(optimizer_kwargs=dict(eps=1e-5, weight_decay=1e-12))"
    train = [sys.executable, "-m", "rl_zoo3.train", "--algo", "primaldual", "-n", "10240", "--log-interval", "-1"]
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.run, cwd=folder, capture_output=True, text=True, check=True)
        rates = [re.findall(r"fps +\| (\d+)", run([*train, *more]).stdout)[-1] for more in ([], ["-params", decay])]
    show("`rl_zoo3.train` on CartPole-v1", "the general path", *(1e6 / int(rate) for rate in rates))


def other_policies():
    print_header("Policy", "Ours, µs a sample", "PPO, µs a sample", "Ratio", "Ours, µs a step", "PPO, µs a step")
    vector = spaces.Box(-1, 1, (8,))
    cases = {
        "4×84×84 images": ("CnnPolicy", spaces.Box(0, 255, (4, 84, 84), np.uint8), 256),
        "Dict observations": ("MultiInputPolicy", spaces.Dict(a=vector, b=spaces.Discrete(5)), 2048),
        "A custom policy": (OwnPolicy, vector, 2048),
    }
    for name, (policy, space, steps) in cases.items():
        ours, ppo = PrimalDualAC(policy, Still(space)), PPO(policy, Still(space), n_steps=steps)
        per_step = race(learning(ours, steps // 2), learning(ppo, steps), rounds=3)
        # Each step goes through the networks once to act, and then in minibatches.
        per_sample = per_step / (1 + ours.gradient_steps * ours.batch_size / ours.n_steps, 1 + ppo.n_epochs)
        print_row(
            name, *(f"{x:,.1f}" for x in per_sample), f"{per_sample[1] / per_sample[0]:.1f}×", *(f"{x:,.0f}" for x in per_step)
        )


def limits():
    model, env = PrimalDualAC("MlpPolicy", "CartPole-v1").learn(4096), make_vec_env("CartPole-v1")
    env.reset()
    matrix = th.rand(1024, 1024)
    works = [learning(model, 4096), repeated(partial(env.step, np.zeros(1, int)), 5000), repeated(model.train, 50)]
    step, bare, train, product = race(*works, repeated(lambda: matrix @ matrix, 5))
    # Two operations for each weight and sample: forward, twice backward, and for π once more as π_old.
    sizes = {name: part.weight.numel() for name, part in model.policy.named_modules() if isinstance(part, nn.Linear)}
    operations = 2 * model.batch_size * sum(size * (3 if "value" in name else 4) for name, size in sizes.items())
    update = train / model.gradient_steps
    ours, best = operations / update / 1e3, 2 * 1024**3 / product / 1e3
    print_header("On CartPole-v1", "Ours", "Limit", "Distance")
    print_row(
        "An update",
        f"{update:.0f} µs, {ours:.0f} GFLOP/s",
        f"{best:.0f} GFLOP/s: torch on 1024×1024 matrices",
        f"{best / ours:.1f}×",
    )
    print_row("A step of `learn`", f"{step:.0f} µs", f"{bare:.0f} µs: the bare VecEnv", f"{step / bare:.1f}×")


def growth():
    print_header("Steps so far", "µs a step, default window", "µs a step, a window of 163,840", "Resident MiB, both together")
    small = PrimalDualAC("MlpPolicy", "CartPole-v1", seed=0)
    large = PrimalDualAC("MlpPolicy", "CartPole-v1", seed=0, window_size=163_840)
    for _ in range(4):
        times = race(*(learning(model, 8192) for model in (small, large)), rounds=7)
        print_row(
            f"{large.num_timesteps:,}", *(f"{x:.0f}" for x in times), f"{psutil.Process().memory_info().rss / 2**20:.1f}"
        )
    (late,) = race(learning(small.learn(2_000_000 - small.num_timesteps, reset_num_timesteps=False), 8192))
    print_row(f"{small.num_timesteps:,}", f"{late:.0f}", "", f"{psutil.Process().memory_info().rss / 2**20:.1f}")


def start_up():
    script = """
import time, stable_baselines3
clock = [time.process_time()]
from sb3_primaldual import PrimalDualAC
clock.append(time.process_time())
for env in ("CartPole-v1", "Pendulum-v1"):
    model = PrimalDualAC("MlpPolicy", env)
    clock.append(time.process_time())
    model.learn(64)
    clock.append(time.process_time())
print(*(f"{clock[i + 1] - clock[i]:.2f}" for i in (0, 2, 4)))
"""
    print_header("CPU seconds", "Import, beyond SB3's", "First `learn`", "Then a first one with Box actions")
    with tempfile.TemporaryDirectory() as cache:
        for name in ("After an install", "Later"):
            printed = subprocess.check_output(
                [sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": cache}, text=True
            )
            print_row(name, *printed.split())


def summary():
    from sb3_primaldual.experiments import Arm, plan, store, summarise

    with tempfile.TemporaryDirectory() as folder:
        for job in plan.plan(
            ["CartPole-v1", "Acrobot-v1"], [Arm(algo, algo) for algo in ("primaldual", "a2c", "ppo", "trpo")], seeds=125
        ):
            episodes = [(100 * k, k / 10, k + job.seed, 100) for k in range(1, 501)]
            store.save_run(Path(folder), job, store.Outcome(steps=50_000, cpu_seconds=50, episodes=episodes))
        start = time.process_time()
        summarise(folder, folder)
    print(f"\nSummarising 1,000 runs of 500 episodes takes {time.process_time() - start:.1f} s.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (growth, peers, paths, other_policies, limits, start_up, summary)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in [parts[name] for name in parser.parse_args().parts]:
        part()
