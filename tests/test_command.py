"""What the command adds to the Zoo's scripts: its help, its output, evaluate, and plots in files."""

import importlib.metadata
import re
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from matplotlib import pyplot as plt

from sb3_reinforce.zoo import cli, figures
from tests.envs import Scripted

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date", "ignore:A batch has about")
gym.register("test/OneToFour-v0", lambda scale=1: Scripted(*([scale * reward] for reward in (1, 2, 3, 4))))
SHORT = "-n 600 --seed 0 --eval-freq 200 --eval-episodes 2"


def test_the_help_describes_each_command_with_an_example(zoo, capsys):
    for arguments in ("", "--help", *(f"{name} --help" for name in cli.COMMANDS)):
        with pytest.raises(SystemExit, match="0"):
            zoo(arguments)
        printed = capsys.readouterr().out
        for name in arguments.split()[:-1] or cli.COMMANDS:
            assert cli.COMMANDS[name].description in printed and f"Example: sb3-reinforce {name} -" in printed


def test_train_is_brief_unless_asked(zoo, capsys):
    zoo(f"train {SHORT}")
    brief = capsys.readouterr().out
    assert "100%" in brief and re.search(r"Trained for [\d,]+ steps.*\nMean return of the last \d+.*\nBest eval", brief)
    assert len(brief.splitlines()) < 25 and "ep_rew_mean" not in brief
    zoo(f"train {SHORT} --verbose 1")
    assert capsys.readouterr().out.count("ep_rew_mean") >= 3


@pytest.mark.parametrize("algo", ["reinforce", "a2c"])
def test_evaluate_gives_students_interval(algo, zoo, capsys):
    Path("mine.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 5, n_steps: 5, normalize: true}")
    options = f"--algo {algo} --env test/OneToFour-v0"
    zoo(f"train {options} -conf mine.yml --eval-freq -1 --env-kwargs scale:10")
    zoo(f"evaluate {options} --episodes 4")
    # The returns are 10, 20, 30 and 40. Their standard error is 6.455, and t is 3.182 for 3 degrees of freedom.
    found = re.findall(r"(\w+) actions: mean return 25 \(95% interval 4.457\d* to 45.54\d*\)", capsys.readouterr().out)
    assert found == ["sampled", "deterministic"]
    zoo(f"evaluate {options} --episodes 12 --deterministic --env-kwargs scale:1")
    assert re.findall(r"(\w+) actions: mean return (\S+)", capsys.readouterr().out) == [("deterministic", "2.5")]


@pytest.mark.parametrize("env", ["test/Masked-v0", "test/MasksInInfo-v0"])
def test_evaluate_applies_masks(env, zoo, capsys):
    """The env fails on a masked action."""
    zoo(f"train --env {env} -n 1 --eval-freq -1 -params policy:MaskableMlpPolicy n_steps:10")
    zoo(f"evaluate --env {env} --episodes 20")
    assert capsys.readouterr().out.count("95% interval") == 2


def test_evaluate_needs_two_episodes_and_a_model(zoo):
    with pytest.raises(ValueError, match="--episodes must be"):
        zoo("evaluate --episodes 1")
    with pytest.raises(AssertionError, match="folder was not found"):
        zoo("evaluate")


def test_plots_go_to_a_file_or_a_window(zoo, capsys, monkeypatch):
    zoo(f"train {SHORT}")
    for number in (1, 2):  # without a display, and with no file overwritten
        zoo("plot_train -e CartPole -w 2")
        assert f"Saved plot_train_{number}.png" in capsys.readouterr().out
        assert plt.imread(f"plot_train_{number}.png").std() > 0
    for wrong in ("-e Pendulum", "-e CartPole -w 5000"):
        with pytest.raises(ValueError, match="nothing to plot"):
            zoo(f"plot_train {wrong}")
    with pytest.raises(ValueError, match="suffix of --save"):
        zoo("plot_train -e CartPole --save curve.docx")

    shown = []
    monkeypatch.setattr(figures, "_has_display", lambda: True)
    monkeypatch.setattr(plt, "show", lambda: shown.append(len(plt.gca().lines)))
    zoo("plot_train -e CartPole -w 2 --save plots/curve.svg")
    assert "<svg" in Path("plots/curve.svg").read_text() and shown == []
    zoo("plot_train -e CartPole -w 2")
    assert shown == [1] and not Path("plot_train_3.png").exists()


def test_tensorboard_comes_with_the_extra(zoo):
    assert "tensorboard; extra == 'zoo'" in importlib.metadata.requires("sb3-reinforce")
    zoo(f"train {SHORT} -tb boards")
    assert next(Path("boards").rglob("events.*")).stat().st_size > 0


def test_tuple_observations(zoo, capsys):
    zoo(f"train --env Blackjack-v1 {SHORT} -params n_steps:200 normalize:True frame_stack:2")
    zoo("evaluate --env Blackjack-v1 --episodes 5")
    zoo("enjoy --env Blackjack-v1 --no-render -n 10")
    printed = capsys.readouterr().out
    assert "Best evaluation" in printed and "95% interval" in printed and "Mean reward" in printed


def test_an_env_in_the_working_folder(zoo):
    Path("my_envs.py").write_text("import gymnasium as gym, tests.envs\ngym.register('Mine-v0', tests.envs.Noise)")
    zoo("train --env Mine-v0 --gym-packages my_envs -n 1 --eval-freq -1 -params n_steps:10")
    assert Path("logs/reinforce/Mine-v0_1/Mine-v0.zip").exists() and sys.modules.pop("my_envs")


def test_an_error_before_training_starts_is_not_hidden_by_the_progress_bar(zoo, monkeypatch):
    monkeypatch.setattr("sb3_reinforce.REINFORCE._setup_learn", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        zoo("train --env CartPole-v1 -n 100")
