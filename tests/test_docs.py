"""The Python examples of each page run, in order. Training is cut short, since other tests show that it learns."""

import re
from pathlib import Path

import pytest

from sb3_primaldual import PrimalDualAC

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: blocks
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if (blocks := re.findall(r"(?<!-->\n)^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    learn = PrimalDualAC.learn
    monkeypatch.setattr(PrimalDualAC, "learn", lambda model, _steps=None, *args, **kwargs: learn(model, 256, *args, **kwargs))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    names = {}
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), names)


def test_every_logged_number_is_explained():
    models = [PrimalDualAC("MlpPolicy", "Pendulum-v1", critic=critic).learn(1) for critic in "vq"]
    logged = [name for model in models for name in model.logger.name_to_value]
    page = (ROOT / "docs/logs.md").read_text(encoding="utf-8")
    assert set(re.findall(r"train/\w+", page)) == set(logged)
