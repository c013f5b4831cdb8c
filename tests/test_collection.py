"""Every episode learned from is whole, in order, used once, and sampled by the policy being updated."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper

from sb3_reinforce import REINFORCE
from sb3_reinforce.baselines import BASELINES
from sb3_reinforce.observations import by_key, take
from sb3_reinforce.returns import ESTIMATORS
from tests.envs import ACTION_SPACES, OBSERVATION_SPACES, Diary, Noise, Scripted, Unknown, box
from tests.helpers import Hooks, sgd_model, split, weights


def assert_true_to_the_diaries(episodes, envs):
    """Returns the episodes' numbers."""
    numbers = []
    for first, rewards in zip(episodes.first_steps, split(episodes, episodes.rewards), strict=True):
        number = int(rewards[0])
        numbers.append(number)
        env = envs[number % 1000]
        assert_array_equal(rewards, number + np.arange(1, len(env.pages[number]) + 1) / 64)
        assert len(rewards) in env.lengths
        for row, (observation, action) in enumerate(env.pages[number], first):
            for key, array in by_key(take(episodes.observations, row)).items():
                assert_array_equal(array, by_key(observation)[key])
            assert_array_equal(
                episodes.actions[row].clip(-1, 1 if action.dtype.kind == "f" else 9).ravel(), action.ravel()
            )
    return numbers


@settings(max_examples=40)
@given(
    observations=st.sampled_from(list(OBSERVATION_SPACES)),
    actions=st.sampled_from(list(ACTION_SPACES)),
    n_envs=st.integers(1, 5),
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    budget=st.one_of(st.builds(dict, n_steps=st.integers(1, 15)), st.builds(dict, n_episodes=st.integers(2, 7))),
    baseline=st.sampled_from(list(BASELINES)),
    estimator=st.sampled_from(ESTIMATORS),
    update=st.sampled_from(["gradient", "natural"]),
    recurrent=st.booleans(),
    seed=st.sampled_from([None, 0]),
)
def test_batches_are_whole_fresh_episodes(
    observations, actions, n_envs, lengths, budget, baseline, estimator, update, recurrent, seed
):
    # sb3-contrib's LSTM cannot be built on MultiDiscrete observations.
    recurrent = recurrent and observations not in ("multi_discrete", "dict")
    envs = [Diary(OBSERVATION_SPACES[observations], ACTION_SPACES[actions], lengths, name) for name in range(n_envs)]
    vec_env = DummyVecEnv([lambda env=env: env for env in envs])
    vec_env.seed(0)
    policy = ("MultiInput" if observations == "dict" else "Mlp") + ("LstmPolicy" if recurrent else "Policy")
    policy_kwargs = {"net_arch": [8], **({"lstm_hidden_size": 4} if recurrent else {})}
    options = dict(baseline=baseline, estimator=estimator, update=update, policy_kwargs=policy_kwargs, seed=seed)
    model = REINFORCE(policy, vec_env, **options, **budget)
    seen, start = [], {}

    def before(_):
        played = {number for env in envs for number, page in env.pages.items() if page}
        start.update(weights=weights(model), played=played)

    def after(hooks):
        episodes = hooks.batches[-1]
        numbers = assert_true_to_the_diaries(episodes, envs)
        seen.extend(numbers)
        assert not start["played"] & set(numbers)
        assert_array_equal(weights(model), start["weights"])
        if "n_episodes" in budget:
            assert episodes.n_episodes == budget["n_episodes"]
        elif not model.fitted_baseline.compares_episodes:
            for name in range(n_envs):
                own = episodes.lengths[np.array(numbers) % 1000 == name]
                assert budget["n_steps"] <= own.sum()
                assert own[:-1].sum() < budget["n_steps"] or (len(hooks.batches), episodes.n_episodes) == (1, 2)

    hooks = Hooks(rollout_start=before, rollout_end=after)
    while len(hooks.batches) < 4:
        model.learn(10 * n_envs, hooks, reset_num_timesteps=False)
    assert len(seen) == len(set(seen)) > 0
    assert model.num_timesteps == sum(len(page) for env in envs for page in env.pages.values())


