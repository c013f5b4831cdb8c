"""Tuple observations need no wrapper."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_reinforce import REINFORCE, VecActionMasks
from tests.envs import Masked, Noise, box
from tests.helpers import weights

MIXED = spaces.Tuple([box(2, 2), spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])


@pytest.mark.parametrize(
    "make",
    [
        lambda wrap: wrap(gym.make("Blackjack-v1")),
        lambda wrap: wrap(Noise(MIXED)),
        lambda wrap: make_vec_env("Blackjack-v1", 3, wrapper_class=wrap),
        lambda wrap: gym.make_vec("Blackjack-v1", 3, wrappers=[wrap]),
    ],
    ids=["one", "mixed", "sb3", "gymnasium"],
)
def test_the_run_is_that_under_gymnasiums_wrapper(make):
    plain, wrapped = (
        REINFORCE("MlpPolicy", make(wrap), n_steps=30, seed=0).learn(200)
        for wrap in (lambda env: env, gym.wrappers.FlattenObservation)
    )
    assert np.array_equal(weights(plain), weights(wrapped))
    assert np.array_equal(*(model.rollout_buffer.episodes.final_observations for model in (plain, wrapped)))


def test_a_loaded_model_takes_the_envs_own_tuples(tmp_path):
    REINFORCE("MlpPolicy", "Blackjack-v1", n_steps=500, seed=0).learn(4000).save(tmp_path / "model")
    model = REINFORCE.load(tmp_path / "model")
    assert model.predict((20, 10, 0), deterministic=True)[0] == 0  # stick
    assert model.predict(([20, 20, 21], [10, 9, 8], [0, 0, 1]))[0].shape == (3,)
    assert -1 <= evaluate_policy(model, Monitor(gym.make("Blackjack-v1")))[0] <= 1
    with pytest.raises(ValueError, match="has 2 parts"):
        model.predict((20, 10))


def test_with_masks():
    """The env fails on a masked action."""
    model = REINFORCE("MaskableMlpPolicy", Masked(MIXED), n_steps=30, seed=0).learn(100)
    for env in (model.get_env(), make_vec_env(lambda: Masked(MIXED), 2)):
        assert np.isfinite(evaluate_policy(model, VecActionMasks(env))[0])
