"""What the Zoo's ``ExperimentManager`` does differently for our algorithm."""

import importlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path
from pprint import pprint
from typing import Any

lazy from rl_zoo3.exp_manager import ExperimentManager

from sb3_primaldual.zoo.entries import choose_entry, read_entries, refuse_near_miss
from sb3_primaldual.zoo.hyperparams import build_rates, resolve_entry
lazy from sb3_primaldual import PrimalDualAC
lazy from sb3_primaldual.settings import RATES


def read_hyperparameters(manager: ExperimentManager) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of the file, overridden by the trial's and then the command line's, and their record for ``config.yml``."""
    print(f"Loading hyperparameters from: {manager.config}")
    env = manager.env_name.gym_id
    try:
        is_file = manager.config.endswith((".yml", ".yaml", ".py"))
        entries = read_entries(Path(manager.config)) if is_file else importlib.import_module(manager.config).hyperparams
        name, entry = choose_entry(entries, [env, "atari" if manager.is_atari(env) else "default"])
        refuse_near_miss(entries, env, name)
    except ValueError as error:
        raise ValueError(f"Reading {manager.config}: {error}") from error

    hyperparams = resolve_entry(entry, _trial_settings(manager), manager.custom_hyperparams or {})
    if "env_kwargs" in hyperparams and manager.env_kwargs:
        hyperparams["env_kwargs"] = manager.env_kwargs
    record = config_record(hyperparams)
    print(f"Hyperparameters, from the entry {name!r} (those being tuned will be overridden):")
    pprint(record)
    return hyperparams, record


def preprocess_hyperparams(
    manager: ExperimentManager, hyperparams: dict[str, Any], zoo_preprocess: Callable[..., Any]
) -> tuple[Any, ...]:
    """Keep the rates from the Zoo. It would wrap a number in a constant schedule, which the model then does not decay."""
    rates = build_rates(hyperparams)
    others = {key: value for key, value in hyperparams.items() if key not in rates}
    others, *wrappers_and_callbacks = zoo_preprocess(manager, others)
    return others | rates, *wrappers_and_callbacks


@cache
def critic_of(manager: ExperimentManager) -> str:
    """The critic that the entry gets before any tuning. A trial that drew a setting of V would otherwise change it."""
    with closing(manager.create_envs(1, no_log=True)) as env:
        return "q" if PrimalDualAC(env=env, device="cpu", **manager._hyperparams).policy.q_net else "v"


def config_record(hyperparams: dict[str, Any]) -> dict[str, Any]:
    """What goes into ``config.yml``. A schedule goes in as text, since ``enjoy`` could not read a lambda back."""
    return OrderedDict(
        (key, repr(value) if key in RATES and callable(value) else value) for key, value in sorted(hyperparams.items())
    )


def _trial_settings(manager: ExperimentManager) -> dict[str, Any]:
    # The Zoo's own test takes trial 0 for no trial.
    if manager.trial_id is None:
        return {}
    if not (manager.storage and manager.study_name):
        raise ValueError("--trial-id needs the --storage and --study-name of its study.")
    return manager.load_trial(manager.storage, manager.study_name, manager.trial_id)
