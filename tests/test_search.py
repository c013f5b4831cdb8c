"""Scoring batches, playing them aside, keeping the best episode, and the env of sequences."""

import io
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from sb3_reinforce import REINFORCE, SequenceEnv
from sb3_reinforce.diagnostics import gradient_statistics
from tests.envs import OBSERVATION_SPACES, Bandit, Masked, Noise, Picks, Scripted, Unknown, box
from tests.helpers import Hooks, shake, weights

VECTOR_ENVS = {
    "waiting": lambda make: make_vec_env(make, 3),
    "running on": lambda make: Unknown(make_vec_env(make, 3)),
    "gymnasium": lambda make: gym.vector.SyncVectorEnv([make] * 3),
    "with reset steps": lambda make: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([make] * 3)),
}


class PaysItsActions(Noise):
    """Pays its actions at each step, or their sum at the end, or nothing."""

    def __init__(self, when=None):
        super().__init__(action_space=box(1, bound=0.5))
        self.when = when

    def step(self, action):
        observation, _, over, *rest = super().step(action)
        actions = [float(each[0]) for _, each in self.pages[self.number]]
        return observation, {"step": actions[-1], "end": over * sum(actions), None: 0.0}[self.when], over, *rest


SCORERS = {
    "step": lambda episodes: th.tensor(episodes.actions[:, 0], requires_grad=True),
    "end": lambda episodes: [episode.actions.sum(dtype=float) for episode in episodes],
}


@pytest.mark.parametrize("when", SCORERS)
@pytest.mark.parametrize("baseline", ["linear", "greedy"])
def test_a_scorer_is_the_same_as_an_env_that_pays(when, baseline):
    options = dict(n_episodes=6, baseline=baseline, seed=0)
    paid = shake(REINFORCE("MlpPolicy", PaysItsActions(when), **options), 0.1).learn(40)
    scored = shake(REINFORCE("MlpPolicy", PaysItsActions(), reward_fn=SCORERS[when], **options), 0.1).learn(40)
    assert_allclose(weights(scored), weights(paid), atol=1e-5)
    for measure in (
        lambda model: [info["r"] for info in model.ep_info_buffer],
        lambda model: model.run_episodes(5, seed=0).totals,
        lambda model: gradient_statistics(model, 9).variance,
        lambda model: model.best_episode.total,
    ):
        assert np.any(measure(paid))
        assert_allclose(measure(scored), measure(paid), rtol=1e-3, atol=1e-5)


def test_scores_add_to_the_envs_rewards_and_edits_reach_nothing():
    def score(episodes):
        for array in (episodes.observations, episodes.actions, episodes.rewards, episodes[0].final_observation):
            array[:] = 9
        return [10, 20]

    model = REINFORCE("MlpPolicy", Scripted([1, 2], [3]), n_episodes=2, reward_fn=score).learn(1)
    episodes = model.rollout_buffer.episodes
    assert_array_equal(episodes.rewards, [1, 12, 23])
    assert episodes.observations.max() == 1 >= episodes.actions.max() and episodes[0].final_observation == [2]
    assert [info["r"] for info in model.ep_info_buffer] == [13, 23]


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (None, "each of the 2 episodes, or for each of their 3 steps, not None"),
        (1.0, r"not the shape \(\)"),
        ([[1], [2]], r"not the shape \(2, 1\)"),
        ([[1, 2], [3]], "in one flat array"),
        ([0, np.nan], "returned nan for episode 1"),
        ([0, -np.inf, 0], "returned -inf for episode 0"),
    ],
)
def test_bad_scores_raise_with_nothing_learned(scores, message):
    model = REINFORCE("MlpPolicy", Scripted([1, 2], [3]), 0.1, n_episodes=2, reward_fn=lambda _: scores)
    before = weights(model)
    with pytest.raises(ValueError, match=message):
        model.learn(1)
    assert_array_equal(weights(model), before)
    assert model.best_episode is None
    model.reward_fn = lambda _: [0, 1]
    assert (weights(model.learn(1)) != before).any()


