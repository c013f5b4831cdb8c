"""The env is the user's: it is reset as a plain loop would, and what is said about its episodes is true."""

import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
)

from sb3_reinforce import REINFORCE
from sb3_reinforce.diagnostics import GradientStatisticsCallback
from tests.envs import Bandit, Masked, Noise, Scripted, Unknown, box
from tests.helpers import Hooks, split

Subproc = partial(SubprocVecEnv, start_method="fork")


class Countdown(gym.Env):
    """Observes the time and a label that ``begin`` picks with the length. The reward is the number of steps left."""

    observation_space, action_space = box(2, bound=1e4), spaces.Discrete(2)

    def __init__(self, *lengths):
        self.lengths = lengths

    def begin(self, seed):
        return 0, self.np_random.choice(self.lengths)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, (self.label, self.length) = 0, self.begin(seed)
        return np.array([0, self.label], np.float32), {}

    def step(self, action):
        self.time += 1
        left = float(self.length - self.time)
        return np.array([self.time, self.label], np.float32), left, not left, False, {}


def batches(env, n_steps_in_all, callbacks=(), **options):
    hooks = Hooks()
    model = REINFORCE("LinearPolicy", env, 0.0, **{"seed": 0, "baseline": None, **options})
    model.learn(n_steps_in_all, [*callbacks, hooks]).env.close()
    return hooks.batches


def labels(batches):
    return np.concatenate([batch.observations[batch.first_steps, 1] for batch in batches]).astype(int).tolist()


def assert_whole(batches, *lengths):
    assert batches
    for batch in batches:
        assert set(batch.lengths) <= set(lengths)
        assert_array_equal(batch.observations[:, 0], batch.times)
        assert_array_equal(batch.rewards, batch.per_step(batch.lengths) - batch.times - 1)


class Rows(Countdown):
    def __init__(self, length, rewinds):
        self.row, self.length, self.rewinds = -1, length, rewinds

    def begin(self, seed):
        self.row = 0 if self.rewinds and seed is not None else (self.row + 1) % 100
        return self.row, self.length


def test_a_dataset_that_rewinds_on_a_seeded_reset_is_walked_in_order():
    assert labels(batches(Rows(10, rewinds=True), 1500, n_steps=50)) == [*range(100), *range(50)]


def test_measuring_the_gradient_does_not_rewind_a_dataset():
    measuring = GradientStatisticsCallback(every=1, n_episodes=3)
    rows = labels(batches(Rows(2, rewinds=True), 80, [measuring], n_steps=10))
    assert rows == sorted(set(rows))


def test_no_row_is_skipped_when_each_batch_is_one_episode():
    assert labels(batches(Rows(60, rewinds=False), 1200, n_steps=50)) == list(range(20))


class BestArm(Bandit):
    def __init__(self):
        super().__init__(lambda action: action == self.best, spaces.Discrete(8))

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.best = self.best if seed is None else self.np_random.integers(8)
        return result


def test_the_seed_picks_the_task_once_also_after_loading(tmp_path):
    model = REINFORCE("MlpPolicy", BestArm(), 0.02, n_steps=32, seed=0).learn(1500)
    assert model.rollout_buffer.rewards.mean() > 0.9
    model.save(tmp_path / "model")
    assert REINFORCE.load(tmp_path / "model", BestArm()).learn(1).rollout_buffer.rewards.mean() > 0.9


class Drawn(Countdown):
    metadata, render_mode = {"render_modes": ["rgb_array"], "render_fps": 10}, "rgb_array"

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def test_every_video_shows_a_whole_episode(tmp_path):
    pytest.importorskip("moviepy")
    frames = []

    class Counting(gym.wrappers.RecordVideo):
        def stop_recording(self):
            frames.append(len(self.recorded_frames))
            super().stop_recording()

    batches(Counting(Drawn(4), tmp_path / "videos", episode_trigger=lambda _: True), 12, n_steps=1)
    assert frames == [5, 5, 5]


class Sides(Countdown):
    side = 0

    def begin(self, seed):
        self.side = 1 - self.side
        return self.side, 2


