"""The Python and the shell commands in the README and the manual run, on small budgets."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch.distributed as dist
from matplotlib import pyplot as plt

from sb3_reinforce import REINFORCE
from tests.helpers import slow, weights
from tests.test_distributed import LOOPBACK, free_port

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
STEPS = 1000
TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))  # older versions of Gymnasium have v3


def blocks(text, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def read_blocks(pages):
    """The tutorial is left out, since it runs in full as a notebook."""
    found = {page: blocks(page.read_text(encoding="utf-8"), "python") for page in pages if page.stem != "tutorial"}
    return {page: "\n".join(each) for page, each in found.items() if each}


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
    "not-learning": lambda _, printed: [0 <= float(mean) <= 1 for mean in printed.split()] == [True, True],
    "options": lambda found, printed: float(printed) == found["model"].fitted_baseline.value > 1,
    "saving": lambda found, _: found["resumed"].num_timesteps == found["unbroken"].num_timesteps >= found["TOTAL"],
    "search-and-fine-tuning": lambda found, _: (
        found["best"].total == found["samples"].totals.max() and found["model"].kl_coef
    ),
    "variance": lambda found, printed: found["statistics"].variance.low > 0 and printed.count("reward_to_go") == 3,
    "your-env": lambda found, printed: "Thermostat: 68.0" in printed and 0 < found["watts"][0] < 40_000,
    "zoo": lambda found, _: found["ALGOS"]["reinforce"] is REINFORCE,
}


@pytest.fixture
def greenhouse(tmp_path, monkeypatch):
    """The block that readers are told to save as a module."""
    code = blocks(PAGES["your-env"], "python")[0]
    (tmp_path / "greenhouse.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    return code


@pytest.mark.parametrize("name", CODE, ids=lambda page: f"{page.parent.name}-{page.stem}")
def test_code_blocks(name, greenhouse, tmp_path, monkeypatch, capsys):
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
    code = CODE[name].removeprefix(greenhouse)
    try:
        exec(compile(code.replace("Taxi-v4", TAXI).replace("TOTAL = 20_000", "TOTAL = 3000"), page, "exec"), found)
        assert OUTCOMES[page](found, capsys.readouterr().out)
        assert len(moved) >= (".learn(" in CODE[name]) and all(0 < change < np.inf for change in moved)
    finally:
        plt.close("all")
        if dist.is_initialized():
            dist.destroy_process_group()


# Later arguments override earlier ones, so the page's own are still parsed.
SMALLER = {
    "train": "-n 1600 --eval-freq 400 --eval-episodes 2 --n-trials 1 --no-optim-plots",
    "evaluate": "--episodes 2",
}
SMALLER |= {"enjoy": "-n 5", "record_video": "-n 2", "plot_train": "-w 2"}


@pytest.mark.filterwarnings("ignore:.*out of date", "ignore:A batch has about")
@pytest.mark.parametrize(
    "page", [slow(page) if page == "distributed" else page for page, text in PAGES.items() if blocks(text, "sh")]
)
def test_shell_blocks(page, greenhouse, zoo, monkeypatch):
    learn, python = REINFORCE.learn, blocks(PAGES[page], "python")
    for line in "".join(blocks(PAGES[page], "sh")).splitlines():
        match shlex.split(line, comments=True):
            case ["sb3-reinforce", command, *arguments]:
                zoo(f"{command} {shlex.join(arguments)} {SMALLER.get(command, '')}")
            case ["pip", "install", *arguments]:
                offline = ["--no-index", "--no-deps", "--no-build-isolation", "--target", Path("site").resolve()]
                subprocess.run([sys.executable, "-m", "pip", "install", *arguments, *offline], cwd=ROOT, check=True)
                assert Path("site/sb3_reinforce/zoo/reinforce.yml").exists()
            case ["scripts/run", "python", script]:
                with monkeypatch.context() as patch:
                    patch.setattr(REINFORCE, "learn", lambda model, **options: learn(model, STEPS, **options))
                    runpy.run_path(ROOT / script, run_name="__main__")
            case ["scripts/run", "pytest"]:  # which is this very run
                assert "scripts/run pytest" in (ROOT / ".ci/run").read_text().splitlines()
            case ["torchrun", *arguments]:
                Path("train.py").write_text(python[-1].replace("1_000_000", "1"))
                local = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
                command = [sys.executable, "-m", "torch.distributed.run", *local, *arguments]
                subprocess.run(command, env=os.environ | LOOPBACK, check=True, timeout=120)
                assert REINFORCE.load("model").num_timesteps >= 2 * 4096
            case _:
                pytest.fail(f"No test runs this kind of command: {line}")


def test_the_zoo_page_shows_the_examples_of_the_help():
    from sb3_reinforce.zoo.cli import COMMANDS

    assert [
        name for name, each in COMMANDS.items() if f"sb3-reinforce {name} {each.example}\n" not in PAGES["zoo"]
    ] == []


def test_the_tests_that_the_manual_names_exist():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/*.py"))
    named = re.findall(r"`(test_\w+)`", PAGES["architecture"])
    assert named and [name for name in named if f"def {name}(" not in sources] == []


@pytest.mark.parametrize("update", ["adaptive", "gradient"])
def test_every_logged_metric_is_explained(update):
    model = REINFORCE("MlpPolicy", "Pendulum-v1", n_steps=1, update=update).learn(1, log_interval=None)
    assert [key for key in model.logger.name_to_value if f"{key.split('/')[1]}`" not in PAGES["logging"]] == []


def test_no_page_has_a_name_that_sphinx_overwrites():
    assert not PAGES.keys() & {"search", "genindex", "py-modindex"}
