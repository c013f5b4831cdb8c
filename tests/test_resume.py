"""A run that is saved and continued is the run that never stopped."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from numpy.testing import assert_array_equal
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_reinforce import REINFORCE
from sb3_reinforce.baselines import BASELINES
from sb3_reinforce.updates import UPDATES
from tests.envs import Masked, Noise, box
from tests.helpers import Hooks, weights
from tests.user_baselines import Median

RUNS = {
    **{
        f"{baseline}-{update}": {"baseline": baseline, "update": update} for baseline in BASELINES for update in UPDATES
    },
    "own": {"baseline": Median},
    "rloo": {"baseline": "leave_one_out", "baseline_kwargs": {"group_size": 2}, "n_episodes": 6},
    "bootstrap": {"bootstrap_truncated": True},
    "lstm": {"policy": "MlpLstmPolicy", "baseline": "value", "policy_kwargs": {"lstm_hidden_size": 8}},
    "masked": {"policy": "MaskableMlpPolicy"},
    "momentum": {"update_kwargs": {"momentum": 0.5}, "action_std": 0.5},
    "sde": {"use_sde": True},
    "rmsprop": {"use_rms_prop": True},
}
TOTAL = 400


def env_for(name):
    env = Masked if name == "masked" else lambda: TimeLimit(Noise(action_space=box(2)), 4)
    return make_vec_env(env, 2)


def build(name):
    options = {"policy": "MlpPolicy", "n_steps": 10, "seed": 7, "policy_kwargs": {"net_arch": [8]}, **RUNS[name]}
    return REINFORCE(env=env_for(name), **options)


def train(model, n_updates):
    for _ in range(n_updates):
        model.learn(1, reset_num_timesteps=False)
    return model


def scheduled():
    env = VecNormalize(env_for("scheduled"))
    return REINFORCE("MlpPolicy", env, lambda progress: 0.01 * progress, n_steps=20, seed=7)


def resume_all(folder):
    for name in RUNS:
        train(REINFORCE.load(folder / name, env_for(name)), 2).save(folder / f"{name}-resumed")
    model = REINFORCE.load(folder / "scheduled", VecNormalize.load(folder / "normalizer.pkl", env_for("scheduled")))
    model.learn(TOTAL - model.num_timesteps, reset_num_timesteps=False).save(folder / "scheduled-resumed")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Each run in one piece, saved before its third batch; then all are resumed in one new process."""
    folder, models = tmp_path_factory.mktemp("resume"), {}

    def save(hooks):
        if hooks.model._n_updates == 2:
            hooks.model.get_vec_normalize_env().save(folder / "normalizer.pkl")
            hooks.model.save(folder / "scheduled")

    for name in RUNS:
        model = train(build(name), 2)
        model.save(folder / name)
        steps = train(model, 2).num_timesteps
        models[name] = build(name).learn(steps)
    models["scheduled"] = scheduled().learn(TOTAL, Hooks(rollout_start=save))
    with ProcessPoolExecutor(1) as pool:  # not a fork of this process, so it shares no state with the runs
        pool.submit(resume_all, folder).result()
    return folder, models


@pytest.mark.parametrize("name", [*RUNS, "scheduled"])
def test_a_resumed_run_is_bit_identical(name, unbroken):
    folder, models = unbroken
    resumed, model = REINFORCE.load(folder / f"{name}-resumed"), models[name]
    assert_array_equal(weights(resumed), weights(model))
    assert not np.array_equal(weights(resumed), weights(REINFORCE.load(folder / name)))
    assert (resumed.num_timesteps, resumed._n_updates) == (model.num_timesteps, model._n_updates)
    assert model._n_updates >= 4


@pytest.mark.parametrize("seed", [None, 0])
def test_no_resume_replays_earlier_episodes(seed, tmp_path):
    hooks = Hooks()
    model = REINFORCE("MlpPolicy", "CartPole-v1", 0.0, n_steps=50, seed=seed)
    for _ in range(3):
        model.learn(100, hooks).save(tmp_path / "model")
        model = REINFORCE.load(tmp_path / "model", "CartPole-v1", seed=seed)
    starts = np.concatenate([batch.observations[batch.first_steps, 0] for batch in hooks.batches])
    assert len(set(starts)) == len(starts) > 6


def test_a_checkpoint_from_the_middle_of_a_batch(tmp_path):
    REINFORCE("MlpPolicy", Noise(lengths=[5]), n_steps=10, seed=0).learn(20, CheckpointCallback(13, tmp_path))
    model = REINFORCE.load(tmp_path / "rl_model_13_steps", Noise(lengths=[5])).learn(1, reset_num_timesteps=False)
    assert (model.num_timesteps, model._n_updates) == (23, 2)
    assert_array_equal(model.rollout_buffer.episodes.lengths, [5, 5])
