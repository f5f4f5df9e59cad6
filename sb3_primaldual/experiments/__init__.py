"""Run, summarise and draw experiments: ``python -m sb3_primaldual compare`` and ``reproduce``, from Python."""

lazy from sb3_primaldual.experiments.comparison import compare, summarise
lazy from sb3_primaldual.experiments.figures import draw_trials
lazy from sb3_primaldual.experiments.plan import Arm
lazy from sb3_primaldual.experiments.reproduction import reproduce
lazy from sb3_primaldual.experiments.store import Run, load_runs

__all__ = ["Arm", "Run", "compare", "draw_trials", "load_runs", "reproduce", "summarise"]
