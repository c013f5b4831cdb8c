"""Gymnasium's and EnvPool's vector envs."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor, VecNormalize

from sb3_reinforce import REINFORCE, GymnasiumVecEnv
from sb3_reinforce.collecting import gymnasium_adapter
from tests.envs import OBSERVATION_SPACES, Masked, Noise
from tests.helpers import Hooks, weights


class Reporting(gym.Wrapper):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": bool(result[2])}


def make():
    return Reporting(gym.wrappers.TimeLimit(Noise(OBSERVATION_SPACES["dict"]), 4))


INTERFACES = {
    "subproc": lambda: make_vec_env(make, 3, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}),
    **{
        f"sync-{mode.name}": partial(SyncVectorEnv, [make] * 3, autoreset_mode=mode, copy=False)
        for mode in AutoresetMode
    },
    **{f"async-{mode.name}": partial(AsyncVectorEnv, [make] * 3, autoreset_mode=mode) for mode in AutoresetMode},
    "wrapped": lambda: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([make] * 3)),
}


def episodes_through(env):
    """With a policy that ignores its noise, since reset steps shift who gets which."""
    model = REINFORCE(
        "MultiInputPolicy", env, 0.0, n_steps=9, gamma=1, baseline="mean", bootstrap_truncated=True, seed=0
    )
    model.policy.action_net.weight.data *= 1e9
    hooks = Hooks()
    model.learn(1, hooks)
    model.env.close()
    batch = hooks.batches[0]
    found = [
        (
            batch.rewards[rows].tolist(),
            batch.actions[rows].tolist(),
            batch.observations["a"][rows].tolist(),
            round(value, 5),
        )
        for rows, value in zip(
            map(slice, batch.first_steps, batch.last_steps + 1, strict=True), batch.final_values, strict=True
        )
    ]
    reported = sorted((info["l"], round(float(info["r"]), 6)) for info in model.ep_info_buffer)
    return sorted(found), reported, sorted(model.ep_success_buffer)


@pytest.mark.parametrize("interface", INTERFACES)
def test_every_interface_gives_the_same_episodes(interface):
    assert episodes_through(INTERFACES[interface]()) == episodes_through(make_vec_env(make, 3))


def envpool_cartpole():
    return pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=8, num_threads=1)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    "make_env", [partial(gym.make_vec, "CartPole-v1", 8), envpool_cartpole], ids=["native", "envpool"]
)
def test_no_reset_step_is_learned_from(make_env):
    hooks = Hooks()
    model = REINFORCE("MlpPolicy", make_env(), n_steps=60, stats_window_size=999, seed=0).learn(1500, hooks)
    single = gym.make("CartPole-v1").unwrapped
    for episodes in hooks.batches:
        # Each episode replays, step for step, in an ordinary env.
        for first, last in zip(episodes.first_steps, episodes.last_steps, strict=True):
            single.reset()
            single.state = episodes.observations[first].astype(float)
            assert np.abs(single.state).max() <= 0.05
            for row in range(first, last + 1):
                assert_allclose(episodes.observations[row], single.state, atol=1e-3)
                assert single.step(episodes.actions[row])[1:3] == (episodes.rewards[row], row == last)
    lengths = sorted(np.concatenate([episodes.lengths for episodes in hooks.batches]))
    assert (
        sorted(info["l"] for info in model.ep_info_buffer)
        == sorted(info["r"] for info in model.ep_info_buffer)
        == lengths
    )
    assert_array_equal(*evaluate_policy(model, model.env, 16, return_episode_rewards=True))


def test_steps_without_an_ending_do_nothing_per_env(monkeypatch):
    env = GymnasiumVecEnv(gym.make_vec("CartPole-v1", 1024))
    env.reset()
    monkeypatch.setattr(gymnasium_adapter, "unbatch", None)
    infos = env.step(np.zeros(1024, int))[3]
    assert len(infos) == 1024 and not infos.made


def test_groups_and_normalisation_on_a_native_env():
    options = dict(baseline="leave_one_out", baseline_kwargs={"group_size": 2}, seed=0)
    episodes = (
        REINFORCE("MlpPolicy", gym.make_vec("CartPole-v1", 4), n_episodes=8, **options).learn(1).rollout_buffer.episodes
    )
    starts = episodes.observations[episodes.first_steps]
    assert_equal(starts[::2], starts[1::2])
    rounded_up = REINFORCE("MlpPolicy", gym.make_vec("CartPole-v1", 4), n_episodes=6, **options).learn(1)
    assert rounded_up.rollout_buffer.episodes.n_episodes == 8
    env = VecNormalize(GymnasiumVecEnv(gym.make_vec("CartPole-v1", 4)))
    assert np.isfinite(weights(REINFORCE("MlpPolicy", env, n_steps=50).learn(500))).all()


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.vector.RecordEpisodeStatistics])
def test_masks_through_a_vector_env(wrap):
    assert (
        not REINFORCE("MaskableMlpPolicy", wrap(SyncVectorEnv([Masked] * 2)), n_steps=20)
        .learn(80)
        .rollout_buffer.episodes.masks.all()
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_statistics_under_gymnasiums_own_recorder(mode):
    env = gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Noise] * 3, autoreset_mode=mode))
    model = REINFORCE("MlpPolicy", env, n_steps=20, seed=0).learn(1)
    assert sorted(info["l"] for info in model.ep_info_buffer) == sorted(model.rollout_buffer.episodes.lengths)


def test_shared_starts_keep_monitor_files_true(tmp_path):
    options = dict(n_episodes=8, baseline="leave_one_out", baseline_kwargs={"group_size": 2}, seed=0)
    with pytest.raises(ValueError, match="would miss long episodes"):
        REINFORCE("MlpPolicy", SyncVectorEnv([lambda: Monitor(Noise(), str(tmp_path / "inner"))] * 4), **options).learn(
            1
        )
    env = VecMonitor(GymnasiumVecEnv(SyncVectorEnv([Noise] * 4)), str(tmp_path / "outer" / "all"))
    hooks = Hooks()
    REINFORCE("MlpPolicy", env, **options).learn(200, hooks)
    assert sorted(load_results(tmp_path / "outer").l) == sorted(
        np.concatenate([each.lengths for each in hooks.batches])
    )


def test_what_would_corrupt_episodes_is_refused():
    env = AsyncVectorEnv([Noise], shared_memory=False)
    with pytest.raises(ValueError, match="SameStep"):
        REINFORCE("MlpPolicy", env)
    env.close()
