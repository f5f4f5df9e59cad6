"""Find the hyperparameters that an algorithm gets on a task."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import gymnasium
from rl_zoo3.exp_manager import ExperimentManager

from sb3_primaldual.zoo.entries import choose_entry, find_conf_file, read_entries, refuse_near_miss, task_name


def conf_path(algo: str, conf_file: str | Path | None) -> Path:
    if conf_file is not None:
        return Path(find_conf_file(str(conf_file)))
    # The Zoo knows where each algorithm's file is, which differs between a wheel and a clone.
    return Path(ExperimentManager(Namespace(), algo, next(iter(gymnasium.registry)), log_folder="").config)


def read_entry(path: Path, env: str, users_own: bool) -> tuple[str, dict[str, Any]]:
    """Return the name and content of the entry for ``env``.

    The order is the Zoo's, but for one step: another version of the same task comes before ``default``, so that a peer
    does not lose its tuning over a version number.

    :param users_own: Look for a mistyped id. The Zoo's files have none, but list many tasks that are not installed.
    """
    entries = read_entries(path)
    names = [env, "atari"] if ExperimentManager.is_atari(env) else [env, *_other_versions(env, entries), "default"]
    name, entry = choose_entry(entries, names)
    if users_own:
        refuse_near_miss(entries, env, name)
    return name, entry


def _other_versions(env: str, entries: dict[str, Any]) -> list[str]:
    """The entries whose id differs from ``env`` in the version alone, newest first."""
    matches = [re.fullmatch(rf"{re.escape(task_name(env))}-v(\d+)", name) for name in entries]
    return [match[0] for match in sorted(filter(None, matches), key=lambda match: -int(match[1]))]
