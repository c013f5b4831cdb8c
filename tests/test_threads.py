"""Small updates run on one thread, and nothing else notices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch as th
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_reinforce import REINFORCE
from sb3_reinforce.threads import one_thread
from tests.envs import Noise
from tests.helpers import Hooks, weights
from tests.user_baselines import Median


@pytest.fixture
def two_threads():
    th.set_num_threads(2)
    yield
    th.set_num_threads(1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1),
        ({"policy_kwargs": {"net_arch": [900, 900]}}, 2),
        ({"policy_kwargs": {"activation_fn": nn.GELU}}, 2),
        ({"baseline": Median}, 2),
    ],
)
def test_only_updates_known_to_be_small_give_up_threads(options, expected, two_threads):
    model = REINFORCE("MlpPolicy", Noise(), n_steps=200, update="gradient", **options)
    in_updates, in_callbacks = set(), set()
    model.policy.optimizer.register_step_pre_hook(lambda *_: in_updates.add(th.get_num_threads()))
    model.learn(300, Hooks(*[lambda _: in_callbacks.add(th.get_num_threads())] * 3))
    assert (in_updates, in_callbacks) == ({expected}, {2})
    model.policy.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.learn(1)
    assert th.get_num_threads() == 2


def test_other_python_threads_keep_their_torch_threads(two_threads):
    with one_thread(), ThreadPoolExecutor() as pool:
        assert (th.get_num_threads(), pool.submit(th.get_num_threads).result()) == (1, 2)


def test_resume_is_exact_on_two_threads_and_large_batches(two_threads, tmp_path):
    model = REINFORCE("MlpPolicy", make_vec_env("CartPole-v1", 64), n_steps=50, baseline="value", seed=0).learn(1)
    model.save(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model", make_vec_env("CartPole-v1", 64))
    assert_array_equal(*(weights(each.learn(5000, reset_num_timesteps=False)) for each in (model, loaded)))
