"""Kernels: their cache, the NaNs that fast arithmetic could hide, and Ctrl-C."""

import _thread
import importlib
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numba
import numpy as np
import pytest
from experiment_helpers import child_environment
from torch import nn
from toy_envs import tiny_model

from sb3_primaldual import DivergenceError, jit


@pytest.mark.parametrize("writable", [True, False])
def test_a_kernel_is_cached_where_it_can_be_and_runs_anyway(tmp_path, monkeypatch, writable):
    (tmp_path / f"doubles_{writable}.py").write_text(
        "from sb3_primaldual.jit import kernel\n@kernel\ndef double(x): return 2 * x\n"
    )
    if not writable:  # a file in the way stops even root
        (tmp_path / "__pycache__").touch()
        (tmp_path / "home").touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module(f"doubles_{writable}").double(21) == 42
    assert [tmp_path / "home" in index.parents for index in tmp_path.rglob("*.nbi")] == [True] * writable
    assert numba.config.CACHE_DIR == ""


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cache_file_that_a_kill_left_empty_is_replaced(tmp_path, monkeypatch, suffix):
    def double(x):
        return 2 * x

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    jit.kernel(double)(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(b"")
    assert jit.kernel(double)(21) == 42 and file.stat().st_size > 0


TWO_PATHS = """
import copy
from toy_envs import *
from sb3_primaldual.backends.compiled.simd import LANES

model = tiny_model(policy_kwargs={"net_arch": [70, 11]}).learn(16)
twin, before = on_path(copy.deepcopy(model), "general"), weights(model)
for each in (model, twin):
    each.set_random_seed(0)
    each.train()
assert (weights(model) - weights(twin)).norm() < 1e-2 * (weights(twin) - before).norm()
print(path_of(model), LANES)
"""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({"NUMBA_DISABLE_JIT": "1"}, "general"), ({"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}, "compiled 16")],
)
def test_without_the_compiler_and_at_the_narrow_vector_width(variables, expected):
    done = subprocess.run(
        [sys.executable, "-c", TWO_PATHS], env=child_environment(**variables), capture_output=True, text=True
    )
    assert done.stdout.startswith(expected), done.stderr


def test_an_upgrade_of_inlined_code_starts_a_new_cache(tmp_path):
    package = Path(shutil.copytree(Path(jit.__file__).parent, tmp_path / "package"))
    digest = runpy.run_path(str(package / "jit.py"))["SHARED_DIGEST"]
    (package / "backends/compiled/simd.py").write_text("# newer")
    assert runpy.run_path(str(package / "jit.py"))["SHARED_DIGEST"] != digest == jit.SHARED_DIGEST


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("side", ["policy_net", "value_net"])
def test_a_nan_weight_does_not_train_on_silently(path, side, activation):
    model = tiny_model(path=path, policy_kwargs={"activation_fn": activation}).learn(8)
    getattr(model.policy.mlp_extractor, side)[0].weight.data[3, 1] = np.nan
    with pytest.raises(DivergenceError):
        model.learn(8)


def test_ctrl_c_stops_an_endless_run_that_can_then_go_on(tmp_path):
    model = tiny_model().learn(8)
    for _ in range(40):  # so that some land in a kernel
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, _thread.interrupt_main).start()
            model.learn(10**12)
    model.save(tmp_path / "model")
    updates = model._n_updates
    assert model.learn(16, reset_num_timesteps=False)._n_updates > updates
