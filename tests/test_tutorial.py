"""The tutorial's NumPy gives the library's update, and its notebook runs."""

import ast
import re
from pathlib import Path

import gymnasium as gym
import jupytext
import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from tests.helpers import sgd_model, shake

SOURCE = Path(__file__).parents[1] / "docs/tutorial.md"
NOTEBOOK = SOURCE.with_suffix(".ipynb")


def definitions():
    """The tutorial's imports, functions and classes, without the lines that run them."""
    code = "\n".join(cell.source for cell in jupytext.read(SOURCE).cells if cell.cell_type == "code")
    kept = [node for node in ast.parse(code).body if isinstance(node, ast.Import | ast.FunctionDef | ast.ClassDef)]
    found = {}
    exec(compile(ast.Module(kept, []), SOURCE.name, "exec"), found)
    return found


def theta_of(model):
    layer = model.policy.action_net
    theta = np.column_stack([layer.weight.detach(), layer.bias.detach()]).astype(float)
    return np.append(theta, model.policy.log_std.item()) if hasattr(model.policy, "log_std") else theta


@pytest.mark.parametrize(
    ("name", "sizes", "env"), [("Softmax", (4, 2), "CartPole-v1"), ("Gaussian", (3,), "Pendulum-v1")]
)
def test_numpy_and_the_library_make_the_same_update(name, sizes, env):
    tutorial = definitions()
    model = shake(sgd_model(gym.make(env), "LinearPolicy", learning_rate=1e-4, n_episodes=10, gamma=0.99), 0.2)
    policy, before = tutorial[name](*sizes), theta_of(model)
    policy.theta = before.copy()
    played = iter(model.learn(1).rollout_buffer.episodes)

    def replay(env, policy):
        episode = next(played)
        states = [np.array([*observation, 1]) for observation in episode.observations]
        return list(zip(states, episode.actions, episode.rewards, strict=True))

    tutorial["play"] = replay
    tutorial["train"](None, policy, learning_rate=1e-4, n_updates=1)
    assert np.abs(policy.theta - before).max() > 1e-3
    assert policy.theta - before == pytest.approx(theta_of(model) - before, rel=1e-3, abs=1e-6)


def test_the_notebook_is_generated_from_the_page():
    page, notebook = jupytext.read(SOURCE), nbformat.read(NOTEBOOK, 4)
    assert [cell.source for cell in notebook.cells] == [cell.source for cell in page.cells], "see CONTRIBUTING.md"


def test_the_notebook_runs_and_shows_what_its_text_says(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = NotebookClient(nbformat.read(NOTEBOOK, 4), resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)

    def numbers(pattern):
        return [float(number.replace(",", "")) for number in np.ravel(re.findall(pattern, printed))]

    in_numpy, by_default = numbers(r"Mean return: (\S+)")
    assert in_numpy > 4 * 22 and by_default > 400
    assert numbers(r"sigma: \[ *(\S+) +(\S+)") == pytest.approx([-2, 0.5], abs=0.1)
    without, with_baseline = numbers(r"baseline of \d+: (\S+)")
    assert with_baseline < without / 2
    assert printed.count("reward_to_go") == 3 and "Warning" not in printed
    assert "image/png" in outputs[-1].data
