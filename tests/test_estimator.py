"""Small inputs whose returns, weights and updates can be worked out by hand."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_reinforce import REINFORCE
from sb3_reinforce.baselines import BASELINES
from sb3_reinforce.returns import rewards_to_go
from tests.envs import IMAGE, Noise, Scripted, box
from tests.helpers import Hooks, fix_critic, flat, one_update, score_weights, sgd_model, shake, slow, weights


@pytest.mark.parametrize(
    ("rewards", "gamma", "estimator", "expected"),
    [
        ([1, 2, 3], 1, "reward_to_go", [6, 5, 3]),
        ([0, 0, 1], 0.5, "reward_to_go", [0.25, 0.5, 1]),
        ([0, 0, 1], 0.5, "discounted", [0.25, 0.25, 0.25]),
        ([0, 0, 1], 0.5, "trajectory", [0.25, 0.25, 0.25]),
        ([1, 2, 4], 0.5, "reward_to_go", [3, 4, 4]),
        ([1, 2, 4], 0.5, "discounted", [3, 2, 1]),
        ([1, 2, 4], 0.5, "trajectory", [3, 3, 3]),
        ([1, 2, 4], 0, "discounted", [1, 0, 0]),
    ],
)
def test_score_weights(rewards, gamma, estimator, expected):
    model = sgd_model(Scripted(rewards), n_episodes=1, gamma=gamma, estimator=estimator).learn(1)
    assert_array_equal(score_weights(model), expected)


@given(st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=40), min_size=1, max_size=5), st.floats(0, 1))
def test_rewards_to_go_equal_their_definition(episodes, gamma):
    expected = [
        sum(gamma**k * r for k, r in enumerate(rewards[t:])) for rewards in episodes for t in range(len(rewards))
    ]
    lengths = np.array([len(rewards) for rewards in episodes])
    assert_allclose(rewards_to_go(np.concatenate(episodes), lengths, gamma), expected, atol=1e-10)


def test_a_final_reward_reaches_every_step_whatever_the_budget():
    model = sgd_model(Scripted([0, 0, 2], [0] * 2999 + [7]), n_steps=5).learn(1)
    assert_array_equal(score_weights(model), [2] * 3 + [7] * 3000)


@pytest.mark.parametrize(
    "budget", [{"n_steps": 60}, *map(slow, [{"n_steps": 1}, {"n_episodes": 8}, {"n_episodes": 11}])], ids=str
)
def test_long_episodes_are_learned_from_and_reported_as_often_as_short_ones(budget):
    env = make_vec_env(CoinLength, 8)
    model = sgd_model(env, learning_rate=0.0, stats_window_size=30, **budget)
    windows = []
    hooks = Hooks(rollout_end=lambda _: windows.append(np.mean([info["l"] == 50 for info in model.ep_info_buffer])))
    model.learn(80_000, hooks)
    assert np.mean(np.concatenate([batch.lengths for batch in hooks.batches]) == 50) == pytest.approx(0.5, abs=0.04)
    assert np.mean(windows) == pytest.approx(0.5, abs=0.04)


class CoinLength(Scripted):
    def __init__(self):
        super().__init__([0])

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.rewards = [0] * (50 if self.np_random.random() < 0.5 else 1)
        return result


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize(
    ("terminated", "truncated", "bootstrap", "expected"),
    [
        (False, True, False, [3, 2, 1]),
        (False, True, True, [103, 102, 101]),
        (True, True, True, [3, 2, 1]),
        (True, False, True, [3, 2, 1]),
    ],
)
def test_only_a_time_limit_is_bootstrapped_and_only_on_request(policy, terminated, truncated, bootstrap, expected):
    env = Scripted([1, 1, 1], terminated=terminated, truncated=truncated)
    model = fix_critic(sgd_model(env, policy, n_steps=3, bootstrap_truncated=bootstrap), 100).learn(1)
    assert_array_equal(model.rollout_buffer.returns.ravel(), expected)
    assert_array_equal(model.rollout_buffer.rewards.ravel(), [1, 1, 1])


@pytest.mark.parametrize("baseline", [None, slow("value")])
def test_the_bootstrapping_critic_learns_the_endless_value(baseline):
    env = gym.wrappers.TransformObservation(
        Scripted([1] * 10, terminated=False, truncated=True), lambda obs: 0 * obs + 1, box(1)
    )
    model = REINFORCE(
        "MlpPolicy", env, n_steps=10, gamma=0.9, baseline=baseline, bootstrap_truncated=True, seed=0
    ).learn(1500)
    assert model.policy.predict_values(th.ones(1, 1)).item() == pytest.approx(10, abs=0.3)


def test_without_a_baseline_the_critic_is_irrelevant():
    plain, scrambled = (sgd_model(Noise(), n_episodes=4) for _ in range(2))
    for parameter in scrambled.actor.critic_parameters:
        parameter.data.normal_(0, 100)
    assert_array_equal(one_update(plain), one_update(scrambled))
    assert_array_equal(score_weights(plain), plain.rollout_buffer.episodes.returns)


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("rewards", "n_steps"), [([1], 1), ([0], 4), ([0.1], 7)])
def test_degenerate_batches_give_finite_weights(baseline, normalize, rewards, n_steps):
    model = REINFORCE(
        "MlpPolicy", Scripted(rewards), n_steps=n_steps, baseline=baseline, normalize_advantage=normalize, seed=0
    )
    assert np.isfinite(weights(model.learn(4 * n_steps))).all()


@pytest.mark.parametrize("baseline", [name for name in BASELINES if name is not None])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("reward", [0, 0.1, -1e6])
@pytest.mark.parametrize("update", ["adaptive", "gradient"])
def test_equal_returns_leave_the_policy_as_it_is(baseline, normalize, reward, update):
    options = {"n_steps": 7, "baseline": baseline, "normalize_advantage": normalize, "update": update}
    model = shake(REINFORCE("MlpPolicy", Scripted([reward]), **options))
    before = flat(model.actor.parameters)
    assert_array_equal(flat(model.learn(28).actor.parameters), before)


@pytest.mark.parametrize(("average_over", "ent_coef"), [("episodes", 0.0), ("steps", 0.0), ("episodes", 0.5)])
def test_a_gaussian_update_by_hand(average_over, ent_coef):
    env = Scripted([1, 2, 3], action_space=box(2, bound=0.1))
    model = shake(sgd_model(env, "LinearPolicy", n_episodes=1, average_over=average_over, ent_coef=ent_coef))
    log_std, theta, mu = (parameter.detach().numpy().copy() for parameter in model.actor.parameters)
    update = one_update(model)

    actions, states, returns = model.rollout_buffer.actions[:, 0], np.arange(3.0)[:, None], np.array([6, 5, 3])
    assert np.abs(actions).max() > 0.1
    assert_allclose(env.actions, actions.clip(-0.1, 0.1))
    z = (actions - states @ theta.T - mu) / np.exp(log_std)
    by_mean = z / np.exp(log_std)
    expected = np.concatenate([returns @ (z**2 - 1) + 3 * ent_coef, returns @ (by_mean * states), returns @ by_mean])
    assert_allclose(update, expected / (3 if average_over == "steps" else 1), rtol=1e-4, atol=1e-5)


def test_clipping_and_normalising():
    assert np.linalg.norm(one_update(sgd_model(Scripted([9, 9]), n_episodes=1, max_grad_norm=0.25))) == pytest.approx(
        0.25, 1e-4
    )
    # Returns of 3 and 1 standardise to 1 and -1, which are the returns of the rewards 2 and -1.
    normalised = one_update(sgd_model(Scripted([2, 1]), n_episodes=1, normalize_advantage=True))
    assert_allclose(normalised, one_update(sgd_model(Scripted([2, -1]), n_episodes=1)), atol=1e-6)


def test_small_returns_survive_a_large_critic():
    model = sgd_model(Scripted([0, 1], [2], [1e-3] * 3), n_episodes=1, baseline="value").learn(3)
    fix_critic(model, 1e5).learn(1)
    assert model.rollout_buffer.values.min() > 1e4
    assert_allclose(model.rollout_buffer.returns.ravel(), [3e-3, 2e-3, 1e-3], rtol=1e-12)


@pytest.mark.parametrize("options", [{}, {"baseline": "value"}, {"baseline": "value", "update": "natural"}], ids=str)
@pytest.mark.parametrize("scale", [2.0**20, 2.0**-20], ids=["a million", "a millionth"])
def test_the_scale_of_the_reward_does_not_matter(options, scale):
    def action_probabilities(scale):
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: scale * reward)
        model = REINFORCE("MlpPolicy", env, n_steps=100, seed=0, **options).learn(600)
        return model.policy.get_distribution(0.5 * th.eye(4)).distribution.probs.detach().numpy()

    unscaled = action_probabilities(1)
    assert np.abs(unscaled - 0.5).max() > 0.03
    assert_allclose(action_probabilities(scale), unscaled, atol=1e-5)


class Unsteady(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = th.nn.Sequential(th.nn.Linear(3, 8), th.nn.BatchNorm1d(8), th.nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations)


def test_dropout_and_batch_norm_score_as_they_sampled():
    model = shake(sgd_model(Noise(lengths=[6]), policy_kwargs={"features_extractor_class": Unsteady}, n_episodes=1))
    sampled = []
    hooks = Hooks(lambda self: sampled.append(self.locals["log_probs"].item()), lambda _: model.policy.train())
    model.learn(1, hooks)
    assert model.logger.name_to_value["train/policy_loss"] == pytest.approx(-score_weights(model) @ sampled, 1e-4)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_one_seed_gives_one_run_even_if_both_are_built_first(policy):
    options = {"n_steps": 50, "policy_kwargs": {"lstm_hidden_size": 8} if "Lstm" in policy else None}
    first, second, other = (REINFORCE(policy, gym.make("CartPole-v1"), seed=seed, **options) for seed in (3, 3, 4))
    hooks = Hooks()
    first.learn(200, hooks)
    assert_array_equal(weights(first), weights(second.learn(200)))
    assert not np.array_equal(weights(first), weights(other.learn(200)))
    starts = np.concatenate([batch.observations[batch.first_steps, 0] for batch in hooks.batches])
    assert len(set(starts)) == len(starts)


@pytest.mark.parametrize("policy", ["CnnPolicy", "CnnLstmPolicy"])
def test_chunks_give_the_gradient_of_one_pass(policy):
    whole, chunked = (sgd_model(Noise(IMAGE), policy, n_episodes=8, ent_coef=0.1) for _ in range(2))
    chunked.actor.chunk_steps = 3
    assert_allclose(one_update(chunked), one_update(whole), atol=1e-5)
    assert chunked.rollout_buffer.observations.dtype == np.uint8
