"""A model that a script saved under another version of Python opens whole, and none of its bytecode runs."""

import io
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from torch import nn

from sb3_reinforce import REINFORCE
from tests.envs import Noise
from tests.helpers import weights

FOLDER = Path(__file__).parent / "fixtures/other_python"
MODEL, SAVED = FOLDER / "model.zip", json.loads((FOLDER / "model.json").read_text())
SCRIPT = runpy.run_path(FOLDER / "script.py")
pytestmark = pytest.mark.filterwarnings("ignore:A batch has about")


@pytest.fixture
def script(monkeypatch):
    """The running program defines the classes that the saving one did."""
    for name in ("Softsign", "Median"):
        monkeypatch.setattr(sys.modules["__main__"], name, SCRIPT[name], raising=False)


def test_it_predicts_and_keeps_what_its_own_baseline_has_learned(script):
    model = REINFORCE.load(MODEL)
    assert_allclose(model.predict(np.eye(3), deterministic=True)[0], SAVED["actions"], atol=1e-6)
    assert type(model.fitted_baseline) is SCRIPT["Median"] and model.fitted_baseline.value == SAVED["median"]
    assert model.num_timesteps == 400 and model.policy.optimizer.state


def test_training_asks_for_the_lambda_and_changes_no_weight(script):
    model = REINFORCE.load(MODEL, "Pendulum-v1")
    before = weights(model)
    with pytest.raises(ValueError, match=r"learning_rate holds a function of Python 3\.11.*custom_objects"):
        model.learn(1)
    assert_array_equal(weights(model), before)


@pytest.mark.parametrize("way", ["custom_objects", "keyword", "assignment"])
def test_it_trains_on_once_it_has_the_lambda(way, script):
    given = {"learning_rate": lambda progress: 0.005 * progress}
    arguments = {"custom_objects": {"custom_objects": given}, "keyword": given}.get(way, {})
    model, migrated = REINFORCE.load(MODEL, **arguments), io.BytesIO()
    if way == "assignment":
        model.learning_rate = given["learning_rate"]
    model.save(migrated)
    model = REINFORCE.load(migrated, "Pendulum-v1").learn(400, reset_num_timesteps=False)
    assert model.num_timesteps == 800 and model.fitted_baseline.value != SAVED["median"]
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(0.005 / 4)


def test_a_class_that_the_program_lacks_is_named():
    with pytest.raises(ValueError, match=r"policy_kwargs cannot be restored.*Softsign.*Python 3\.11"):
        REINFORCE.load(MODEL)


def test_the_data_beside_a_lambda_or_a_class_is_kept(monkeypatch):
    class Softsign(nn.Softsign):
        def forward(self, x):
            return super().forward(x)

    reference, file = PPO("MlpPolicy", Noise(), policy_kwargs={"activation_fn": Softsign}), io.BytesIO()
    step = {"target_kl": lambda _: 0.01, "damping": 3}
    with monkeypatch.context() as patch:
        patch.setattr("platform.python_version", lambda: "3.11.7")
        REINFORCE("MlpPolicy", Noise(), update_kwargs=step, reference_policy=reference, kl_coef=1.0).save(file)
    monkeypatch.setitem(globals(), "Softsign", Softsign)
    model = REINFORCE.load(file, Noise())
    assert_array_equal(model.reference_policy.parameters_to_vector(), weights(reference))
    with pytest.raises(ValueError, match="update_kwargs holds a function"):
        model.learn(1)
    model.update_kwargs = {**model.update_kwargs, "target_kl": step["target_kl"]}
    assert model.learn(1).update_kwargs == step
