"""Gymnasium's, ALE's and EnvPool's vector envs give true episodes and true statistics, or say why they cannot."""

import warnings
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector
from numpy.testing import assert_array_equal
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_reinforce import REINFORCE, GymnasiumVecEnv
from tests.envs import Scripted, box

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


class Constant:
    """A model that always takes one action."""

    def __init__(self, action=0):
        self.action = action

    def predict(self, observations, **_):
        return np.full(len(observations), self.action), None


def evaluate(env, model=None, n_episodes=4):
    """The return and length of each episode. SB3's warning of missing statistics is an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Monitor")
        results = evaluate_policy(model or Constant(), env, n_episodes, return_episode_rewards=True)
    return sorted(zip(*results, strict=True))


def play(env, n_steps, action=0):
    """The infos with which the first env's episodes end."""
    steps = (env.step(np.full(env.num_envs, action)) for _ in range(n_steps))
    return [infos[0] for _, _, dones, infos in steps if dones[0]]


def scores(infos):
    return [(info["episode"]["r"], info["episode"]["l"]) for info in infos if "episode" in info]


def logged(model):
    return {(info["r"], info["l"]) for info in model.ep_info_buffer}


def scripted(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([partial(Scripted, [10, 20, 30]), partial(Scripted, [5, 6])], autoreset_mode=mode)


def pool(name="CartPole-v1", **settings):
    return pytest.importorskip("envpool").make_gymnasium(name, **{"num_envs": 2, "num_threads": 1, **settings})


def atari(**settings):
    return pytest.importorskip("ale_py.vector_env").AtariVectorEnv(
        "space_invaders", **{"num_envs": 1, "num_threads": 1, **settings}
    )


# Statistics beneath reward wrappers


REWARD_WRAPPERS = {
    "normalized_above_recorder": lambda env: vector.NormalizeReward(vector.RecordEpisodeStatistics(env)),
    "normalized_beneath_recorder": lambda env: vector.RecordEpisodeStatistics(vector.NormalizeReward(env)),
    "clipped_in_place": lambda env: vector.ClipReward(env, -1, 1),
    "shifted": lambda env: vector.TransformReward(env, lambda rewards: rewards + 1),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapper", REWARD_WRAPPERS)
def test_evaluation_reports_raw_rewards(wrapper, mode):
    assert evaluate(GymnasiumVecEnv(REWARD_WRAPPERS[wrapper](scripted(mode)))) == [(11, 2), (11, 2), (60, 3), (60, 3)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_training_logs_raw_rewards_and_learns_from_altered_ones(mode):
    env = vector.TransformReward(vector.RecordEpisodeStatistics(scripted(mode)), lambda rewards: rewards + 1)
    model = REINFORCE("MlpPolicy", env, n_steps=12, seed=0).learn(1)
    assert logged(model) == {(60, 3), (11, 2)}
    episodes = model.rollout_buffer.episodes
    assert {tuple(each) for each in np.split(episodes.rewards, episodes.first_steps[1:])} == {(11, 21, 31), (6, 7)}


def test_gymnasiums_recorder_counts_right_across_partial_resets():
    recorder = vector.RecordEpisodeStatistics(scripted(AutoresetMode.DISABLED))
    evaluate(GymnasiumVecEnv(recorder))
    assert set(recorder.return_queue) == {11, 60}


def test_a_wrapped_env_is_left_as_it_was_even_after_an_error():
    base = scripted()
    names = set(vars(base))
    env = GymnasiumVecEnv(vector.NormalizeReward(base))
    evaluate(env)
    with pytest.raises(TypeError):
        env.step(None)
    assert set(vars(base)) == names and env.env.env is base


# Lives and games


class Game(gym.Env):
    """Pays 10 a step, and loses one of its three lives at every third step."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self):
        self.ale = SimpleNamespace(lives=lambda: 3 - self.time // 3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), 10.0, self.time == 9, False, {}


@pytest.mark.parametrize("recorder", [Monitor, gym.wrappers.RecordEpisodeStatistics])
@pytest.mark.parametrize(
    "vectorize",
    [
        *(partial(SyncVectorEnv, autoreset_mode=mode) for mode in AutoresetMode),
        lambda copies: VectorWrapper(SyncVectorEnv(copies)),
        AsyncVectorEnv,
    ],
    ids=[*(mode.name for mode in AutoresetMode), "wrapped", "async"],
)
def test_a_recorder_beneath_life_wrappers_gives_the_games_score(vectorize, recorder):
    env = GymnasiumVecEnv(vectorize([lambda: ClipRewardEnv(EpisodicLifeEnv(recorder(Game())))] * 2))
    assert evaluate(env) == [(90, 9)] * 4
    env.close()


def test_training_logs_games_and_no_lives():
    env = SyncVectorEnv([lambda: ClipRewardEnv(EpisodicLifeEnv(Monitor(Game())))] * 2)
    assert logged(REINFORCE("MlpPolicy", env, n_steps=20, seed=0).learn(1)) == {(90, 9)}


@pytest.mark.filterwarnings("ignore:No episode statistics")
@pytest.mark.parametrize(
    "make",
    [
        lambda: SyncVectorEnv([lambda: EpisodicLifeEnv(Game())]),
        lambda: SyncVectorEnv([lambda: gym.wrappers.NormalizeReward(Game())]),
        lambda: AsyncVectorEnv([lambda: gym.wrappers.TimeLimit(ClipRewardEnv(Game()), 50)]),
        lambda: vector.RecordEpisodeStatistics(SyncVectorEnv([lambda: ClipRewardEnv(Game())])),
        partial(atari, max_num_frames_per_episode=20),
    ],
    ids=["lives", "normalized", "async", "recorded_above", "atari"],
)
def test_an_unknown_score_is_not_reported(make):
    env = GymnasiumVecEnv(make())
    with pytest.warns(UserWarning, match="not wrapped with a ``Monitor``"):
        evaluate_policy(Constant(), env, 1)
    endings = play(env, 20)
    assert endings and not scores(endings)
    env.close()


def test_the_advice_on_atari_scores_works():
    gym.register_envs(pytest.importorskip("ale_py"))
    make = partial(gym.make_vec, "ALE/SpaceInvaders-v5", 1, num_threads=1, max_num_frames_per_episode=600)
    with pytest.warns(UserWarning, match="reward_clipping=False"):
        GymnasiumVecEnv(make())
    env = GymnasiumVecEnv(vector.ClipReward(make(reward_clipping=False), -1, 1))
    env.seed(0)
    rewards = []
    score, _ = evaluate_policy(Constant(1), env, 1, callback=lambda names, _: rewards.append(names["reward"]))
    assert max(rewards) == 1 and score >= 5 * sum(rewards)  # The cheapest invader is worth 5.


def test_envpool_reports_whole_unclipped_games():
    make = partial(pool, "SpaceInvaders-v5", num_envs=1, max_episode_steps=200, episodic_life=True, seed=0)
    env, unclipped = GymnasiumVecEnv(make(reward_clip=True)), make()
    env.reset()
    unclipped.reset()
    lives = play(env, 202, action=1)  # Each of the two lives takes a reset step.
    total = sum(unclipped.step(np.ones(1, int))[1][0] for _ in range(202))
    assert total > 0 and scores(lives) == [(total, 200)] and len(lives) == 2


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda env: gym.wrappers.TimeLimit(Monitor(env), 4), [(40, 4)] * 2),
        (partial(gym.wrappers.RecordEpisodeStatistics, stats_key="x"), [(90, 9)]),
    ],
    ids=["beneath_a_time_limit", "under_another_key"],
)
def test_episodes_that_a_recorder_misses_are_still_reported(wrap, expected):
    env = GymnasiumVecEnv(SyncVectorEnv([lambda: wrap(Game())]))
    env.reset()
    assert scores(play(env, 9)) == expected


# Envs that name no autoreset mode


class Counter(VectorEnv):
    """Episodes of three steps that pay 1, 2 and 3. It observes the time, and writes into the same arrays each step."""

    num_envs, single_observation_space, single_action_space = 2, box(1, bound=9), spaces.Discrete(2)

    def __init__(self, same_step, final_key=None):
        self.same_step, self.final_key = same_step, final_key
        self.time = np.zeros((2, 1), np.float32)

    def reset(self, *, seed=None, options=None):
        self.time[:] = 0
        return self.time, {"time": self.time}

    def step(self, actions):
        self.time[:] = (self.time + 1) % 4
        rewards, over = self.time[:, 0].copy(), self.time[:, 0] == 3
        infos = {"time": self.time, "is_success": over}
        if self.same_step and over.any():
            infos |= {self.final_key: self.time.copy()} if self.final_key else {}
            self.time[:] = 0
        return self.time, rewards, over, np.zeros(2, bool), infos


def named(env, mode):
    env.metadata = {"autoreset_mode": mode}
    return env


@pytest.mark.filterwarnings("ignore:.*names no autoreset mode")
@pytest.mark.parametrize("final_key", [None, "final_obs", "final_observation"])
def test_a_same_step_env_that_names_no_mode_is_refused_until_it_does(final_key):
    with pytest.raises(ValueError, match=r"names no autoreset mode.*SAME_STEP"):
        REINFORCE("MlpPolicy", Counter(True, final_key), n_steps=12, seed=0).learn(1)
    env = named(Counter(True, final_key), AutoresetMode.SAME_STEP)
    model = REINFORCE("MlpPolicy", env, n_steps=12, seed=0).learn(1)
    assert logged(model) == {(6, 3)} and all(model.ep_success_buffer) and model.ep_success_buffer


def test_a_next_step_env_that_names_no_mode_works_with_a_warning(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.SAME_STEP)  # ale_py does this.
    with pytest.warns(UserWarning, match="names no autoreset mode"):
        env = GymnasiumVecEnv(Counter(False))
    assert evaluate(env) == [(6, 3)] * 4


def test_a_wrapper_can_name_the_mode():
    assert evaluate(GymnasiumVecEnv(named(VectorWrapper(Counter(True)), AutoresetMode.SAME_STEP))) == [(6, 3)] * 4


# Reset steps


class Cue(gym.Env):
    """Pays 1 at each of three steps for the action that equals the number of steps so far."""

    observation_space, action_space = box(1), spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), float(action == self.time - 1), self.time == 3, False, {}


class Remembering:
    """A recurrent model that counts the steps since ``episode_start``."""

    def predict(self, observations, state, episode_start, deterministic):
        state = np.where(episode_start, 0, 0 if state is None else state + 1)
        return state, state


def test_a_recurrent_model_starts_each_episode_with_a_clear_memory():
    env = GymnasiumVecEnv(vector.RecordEpisodeStatistics(SyncVectorEnv([Cue] * 2)))
    assert evaluate(env, Remembering(), 6) == [(3, 3)] * 6


def test_an_ending_comes_with_the_next_episodes_first_observation():
    env = GymnasiumVecEnv(named(Counter(False), AutoresetMode.NEXT_STEP))
    env.reset()
    steps, awaiting = [], []
    for _ in range(5):
        observations, rewards, dones, infos = env.step(np.zeros(2, int))
        steps.append((observations, rewards[0], dones[0], infos[0]))
        awaiting.append(env.awaiting_reset[0])
        rewards[:], dones[:] = 99, True
    observations, rewards, dones, infos = zip(*steps, strict=True)
    assert [each[0, 0] for each in observations] == [1, 2, 3, 0, 1]
    assert rewards == (1, 2, 0, 3, 1)
    assert dones == (False, False, False, True, False)
    assert awaiting == [False, False, True, False, False]
    assert scores(infos) == scores(infos[3:4]) == [(6, 3)]
    assert infos[3]["terminal_observation"] == infos[3]["time"] == 3
    assert infos[3]["is_success"] and not infos[3]["TimeLimit.truncated"]
    assert env.reset_infos[0]["time"] == 0


def test_a_reset_forgets_an_ending_that_was_held_back():
    env = GymnasiumVecEnv(VectorWrapper(scripted()))
    env.reset()
    play(env, 3)
    env.reset()
    assert not env.awaiting_reset.any() and scores(play(env, 4)) == [(60, 3)]


def test_stacked_frames_hold_one_episode():
    env = VecFrameStack(GymnasiumVecEnv(VectorWrapper(scripted())), 2)
    env.reset()
    stacks = [env.step(np.zeros(2, int))[0][0].tolist() for _ in range(5)]
    assert stacks == [[0, 1], [1, 2], [2, 3], [0, 0], [0, 1]]


def test_training_on_stacked_frames():
    env = VecFrameStack(GymnasiumVecEnv(named(Counter(False), AutoresetMode.NEXT_STEP)), 2)
    episodes = REINFORCE("MlpPolicy", env, n_episodes=6, seed=0).learn(1).rollout_buffer.episodes
    assert episodes.observations.tolist() == [[0, 0], [0, 1], [1, 2]] * 6
    assert episodes.rewards.tolist() == [1, 2, 3] * 6


def test_tuple_observations_have_terminal_observations():
    env = GymnasiumVecEnv(gym.make_vec("Blackjack-v1", 2))
    env.seed(0)
    first = tuple(part[0] for part in env.reset())
    assert play(env, 1)[0]["terminal_observation"] == first  # Sticking ends the game with the same hand.


@pytest.mark.parametrize(
    ("make", "can_cut", "has_np_random"),
    [
        (partial(gym.make_vec, "CartPole-v1", 2), True, True),
        (lambda: VectorWrapper(gym.make_vec("CartPole-v1", 2)), False, True),
        (scripted, False, True),
        (lambda: named(Counter(False), AutoresetMode.NEXT_STEP), False, True),
        (pool, True, False),
        (partial(pool, "Pong-v5", num_envs=1, episodic_life=True), False, False),
        (atari, False, False),
    ],
    ids=["native", "wrapped", "sync", "own_class", "envpool", "envpool_lives", "atari"],
)
@pytest.mark.filterwarnings("ignore:No episode statistics")
def test_what_an_env_allows(make, can_cut, has_np_random):
    env = GymnasiumVecEnv(make())
    assert (env.can_cut_episodes, env.has_attr("np_random")) == (can_cut, has_np_random)


def test_a_native_envs_generator_can_be_replaced():
    env, starts = GymnasiumVecEnv(gym.make_vec("CartPole-v1", 2)), []
    for _ in range(2):
        generator = np.random.default_rng(0)
        env.set_attr("np_random", generator)
        assert env.get_attr("np_random") == [generator] * 2
        starts.append(env.reset())
    assert_array_equal(*starts)


# Options and seeds


class Placed(Scripted):
    """Starts where its options say."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32((options or {}).get("start", [0])), {"seed": -1 if seed is None else seed}


@pytest.mark.parametrize("vectorize", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: vector.TransformObservation(env, np.abs)], ids=["plain", "wrapped"]
)
def test_each_env_gets_its_own_options(vectorize, wrap):
    env = GymnasiumVecEnv(wrap(vectorize([partial(Placed, [1])] * 3)))
    for seed in (0, 10):
        env.seed(seed)
        env.set_options([{}, {"start": np.array([1.0])}, {"start": np.array([2.0])}])
        assert env.reset().tolist() == [[0], [1], [2]]
        assert list(env.reset_infos) == [{"seed": seed + index} for index in range(3)]
    assert env.reset().tolist() == [[0]] * 3
    env.close()


def test_a_native_env_takes_equal_options_and_refuses_different_ones():
    env = GymnasiumVecEnv(gym.make_vec("CartPole-v1", 2))
    env.set_options([{"low": 0.125, "high": 0.125} for _ in range(2)])
    assert (env.reset() == 0.125).all()
    env.set_options([{"low": 0.0}, {"low": 0.01}])
    with pytest.raises(ValueError, match="one dict of options"):
        env.reset()


@pytest.mark.parametrize("make", [atari, pool])
def test_an_asynchronous_env_is_refused(make):
    with pytest.raises(ValueError, match=r"asynchronous.*batch_size"):
        GymnasiumVecEnv(make(num_envs=2, batch_size=1))


@pytest.mark.parametrize(
    "make",
    [pool, lambda **settings: vector.RecordEpisodeStatistics(pool(**settings)), atari],
    ids=["envpool", "wrapped_envpool", "atari"],
)
@pytest.mark.filterwarnings("ignore:No episode statistics")
def test_each_env_gets_its_own_seed(make):
    env = GymnasiumVecEnv(make(num_envs=2))

    def run(*seeds):
        env.seed(0)[:] = seeds
        env.reset()
        return [env.step(np.zeros(2, int))[0] for _ in range(5)][-1]

    (a, b), (c, d) = run(7, 2**32 - 1), run(7, 7)
    assert_array_equal(a, c)
    assert_array_equal(a, d)
    assert not np.array_equal(a, b)


def test_the_models_seed_decides_a_run_on_envpool():
    def first_observations(pool_seed, seed):
        model = REINFORCE("MlpPolicy", pool(seed=pool_seed), n_episodes=2, seed=seed).learn(1)
        return model.rollout_buffer.episodes.observations[0].tolist()

    assert first_observations(1, seed=0) == first_observations(2, seed=0) != first_observations(1, seed=5)


def test_a_missing_attribute_leaves_the_workers_running():
    env = GymnasiumVecEnv(AsyncVectorEnv([Cue]))
    with pytest.raises(AttributeError):
        env.get_attr("missing")
    assert evaluate(env, n_episodes=1) == [(1, 3)]
    env.close()