@pytest.mark.filterwarnings("ignore:The baseline compares")
@pytest.mark.parametrize(
    ("n_envs", "options"),
    [
        (1, {"baseline": "greedy", "n_episodes": 1}),
        (2, {"baseline": "greedy", "n_episodes": 2}),
        (2, {"baseline": "leave_one_out", "baseline_kwargs": {"group_size": 2}, "n_episodes": 2}),
    ],
)
def test_an_env_that_changes_sides_is_learned_from_on_both(n_envs, options):
    assert np.mean(labels(batches(make_vec_env(Sides, n_envs), 200 * n_envs, **options))) == pytest.approx(0.5, abs=0.2)


class EndsEpisodes(Unknown):
    """A time limit of three steps, for each env apart."""

    def step_wait(self):
        observations, rewards, dones, infos = super().step_wait()
        for env in np.flatnonzero(observations[:, 0] == 3):
            dones[env], (observations[env], _) = True, self.venv.env_method("reset", indices=[env])[0]
        return observations, rewards, dones, infos


def test_a_wrapper_may_end_episodes_that_share_their_starts():
    with pytest.warns(UserWarning, match="EndsEpisodes sees their last rows again"):
        learned = batches(
            EndsEpisodes(DummyVecEnv([partial(Countdown, 2, 99)] * 2)), 60, baseline="greedy", n_episodes=4
        )
    for batch in learned:
        assert_array_equal(batch.observations[:, 0], batch.times)
        assert_array_equal(batch.lengths, batch.references.lengths)
    assert {length for batch in learned for length in batch.lengths} == {2, 3}


class HomeMade(VecEnv):
    """Like Procgen's, its reset() only returns the current observations. It never calls ``VecEnv.__init__``."""

    render_mode = None

    def __init__(self, *lengths):
        self.inner = DummyVecEnv([partial(Countdown, *lengths)] * 3)
        self.num_envs, self.observation_space, self.action_space = (
            3,
            Countdown.observation_space,
            Countdown.action_space,
        )
        self.inner.seed(0)
        self.observations = self.inner.reset()

    def reset(self):
        return self.observations

    def step_async(self, actions):
        self.inner.step_async(actions)

    def step_wait(self):
        self.observations, *rest = self.inner.step_wait()
        return self.observations, *rest

    def close(self):
        pass

    def env_is_wrapped(self, *_):
        return [False] * 3

    get_attr = set_attr = env_method = None


class Initialised(HomeMade):
    def __init__(self, *lengths):
        super().__init__(*lengths)
        self._seeds, self._options = [None] * 3, [{}] * 3


def test_a_vec_env_that_never_called_its_base_class():
    assert len(batches(HomeMade(3), 700, n_steps=3)) > 30


def test_a_vec_env_that_cannot_be_reset_gives_whole_episodes():
    hooks, model = Hooks(), REINFORCE("LinearPolicy", Initialised(3, 7, 11), n_steps=5, seed=0)
    for reset_num_timesteps in (True, False, True):
        model.learn(150, hooks, reset_num_timesteps=reset_num_timesteps)
        evaluate_policy(model, model.env, 3, warn=False)
    assert_whole(hooks.batches, 3, 7, 11)


def test_such_an_env_cannot_share_starts():
    with pytest.raises(ValueError, match="does not begin new episodes"):
        batches(Initialised(3, 7, 11), 300, baseline="greedy", n_episodes=3)


class Lives(Countdown):
    """A game of three lives, each of which lasts 3 or 8 steps."""

    def __init__(self):
        super().__init__(3, 8)
        self.ale, self.left = self, 3

    def lives(self):
        return self.left

    def reset(self, **kwargs):
        self.left, self.lost = 3, False
        return super().reset(**kwargs)

    def step(self, action):
        if self.lost:  # EpisodicLifeEnv takes one step in place of a reset
            self.lost = False
            return super().reset()[0], 0.0, False, False, {}
        observation, reward, self.lost, *_ = super().step(action)
        self.left -= self.lost
        return observation, reward, not self.left, False, {}


@pytest.mark.parametrize("stop_at", [None, 17])
def test_no_part_of_a_life_is_learned_from(stop_at):
    hooks = Hooks(lambda self: self.n_calls != stop_at)
    model = REINFORCE("LinearPolicy", make_vec_env(Lives, 3, wrapper_class=EpisodicLifeEnv), n_steps=4, seed=0)
    model.learn(150, hooks).learn(150, hooks)
    assert_whole(hooks.batches, 3, 8)


class Lognormal(Countdown):
    def begin(self, seed):
        return 0, 1 + int(4 * self.np_random.lognormal(sigma=1.5))


