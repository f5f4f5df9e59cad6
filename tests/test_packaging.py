"""What an install contains, and what its start-up hook does to other programs."""

import tarfile
import zipfile
from pathlib import Path

import pytest
from experiment_helpers import TESTS, python

ROOT = TESTS.parent


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    """The content of a wheel that was built from the sdist."""
    builders = pytest.importorskip("hatchling.builders.sdist"), pytest.importorskip("hatchling.builders.wheel")
    folder = tmp_path_factory.mktemp("dist")
    (sdist,) = builders[0].SdistBuilder(str(ROOT)).build(directory=str(folder))
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "source", filter="data")
    (source,) = folder.glob("source/*")
    (wheel,) = builders[1].WheelBuilder(str(source)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site-packages")
    return folder / "site-packages"


def test_the_wheel_holds_the_hook_and_the_hyperparameters(site_packages):
    top_level = {path.name for path in site_packages.iterdir() if path.suffix != ".dist-info"}
    assert top_level == {"sb3_primaldual", "sb3_primaldual.pth", "_sb3_primaldual_hook.py"}
    shipped = {path.name for path in site_packages.glob("sb3_primaldual/hyperparams/*.*")}
    assert shipped == {path.name for path in ROOT.glob("hyperparams/*.*")}


def test_the_wheel_finds_its_own_hyperparameters(site_packages):
    # -c puts the working folder first on the path.
    printed = python("-c", "from sb3_primaldual.zoo import HYPERPARAMS_FOLDER as f; print(f)", cwd=site_packages)
    assert Path(printed.splitlines()[0]) == site_packages / "sb3_primaldual/hyperparams"


def test_starting_python_imports_the_hook_and_nothing_else(site_packages, tmp_path):
    script = "import site, sys; before = set(sys.modules); site.addsitedir(sys.argv[1]); print(*set(sys.modules) - before)"
    imported = python("-S", "-c", script, site_packages, cwd=tmp_path).split()
    assert [name for name in imported if not name.startswith("encodings")] == ["_sb3_primaldual_hook"]


def test_a_broken_install_warns_and_leaves_the_zoo_working(tmp_path):
    (tmp_path / "sb3_primaldual.py").write_text("raise OSError('broken')")
    printed = python("-m", "rl_zoo3.train", "--algo", "a2c", "-n", 40, "--eval-freq", -1, cwd=tmp_path)
    assert "--algo primaldual is not available: OSError('broken')" in printed
    assert (tmp_path / "logs/a2c/CartPole-v1_1/CartPole-v1.zip").exists()


def test_register_works_without_the_hook(tmp_path):
    script = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if finder.__module__ != "_sb3_primaldual_hook"]
import rl_zoo3
from sb3_primaldual.zoo import register
before = set(rl_zoo3.ALGOS)
register()
print("added", set(rl_zoo3.ALGOS) - before)
"""
    assert "added {'primaldual'}" in python("-c", script, cwd=tmp_path)
