"""Model files: writing one without risking the last, and recognising ours."""

import io
import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import open_path

FORMAT_VERSION = 2
FORMAT_KEY = "primal_dual_format"  # an attribute of the model, so SB3 writes it to the zip's "data"


def write_whole(path: str | os.PathLike[str] | io.BufferedIOBase, content: io.BytesIO) -> None:
    """Write beside the target and rename, so that a kill or a full disk leaves the previous file. Names follow SB3's rules."""
    if not isinstance(path, (str, os.PathLike)):
        path.write(content.getbuffer())
        return
    target = Path(path) if Path(path).suffix else Path(f"{Path(path)}.zip")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {target}: it is a folder.")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read_checked(path: Any) -> tuple[io.BytesIO, int]:
    """Return the file's content and format, having refused, before any pickle runs, one that is damaged or not ours."""
    if isinstance(path, (str, os.PathLike)):
        # With a folder of the same name beside it, SB3 would try to open the folder.
        with open_path(f"{path}.zip" if Path(path).is_dir() else Path(path), "r", suffix="zip") as file:
            content = io.BytesIO(file.read())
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
    return content, data[FORMAT_KEY]


def missing_settings(model: Any, version: int) -> dict[str, Any]:
    """The settings that a file of this format lacks, with the values that it was trained at."""
    return {"advantage_lambda": model.gae_lambda, "barrier_coef": 0.0, "min_std": 0.0} if version == 1 else {}
