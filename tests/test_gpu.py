"""On a GPU a model does what it does on the CPU. Skipped where there is none."""

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import REINFORCE
from sb3_reinforce.baselines import BASELINES
from sb3_reinforce.diagnostics import gradient_statistics
from tests.envs import ACTION_SPACES, IMAGE, OBSERVATION_SPACES, Masked, Noise, Picks, box
from tests.helpers import Hooks, sgd_model, shake, weights
from tests.test_distributed import LOOPBACK, free_port

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs CUDA")

THROUGH_TORCH = {"activation_fn": th.nn.GELU}
LSTM = {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 8}}
NATURAL = {"update": "natural", "update_kwargs": {"cg_iterations": 3}}
CASES = {
    **{f"baseline {name}": {"baseline": name} for name in BASELINES},
    **{
        f"{name} actions": {"action_space": space, "policy_kwargs": THROUGH_TORCH}
        for name, space in ACTION_SPACES.items()
    },
    "dict": {"policy": "MultiInputPolicy", "observation_space": OBSERVATION_SPACES["dict"], "baseline": "linear"},
    "cnn": {"policy": "CnnPolicy", "observation_space": IMAGE, "baseline": "value"},
    "cnn natural": {"policy": "CnnPolicy", "observation_space": IMAGE, **NATURAL},
    "masked": {"policy": "MaskableMlpPolicy", "env_class": Masked, "policy_kwargs": THROUGH_TORCH},
    "lstm": {**LSTM, "baseline": "value", "bootstrap_truncated": True},
    "lstm natural": {**LSTM, **NATURAL},
    "natural": {"ent_coef": 0.1, **NATURAL},
    "williams": {"update": "williams", "action_space": box(2)},
    "top": {"objective": "top", "n_episodes": 20, "ent_coef": 0.1, **LSTM},
    "reference": {
        "reference_policy": shake(REINFORCE("MlpLstmPolicy", Noise(), seed=0, device="cpu"), 0.1),
        "kl_coef": 1.0,
    },
    "pointer": {"policy": "PointerPolicy", "env_class": lambda *_: Picks(4)},
    "masked lstm": {**LSTM, "policy": "MaskableMlpLstmPolicy", "env_class": Masked},
    "sde": {"use_sde": True, "action_space": box(2)},
}


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)


def build(device, env_class=Noise, observation_space=None, action_space=None, **options):
    env = make_vec_env(lambda: env_class(observation_space, action_space), 2)
    options = {"policy": "MlpPolicy", "learning_rate": 1e-3, "n_steps": 20, "device": device, **options}
    return shake(REINFORCE(env=env, seed=0, **options) if "update" in options else sgd_model(env, **options), 0.02)


@pytest.mark.parametrize("case", CASES)
def test_two_updates_are_the_cpus(case):
    changes = []
    for device in ("cpu", "cuda"):
        model = build(device, **CASES[case])
        assert model.policy.device.type == device
        before = weights(model)
        for _ in range(2):
            model.learn(1, reset_num_timesteps=False)
        changes.append(weights(model) - before)
    assert np.linalg.norm(changes[0] - changes[1]) < 0.01 * np.linalg.norm(changes[0])


@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_file_moves_between_devices_and_learns_on(source, target, tmp_path):
    model = REINFORCE("MlpPolicy", Noise(), n_steps=20, baseline="value", seed=0, device=source).learn(50)
    model.reference_policy, model.kl_coef = model, 0.1
    model.save(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model", Noise(), device=target)
    assert loaded.policy.device.type == target
    assert_array_equal(weights(loaded), weights(model))
    observations = model.env.reset()
    assert_array_equal(*(each.predict(observations, deterministic=True)[0] for each in (model, loaded)))
    assert_allclose(*(weights(each.learn(1, reset_num_timesteps=False)) for each in (model, loaded)), atol=1e-3)


def test_auto_takes_the_gpu_for_all_but_small_mlps():
    assert REINFORCE("MlpPolicy", Noise()).device.type == "cpu"
    assert REINFORCE("CnnPolicy", Noise(IMAGE)).device.type == "cuda"


def test_callbacks_and_diagnostics():
    found = []
    for device in ("cpu", "cuda"):
        log_probs, model = [], build(device)
        model.learn(1, Hooks(lambda hooks, log=log_probs: log.append(hooks.locals["log_probs"].sum().item())))
        assert next(model.rollout_buffer.get()).old_log_prob.device.type == device
        found.append([sum(log_probs), gradient_statistics(model, 20).variance.value])
    assert_allclose(*found, rtol=1e-3)


def test_one_rank_over_nccl(monkeypatch):
    for name, value in {**LOOPBACK, "MASTER_PORT": free_port(), "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    models = [build("cuda", baseline="value", distributed=flag, **NATURAL).learn(100) for flag in (False, True)]
    th.distributed.destroy_process_group()
    assert_allclose(*map(weights, models), atol=1e-4)
