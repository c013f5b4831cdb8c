"""The Python in the README and the manual runs, on small budgets."""

import re
from pathlib import Path

import pytest
import torch.distributed as dist
from matplotlib import pyplot as plt

from sb3_reinforce import REINFORCE
from tests.test_distributed import LOOPBACK, free_port

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {name: re.findall(r"(?s)```python\n(.*?)```", text) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", [name for name, blocks in CODE.items() if blocks])
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {**LOOPBACK, "MASTER_PORT": free_port(), "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    learn = REINFORCE.learn
    if page != "saving":  # whose assertion needs its own totals
        monkeypatch.setattr(REINFORCE, "learn", lambda self, _=0, *args, **kwargs: learn(self, 1000, *args, **kwargs))
    try:
        exec(compile("\n".join(CODE[page]), page, "exec"), {"__name__": "__main__"})
    finally:
        plt.close("all")
        if dist.is_initialized():
            dist.destroy_process_group()


def test_the_tests_that_the_manual_names_exist():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/*.py"))
    named = re.findall(r"`(test_\w+)`", PAGES["architecture"])
    assert named and [name for name in named if f"def {name}(" not in sources] == []


@pytest.mark.parametrize("update", ["gradient", "natural"])
def test_every_logged_metric_is_explained(update):
    model = REINFORCE("MlpPolicy", "Pendulum-v1", n_steps=1, update=update).learn(1, log_interval=None)
    assert [key for key in model.logger.name_to_value if f"{key.split('/')[1]}`" not in PAGES["logging"]] == []
