"""The Python in the README and the manual runs, on small budgets."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch.distributed as dist
from matplotlib import pyplot as plt

from sb3_reinforce import REINFORCE
from tests.helpers import weights
from tests.test_distributed import LOOPBACK, free_port

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
STEPS = 1000
TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))  # older versions of Gymnasium have v3


def read_blocks(pages):
    found = {page: re.findall(r"(?s)```python\n(.*?)```", page.read_text(encoding="utf-8")) for page in pages}
    return {page: "\n".join(blocks) for page, blocks in found.items() if blocks}


# The manuals of releases stay here, because programs that follow them must keep working.
CODE = read_blocks(
    [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("tests/fixtures/v*/manual/*.md"))]
)
# What each page's code must have done, given its variables and what it printed.
OUTCOMES = {
    "README": lambda found, _: found["model"].num_timesteps >= STEPS,
    "index": lambda found, printed: (
        np.array_equal(weights(found["loaded"]), weights(found["model"])) and re.search(r"\d\.\d", printed)
    ),
    "distributed": lambda found, _: np.array_equal(weights(REINFORCE.load("model")), weights(found["model"])),
    "from-ppo": lambda *_: Path("start.zip").exists(),
    "envs": lambda found, printed: float(printed) == 0 and found["env"].obs_rms.count > STEPS,
    "logging": lambda *_: len(plt.gca().lines) == 2 and Path("curves.png").exists(),
    "masks-and-memory": lambda found, _: (
        not found["taxi"].rollout_buffer.episodes.masks.all() and found["larger"].action_space.n == 50
    ),
    "options": lambda found, printed: float(printed) == found["model"].fitted_baseline.value > 1,
    "saving": lambda found, _: found["resumed"].num_timesteps == found["unbroken"].num_timesteps >= found["TOTAL"],
    "search": lambda found, _: found["best"].total == found["samples"].totals.max() and found["model"].kl_coef,
    "variance": lambda found, printed: found["statistics"].variance.low > 0 and printed.count("reward_to_go") == 3,
    "zoo": lambda found, _: found["ALGOS"]["reinforce"] is REINFORCE,
}


@pytest.mark.parametrize("name", CODE, ids=lambda page: f"{page.parent.name}-{page.stem}")
def test_code_blocks(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for key, value in {**LOOPBACK, "MASTER_PORT": free_port(), "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(key, value)
    page, learn, moved, found = name.stem, REINFORCE.learn, [], {"__name__": "__main__"}

    def learn_briefly(model, total=0, *args, **kwargs):
        before = weights(model)
        learn(model, total if page == "saving" else STEPS, *args, **kwargs)  # that page needs its own totals
        moved.append(np.abs(weights(model) - before).max())
        return model

    monkeypatch.setattr(REINFORCE, "learn", learn_briefly)
    try:
        exec(compile(CODE[name].replace("Taxi-v4", TAXI), page, "exec"), found)
        assert OUTCOMES[page](found, capsys.readouterr().out)
        assert len(moved) >= (".learn(" in CODE[name]) and all(0 < change < np.inf for change in moved)
    finally:
        plt.close("all")
        if dist.is_initialized():
            dist.destroy_process_group()


def test_the_tests_that_the_manual_names_exist():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/*.py"))
    named = re.findall(r"`(test_\w+)`", PAGES["architecture"])
    assert named and [name for name in named if f"def {name}(" not in sources] == []


@pytest.mark.parametrize("update", ["adaptive", "gradient"])
def test_every_logged_metric_is_explained(update):
    model = REINFORCE("MlpPolicy", "Pendulum-v1", n_steps=1, update=update).learn(1, log_interval=None)
    assert [key for key in model.logger.name_to_value if f"{key.split('/')[1]}`" not in PAGES["logging"]] == []
