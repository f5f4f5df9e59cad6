"""Registers ``--algo primaldual`` when a program imports the RL Zoo, which has no plugin mechanism.

Installed at the top of site-packages, where ``sb3_primaldual.pth`` imports it at every start of Python.
So it imports nothing until the Zoo is imported.
"""

import sys
lazy import warnings
lazy from collections.abc import Sequence
lazy from importlib.machinery import ModuleSpec, PathFinder
lazy from types import ModuleType

ZOO_MODULES = ("rl_zoo3.utils", "rl_zoo3.exp_manager")


class ZooFinder:
    """Finds the Zoo's modules as Python would, and extends each once it has run."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ZOO_MODULES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_extend(module: ModuleType) -> None:
            run(module)
            try:
                from sb3_primaldual.zoo import EXTENSIONS

                EXTENSIONS[name](module)
            except Exception as error:  # a broken install of ours must leave the other algorithms working
                warnings.warn(f"--algo primaldual is not available: {error!r}", stacklevel=2)

        spec.loader.exec_module = run_and_extend  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, ZooFinder)
