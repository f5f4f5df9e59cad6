"""Decide which runs an experiment needs, and refuse a bad request before any of them starts."""

import difflib
import importlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import gymnasium
lazy from gymnasium.envs.registration import EnvSpec
lazy from rl_zoo3 import ALGOS

from sb3_primaldual.experiments.fingerprint import Description, defaults_in_force, fingerprint
from sb3_primaldual.experiments.goal import DEFAULT_WINDOW, Goal
from sb3_primaldual.zoo import ALGO, register
from sb3_primaldual.zoo.hyperparams import require_keys, resolve_entry
lazy from sb3_primaldual.experiments.tuned import conf_path, read_entry


@dataclass(frozen=True)
class Arm:
    """One contestant.

    :param label: Its name in tables and figures.
    :param algo: A Zoo algorithm.
    :param conf_file: A Zoo hyperparameter file, in place of the algorithm's own.
    :param hyperparams: Values that replace those of the file, on every task.
    """

    label: str
    algo: str = ALGO
    conf_file: str | Path | None = None
    hyperparams: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    """One arm on one task: everything about a run but its seed."""

    label: str
    algo: str
    env: EnvSpec
    conf_file: str
    entry: str
    hyperparams: dict[str, Any]
    threshold: float | None
    window: int
    stop_goal: Goal | None
    episodes: int | None
    eval_freq: int | None
    measure_values: bool
    gym_packages: tuple[str, ...]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that changes what a run records. A threshold counts only when it stops the run."""
        settings = {
            "algo": self.algo,
            "env": self.env.id,
            "entry_point": self.env.entry_point,
            "env_kwargs": self.env.kwargs,
            "env_wrappers": [vars(wrapper) for wrapper in self.env.additional_wrappers],
            "gym_packages": self.gym_packages,
            "max_episode_steps": self.env.max_episode_steps,
            "hyperparams": self.hyperparams,
            "episodes": self.episodes,
            "stop_goal": self.stop_goal and vars(self.stop_goal),
            "eval_freq": self.eval_freq,
            "measure_values": self.measure_values,
        }
        if self.algo == ALGO:
            # Our entries say only how they differ from the defaults, so the defaults are settings too.
            settings["defaults"] = defaults_in_force(self.hyperparams)
        describe = Description()
        described = describe(settings)
        trainers = ["sb3_primaldual.zoo" if self.algo == ALGO else "rl_zoo3.exp_manager", ALGOS[self.algo].__module__]
        return described | {"code": describe.code(*trainers, *self.gym_packages)}

    @cached_property
    def folder(self) -> Path:
        """The Zoo log folder of these runs, inside the output folder. The fingerprint makes it unique, not the names."""
        names = [re.sub(r"[^A-Za-z0-9-]+", "_", text)[:40] for text in (self.label, self.env.id)]
        return Path("runs", "_".join([*names, fingerprint([self.label, self.settings])]))


@dataclass(frozen=True)
class Job:
    setup: Setup
    seed: int

    @property
    def folder(self) -> Path:
        # The Zoo spells an id so, and counts experiments from 1.
        return self.setup.folder / self.setup.algo / f"{self.setup.env.id.replace('/', '-')}_{self.seed + 1}"


def plan(
    envs: Sequence[str],
    arms: Sequence[Arm],
    *,
    seeds: int,
    first_seed: int = 0,
    steps: int | None = None,
    episodes: int | None = None,
    thresholds: Mapping[str, float] | None = None,
    window: int = DEFAULT_WINDOW,
    stop_at_threshold: bool = False,
    eval_freq: int | None = None,
    measure_values: bool = False,
    gym_packages: Sequence[str] = (),
) -> list[Job]:
    """List the runs, seed by seed, so that an unfinished experiment has something of every arm."""
    register()
    for package in gym_packages:
        importlib.import_module(package)
    check_whole_numbers(1, seeds=seeds, steps=steps, episodes=episodes, window=window, eval_freq=eval_freq)
    check_whole_numbers(0, first_seed=first_seed)
    _check_names(envs, arms)
    thresholds = check_thresholds(thresholds, envs)

    setups = []
    for env in map(gymnasium.spec, envs):
        threshold = thresholds.get(env.id, env.reward_threshold)
        if stop_at_threshold and threshold is None:
            raise ValueError(f"{env.id} has no threshold of its own to stop at. Give one with --threshold.")
        for arm in arms:
            path, entry, hyperparams = _find_hyperparams(arm, env.id)
            setup = Setup(
                label=arm.label,
                algo=arm.algo,
                env=env,
                conf_file=path.name,
                entry=entry,
                hyperparams=hyperparams | {"n_timesteps": steps or _step_budget(env, hyperparams, episodes)},
                threshold=None if threshold is None else float(threshold),
                window=window,
                stop_goal=Goal(threshold, window) if stop_at_threshold and threshold is not None else None,
                episodes=episodes,
                eval_freq=eval_freq,
                measure_values=measure_values,
                gym_packages=tuple(gym_packages),
            )
            setups.append(setup)
    return [Job(setup, seed) for seed in range(first_seed, first_seed + seeds) for setup in setups]


def check_whole_numbers(minimum: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, int) and value >= minimum):
            raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_thresholds(thresholds: Mapping[str, float] | None, envs: Sequence[str]) -> Mapping[str, float]:
    for env, threshold in (thresholds or {}).items():
        if env not in envs:
            raise ValueError(f"There is a threshold for {env!r}, which is not one of the tasks.{_suggestion(env, envs)}")
        if not math.isfinite(threshold):
            raise ValueError(f"The threshold of {env} must be a finite number, not {threshold}.")
    return thresholds or {}


def _suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(word, list(known), n=1))


def _check_names(envs: Sequence[str], arms: Sequence[Arm]) -> None:
    for env in envs:
        if env not in gymnasium.registry:
            advice = _suggestion(env, gymnasium.registry) or " Name the module that registers it with --gym-packages."
            raise ValueError(f"Unknown environment {env!r}.{advice}")
    for arm in arms:
        if arm.algo not in ALGOS:
            raise ValueError(f"Unknown algorithm {arm.algo!r}. The Zoo has {', '.join(ALGOS)}.")
    for kind, names in {"environment": list(envs), "label": [arm.label for arm in arms]}.items():
        if not names or not all(names):
            raise ValueError(f"Give at least one {kind}, and no empty one.")
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"The {kind} {name!r} is given twice.")


def _find_hyperparams(arm: Arm, env: str) -> tuple[Path, str, dict[str, Any]]:
    path = conf_path(arm.algo, arm.conf_file)
    try:
        name, entry = read_entry(path, env, users_own=arm.conf_file is not None)
        entry = resolve_entry(entry, arm.hyperparams) if arm.algo == ALGO else {**entry, **arm.hyperparams}
        require_keys(entry)
    except ValueError as error:
        raise ValueError(f"{arm.label} on {env}, reading {path}: {error}") from error
    return path, name, entry


def _step_budget(env: EnvSpec, hyperparams: dict[str, Any], episodes: int | None) -> int:
    """The entry's budget, or the most steps that ``episodes`` episodes can take."""
    if episodes is None:
        return int(float(hyperparams["n_timesteps"]))
    if env.max_episode_steps is None:
        raise ValueError(f"{env.id} has no time limit, so --episodes might never end. Add --steps as a cap.")
    n_envs = hyperparams.get("n_envs", 1)
    return math.ceil(episodes / n_envs) * n_envs * env.max_episode_steps
