"""The command line: ``python -m sb3_primaldual compare`` and ``reproduce``."""

import argparse
import sys
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

lazy import pandas as pd

from sb3_primaldual.experiments import Arm, compare, reproduce
from sb3_primaldual.experiments.comparison import DEFAULT_ALGOS
from sb3_primaldual.experiments.fingerprint import default_arguments
from sb3_primaldual.experiments.reproduction import EXTRAS
lazy from sb3_primaldual.experiments.report import readable_summary


def count(text: str) -> int:
    """A whole number, which may be written 1e5."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def build_parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add("--out", metavar="FOLDER", help="for the runs and the report; finished runs are reused (default: %(default)s)")
    add("--first-seed", type=int, metavar="N", help="the seeds count up from this (default: %(default)s)")
    add("--jobs", type=int, metavar="N", help="runs at a time, one thread each (default: one for each physical core)")
    add("--cluster", metavar="ADDRESS", help="run on this Dask scheduler")

    parser = argparse.ArgumentParser(prog="python -m sb3_primaldual")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("compare", parents=[shared], help="compare algorithms on your tasks")
    add = command.add_argument
    add("--env", dest="envs", nargs="+", required=True, metavar="ID", help="the tasks")
    add("--algos", nargs="+", metavar="ALGO", help=f"Zoo algorithms (default without --variant: {' '.join(DEFAULT_ALGOS)})")
    add("--variant", nargs=3, action="append", metavar=("LABEL", "ALGO", "FILE"), help="an arm with its own YAML; repeatable")
    add("--seeds", type=int, metavar="N", help="runs of each arm on each task (default: %(default)s)")
    add("--steps", type=count, metavar="N", help="the budget of a run (default: that of each algorithm's entry)")
    add("--episodes", type=count, metavar="N", help="a budget in episodes")
    add("--threshold", type=float, nargs="+", metavar="RETURN", help="one, or one for each task (default: the task's own)")
    add("--window", type=int, metavar="N", help="episodes that must average the threshold (default: %(default)s)")
    add("--stop-at-threshold", action="store_true", help="end each run once it is solved")
    add("--eval-freq", type=count, metavar="STEPS", help="also run the Zoo's evaluation this often, off the clock")
    add("--gym-packages", nargs="+", metavar="MODULE", help="modules that register your environments")
    command.set_defaults(run=compare_from_flags, **default_arguments(compare) | {"algos": None})

    command = commands.add_parser("reproduce", parents=[shared], help="run the paper's CartPole experiment")
    add = command.add_argument
    add("--trials", type=int, metavar="N", help="of each main arm, and the most of any other (default: %(default)s)")
    add("--also", nargs="+", choices=EXTRAS, help="more arms")
    add("--episodes", type=count, metavar="N", help="the most in a trial (default: %(default)s)")
    add("--policy-rates", type=float, nargs="+", metavar="RATE", help="for the grid (default: 1, 3 and 10 times the paper's)")
    add("--value-rates", type=float, nargs="+", metavar="RATE", help="for the grid (default: 0.3, 1 and 3 times the paper's)")
    command.set_defaults(run=reproduce, **default_arguments(reproduce))
    return parser


def compare_from_flags(
    envs: list[str], algos: list[str] | None, variant: list[list[str]] | None, threshold: list[float] | None, **options: Any
) -> pd.DataFrame:
    if threshold:
        if len(threshold) not in (1, len(envs)):
            raise ValueError(f"Give one threshold, or one for each of the {len(envs)} tasks, not {len(threshold)}.")
        options["thresholds"] = dict(zip(envs, cycle(threshold)))
    arms: list[str | Arm] = [*(algos or []), *(Arm(label, algo, file) for label, algo, file in variant or [])]
    return compare(envs, arms or DEFAULT_ALGOS, **options)


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 1 if a run crashed, 2 for a bad request, 130 after Ctrl-C."""
    options = vars(build_parser().parse_args(argv))
    try:
        summary = options.pop("run")(**options)
    except (ValueError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. The same command continues from the runs that have finished.", file=sys.stderr)
        return 130
    print(readable_summary(summary).to_string(index=False))
    print(f"\nMedians, with 95% intervals. The report is {Path(options['out'], 'report.md')}")
    return int(summary["crashed"].any())


if __name__ == "__main__":
    sys.exit(main())
