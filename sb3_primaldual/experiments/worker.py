"""Train one run through the Zoo, in whichever process or machine it was sent to."""

import copy
import importlib
import io
import platform
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch as th
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv
from threadpoolctl import threadpool_limits

from sb3_primaldual import DivergenceError
from sb3_primaldual.experiments.fingerprint import default_arguments
from sb3_primaldual.experiments.plan import Job
from sb3_primaldual.experiments.recorder import EpisodeRecorder, OffTheClock, StopTraining
from sb3_primaldual.experiments.store import Outcome
from sb3_primaldual.zoo import ALGO, register
from sb3_primaldual.zoo.manager import config_record

WARM_UP_STEPS = 256
STEPS_TO_MEASURE_VALUES_ON = 1000
REPORTED_PACKAGES = ("sb3-primaldual", "stable-baselines3", "sb3-contrib", "rl_zoo3", "gymnasium", "torch", "numpy", "numba")

# The CPU clock and the random generators belong to the process, so a Dask worker with several threads must take turns.
_one_run_at_a_time = threading.Lock()
_warmed_up: set[Path] = set()


class RecordedExperiment(ExperimentManager):
    """The Zoo's experiment, with the job's hyperparameters, in a folder of our choice, and with its episodes recorded."""

    def __init__(self, job: Job, folder: str):
        setup = job.setup
        # Env i gets seed + i, so consecutive seeds would share all their envs' seeds but one.
        seed = job.seed * setup.hyperparams.get("n_envs", 1)
        args = Namespace(algo=setup.algo, env=setup.env.id, seed=seed, env_kwargs=None, gym_packages=list(setup.gym_packages))
        super().__init__(
            args, setup.algo, setup.env.id, folder, eval_freq=setup.eval_freq or -1, seed=seed, verbose=0, device="cpu"
        )
        self.entry = setup.hyperparams
        self.kept_observations = STEPS_TO_MEASURE_VALUES_ON if setup.measure_values else 0
        self.save_path = folder
        self.params_path = f"{folder}/{self.env_name}"

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return copy.deepcopy(self.entry), config_record(self.entry)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        # The evaluation env is wrapped too: SB3 pairs up the wrappers of both to share normalisation.
        recorder = EpisodeRecorder(super().create_envs(n_envs, eval_env, no_log), self.kept_observations)
        if not eval_env:
            self.recorder = recorder
        return recorder

    def build_model(self) -> BaseAlgorithm:
        set_random_seed(self.seed)
        built = self.setup_experiment()
        assert built is not None  # None is for -optimize
        return built[0]


def train(job: Job) -> Outcome:
    """Run ``job`` in a temporary folder and return its files, so that no shared disk is needed. A crash is an outcome."""
    outcome = Outcome(versions={"python": platform.python_version()} | {name: version(name) for name in REPORTED_PACKAGES})
    with _one_run_at_a_time, _one_thread(), tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        try:
            register()
            for package in job.setup.gym_packages:
                importlib.import_module(package)
            gymnasium.registry[job.setup.env.id] = job.setup.env  # it may be registered in the caller's own script
            _warm_up(job)
            _learn(job, folder, outcome)
        except Exception as error:
            outcome.fail("crashed", error)
        files = filter(Path.is_file, Path(folder).rglob("*"))
        outcome.files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    return outcome


def _warm_up(job: Job) -> None:
    """Train a throw-away model once, so that no run is charged for imports, compilation or loading a cache."""
    if job.setup.folder in _warmed_up:
        return
    with tempfile.TemporaryDirectory() as folder:
        experiment = RecordedExperiment(job, folder)
        model = experiment.build_model()
        # The run itself reports a failure to learn, along with its episodes up to then.
        with closing(experiment.recorder), suppress(Exception):
            model.learn(min(WARM_UP_STEPS, experiment.n_timesteps))
    _warmed_up.add(job.setup.folder)


def _learn(job: Job, folder: str, outcome: Outcome) -> None:
    setup = job.setup
    experiment = RecordedExperiment(job, folder)
    model = experiment.build_model()
    if setup.algo == ALGO:
        outcome.derived = _derived_settings(model, setup.hyperparams)
    recorder, callbacks = experiment.recorder, experiment.callbacks
    if setup.eval_freq:
        callbacks[-1] = OffTheClock(callbacks[-1], recorder)

    recorder.start(experiment.n_timesteps, setup.episodes, setup.stop_goal)
    try:
        # Not experiment.learn(), which takes Ctrl-C for the end of the run.
        model.learn(experiment.n_timesteps, callback=callbacks or None)
    except StopTraining:
        pass
    except DivergenceError as error:
        outcome.fail("diverged", error)
    finally:
        outcome.steps, outcome.cpu_seconds, outcome.episodes = recorder.steps, recorder.cpu_seconds(), recorder.rows
        recorder.close()
    if recorder.observations:
        outcome.largest_value = _largest_value(model.policy, recorder.observations)
    experiment.save_trained_model(model)


def _derived_settings(model: BaseAlgorithm, hyperparams: dict[str, Any]) -> dict[str, float]:
    """The numbers that the model chose for the settings that were left unset."""
    given = default_arguments(type(model)) | hyperparams
    unset = [name for name, value in given.items() if value is None and name != "seed"]
    return {name: np.asarray(value).item() for name in unset if isinstance(value := getattr(model, name, None), Real)}


@th.no_grad()
def _largest_value(policy: Any, observations: Iterable[Any]) -> float:
    states, _ = policy.obs_to_tensor(np.concatenate(list(observations)))
    return policy.predict_values(states).abs().max().item()


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = th.get_num_threads()
    th.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        th.set_num_threads(threads)
