"""Makes ``--algo primaldual`` work in the stock RL Zoo.

This package runs while ``rl_zoo3`` is half imported (see ``startup/``), so it imports it only lazily.
"""

import functools
import importlib
import inspect
from types import ModuleType
from typing import Any

from sb3_primaldual.zoo.entries import HYPERPARAMS_FOLDER, find_conf_file
from sb3_primaldual.zoo.manager import critic_of, preprocess_hyperparams, read_hyperparameters
from sb3_primaldual.zoo.search_space import convert_params, sample_params
lazy import sb3_primaldual.masks as masks
lazy from sb3_primaldual import PrimalDualAC

__all__ = ["ALGO", "HYPERPARAMS_FOLDER", "register"]

ALGO = "primaldual"


def register() -> None:
    """Add ``primaldual`` to the Zoo. Calling it again does nothing.

    Installing the package does this for you, except where Python reads no ``.pth`` file: under ``python -S``, after
    ``pip install --target``, and in a notebook started before the install.
    """
    for name, extend in EXTENSIONS.items():
        extend(importlib.import_module(name))


def _add_algorithm(utils: ModuleType) -> None:
    if ALGO in utils.ALGOS:
        return
    zoo_create = utils.create_test_env

    @functools.wraps(zoo_create)
    def create_test_env(*args: Any, **kwargs: Any) -> Any:
        env = zoo_create(*args, **kwargs)
        return masks.VecOfferMasks(env) if masks.offered_by(env) else env

    utils.ALGOS[ALGO], utils.create_test_env = PrimalDualAC, create_test_env  # type: ignore[attr-defined]


def _extend_manager(exp_manager: ModuleType) -> None:
    if ALGO in exp_manager.HYPERPARAMS_SAMPLER:
        return
    manager = exp_manager.ExperimentManager
    zoo_init, zoo_read, zoo_preprocess = manager.__init__, manager.read_hyperparameters, manager._preprocess_hyperparams
    zoo_objective = manager.objective

    @functools.wraps(zoo_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        zoo_init(self, *args, **kwargs)
        if self.algo == ALGO:
            config = inspect.signature(zoo_init).bind(self, *args, **kwargs).arguments.get("config")
            self.config = find_conf_file(config) if config else str(HYPERPARAMS_FOLDER / f"{ALGO}.yml")

    @functools.wraps(zoo_read)
    def read(self: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return read_hyperparameters(self) if self.algo == ALGO else zoo_read(self)

    @functools.wraps(zoo_preprocess)
    def preprocess(self: Any, hyperparams: dict[str, Any]) -> Any:
        if self.algo == ALGO:
            return preprocess_hyperparams(self, hyperparams, zoo_preprocess)
        return zoo_preprocess(self, hyperparams)

    @functools.wraps(zoo_objective)
    def objective(self: Any, trial: Any) -> float:
        if self.algo == ALGO:
            trial.set_user_attr("critic", critic_of(self))
        return zoo_objective(self, trial)

    manager.__init__, manager.read_hyperparameters, manager._preprocess_hyperparams = init, read, preprocess
    manager.objective = objective
    exp_manager.HYPERPARAMS_CONVERTER[ALGO] = convert_params
    exp_manager.HYPERPARAMS_SAMPLER[ALGO] = sample_params


EXTENSIONS = {"rl_zoo3.utils": _add_algorithm, "rl_zoo3.exp_manager": _extend_manager}
