"""compare reuses a run exactly when its settings, code and data are the same."""

import importlib
import sys
import threading
from collections import deque

import cloudpickle
import gymnasium
import joblib
import pytest
import torch as th
from experiment_tasks import Scripted

from sb3_primaldual.experiments import Arm, compare, sources
from sb3_primaldual.experiments.fingerprint import Description
from sb3_primaldual.experiments.plan import plan

FILES = {
    "shop/__init__.py": "import gymnasium\ngymnasium.register('Shop-v0', 'shop.env:Shop', 10, kwargs={'stock': 'stock.csv'})",
    "shop/env.py": """
from pathlib import Path
from experiment_tasks import Scripted
from .prices import PRICE

class Shop(Scripted):
    def __init__(self, stock):
        super().__init__()
        self.tip = float(Path(__file__).with_name("tip.txt").read_text())

    def step(self, action):
        import shop_tax
        observation, _, *rest = super().step(action)
        return observation, PRICE + self.tip + shop_tax.TAX + 1, *rest  # first comment
""",
    "shop/prices.py": "PRICE = 1",
    "shop/tip.txt": "1",
    "shop/unused.py": "UNUSED = 1",
    "shop_tax.py": "TAX = 1",
    "shop_wrappers.py": "import gymnasium\nclass Wrapper(gymnasium.Wrapper):\n    size = 1",
    "stock.csv": "1",
    "config.py": """
RATES = {"top": 1}
def rate(left):
    return 1e-3 * RATES["top"] * left
hyperparams = {"default": dict(policy="MlpPolicy", n_timesteps=5, learning_rate=rate, env_wrapper="shop_wrappers.Wrapper")}
""",
}


def forget_shop():
    for name in [name for name in sys.modules if name.startswith("shop")]:
        del sys.modules[name]
    gymnasium.registry.pop("Shop-v0", None)
    importlib.invalidate_caches()


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """A user's project in the working folder, and a way to change one of its files between two commands."""
    (tmp_path / "shop").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(name, old="1", new="2", restart=True):
        assert old in FILES[name]
        (tmp_path / name).write_text(FILES[name].replace(old, new))
        if restart:
            forget_shop()

    yield edit
    forget_shop()


def folder(arm=None, env="Shop-v0", gym_packages=("shop",)):
    return plan([env], [arm or Arm("mine", conf_file="config.py")], seeds=1, gym_packages=gym_packages)[0].setup.folder


def test_the_result_is_that_of_the_new_code(edit):
    def final_return():
        return compare("Shop-v0", ["a2c"], seeds=1, steps=5, jobs=1, gym_packages=["shop"])["final_return"][0]

    assert final_return() == 5 * 4
    edit("shop/prices.py")
    assert final_return() == 5 * 5


@pytest.mark.parametrize("name", ["shop/prices.py", "shop/tip.txt", "shop_tax.py", "shop_wrappers.py", "stock.csv"])
def test_a_change_in_what_the_task_uses_is_another_run(edit, name):
    before = folder()
    edit(name)
    assert folder() != before


@pytest.mark.parametrize(
    ("name", "old", "new", "same"),
    [
        ("shop/env.py", "+ 1", "+ 2", False),
        ("config.py", '"top": 1', '"top": 2', False),
        ("shop/env.py", "first comment", "second comment\n", True),
        ("config.py", "\nRATES =", "\n# moved down\nRATES =", True),
        ("shop/unused.py", "1", "2", True),
    ],
)
def test_code_counts_and_comments_do_not(edit, name, old, new, same):
    before = folder()
    edit(name, old, new)
    assert (folder() == before) == same


def test_the_results_of_a_module_imported_before_its_edit_stay_apart(edit):
    folder()
    importlib.import_module("shop.prices")
    edit("shop/prices.py", restart=False)
    with_old_import = folder()
    forget_shop()
    assert folder() != with_old_import


def test_other_gym_packages_are_another_run(edit):
    assert folder() != folder(gym_packages=["shop", "shop_tax"])


def test_a_change_in_our_training_code_repeats_our_runs_alone(monkeypatch):
    def folders():
        return [folder(Arm(algo, algo), "CartPole-v1", ()) for algo in ("primaldual", "a2c")]

    def edited(path, package, read=sources._read_source):
        source = read(path, package)
        return source._replace(digest="edited") if path.name == "lagrangian.py" else source

    ours, peers = folders()
    monkeypatch.setattr(sources, "_read_source", edited)
    assert folders()[0] != ours and folders()[1] == peers


def test_another_release_of_a_library_is_another_run(monkeypatch):
    before, digests = folder(Arm("a2c", "a2c"), "CartPole-v1", ()), sources._release_digests
    monkeypatch.setattr(sources, "_release_digests", lambda package: ["newer"] if package == "torch" else digests(package))
    assert folder(Arm("a2c", "a2c"), "CartPole-v1", ()) != before


@pytest.mark.parametrize(
    "script",
    [
        "KNOTS = [0, {}]\nvalue = lambda left: KNOTS[1]",
        "def helper(): return {}\nvalue = lambda left: helper()",
        "KIND = 'kind {}'\nvalue = lambda left: (lambda: KIND)()",
        "def value(left, *, top={}): return value(top)",
        "value = (lambda knots: lambda left: knots[0])(({},))",
        "class Rate:\n def __call__(self, left): return {}\nvalue = Rate()",
        "class Rate:\n __slots__ = ['top']\n def at(self): pass\nrate = Rate(); rate.top = {}; value = rate.at",
        "TOP = th.tensor({})\nvalue = lambda left: TOP",
        "SEEN, LOCK = deque([{}]), threading.Lock()\nvalue = lambda left: (SEEN, LOCK)",
        "PAY = {}\nclass value(Scripted):\n @property\n def pay(self): return PAY",
        "class value(Scripted):\n @staticmethod\n def pay(): return {}",
    ],
)
def test_what_a_script_or_notebook_defines_is_known_by_its_content(script):
    def described(number):
        names = {
            "__name__": "__main__",
            "th": th,
            "deque": deque,
            "threading": threading,
            "Scripted": Scripted,
        }
        exec(script.format(number), names)
        return Description()(names["value"])

    assert described(1) == described(1) != described(2)


def test_a_class_of_the_callers_script_is_as_it_was_after_a_run_in_another_process(tmp_path, monkeypatch):
    def round_trip(tasks):
        return (cloudpickle.loads(cloudpickle.dumps(function(*arguments))) for function, arguments, _ in tasks)

    names = {"__name__": "__main__", "Scripted": Scripted, "PAY": 1}
    exec("class Mine(Scripted):\n def step(self, action): return self.observe(), PAY, True, False, {}", names)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", gymnasium.envs.registration.EnvSpec("Mine-v0", names["Mine"]))
    monkeypatch.setattr(joblib, "Parallel", lambda *args, **kwargs: round_trip)
    for pay in (1, 2, 2):
        names["PAY"] = pay
        assert list(compare("Mine-v0", ["a2c"], out=tmp_path, seeds=1, steps=5)["final_return"]) == [pay]
    assert len(list(tmp_path.glob("runs/*"))) == 2
