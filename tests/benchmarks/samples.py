"""Write the comparison and the ablation of docs/results.md: ``python tests/benchmarks/samples.py OUT [peers] [ablation]``.

Both continue from the runs that ``OUT`` already holds.
"""

import argparse
from pathlib import Path

from sb3_primaldual.experiments import Arm, compare, load_runs, summarise

THRESHOLDS = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "Pendulum-v1": -250,
    "MountainCar-v0": -130,
    "MountainCarContinuous-v0": 90,
}
PEER_SEEDS = dict(zip(THRESHOLDS, (10, 10, 3, 3, 3), strict=True))
ABLATIONS = {
    "defaults": {},
    "no linear terms": {"linear_coef": 0},
    "no gradient through later states": {"next_value_grad": 0},
    "no window": {"window_size": 1},
}


def run(envs, arms, out, seeds, **options):
    thresholds = {env: THRESHOLDS[env] for env in envs}
    compare(envs, arms, out=out, seeds=seeds, thresholds=thresholds, stop_at_threshold=True, **options)


def peers(out):
    run(list(THRESHOLDS), ["primaldual"], out, seeds=10)
    for env, seeds in PEER_SEEDS.items():
        run([env], ["a2c", "ppo", "trpo"], out, seeds)
    summarise(sorted(load_runs(out), key=lambda each: list(THRESHOLDS).index(each.env)), out)


def ablation(out):
    arms = [Arm(label, hyperparams=change) for label, change in ABLATIONS.items()]
    run(list(THRESHOLDS)[:4], arms, out, seeds=10, steps=30_000)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, ablation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.out / name)