@pytest.mark.parametrize(("wrap", "n_steps", "discarded"), [(lambda env: env, 12, 0), (Unknown, 20, 0.4)])
def test_ignored_steps_are_counted_and_logged(wrap, n_steps, discarded):
    env = wrap(DummyVecEnv([lambda: Monitor(Scripted([0] * 2)), lambda: Monitor(Scripted([0] * 10))]))
    model = sgd_model(env, n_steps=1).learn(1, log_interval=None)
    assert model.num_timesteps == n_steps
    assert model.logger.name_to_value["rollout/discarded_fraction"] == pytest.approx(discarded)
    assert sorted(info["l"] for info in model.ep_info_buffer) == [2, 10]


def test_with_fewer_episodes_than_envs_each_env_gets_a_turn():
    hooks = Hooks()
    sgd_model(DummyVecEnv([lambda i=i: Scripted([i]) for i in range(3)]), n_episodes=1).learn(90, hooks)
    assert {batch.rewards.item() for batch in hooks.batches} == {0, 1, 2}


class ReusesItsArray(VecEnvWrapper):
    def reset(self):
        self.array = self.venv.reset()
        return self.array

    def step_wait(self):
        self.array[:], *rest = self.venv.step_wait()
        return self.array, *rest


class Careless(gym.Wrapper):
    """Wipes the action that it is given, and reuses its info."""

    info = {"calls": [0]}

    def step(self, action):
        *result, _ = super().step(action)
        action *= 0
        self.info["calls"][0] += 1
        return *result, self.info


def test_envs_that_reuse_and_edit_their_data():
    envs = [Diary(action_space=box(2), name=name) for name in range(2)]
    env = ReusesItsArray(DummyVecEnv([lambda env=env: Monitor(Careless(env)) for env in envs]))
    infos = []
    model = sgd_model(env, n_steps=30).learn(1, Hooks(lambda self: infos.append(self.locals["infos"][0])))
    episodes = model.rollout_buffer.episodes
    assert_true_to_the_diaries(episodes, envs)
    assert sorted(info["l"] for info in model.ep_info_buffer) == sorted(episodes.lengths)
    assert len({info["calls"][0] for info in infos}) == len(infos)


@pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")])
@pytest.mark.parametrize("space", ["box", "dict"])
def test_the_lean_step_returns_what_sb3s_does(vec_env_cls, space):
    ours, theirs = (
        vec_env_cls([lambda: gym.wrappers.TimeLimit(Noise(OBSERVATION_SPACES[space]), 3)] * 2) for _ in "ab"
    )
    theirs.seed(0)
    theirs.reset()

    def compare(hooks):
        found = hooks.locals
        observations, rewards, dones, infos = theirs.step(found["clipped_actions"])
        assert_allclose(found["rewards"], rewards, rtol=1e-6)  # DummyVecEnv rounds them to float32
        np.testing.assert_equal([found["new_obs"], found["dones"], found["infos"]], [observations, dones, infos])
        return hooks.n_calls < 30

    assert (
        sgd_model(ours, "MultiInputPolicy" if space == "dict" else "MlpPolicy").learn(1, Hooks(compare)).num_timesteps
        == 60
    )
    assert not {"step_wait", "reset", "env_method"} & vars(ours).keys()
    ours.close()
    theirs.close()


@pytest.mark.filterwarnings("ignore:Evaluation environment")
@pytest.mark.parametrize("through", ["vec_env", "bare_env"])
@pytest.mark.parametrize("options", [{"n_steps": 20}, {"n_episodes": 4, "baseline": "greedy"}], ids=str)
def test_evaluating_on_the_training_env_splices_nothing(through, options):
    env = Diary(lengths=[4, 5])
    model = REINFORCE("MlpPolicy", env, seed=0, **options)
    hooks = Hooks()
    evaluation = EvalCallback(model.env if through == "vec_env" else env, eval_freq=7, n_eval_episodes=1, verbose=0)
    with pytest.warns(UserWarning, match="separate env"):
        model.learn(200, [evaluation, hooks])
    assert len(hooks.batches) > 1
    for episodes in hooks.batches:
        assert_true_to_the_diaries(episodes, [env])


@pytest.mark.filterwarnings("ignore:A callback reset")
def test_evaluating_there_more_often_than_episodes_end_does_not_hang():
    model = REINFORCE("MlpPolicy", Diary(lengths=[9]))
    with pytest.raises(ValueError, match="no episode can end"):
        model.learn(100, EvalCallback(model.env, eval_freq=3, n_eval_episodes=1, verbose=0))


