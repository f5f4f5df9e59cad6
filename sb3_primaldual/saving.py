"""Files: writing one without risking the last, and reading a model's or a window's."""

import base64
import io
import json
import os
import re
import shutil
import sys
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sb3_primaldual import formats, stored_code
from sb3_primaldual.formats import FORMAT_KEY, FORMAT_VERSION

type File = str | os.PathLike[str] | io.BufferedIOBase

WINDOW_FORMAT_KEY, WINDOW_FORMAT_VERSION = "primal_dual_window_format", 2
NEEDED_TO_OPEN = ("policy_class", "policy_kwargs", "observation_space", "action_space")


def _beside_folders(path: Path, suffix: str) -> Path:
    """The Zoo gives a model the name of a folder that it has made. With a dot in that name, SB3 would add no suffix."""
    while path.is_dir():
        path = Path(f"{path}{suffix}")
    return path


def write_whole(path: File, suffix: str, write: Callable[[Any], object]) -> None:
    """Write beside the target and rename, so that a kill or a full disk leaves the previous file. Names follow SB3's rules."""
    if not isinstance(path, (str, os.PathLike)):
        write(path)
        return
    target = _beside_folders(Path(path) if Path(path).suffix else Path(f"{Path(path)}{suffix}"), suffix)
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _locate(path: str | os.PathLike[str], suffix: str) -> Path:
    found = _beside_folders(Path(path), suffix)
    return found if found.exists() or found.suffix == suffix else Path(f"{found}{suffix}")


def read_model(path: Any, custom_objects: dict[str, Any]) -> tuple[io.BytesIO, dict[str, Any], dict[str, Any]]:
    """Return the file's content, its settings in today's format with ``custom_objects`` in their places, and those of them
    that the file lacks.

    A file that is damaged or not ours is refused before any pickle runs.
    """
    if isinstance(path, (str, os.PathLike)):
        content = io.BytesIO(_locate(path, ".zip").read_bytes())
    else:
        path.seek(0)
        content = io.BytesIO(path.read())
    try:
        with zipfile.ZipFile(content) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            # The weights are zips too, and what is left of a cut file can open as one of those.
            if "data" not in archive.namelist():
                raise zipfile.BadZipFile("it has no 'data' entry")
            data = json.loads(archive.read("data"))
            system = archive.read("system_info.txt").decode() if "system_info.txt" in archive.namelist() else ""
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is truncated, damaged or not a saved model: {error}.") from error
    if FORMAT_KEY not in data:
        origin = data.get("policy_class", {}).get("__module__")
        clue = f" Its policy comes from {origin}: load it with the algorithm that saved it." if origin else ""
        raise ValueError(f"{path} was not saved by PrimalDualAC.{clue}")
    if data[FORMAT_KEY] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {data[FORMAT_KEY]}, and this release reads {FORMAT_VERSION}. Upgrade sb3-primaldual."
        )

    python = found[1] if (found := re.search(r"Python: (\d+\.\d+)", system)) else "of an unknown version"
    other_python = None if python == "{}.{}".format(*sys.version_info) else python
    for name, entry in data.items():
        if name in custom_objects:
            data[name] = custom_objects[name]
        elif isinstance(entry, dict) and ":serialized:" in entry:
            data[name] = stored_code.unpickle(base64.b64decode(entry[":serialized:"]), name, other_python)
            if name in NEEDED_TO_OPEN and isinstance(data[name], stored_code.Missing):
                data[name]()
    upgraded = formats.upgraded_settings(data)
    upgraded |= {name: value for name, value in custom_objects.items() if name in upgraded}
    return content, upgraded, {name: value for name, value in upgraded.items() if name not in data}


def write_window(path: File, contents: dict[str, np.ndarray]) -> None:
    """As NumPy's ``.npz``, which holds no code, under the suffix that SB3 gives a replay buffer."""
    arrays: Any = contents | {WINDOW_FORMAT_KEY: WINDOW_FORMAT_VERSION}
    write_whole(path, ".pkl", lambda file: np.savez(file, **arrays))


def read_window(path: Any) -> dict[str, np.ndarray]:
    if isinstance(path, (str, os.PathLike)):
        path = _locate(path, ".pkl")
    else:
        path.seek(0)
    try:
        with np.load(path) as arrays:
            contents = dict(arrays)
        version = contents.pop(WINDOW_FORMAT_KEY)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is truncated, damaged or not from PrimalDualAC.save_replay_buffer().") from error
    if version > WINDOW_FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads {WINDOW_FORMAT_VERSION}. Upgrade sb3-primaldual."
        )
    return contents