@pytest.mark.parametrize(
    ("n_envs", "make"), [(8, DummyVecEnv), (64, DummyVecEnv), (4, Subproc), (8, lambda f: VecNormalize(DummyVecEnv(f)))]
)
def test_no_step_is_discarded(n_envs, make):
    hooks = Hooks()
    model = REINFORCE("LinearPolicy", make([Lognormal] * n_envs), n_steps=20, seed=0).learn(60 * n_envs, hooks)
    model.env.close()
    assert sum(batch.n_steps for batch in hooks.batches) == model.num_timesteps


def test_normalisation_counts_each_step_that_was_taken_once():
    env, hooks = VecNormalize(make_vec_env(Lognormal, 4), gamma=0.5), Hooks()
    REINFORCE("LinearPolicy", env, n_steps=10, seed=0).learn(300, hooks)
    lengths = np.concatenate([batch.lengths for batch in hooks.batches])
    times = np.concatenate([np.arange(length) for length in lengths])
    returns = [sum(0.5 ** (t - k) * (n - k - 1) for k in range(t + 1)) for n in lengths for t in range(n)]
    assert_allclose([env.obs_rms.count, env.ret_rms.count], len(times), atol=1e-3)
    assert_allclose([env.obs_rms.mean[0], env.obs_rms.var[0]], [times.mean(), times.var()], rtol=1e-4)
    assert_allclose(env.ret_rms.var, np.var(returns), rtol=1e-4)


def monitored(kind, folder):
    make = partial(Countdown, *[2] * 4, 50)  # the mean length is 11.6
    if kind == "VecMonitor":
        return VecMonitor(DummyVecEnv([make] * 8), str(folder / "all"))
    env = make_vec_env(make, 8, monitor_dir=folder, vec_env_cls=Subproc if kind == "subproc" else None)
    return Unknown(env) if kind == "cannot wait" else env


@pytest.mark.parametrize("kind", ["dummy", "subproc", "VecMonitor", "cannot wait"])
def test_no_statistic_favours_short_episodes(kind, tmp_path):
    in_infos = []
    reader = Hooks(lambda self: in_infos.extend(i["episode"]["l"] for i in self.locals["infos"] if "episode" in i))
    learned = batches(monitored(kind, tmp_path), 16_000 if kind == "cannot wait" else 5000, [reader], n_steps=10)
    assert sorted(in_infos) == sorted(np.concatenate([batch.lengths for batch in learned]))
    assert np.mean(in_infos) == pytest.approx(11.6, rel=0.2)
    assert load_results(tmp_path).l.mean() == pytest.approx(11.6, rel=0.2)


@pytest.mark.parametrize("wrap", [lambda env: env, Unknown])
def test_stopping_on_episodes_counts_those_that_are_learned_from(wrap):
    env = wrap(DummyVecEnv([partial(Countdown, 1), partial(Countdown, 9)]))
    assert len(batches(env, 10**6, [StopTrainingOnMaxEpisodes(10)], n_steps=1)) == 9  # the last episode stops the tenth


def test_the_lengths_in_monitor_files_add_up_to_the_step_count(tmp_path):
    model = REINFORCE("LinearPolicy", make_vec_env(Lognormal, 4, monitor_dir=tmp_path), n_steps=20, seed=0).learn(500)
    assert load_results(tmp_path).l.sum() == model.num_timesteps


def test_each_env_has_its_share_of_the_steps_under_leave_one_out():
    env = DummyVecEnv([partial(Countdown, 2), partial(Countdown, 400)])
    last = batches(env, 3000, baseline="leave_one_out", n_steps=100)[-1]
    assert last.lengths[last.lengths == 2].sum() == pytest.approx(100, rel=0.2)
    assert (last.lengths == 400).sum() == 1


@pytest.mark.parametrize("make", [make_vec_env, partial(make_vec_env, vec_env_cls=Subproc), gym.make_vec])
def test_options_reach_the_next_reset_without_a_seed(make):
    hooks = Hooks(rollout_start=lambda self: self.training_env.set_options({"low": 0.01, "high": 0.01}))
    learned = batches(make("CartPole-v1"), 400, [hooks], n_episodes=1, seed=None)
    assert_allclose([batch.observations[0] for batch in learned[1:]], 0.01)


class Costly(Countdown):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": 1.0, **({"final_score": 9} if result[2] else {})}


