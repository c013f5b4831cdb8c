"""Whatever the lengths, the budget and the kind of VecEnv, each env sees the calls of a plain Gymnasium loop."""

import re
from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_reinforce import REINFORCE
from tests.envs import Unknown, box
from tests.helpers import Hooks, split


class Witness(gym.Env):
    """Notes its calls: S for a seeded reset, r for any other, a dot for a step, and ! for the end of an episode."""

    observation_space, action_space = box(1, bound=99), gym.spaces.Discrete(2)

    def __init__(self, name, lengths):
        self.name, self.lengths, self.calls = name, lengths, ""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.calls += "r" if seed is None else "S"
        self.time, self.length = 0, self.np_random.choice(self.lengths)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        self.calls += ".!" if over else "."
        # The reward names the env, its episode, and the steps that are left.
        reward = 100_000 * self.name + 100 * len(re.findall("[Sr]", self.calls)) + int(self.length) - self.time
        return np.full(1, self.time, np.float32), float(reward), over, False, {}


Subproc = partial(SubprocVecEnv, start_method="fork")
CAN_WAIT = {
    "dummy": DummyVecEnv,
    "monitored": lambda makers: DummyVecEnv([lambda make=make: Monitor(make(), None, False) for make in makers]),
    "subproc": Subproc,
    "normalize": lambda makers: VecNormalize(VecMonitor(DummyVecEnv(makers)), norm_reward=False),
    "frame_stack": lambda makers: VecFrameStack(Subproc(makers), 2),
}
CANNOT_WAIT = {
    "unknown_wrapper": lambda makers: Unknown(DummyVecEnv(makers)),
    "unknown_subproc": lambda makers: Unknown(Subproc(makers)),
    "sync": SyncVectorEnv,
    "async": partial(AsyncVectorEnv, autoreset_mode=AutoresetMode.SAME_STEP),
    "with_reset_steps": lambda makers: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(makers)),
}
runs = partial(
    given,
    n_envs=st.integers(1, 5),
    lengths=st.lists(st.integers(1, 25), min_size=1, max_size=3),
    budget=st.one_of(st.builds(dict, n_steps=st.integers(1, 30)), st.builds(dict, n_episodes=st.integers(2, 7))),
    baseline=st.sampled_from([None, "time", "leave_one_out"]),
    calls=st.lists(st.tuples(st.integers(1, 80), st.booleans()), min_size=1, max_size=3),
)


def train(make_vec_env, n_envs, lengths, calls, **options):
    """Each env's calls, the (env, episode) pairs that were learned from, and the steps that the model counted."""
    env = make_vec_env([partial(Witness, name, lengths) for name in range(n_envs)])
    model, hooks, counted = REINFORCE("LinearPolicy", env, seed=0, **options), Hooks(), 0
    for n_steps, reset_num_timesteps in calls:
        before = 0 if reset_num_timesteps else model.num_timesteps
        counted += model.learn(n_steps, hooks, reset_num_timesteps=reset_num_timesteps).num_timesteps - before
    seen = model.env.get_attr("calls")
    model.env.close()
    learned = Counter()
    for batch in filter(None, [*hooks.batches, *(batch.references for batch in hooks.batches)]):
        for rewards in split(batch, batch.rewards.astype(int)):
            assert rewards.tolist() == list(range(rewards[0], rewards[0] // 100 * 100 - 1, -1))  # one episode's end
            name, number = divmod(rewards[0] // 100, 1000)
            assert re.split("[Sr]", seen[name])[number] == "." * len(rewards) + "!"  # and all of it
            learned[name, number] += 1
    assert set(learned.values()) == {1}
    return seen, learned, counted


@settings(max_examples=30)
@runs(kind=st.sampled_from(list(CAN_WAIT)))
def test_envs_that_can_wait_play_only_what_is_learned_from(kind, n_envs, lengths, budget, baseline, calls):
    seen, learned, counted = train(CAN_WAIT[kind], n_envs, lengths, calls, baseline=baseline, **budget)
    assert all(re.fullmatch(r"S(\.+!(r\.+!)*)?", each) for each in seen), seen
    assert len(learned) == "".join(seen).count("!")
    assert counted == "".join(seen).count(".")


@settings(max_examples=30)
@runs(kind=st.sampled_from(list(CANNOT_WAIT)))
def test_other_envs_finish_every_episode(kind, n_envs, lengths, budget, baseline, calls):
    seen, _, counted = train(CANNOT_WAIT[kind], n_envs, lengths, calls, baseline=baseline, **budget)
    assert all(re.fullmatch(r"S(\.+!r)*(\.*|\.+!)", each) for each in seen), seen
    assert counted == "".join(seen).count(".") + ("".join(seen).count("r") if kind == "with_reset_steps" else 0)


@pytest.mark.filterwarnings("ignore:Episodes share their starts")
@settings(max_examples=30)
@given(
    kind=st.sampled_from([*CAN_WAIT, "unknown_wrapper", "unknown_subproc"]),
    n_envs=st.integers(1, 5),
    lengths=st.lists(st.integers(1, 25), min_size=1, max_size=3),
    budget=st.sampled_from([{"n_steps": 1}, {"n_steps": 20}, {"n_episodes": 2}, {"n_episodes": 6}]),
    baseline=st.sampled_from(["greedy", "leave_one_out"]),
)
def test_shared_starts_seed_each_episode_and_waste_no_step(kind, n_envs, lengths, budget, baseline):
    options = dict(baseline=baseline, baseline_kwargs={"group_size": 2}, **budget)
    seen, learned, counted = train((CAN_WAIT | CANNOT_WAIT)[kind], n_envs, lengths, [(60, True)] * 2, **options)
    assert all(re.fullmatch(r"S(S\.+!)*", each) for each in seen), seen
    assert (len(learned), counted) == ("".join(seen).count("!"), "".join(seen).count("."))
