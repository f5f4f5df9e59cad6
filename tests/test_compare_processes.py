"""compare across processes: Ctrl-C, a kill, a run that takes its process down, and a Dask cluster on loopback."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
from experiment_helpers import child_environment, python, wait_until

from sb3_primaldual.experiments import compare, load_runs

OPTIONS = {"seeds": 3, "steps": 30, "window": 2, "gym_packages": ["experiment_tasks"]}
FLAGS = "--algos a2c --seeds 3 --steps 30 --window 2 --gym-packages experiment_tasks --jobs 2".split()


@contextmanager
def started(*arguments, cwd, stall_file):
    """A Python process in a group of its own, as under a terminal, which is gone with its children afterwards."""
    environment = child_environment(STALL_FILE=str(stall_file))
    process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, env=environment, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def stalled_process(stall_file):
    wait_until(lambda: stall_file.exists() and stall_file.read_text())
    return psutil.Process(int(stall_file.read_text()))


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_a_stopped_command_leaves_no_worker_and_continues(tmp_path, monkeypatch, how):
    stall_file, out = tmp_path / "stalled", tmp_path / "results"
    with started(
        "-m", "sb3_primaldual", "compare", "--env", "Stalls-v0", *FLAGS, cwd=tmp_path, stall_file=stall_file
    ) as command:
        worker = stalled_process(stall_file)
        wait_until(lambda: len(list(out.glob("runs/*/*/*/run.json"))) == 2)
        if how == "ctrl-c":
            os.killpg(command.pid, signal.SIGINT)
        else:
            command.kill()
        assert command.wait(30) == (130 if how == "ctrl-c" else -signal.SIGKILL)
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, seconds=30)

    before = {run.seed: run.cpu_seconds for run in load_runs(out)}
    assert list(before) == [0, 2]
    monkeypatch.setenv("STALL_FILE", str(stall_file))
    assert list(compare("Stalls-v0", ["a2c"], out=out, jobs=1, **OPTIONS)["solved"]) == [3]
    assert before.items() < {run.seed: run.cpu_seconds for run in load_runs(out)}.items()


def test_a_run_that_kills_its_process_takes_no_other_with_it(tmp_path):
    printed = python("-m", "sb3_primaldual", "compare", "--env", "Dies-v0", *FLAGS, cwd=tmp_path, status=1)
    assert [run.status for run in load_runs(tmp_path / "results")] == ["finished", "crashed", "finished"]
    assert "1 crashed: TerminatedWorkerError" in printed


def test_a_cluster_outlives_a_worker_and_needs_no_shared_disk(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    stall_file, here, there = tmp_path / "stalled", tmp_path / "here", tmp_path / "there"
    here.mkdir()
    there.mkdir()
    monkeypatch.chdir(here)  # so that the relative "results" is another place on the workers
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        address = cluster.scheduler_address
        worker = ("-m", "dask", "worker", address, *"--nthreads 1 --no-nanny --no-dashboard --host 127.0.0.1".split())
        with (
            ThreadPoolExecutor() as background,
            started(*worker, cwd=there, stall_file=stall_file) as first,
            started(*worker, cwd=there, stall_file=stall_file) as second,
        ):
            summary = background.submit(compare, "Stalls-v0", ["a2c"], cluster=address, **OPTIONS)
            victim = stalled_process(stall_file)
            assert victim.pid in (first.pid, second.pid)
            victim.kill()
            assert list(summary.result(timeout=180)["solved"]) == [3]
    assert len(list(here.glob("results/runs/*/a2c/*/Stalls-v0.zip"))) == 3
    assert not (there / "results").exists()
