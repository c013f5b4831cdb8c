"""Weights and files that go between models, algorithms and ranks."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_array_equal
from stable_baselines3 import A2C, PPO

from sb3_reinforce import REINFORCE, Baseline
from tests.envs import Noise, box
from tests.helpers import weights


def trained(**options):
    return REINFORCE("MlpPolicy", Noise(), n_steps=10, seed=0, **options).learn(30)


def test_a2cs_file_comes_without_its_rmsprop(tmp_path):
    A2C("MlpPolicy", Noise(), seed=0).save(tmp_path / "a2c")
    loaded, fresh = (
        REINFORCE.load(tmp_path / "a2c", Noise(), seed=0),
        REINFORCE("MlpPolicy", Noise(), gamma=0.99, seed=0),
    )
    fresh.set_parameters(tmp_path / "a2c.zip")
    assert type(loaded.policy.optimizer) is th.optim.Adam
    assert_array_equal(weights(loaded.learn(600)), weights(fresh.learn(600)))


def test_ppo_takes_our_parameters_as_it_takes_our_file(tmp_path):
    ours, results = trained(), []
    ours.save(tmp_path / "ours")
    for source in (ours.get_parameters(), tmp_path / "ours.zip"):
        ppo = PPO("MlpPolicy", Noise(), n_steps=64, seed=0)
        ppo.set_parameters(source)
        results.append(weights(ppo.learn(64)))
    assert_array_equal(*results)


def test_our_own_optimizer_state_comes_with_the_parameters():
    source, target = trained(), REINFORCE("MlpPolicy", Noise())
    target.set_parameters(source.get_parameters())
    th.testing.assert_close(*(model.policy.optimizer.state_dict()["state"] for model in (source, target)))


@pytest.mark.parametrize("entry", [{"state": {}}, {}, None, 3], ids=repr)
def test_a_malformed_optimizer_entry_is_named(entry):
    model, other = trained(), REINFORCE("MlpPolicy", Noise())
    before = weights(model)
    with pytest.raises(ValueError, match=r'"policy\.optimizer" must be'):
        model.set_parameters({**other.get_parameters(), "policy.optimizer": entry})
    assert_array_equal(weights(model), before)


@dataclass
class ByTime(Baseline):
    means: np.ndarray = field(default_factory=lambda: np.zeros(5))

    def predict(self, episodes):
        return self.means[episodes.times]

    def fit(self, episodes):
        self.means[episodes.times] = episodes.returns


def test_a_dataclass_baseline_with_an_array(tmp_path):
    model = trained(baseline=ByTime())
    model.save(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model", Noise())
    assert loaded.fitted_baseline.means.any()
    assert_array_equal(weights(loaded.learn(30)), weights(model.learn(30)))


def test_a_loaded_gsde_policy_samples_with_the_learned_sigma(tmp_path):
    model = REINFORCE("MlpPolicy", Noise(action_space=box(4, bound=99)), use_sde=True, seed=0)
    model.policy.log_std.data.fill_(-9)
    model.save(tmp_path / "model")
    policy, observation = REINFORCE.load(tmp_path / "model").policy, np.ones(3, np.float32)
    noise = policy.predict(observation)[0] - policy.predict(observation, deterministic=True)[0]
    assert 0 < np.abs(noise).max() < 0.01


def test_a_name_with_a_dot_beside_a_folder_of_that_name(tmp_path):
    (tmp_path / "lr_0.01").mkdir()
    model = trained()
    model.save(tmp_path / "lr_0.01")
    assert_array_equal(weights(REINFORCE.load(tmp_path / "lr_0.01")), weights(model))