def test_a_scorer_is_not_saved_and_a_loaded_model_asks_for_it():
    lock = threading.Lock()  # which cannot be pickled

    def score(episodes):
        with lock:
            return SCORERS["end"](episodes)

    model = REINFORCE("MlpPolicy", PaysItsActions(), n_episodes=4, reward_fn=score, seed=0).learn(20)
    model.save(file := io.BytesIO())
    loaded = REINFORCE.load(file, PaysItsActions())
    loaded.predict(np.zeros(3))
    loaded.save(file := io.BytesIO())
    for use in (lambda each: each.learn(1), lambda each: each.run_episodes(1)):
        with pytest.raises(ValueError, match="reward_fn, which is not saved"):
            use(REINFORCE.load(file, PaysItsActions()))

    assert REINFORCE.load(file, PaysItsActions(), reward_fn=None).best_episode is None
    assert REINFORCE.load(file, PaysItsActions(), reward_fn=len).best_episode is None
    loaded.reward_fn = score
    models = model, loaded, REINFORCE.load(file, PaysItsActions(), reward_fn=score)
    for each in models:
        assert_equal(vars(each.best_episode), vars(model.best_episode))
    for each in models:
        assert_array_equal(weights(each.learn(20, reset_num_timesteps=False)), weights(model))


def test_an_eval_callback_is_told_that_it_misses_the_scores():
    model = REINFORCE("MlpPolicy", PaysItsActions(), n_episodes=2, reward_fn=SCORERS["end"])
    with pytest.warns(UserWarning, match="EvalCallback.*run_episodes"):
        model.learn(1, [Hooks(), EvalCallback(make_vec_env(PaysItsActions))])


@pytest.mark.parametrize("kind", VECTOR_ENVS)
def test_episodes_by_index_and_their_final_observations(kind):
    model = REINFORCE("MlpPolicy", VECTOR_ENVS[kind](lambda: Scripted([1, 2], [5], [0, 0, 7])))
    episodes = model.run_episodes(8)
    assert len(episodes) == len(list(episodes)) == 8
    assert_array_equal(episodes.final_observations[:, 0], episodes.lengths)
    assert_array_equal(episodes.totals, np.take([0, 5, 3, 7], episodes.lengths))
    [last] = episodes[-1:]
    assert [each.total for each in episodes[np.array([7, 0])]] == [last.total, episodes[0].total]
    assert last.total == last.rewards.sum() and last.final_observation == [len(last.actions)]
    assert_array_equal(episodes.padded_actions()[-1], [*last.actions, -1, -1][:3])


@pytest.mark.parametrize("options", [{}, {"baseline": "greedy"}], ids=str)
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_running_episodes_does_not_disturb_training(options, wrap):
    def train(look):
        model = REINFORCE("MlpPolicy", wrap(make_vec_env(Noise, 2)), n_episodes=4, seed=0, **options)
        for _ in range(2):
            look(model)
            model.learn(20, Hooks(rollout_start=lambda _: look(model)), reset_num_timesteps=False)
        return weights(model), model.num_timesteps, model.best_episode.total, [*map(len, model.ep_info_buffer)]

    assert_equal(train(lambda model: model.run_episodes(3, same_start=bool(options))), train(id))


@pytest.mark.parametrize("kind", VECTOR_ENVS)
@pytest.mark.filterwarnings("ignore:Episodes share their starts")
def test_seeds_starts_and_greedy_actions(kind):
    model = shake(REINFORCE("MaskableMlpPolicy", VECTOR_ENVS[kind](Masked), seed=0))
    first, again, other = (model.run_episodes(7, seed=seed) for seed in (1, 1, None))
    assert_equal([first.observations, first.actions], [again.observations, again.actions])
    assert not np.array_equal(first.observations, other.observations)

    shared = model.run_episodes(7, same_start=True)
    assert len(shared) == 7 and len(np.unique(shared.observations[shared.first_steps], axis=0)) == 1
    greedy = model.run_episodes(4, deterministic=True)
    assert_array_equal(greedy.actions, model.predict(greedy.observations, None, None, True, greedy.masks)[0])


