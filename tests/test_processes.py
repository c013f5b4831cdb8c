"""learn(n_processes=...), and the Zoo's --processes."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import closing
from copy import deepcopy

import numpy as np
import pytest
import torch as th
import torch.distributed as dist
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_reinforce import REINFORCE, zoo
from sb3_reinforce.distributed import TorchRanks
from sb3_reinforce.zoo.cli import main
from tests.envs import Bandit, Noise
from tests.helpers import Hooks, flat, weights


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = sys.excepthook, th.get_num_threads(), os.environ.get("GLOO_SOCKET_IFNAME")
    children = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= children and not dist.is_initialized()
    assert (sys.excepthook, th.get_num_threads(), os.environ.get("GLOO_SOCKET_IFNAME")) == before


def test_the_model_is_trained_in_place_and_goes_on_alone(tmp_path):
    def train():
        model, hooks = REINFORCE("MlpPolicy", "CartPole-v1", n_episodes=10, seed=0), Hooks()
        assert model.learn(2500, hooks, n_processes=2) is model
        assert {len(batch) for batch in hooks.batches} == {5} and hooks.n_calls < model.num_timesteps >= 2500
        return model

    model = train()
    assert_array_equal(weights(model), weights(train()))
    assert np.mean([info["r"] for info in model.ep_info_buffer]) > 30
    model.save(tmp_path / "model")
    assert len(model.learn(1).rollout_buffer.episodes) == 10
    REINFORCE.load(tmp_path / "model", "CartPole-v1").learn(1, n_processes=2, reset_num_timesteps=False)


def test_no_two_ranks_or_calls_get_the_same_random_numbers():
    def make_env():
        return VecNormalize(make_vec_env(lambda: Bandit(lambda _: np.random.random() + env_noise()), 2))

    def env_noise():
        return th.rand(1).item()

    model = REINFORCE("MlpPolicy", make_env(), n_episodes=6, seed=0)
    for _ in range(2):
        model.learn(1, n_processes=3, make_env=make_env, reset_num_timesteps=False)
    assert len({info["r"] for info in model.ep_info_buffer}) == 12
    assert model.get_vec_normalize_env().ret_rms.count == pytest.approx(12, abs=0.01)


def test_what_is_set_on_the_first_process_holds_for_all():
    def make_env():
        return VecNormalize(make_vec_env(Noise))

    def freeze(_):
        model.policy.mlp_extractor.requires_grad_(False)
        copies.append(deepcopy(model.policy))

    model, copies = REINFORCE("MlpPolicy", make_env(), n_steps=5), []
    model.env.training = False
    model.learn(30, Hooks(rollout_end=freeze), n_processes=2, make_env=make_env)
    assert model.env.obs_rms.count < 1
    assert_array_equal(*(flat(each.mlp_extractor.parameters()) for each in (model.policy, copies[1])))
    with pytest.raises(ValueError, match="A new reward_fn cannot reach"):
        model.learn(30, Hooks(lambda _: setattr(model, "reward_fn", len)), n_processes=2, make_env=make_env)


@pytest.mark.slow
def test_further_processes_can_have_subprocess_envs():
    def make_env():
        return make_vec_env(Noise, vec_env_cls=SubprocVecEnv)

    with closing(make_env()) as env:
        model = REINFORCE("MlpPolicy", env, n_episodes=4).learn(1, n_processes=2, make_env=make_env)
    assert len(model.ep_info_buffer) == 4


def test_a_plain_update_takes_four_exchanges(monkeypatch):
    counts, exchange = [], TorchRanks._exchange
    model = REINFORCE("MlpPolicy", "Pendulum-v1", n_steps=1, update="gradient")
    monkeypatch.setattr(TorchRanks, "_exchange", lambda *args: counts.append(model._n_updates) or exchange(*args))
    model.learn(1600, n_processes=2)
    assert counts.count(2) == counts.count(3) == 4


def test_an_item_that_outgrows_its_slot_arrives_whole():
    class Wide(Noise):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, dist.get_rank(), *rest

    def make_env():
        return Wide(type(Noise().observation_space)(-1, 1, (30_000,)))

    model = REINFORCE("LinearPolicy", make_env(), 0.1, n_episodes=2, baseline=None)
    best = model.learn(1, n_processes=2, make_env=make_env).best_episode
    assert best.total > 0 and best.observations[-1].std() == pytest.approx(3**-0.5, abs=0.01)


def press_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    signal.raise_signal(signal.SIGINT)


def fails_on(rank, how=lambda: 1 / 0):
    return lambda: Bandit(lambda _: how() if dist.is_initialized() and dist.get_rank() == rank else 0)


@pytest.mark.parametrize(
    ("make_env", "error", "message"),
    [
        (fails_on(0), ZeroDivisionError, "division"),
        (fails_on(2), th.multiprocessing.ProcessRaisedException, "ZeroDivisionError"),
        (fails_on(1, lambda: os.kill(os.getpid(), signal.SIGKILL)), Exception, "SIGKILL"),
        (fails_on(1, sys.exit), Exception, "sys.exit"),
        (fails_on(0, press_ctrl_c), KeyboardInterrupt, None),
        (lambda: Noise() if dist.is_initialized() else Bandit(float), Exception, "must be like the model's"),
    ],
    ids=["here", "there", "killed", "exit", "ctrl-c", "another env"],
)
def test_a_failure_ends_all_and_shows_its_cause_once(make_env, error, message, capfd):
    model = REINFORCE("MlpPolicy", make_env(), n_steps=5)
    with pytest.raises(error, match=message) as caught:
        model.learn(10**9, n_processes=3, make_env=make_env)
    assert "LostRankError" not in str(caught.getrepr(style="native"))
    assert "Traceback" not in capfd.readouterr().err
    assert model.learn(1).num_timesteps == 5


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"n_processes": 0}, "n_processes must be"),
        ({}, {"n_processes": 2}, "make_env must be a function"),
        ({"n_episodes": 1}, {"n_processes": 2, "make_env": Noise}, "the total over 2 ranks"),
        ({"reward_fn": threading.Lock().locked}, {"n_processes": 2, "make_env": Noise}, "cannot be copied"),
    ],
)
def test_what_cannot_work_is_refused_at_once(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        REINFORCE("MlpPolicy", Noise(), **options).learn(1, **arguments)


def test_the_zoo_evaluates_saves_and_logs_by_the_steps_of_all(tmp_path, monkeypatch):
    arguments = "--env Pendulum-v1 --processes 2 -n 4000 --eval-freq 2000 --eval-episodes 1 --save-freq 2000 -P"
    settings = "-params n_envs:2 n_steps:200 normalize:True"
    monkeypatch.setattr(
        sys, "argv", ["sb3-reinforce", "train", "-f", str(tmp_path), *f"{arguments} {settings}".split()]
    )
    try:
        main()
    finally:
        zoo.register()
    folder = tmp_path / "reinforce/Pendulum-v1_1"
    assert len(list(folder.glob("*.monitor.csv"))) == 4 and load_results(str(folder)).l.sum() == 4000
    assert np.load(folder / "evaluations.npz")["timesteps"] == pytest.approx([2000, 4000], abs=400)
    assert len(list(folder.glob("rl_model_*_steps.zip"))) == 2 and (folder / "Pendulum-v1/vecnormalize.pkl").exists()
    assert REINFORCE.load(folder / "Pendulum-v1").num_timesteps == 4000