@pytest.mark.parametrize("stop_at", [7, 10])
@pytest.mark.parametrize("ctrl_c", [False, True])
def test_a_stop_leaves_no_partial_or_merged_episode(stop_at, ctrl_c):
    def stop(hooks):
        if hooks.n_calls == stop_at and ctrl_c:
            raise KeyboardInterrupt
        return hooks.n_calls != stop_at

    env = Diary(lengths=[5])
    model = REINFORCE("MlpPolicy", env, n_episodes=2, update="gradient")
    before = weights(model)
    try:
        model.learn(100, Hooks(stop))
    except KeyboardInterrupt:
        assert ctrl_c
    assert model.num_timesteps == stop_at
    assert_array_equal(weights(model), before)
    model.learn(1, reset_num_timesteps=False)
    assert min(assert_true_to_the_diaries(model.rollout_buffer.episodes, [env])) >= 2000


def test_a_schedule_is_read_where_the_batch_starts():
    rates = []
    model = sgd_model(
        Scripted([1] * 100), n_steps=1, learning_rate=lambda progress: rates.append(progress) or 0.1 * progress
    )
    before = weights(model)
    assert model.learn(10)._n_updates == 1
    assert model.logger.name_to_value["train/learning_rate"] == 0.1
    assert not np.array_equal(weights(model), before)
    model.learn(250)
    assert_allclose(rates[-3:], [1, 0.6, 0.2])


@pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, SubprocVecEnv])
def test_a_monitor_that_forbids_early_resets(vec_env_cls):
    kwargs = {"start_method": "fork"} if vec_env_cls is SubprocVecEnv else {}
    env = make_vec_env(
        partial(Noise, lengths=[4]),
        2,
        vec_env_cls=vec_env_cls,
        vec_env_kwargs=kwargs,
        monitor_kwargs={"allow_early_resets": False},
    )
    model = REINFORCE("MlpPolicy", env, n_steps=5, seed=0).learn(60, Hooks(lambda hooks: hooks.n_calls < 3))
    assert model.learn(60)._n_updates > 2
    assert env.get_attr("allow_early_resets") == [False, False]
    env.close()


def test_an_episode_at_the_limit_beside_short_ones():
    env = DummyVecEnv([lambda: Scripted([0] * 99_999 + [1]), lambda: Scripted([2]), lambda: Scripted([3])])
    buffer = REINFORCE("MlpPolicy", env, n_steps=1, gamma=1).learn(1).rollout_buffer
    assert_array_equal(buffer.returns.ravel(), [1] * 100_000 + [2, 3])
    assert buffer.observations.size == 100_002


def test_1024_envs():
    env = DummyVecEnv([lambda i=i: Scripted([i] * (1 + i % 3)) for i in range(1024)])
    episodes = REINFORCE("MlpPolicy", env, n_steps=1).learn(1).rollout_buffer.episodes
    assert_array_equal(episodes.rewards, np.repeat(np.arange(1024), 1 + np.arange(1024) % 3))


class TakesTurns(Scripted):
    """Pays the number of the side that it is on, which changes at every reset."""

    side = 0

    def reset(self, **kwargs):
        self.side = 1 - self.side
        self.rewards = [self.side]
        return super().reset(**kwargs)


@pytest.mark.parametrize("steps_per_call", [1, 200])
def test_an_env_that_takes_turns_is_learned_from_on_both_sides(steps_per_call):
    model, hooks = sgd_model(TakesTurns([0]), n_steps=1), Hooks()
    while len(hooks.batches) < 200:
        model.learn(steps_per_call, hooks, reset_num_timesteps=False)
    assert [batch.rewards.item() for batch in hooks.batches] == [1, 0] * 100


@pytest.mark.parametrize(
    "options", [{"n_steps": 3}, {"n_episodes": 3}, {"n_episodes": 6, "baseline": "greedy"}], ids=str
)
def test_monitor_files_list_the_episodes_that_the_update_uses(options, tmp_path):
    hooks = Hooks()
    sgd_model(make_vec_env(lambda: Noise(lengths=[1, 9]), 4, monitor_dir=tmp_path), **options).learn(300, hooks)
    used = [*hooks.batches, *(batch.references for batch in hooks.batches)]
    assert sorted(load_results(tmp_path).l) == sorted(np.concatenate([part.lengths for part in used if part]))


def test_reset_options_reach_the_batch():
    hooks = Hooks(rollout_start=lambda self: self.training_env.set_options({"low": 0.01, "high": 0.01}))
    sgd_model(gym.make("CartPole-v1"), n_episodes=1, learning_rate=0.0).learn(200, hooks)
    assert_allclose([batch.observations[0] for batch in hooks.batches[1:]], 0.01)