def test_other_envs_raw_rewards_and_bad_arguments():
    assert REINFORCE("PointerPolicy", Picks(3)).run_episodes(2, Picks(6)).masks.shape[1] == 6
    model = REINFORCE("MlpPolicy", VecNormalize(make_vec_env(lambda: Scripted([100, 200])))).learn(1)
    assert model.run_episodes(1).totals == [300] and model.best_episode.total == 300
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        model.run_episodes(1, Noise())
    with pytest.raises(ValueError, match="n_episodes must be"):
        model.run_episodes(0)
    with pytest.raises(ValueError, match="takes a single seed"):
        REINFORCE("MlpPolicy", gym.make_vec("CartPole-v1", 2)).run_episodes(4, same_start=True)


def test_the_best_episode_is_the_best_of_all_batches():
    hooks = Hooks()
    model = REINFORCE("MultiInputPolicy", Noise(OBSERVATION_SPACES["dict"]), n_episodes=3, seed=0).learn(60, hooks)
    best = max((episode for batch in hooks.batches for episode in batch), key=lambda episode: episode.total)
    assert_equal(vars(model.best_episode), vars(best))
    model.reward_fn = lambda episodes: episodes.lengths
    assert model.best_episode is None


def test_the_best_episode_has_valid_actions_and_a_bounded_size(monkeypatch):
    monkeypatch.setattr("sb3_reinforce.collecting.best.MAX_OBSERVATION_BYTES", 3)
    best = REINFORCE("MlpPolicy", Bandit(np.sum, box(1)), n_episodes=100, seed=0).learn(1).best_episode
    assert best.actions == [[1]] and best.observations is None


class Ascending(SequenceEnv):
    """Tokens must rise, and the highest ends the sequence."""

    def __init__(self, n_envs=5):
        super().__init__(6, 4, end_token=5, n_envs=n_envs)

    def allowed(self, tokens):
        return np.arange(6) > tokens.max(1, initial=-1)[:, None]


@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor, Unknown])
@pytest.mark.parametrize(
    "options", [{"n_steps": 5}, {"n_episodes": 7}, {"baseline": "greedy", "n_episodes": 3}], ids=str
)
@pytest.mark.filterwarnings("ignore:Episodes share their starts")
def test_sequences_follow_their_grammar(wrap, options):
    hooks = Hooks()
    model = REINFORCE("MaskableMlpPolicy", wrap(Ascending()), reward_fn=lambda e: e.lengths, seed=0, **options)
    model.learn(100, hooks, log_interval=None)
    for episode in (episode for batch in hooks.batches for episode in batch):
        tokens = episode.actions
        assert (np.diff(tokens) > 0).all() and (tokens[-1] == 5 or len(tokens) == 4) and episode.total == len(tokens)
        assert [*episode.observations, episode.final_observation] == [6, *tokens]
    assert wrap is Unknown or model.logger.name_to_value["rollout/discarded_fraction"] == 0
    assert all(info["r"] == info["l"] for info in model.ep_info_buffer)


def test_sequences_are_an_ordinary_vec_env():
    model = PPO("MlpPolicy", SequenceEnv(3, 4, end_token=0, n_envs=4), n_steps=16, n_epochs=1, seed=0).learn(1)
    assert {info["l"] for info in model.ep_info_buffer} == {1, 2, 3, 4}


def test_a_first_observation_may_change():
    env = type("Told", (SequenceEnv,), {"goal": 0, "observe": lambda env, tokens: np.full((len(tokens), 1), env.goal)})(
        3, 2
    )
    env.goal = 7
    assert (REINFORCE("MlpPolicy", env).run_episodes(2).observations == 7).all()


def test_what_a_callback_assigns_during_a_batch_holds_from_the_next():
    def change(hooks):
        if hooks.n_calls == 1:
            model.reward_fn, model.objective = lambda episodes: episodes.lengths, "top"

    model = REINFORCE("MlpPolicy", Scripted([0, 0]), n_steps=1, baseline=None, reward_fn=lambda e: 100 * e.lengths)
    assert model.learn(3, Hooks(change)).best_episode.total == 2


def test_a_grammar_of_the_wrong_shape():
    env = type("Wrong", (SequenceEnv,), {"allowed": lambda _, tokens: np.ones(3, bool)})(3, 2, n_envs=3)
    with pytest.raises(ValueError, match=r"must return the shape \(3, 3\) here, not \(3,\)"):
        REINFORCE("MaskableMlpPolicy", env).learn(1)
