"""Run the jobs that have no result yet, on this machine or on a Dask cluster."""

import os
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import joblib
import psutil
from joblib.externals.loky import BrokenProcessPool
from tqdm import tqdm

from sb3_primaldual.experiments.fingerprint import fingerprint
from sb3_primaldual.experiments.plan import Job, check_whole_numbers
from sb3_primaldual.experiments.store import Outcome, Run, is_done, load_jobs, remove_unfinished_writes, save_run
from sb3_primaldual.experiments.worker import train

type Results = Generator[tuple[Job, Outcome]]


def run_jobs(jobs: Sequence[Job], out: Path, n_jobs: int | None = None, cluster: str | None = None) -> list[Run]:
    """Store each missing run as it ends, then load all of ``jobs``."""
    check_whole_numbers(1, jobs=n_jobs)
    out.mkdir(parents=True, exist_ok=True)
    remove_unfinished_writes(out)
    pending = [job for job in jobs if not is_done(out, job)]
    if pending:
        n_jobs = n_jobs or joblib.cpu_count(only_physical_cores=True)
        # Closing the generator is what stops the workers after Ctrl-C.
        with closing(_on_cluster(pending, cluster) if cluster else _locally(pending, n_jobs)) as results:
            for job, outcome in tqdm(results, total=len(jobs), initial=len(jobs) - len(pending), unit="run"):
                save_run(out, job, outcome)
    return load_jobs(out, jobs)


def _locally(jobs: Sequence[Job], n_jobs: int) -> Results:
    pending = {job.folder: job for job in jobs}
    while pending:
        try:
            for job, outcome in _in_parallel(list(pending.values()), n_jobs):
                del pending[job.folder]
                yield job, outcome
        except BrokenProcessPool:
            # A process that dies takes the pool with it, and nothing says which. Try those that were running one by one.
            for job in list(pending.values())[:n_jobs]:
                del pending[job.folder]
                try:
                    yield from _in_parallel([job], n_jobs)
                except BrokenProcessPool as error:
                    yield job, Outcome().fail("crashed", error)


def _in_parallel(jobs: Sequence[Job], n_jobs: int) -> Results:
    # joblib keeps its workers, and the modules that they imported, until their initializer's arguments change.
    initargs = os.getpid(), fingerprint(sorted({fingerprint(job.setup.settings["code"]) for job in jobs}))
    with joblib.parallel_config("loky", inner_max_num_threads=1, initializer=_exit_with_parent, initargs=initargs):
        parallel = joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
    with closing(parallel(joblib.delayed(_train_numbered)(*numbered) for numbered in enumerate(jobs))) as results:
        yield from ((jobs[number], outcome) for number, outcome in results)


def _train_numbered(number: int, job: Job) -> tuple[int, Outcome]:
    """The job must not come back: unpickling it would replace the methods of the caller's own classes with frozen copies."""
    return number, train(job)


def _exit_with_parent(pid: int, _code_fingerprint: str) -> None:
    """A killed parent cannot stop its workers, and they would train on for nobody."""

    def watch() -> None:
        while psutil.pid_exists(pid):
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _on_cluster(jobs: Sequence[Job], address: str) -> Results:
    # Not joblib's Dask backend: with one worker connected, joblib would run everything on this machine.
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise ImportError("--cluster needs Dask: pip install 'dask[distributed]'") from error

    with Client(address, set_as_default=False) as client:
        pending = {client.submit(partial(train, job), pure=False): job for job in jobs}
        for future in as_completed(list(pending), loop=client.loop):
            job = pending.pop(future)
            try:
                result = job, future.result()
            except Exception as error:  # Dask repeats the run of a lost worker, and gives up on one that kills several
                result = job, Outcome().fail("crashed", error)
            future.release()
            yield result
