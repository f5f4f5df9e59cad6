"""Real subprocesses and made-up runs, for the tests of the Zoo and of compare."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_primaldual.experiments import Run

TESTS = Path(__file__).parent


def child_environment(**variables):
    quiet = {"OMP_NUM_THREADS": "1", "MPLBACKEND": "Agg", "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    return os.environ | quiet | {"PYTHONPATH": str(TESTS), "PYTHONWARNINGS": ""} | variables


def python(*arguments, cwd, status=0):
    """Run Python outside the checkout, and return all that it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=child_environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def made_up_run(returns, label="ours", env="Task-v0", seed=0, threshold=10.0, window=2, status="finished", length=100):
    """Each episode takes ``length`` steps, at 1,000 steps a CPU second."""
    steps = length * np.arange(1.0, len(returns) + 1)
    episodes = pd.DataFrame(
        {"steps": steps, "cpu_seconds": steps / 1000, "return": np.array(returns, float), "length": length}
    )
    total = length * len(returns)
    return Run(
        folder=Path("runs", "arm_0123456789", "a2c", f"task_{seed + 1}"),
        episodes=episodes,
        label=label,
        seed=seed,
        settings={"algo": "a2c", "env": env, "hyperparams": {"n_timesteps": 1000}, "episodes": None, "stop_goal": None},
        conf_file="a2c.yml",
        entry="default",
        gym_packages=[],
        threshold=threshold,
        window=window,
        status=status,
        error="" if status == "finished" else "ValueError: made up",
        traceback="",
        steps=total,
        cpu_seconds=total / 1000,
        largest_value=None,
        versions={"python": "3"},
    )