@pytest.mark.parametrize("wrap", [lambda env: env, Unknown])
@pytest.mark.parametrize("n_episodes", [2, 8])
def test_every_row_has_the_usual_info_and_no_ending_is_repeated(wrap, n_episodes):
    costs, scores = [], []

    def read(hooks):
        infos = hooks.locals["infos"]
        assert all("cost" in info for info in infos)
        costs.extend(infos[env]["cost"] for env in hooks.locals["playing_envs"])
        scores.extend(info["final_score"] for info in infos if "final_score" in info)

    learned = batches(wrap(make_vec_env(partial(Costly, 2, 9), 4)), 200, [Hooks(read)], n_episodes=n_episodes)
    assert sum(costs) == sum(batch.n_steps for batch in learned)
    assert wrap is Unknown or len(scores) == n_episodes * len(learned)


def test_a_seed_and_options_that_are_set_after_loading_are_obeyed(tmp_path):
    REINFORCE("MlpPolicy", "CartPole-v1", n_episodes=2, seed=0).learn(1).save(tmp_path / "model")
    seeded, with_options = (REINFORCE.load(tmp_path / "model", "CartPole-v1") for _ in range(2))
    seeded.get_env().seed(5)
    assert_array_equal(seeded.learn(1).rollout_buffer.observations[0, 0], gym.make("CartPole-v1").reset(seed=5)[0])
    with_options.get_env().set_options({"low": 0.01, "high": 0.01})
    assert_allclose(with_options.learn(1).rollout_buffer.observations[0, 0], 0.01)


def reset_by_name(hooks):
    hooks.training_env.env_method("reset")


def reset_one_by_hand(hooks):
    hooks.training_env.envs[1].reset()


@pytest.mark.parametrize(
    ("make", "reset"),
    [
        (Subproc, reset_by_name),
        (DummyVecEnv, reset_by_name),
        (lambda makers: Unknown(Subproc(makers)), reset_by_name),
        (Subproc, lambda hooks: hooks.training_env.reset()),
        (Subproc, lambda hooks: (hooks.training_env.reset(), hooks.training_env.seed(1))),
        (lambda makers: make_vec_env(makers[0], 2), reset_one_by_hand),
    ],
)
def test_a_reset_by_a_callback_splices_no_episodes(make, reset):
    resetting = Hooks(lambda self: reset(self) if self.n_calls % 13 == 0 else None)
    with pytest.warns(UserWarning, match="reset the training env"):
        assert_whole(batches(make([partial(Countdown, 4, 5)] * 2), 200, [resetting], n_steps=10), 4, 5)


def test_a_callback_that_evaluates_on_the_env_that_was_passed():
    env = gym.wrappers.TimeLimit(Countdown(4, 5), 9)
    evaluating = Hooks(lambda self: self.n_calls % 7 or evaluate_policy(self.model, env, 1, warn=False))
    with pytest.warns(UserWarning, match="reset the training env"):
        assert_whole(batches(env, 100, [evaluating], n_steps=10), 4, 5)


@pytest.mark.filterwarnings("error:A callback reset")
def test_the_env_carries_nothing_of_ours():
    def use_copies(hooks):
        copy.copy(env).reset()
        for original in (env, hooks.training_env):
            assert b"sb3_reinforce" not in pickle.dumps(original)
            copy.deepcopy(original).reset()
        assert "reset" not in vars(env) | vars(hooks.training_env)

    env = Countdown(5)
    elsewhere = EvalCallback(make_vec_env(partial(Countdown, 5)), eval_freq=3, n_eval_episodes=1, verbose=0)
    assert_whole(batches(env, 20, [Hooks(use_copies), elsewhere], n_steps=5), 5)


class SumsItsParts(VecEnvWrapper):
    def __init__(self, env):
        super().__init__(env, box(1, bound=9))

    def reset(self):
        return self.total(self.venv.reset())

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return self.total(observations), *rest

    def total(self, observations):
        assert isinstance(observations, tuple)
        return sum(observations)


def test_a_wrapper_over_tuple_observations_is_handed_tuples():
    env = SumsItsParts(DummyVecEnv([lambda: Noise(spaces.Tuple([box(1), box(1)]))] * 2))
    assert batches(env, 30, n_steps=5)


