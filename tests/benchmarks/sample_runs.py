"""Train the runs behind docs/results.md: ``python tests/benchmarks/sample_runs.py OUT [PART ...]``.

It continues from the runs that ``OUT`` already holds. ``sample_tables.py`` turns them into the tables and the figure.
"""

import argparse
from functools import partial
from pathlib import Path

from sb3_primaldual.experiments import Arm, compare
from sb3_primaldual.zoo import HYPERPARAMS_FOLDER

CLASSIC = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "Pendulum-v1": -250,
    "MountainCar-v0": -130,
    "MountainCarContinuous-v0": 90,
}
THRESHOLDS = CLASSIC | {"LunarLander-v3": 200, "Hopper-v4": 2000, "HalfCheetah-v4": 3000}
PEERS = ("a2c", "ppo", "trpo")
# Runs cut short once they are behind the best peer. A cap in steps is for constant rates: it would shorten a schedule.
# Two unsolved seeds settle a median of three.
CAPS = {
    ("HalfCheetah-v4", "primaldual"): {"steps": 170_000},
    ("Pendulum-v1", "a2c"): {"episodes": 750, "steps": 1_000_000},
    ("Hopper-v4", "a2c"): {"steps": 200_000, "seeds": 2},
    ("Hopper-v4", "ppo"): {"steps": 200_000, "seeds": 2},
    ("HalfCheetah-v4", "a2c"): {"steps": 400_000, "seeds": 2},
}
LONG_RUNS = dict(
    zip([*CLASSIC, "LunarLander-v3", "Hopper-v4"], (80_000, 30_000, 35_000, 65_000, 30_000, 400_000, 1_000_000), strict=True)
)
HELD_OUT = ("FrozenLake8x8-v1", "InvertedDoublePendulum-v5", "Reacher-v5", "BipedalWalker-v3", "Pusher-v5")
FINITE = {"Taxi-v4": (5, 300_000), "CliffWalking-v1": (-30, 50_000)}  # thresholds and budgets

ABLATIONS = (
    Arm("defaults"),
    Arm("no linear terms", hyperparams={"linear_coef": 0}),
    Arm("no gradient through later states", hyperparams={"next_value_grad": 0}),
    Arm("no window", hyperparams={"window_size": 1}),
)
PPO_WITH_OUR_NETWORKS = Arm(
    "PPO with our networks", "ppo", hyperparams={"policy": "sb3_primaldual.policies.MlpPolicy", "normalize": True}
)
A2C_SHAPE = (
    Arm("ON_POLICY", conf_file=HYPERPARAMS_FOLDER / "on_policy.yml"),
    Arm("default A2C", "a2c", Path(__file__).with_name("sb3_defaults.yml")),
)


def race(run, env, arms, seeds, **budget):
    run([env], arms, seeds=seeds, thresholds={env: THRESHOLDS[env]}, stop_at_threshold=True, **budget)


def benchmark(run):
    for env in THRESHOLDS:
        race(run, env, ["primaldual"], 50 if env in CLASSIC else 10, **CAPS.get((env, "primaldual"), {}))
        for peer in PEERS:
            race(run, env, [peer], **{"seeds": 10 if env in CLASSIC else 3} | CAPS.get((env, peer), {}))


def hopper_over_q(run):
    race(run, "Hopper-v4", [Arm("over Q", hyperparams={"critic": "q"})], 10, steps=170_000)


def long(run):
    for env, steps in LONG_RUNS.items():
        run([env], ["primaldual"], seeds=10 if env in CLASSIC else 3, steps=steps, thresholds={env: THRESHOLDS[env]})


def ablation(run):
    for env in CLASSIC:
        race(run, env, ABLATIONS, 10, steps=40_000)
        race(run, env, [PPO_WITH_OUR_NETWORKS], 3)
    race(run, "LunarLander-v3", ABLATIONS, 5, steps=120_000)
    race(run, "LunarLander-v3", [PPO_WITH_OUR_NETWORKS], 3, steps=120_000)


def loss(run):
    run([*CLASSIC, "LunarLander-v3"], A2C_SHAPE, seeds=3, steps=20_000)


def finite(run):
    for env, (threshold, steps) in FINITE.items():
        run([env], ["primaldual"], seeds=5, steps=steps, thresholds={env: threshold}, stop_at_threshold=True)


def held_out(run):
    run(HELD_OUT, ["primaldual", "ppo"], seeds=3, steps=50_000)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (benchmark, hopper_over_q, long, ablation, loss, finite, held_out)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](partial(compare, out=arguments.out / name, jobs=arguments.jobs))
