"""Read a Zoo hyperparameter file, and find the entry of a task in it."""

import difflib
import re
import runpy
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
lazy import gymnasium

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folder inside the package; an editable install leaves it at the top of the checkout.
HYPERPARAMS_FOLDER = _PACKAGE / "hyperparams" if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parent / "hyperparams"

NEAR_MISS_SIMILARITY = 0.82


class UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, Hashable) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def find_conf_file(name: str) -> str:
    """Let a shipped file be named without its folder, which differs with every install. The user's own file wins."""
    shipped = HYPERPARAMS_FOLDER / name
    return str(shipped) if shipped.is_file() and not Path(name).exists() else name


def read_entries(path: Path) -> dict[str, Any]:
    """The content of a YAML file, or the ``hyperparams`` of a Python one."""
    try:
        if path.suffix == ".py":
            entries = runpy.run_path(str(path)).get("hyperparams")
        else:
            entries = yaml.load(path.read_bytes(), UniqueKeyLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(str(error)) from error
    if not isinstance(entries, dict):
        raise ValueError("The file must map environment ids, or 'default', to hyperparameters.")
    return {str(name): entry for name, entry in entries.items()}


def choose_entry(entries: dict[str, Any], names: list[str]) -> tuple[str, dict[str, Any]]:
    """The name and content of the first of ``names`` that has an entry."""
    for name in names:
        if name in entries:
            if not isinstance(entries[name], dict):
                raise ValueError(f"The entry {name!r} must hold indented 'key: value' lines.")
            return name, entries[name]
    raise ValueError(f"There is no entry for {names[0]!r} and none named {names[-1]!r}, only {list(entries)}.")


def refuse_near_miss(entries: dict[str, Any], env: str, chosen: str) -> None:
    """Refuse to fall back on the entry ``chosen`` while one that names no environment looks meant for ``env``."""
    if chosen == env:
        return
    for name in entries:
        is_known = name in ("default", "atari") or name in gymnasium.registry or task_name(name) == task_name(chosen)
        if not is_known and _looks_like(name, env):
            raise ValueError(
                f"There is no entry for {env!r}, but there is one for {name!r}, which is no registered environment. "
                f"Correct that id, or give {env!r} an entry of its own."
            )


def task_name(env: str) -> str:
    """The id without its version."""
    return re.sub(r"-v\d+$", "", env)


def _looks_like(name: str, env: str) -> bool:
    def letters_and_digits(text: str) -> str:
        return re.sub(r"v\d+$", "", re.sub(r"[\W_]", "", text.casefold()))

    typed = letters_and_digits(name)
    return any(
        # Other digits, as in Maze5 and Maze7, mean another task of a family.
        re.findall(r"\d+", typed) == re.findall(r"\d+", meant)
        and (sorted(typed) == sorted(meant) or difflib.SequenceMatcher(None, typed, meant).ratio() >= NEAR_MISS_SIMILARITY)
        for meant in map(letters_and_digits, (env, env.rpartition("/")[2]))
    )