def test_an_env_that_loads_an_opponent_stays_random(tmp_path):
    REINFORCE("LinearPolicy", Countdown(1), seed=0).save(tmp_path / "opponent")

    class SelfPlay(Countdown):
        def begin(self, seed):
            REINFORCE.load(tmp_path / "opponent")
            draws.append((np.random.rand(), th.rand(1).item()))
            return 0, 1

    draws = []
    batches(SelfPlay(), 5, n_steps=5)
    assert all(len(set(column)) == len(draws) for column in zip(*draws, strict=True))


@pytest.mark.parametrize("reward", [np.array([1.5]), th.tensor([1.5]), np.array(1.5)], ids=repr)
def test_a_reward_that_is_one_number_in_any_form(reward):
    assert batches(DummyVecEnv([lambda: Scripted([reward])]), 1, n_steps=1)[0].rewards.tolist() == [1.5]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: DummyVecEnv([lambda: env])], ids=["Monitor", "bare"])
@pytest.mark.parametrize("reward", [np.array([1.0, 2.0]), None], ids=repr)
def test_any_other_reward_is_named(reward, wrap):
    with pytest.raises(ValueError, match=r"returned the reward (array\(\[1\., 2\.\]\)|None)\. Return one number"):
        batches(wrap(Scripted([reward])), 1)


def test_a_mask_for_each_part_of_the_action():
    class Ragged(Masked):
        def action_masks(self):
            return self.masks

    env = make_vec_env(lambda: Ragged(action_space=spaces.MultiDiscrete([2, 3])), 2)  # which fails on a masked action
    masks = REINFORCE("MaskableMlpPolicy", env, n_steps=30, seed=0).learn(1).rollout_buffer.episodes.masks
    assert masks.shape[1] == 5 and not masks.all()


def test_masks_of_different_sizes_are_named():
    env = DummyVecEnv([Masked] * 2)
    env.envs[1].action_masks = lambda: [True] * 2
    with pytest.raises(ValueError, match=r"env 1 gave 2 entries; Discrete\(3\) needs 3"):
        REINFORCE("MaskableMlpPolicy", env).learn(1)


@pytest.mark.parametrize("baseline", ["leave_one_out", "time"])
def test_edited_rewards_reach_the_baseline(baseline):
    def add_rewards(hooks):
        hooks.model.rollout_buffer.rewards += [[1], [2], [6]]
        hooks.model.rollout_buffer.compute_returns_and_advantage()

    model = REINFORCE("MlpPolicy", Scripted([0]), n_episodes=3, baseline=baseline)
    buffer = model.learn(1, Hooks(rollout_end=add_rewards)).rollout_buffer
    assert_allclose(buffer.advantages.ravel(), [1 - 4, 2 - 3.5, 6 - 1.5])


def test_the_greedy_baseline_takes_edits_only_at_each_step():
    def edit_the_buffer(hooks):
        hooks.model.rollout_buffer.rewards += 1
        hooks.model.rollout_buffer.compute_returns_and_advantage()

    def edit_the_step(hooks):
        hooks.locals["rewards"] += 1

    model = REINFORCE("MlpPolicy", Scripted([0, 0]), n_episodes=2, gamma=1, baseline="greedy")
    with pytest.raises(ValueError, match=r'Edit self.locals\["rewards"\] in _on_step'):
        model.learn(1, Hooks(rollout_end=edit_the_buffer))
    buffer = model.learn(1, Hooks(edit_the_step)).rollout_buffer
    assert [values.tolist() for values in split(buffer.episodes, buffer.values.ravel())] == [[2, 1]] * 2


@pytest.mark.parametrize("moment", ["step", "rollout_end"])
def test_a_batch_is_not_learned_from_once_a_callback_has_changed_the_weights(moment):
    def nudge(hooks):
        if hooks.model.n_batches in during:
            hooks.model.policy.action_net.bias.data += 0.1

    model, during = REINFORCE("MlpPolicy", Noise(lengths=[2]), n_steps=4, seed=0), {2}
    with pytest.warns(UserWarning, match="_on_rollout_start"):
        assert model.learn(12, Hooks(**{moment: nudge}))._n_updates == 2
    during = range(99)
    with pytest.raises(ValueError, match="in every batch"), pytest.warns(UserWarning):
        model.learn(999, Hooks(**{moment: nudge}))
    assert model.learn(12, Hooks(rollout_start=nudge))._n_updates == 5
