"""Runs on disk: a Zoo folder, with ``run.json`` and ``episodes.csv`` added."""

import json
import shutil
import tempfile
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from filelock import FileLock

from sb3_primaldual.experiments.plan import Job
from sb3_primaldual.experiments.recorder import EPISODE_COLUMNS

FORMAT_VERSION = 1
STAGING_NAME = ".writing"
LOCK_NAME = ".lock"
# Not a part of run.json, which stays as the first release reads it.
DERIVED_NAME = "derived_settings.json"

type Status = Literal["finished", "diverged", "crashed"]


@dataclass
class Outcome:
    """What a worker sends back."""

    status: Status = "finished"
    error: str = ""
    traceback: str = ""
    steps: int = 0
    cpu_seconds: float = 0.0
    largest_value: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    episodes: list[tuple[int, float, float, int]] = field(default_factory=list)
    derived: dict[str, float] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    def fail(self, status: Status, error: BaseException) -> Outcome:
        self.status = status
        self.error = f"{type(error).__name__}: {error}"
        self.traceback = "".join(traceback.format_exception(error))
        return self


@dataclass(frozen=True, eq=False)
class Run:
    """A stored run. ``episodes`` has the columns steps, cpu_seconds, return and length, in the order the episodes ended."""

    folder: Path
    episodes: pd.DataFrame
    label: str
    seed: int
    settings: dict[str, Any]
    conf_file: str
    entry: str
    gym_packages: Sequence[str]
    threshold: float | None
    window: int
    status: Status
    error: str
    traceback: str
    steps: int
    cpu_seconds: float
    largest_value: float | None
    versions: dict[str, str]
    derived: dict[str, float] = field(default_factory=dict)

    @property
    def env(self) -> str:
        return self.settings["env"]

    @property
    def log_folder(self) -> Path:
        """What the Zoo's commands take as ``-f``. Runs share it exactly when they differ in the seed alone."""
        return self.folder.parent.parent

    @property
    def fingerprint(self) -> str:
        return self.log_folder.name.rpartition("_")[2]


def save_run(out: Path, job: Job, outcome: Outcome) -> None:
    """Write beside the run's folder and rename, so that a run is either whole or absent."""
    results = dict(vars(outcome))
    files, episodes = results.pop("files"), results.pop("episodes")
    if derived := results.pop("derived"):
        files = files | {DERIVED_NAME: json.dumps(derived).encode()}
    record = {"format_version": FORMAT_VERSION, **_request(job), **results}
    target = out / job.folder
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out / LOCK_NAME), tempfile.TemporaryDirectory(dir=out / "runs", prefix=STAGING_NAME) as scratch:
        staged = Path(scratch, "run")
        for name, content in {**files, "run.json": json.dumps(record, indent=1).encode()}.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(content)
        pd.DataFrame(episodes, columns=EPISODE_COLUMNS).to_csv(staged / "episodes.csv", index=False)
        if not is_done(out, job):  # another command may have finished the same run meanwhile
            shutil.rmtree(target, ignore_errors=True)
            staged.rename(target)


def remove_unfinished_writes(out: Path) -> None:
    """Remove what a killed command left. A living one writes only while it holds the lock."""
    with FileLock(out / LOCK_NAME):
        for scratch in out.glob(f"runs/{STAGING_NAME}*"):
            shutil.rmtree(scratch)


def is_done(out: Path, job: Job) -> bool:
    """A crashed run is tried again, since its cause may be gone. A diverged run is a result."""
    return (out / job.folder / "run.json").exists() and _read_record(out / job.folder)["status"] != "crashed"


def load_jobs(out: Path, jobs: Iterable[Job]) -> list[Run]:
    """Load the runs of ``jobs``, to be judged by today's threshold and window."""
    return [_load_run(out / job.folder, _request(job)) for job in jobs]


def load_runs(folder: str | Path) -> list[Run]:
    """Load every run under an output folder, ordered by task, label and seed."""
    runs = [_load_run(file.parent, {}) for file in Path(folder).glob("runs/*/*/*/run.json")]
    if not runs:
        raise ValueError(f"There are no runs in {folder}. Give the folder that was passed as --out.")
    return sorted(runs, key=lambda run: (run.env, run.label, run.log_folder, run.seed))


def _request(job: Job) -> dict[str, Any]:
    names = ("label", "conf_file", "entry", "gym_packages", "threshold", "window", "settings")
    return {"seed": job.seed} | {name: getattr(job.setup, name) for name in names}


def _read_record(folder: Path) -> dict[str, Any]:
    record = _read_json(folder / "run.json")
    if (found := record.pop("format_version", None)) != FORMAT_VERSION:
        raise ValueError(f"{folder} is in format {found}, and this version of sb3-primaldual reads format {FORMAT_VERSION}.")
    return record


def _load_run(folder: Path, request: dict[str, Any]) -> Run:
    record = _read_record(folder) | request
    try:
        episodes = _read_episodes(folder / "episodes.csv", record["steps"])
    except (OSError, ValueError) as error:
        raise _damaged(folder / "episodes.csv", error) from error
    derived = _read_json(folder / DERIVED_NAME) if (folder / DERIVED_NAME).exists() else {}
    return Run(folder, episodes, derived=derived, **record)


def _read_episodes(file: Path, total_steps: int) -> pd.DataFrame:
    table = pd.read_csv(file, skipinitialspace=True, index_col=False).rename(columns=lambda name: name.strip().lower())
    if not set(EPISODE_COLUMNS) <= set(table.columns):
        raise ValueError(f"its first line must be {','.join(EPISODE_COLUMNS)}, with commas")
    episodes = table[EPISODE_COLUMNS].dropna(how="all").astype(float)
    # An environment can give a return of NaN, but the counts are always there.
    counts = episodes.drop(columns="return")
    for wrong, reason in (
        (~np.isfinite(counts).all(axis="columns"), "lacks a number"),
        ((counts[["steps", "cpu_seconds"]].diff() < 0).any(axis="columns"), "is out of the order in which episodes ended"),
        (counts["steps"] > total_steps, f"lies beyond the run's {total_steps} steps"),
    ):
        if wrong.any():
            raise ValueError(f"row {wrong.idxmax() + 1} below the header {reason}")
    return episodes.reset_index(drop=True)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise _damaged(file, error) from error


def _damaged(file: Path, error: Exception) -> ValueError:
    return ValueError(f"Cannot read {file}: {error}. Delete its folder to have that run repeated.")
