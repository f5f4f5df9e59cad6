"""Find the hyperparameters that an algorithm gets on a task."""

import re
import runpy
from argparse import Namespace
from pathlib import Path
from typing import Any

import gymnasium
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_primaldual.zoo import ALGO, HYPERPARAMS_FOLDER
from sb3_primaldual.zoo.hyperparams import find_conf_file


def conf_path(algo: str, conf_file: str | Path | None) -> Path:
    if conf_file is not None:
        return Path(find_conf_file(str(conf_file)))
    if algo == ALGO:
        return HYPERPARAMS_FOLDER / f"{algo}.yml"
    # The Zoo knows where it keeps its own files, which differs between a wheel and a clone.
    return Path(ExperimentManager(Namespace(), algo, next(iter(gymnasium.registry)), log_folder="").config)


def read_entry(path: Path, env: str) -> tuple[str, dict[str, Any]]:
    """Return the name and content of the entry for ``env``.

    The order is the Zoo's, but for one step: another version of the same task comes before ``default``, so that a peer
    does not lose its tuning over a version number.
    """
    entries = _read_file(path)
    names = [env, "atari"] if ExperimentManager.is_atari(env) else [env, *_other_versions(env, entries), "default"]
    for name in names:
        if name in entries:
            if not isinstance(entries[name], dict):
                raise ValueError(f"The entry {name!r} must hold indented 'key: value' lines.")
            return name, entries[name]
    raise ValueError(f"There is no entry for {env!r} and none named {names[-1]!r}, only {list(entries)}.")


def _read_file(path: Path) -> dict[str, Any]:
    try:
        entries = runpy.run_path(str(path)).get("hyperparams") if path.suffix == ".py" else yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(str(error)) from error
    if not isinstance(entries, dict):
        raise ValueError("The file must map environment ids, or 'default', to hyperparameters.")
    return entries


def _other_versions(env: str, entries: dict[str, Any]) -> list[str]:
    """The entries whose id differs from ``env`` in the version alone, newest first."""
    task = re.sub(r"-v\d+$", "", env)
    matches = [re.fullmatch(rf"{re.escape(task)}-v(\d+)", str(name)) for name in entries]
    return [match[0] for match in sorted(filter(None, matches), key=lambda match: -int(match[1]))]
