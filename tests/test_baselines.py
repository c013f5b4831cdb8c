import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import REINFORCE, Baseline, Episodes
from sb3_reinforce.baselines import BASELINES
from sb3_reinforce.distributed import Ranks
from tests.envs import IMAGE, Bandit, Noise, Scripted, box
from tests.helpers import Hooks, flat, sgd_model, shake, split
from tests.user_baselines import Median


def predictions(env, n_batches, **options):
    model = sgd_model(env, learning_rate=0.0, **options)
    for _ in range(n_batches):
        model.learn(1, reset_num_timesteps=False)
    return model.rollout_buffer.values.ravel()


def test_running_means_by_hand():
    # Returns: 3, 2 in the first batch, 8 in the second.
    options = dict(n_episodes=1, baseline_kwargs={"decay": 0.5})
    episodes = [1, 2], [8], [0, 0, 0]
    assert_array_equal(predictions(Scripted(*episodes), 1, baseline="mean", **options), [3, 2])
    assert_allclose(predictions(Scripted(*episodes), 3, baseline="mean", **options), [(2.5 + 8) / 2] * 3)
    # The first batch's returns are 3, 2 and 8, the second's 5, 4 and 6.
    episodes, options = [[1, 2], [8], [1, 4], [6], [0, 0, 0], [0]], options | {"n_episodes": 2}
    first_step, later_steps = (5.5 + 11) / 3, (1 + 4) / 1.5
    found = predictions(Scripted(*episodes), 3, baseline="time", **options)
    assert_allclose(found, [first_step, later_steps, later_steps, first_step])


def test_remaining_reward_by_hand():
    assert_allclose(
        predictions(Scripted([1, 2, 6]), 1, n_episodes=1, gamma=0.5, baseline="remaining_reward"), [3, 4, 6]
    )


@settings(max_examples=40)
@given(st.lists(st.integers(1, 6), min_size=6, max_size=6), st.sampled_from([None, 2, 3]))
def test_leave_one_out_equals_its_definition(lengths, group_size):
    rewards = np.random.default_rng(0).normal(size=sum(lengths))
    groups = np.arange(6) // (group_size or 6)
    episodes = Episodes(rewards, rewards, rewards, np.array(lengths), gamma=0.9, groups=groups)
    returns = split(episodes, episodes.returns)
    expected = [
        np.mean([other[min(t, len(other) - 1)] for j, other in enumerate(returns) if j != i and groups[j] == groups[i]])
        for i in range(6)
        for t in range(lengths[i])
    ]
    baseline = BASELINES["leave_one_out"](group_size)
    baseline.bind(None, Ranks())
    assert_allclose(baseline.predict(episodes), expected, atol=1e-12)


@pytest.mark.parametrize("n_envs", [1, 3, 4])
def test_groups_share_a_start_that_no_other_group_has(n_envs):
    hooks = Hooks()
    options = dict(n_episodes=6, baseline="leave_one_out", baseline_kwargs={"group_size": 3})
    REINFORCE("MlpPolicy", make_vec_env("CartPole-v1", n_envs), **options).learn(1500, hooks)
    starts = np.concatenate([batch.observations[batch.first_steps, 0] for batch in hooks.batches]).reshape(-1, 3)
    assert (starts == starts[:, :1]).all()
    assert len(set(starts[:, 0])) == len(starts) > 2


def test_greedy_is_the_deterministic_return_and_stays_out_of_the_statistics():
    model = shake(sgd_model(gym.make("CartPole-v1"), learning_rate=0.0, n_episodes=3, baseline="greedy")).learn(1)
    episodes = model.rollout_buffer.episodes
    for first in episodes.first_steps:
        env, observation, total, over = gym.make("CartPole-v1"), episodes.observations[first], 0, False
        env.reset()
        env.unwrapped.state = observation.astype(float)
        while not over:
            observation, reward, over, *_ = env.step(model.predict(observation, deterministic=True)[0])
            total += reward
        assert model.rollout_buffer.values[first] == total
    assert [info["l"] for info in model.ep_info_buffer] == episodes.lengths.tolist()
    assert model.num_timesteps == episodes.n_steps + episodes.references.n_steps


def test_an_env_that_ignores_its_seed_is_pointed_out():
    env = gym.wrappers.TransformObservation(Noise(), lambda _: np.random.rand(3).astype(np.float32), box(3))
    with pytest.warns(UserWarning, match="different first observations"):
        sgd_model(env, n_episodes=2, baseline="greedy").learn(1)


def test_the_optimal_baseline_of_a_bandit():
    """Paying 1 with chance p, the squared scores are 2 (1 - p)^2 and 2 p^2, which makes it 1 - p."""
    model = sgd_model(Bandit(float), "LinearPolicy", learning_rate=0.0, n_episodes=1000, baseline="optimal")
    model.policy.action_net.bias.data = th.tensor([0.2, 0.8]).log()
    model.learn(2000)
    assert model.rollout_buffer.values[0, 0] == pytest.approx(0.2, abs=0.03)


def test_the_optimal_baseline_takes_its_scores_from_the_policy_that_sampled():
    still, moving = (sgd_model(Noise(), learning_rate=rate, n_episodes=9, baseline="optimal") for rate in (0.0, 1.0))
    assert still.learn(1).fitted_baseline.state_dict() == moving.learn(1).fitted_baseline.state_dict()


class Drift(gym.Env):
    """Pays the square of a level that it keeps for 20 steps, so the value is (20 - t) level^2."""

    observation_space, action_space = box(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.uniform(-1, 1, 1).astype(np.float32), 0
        return self.level, {}

    def step(self, action):
        self.time += 1
        return self.level, float(self.level[0] ** 2), False, self.time == 20, {}


@pytest.mark.parametrize(("baseline", "kwargs"), [("linear", None), ("value", {"batch_size": 64})])
def test_fitted_baselines_know_both_the_state_and_the_time(baseline, kwargs):
    model = REINFORCE(
        "MlpPolicy", Drift(), n_steps=500, gamma=1, baseline=baseline, baseline_kwargs=kwargs, seed=0
    ).learn(25_000)
    # Either one alone explains under 60%.
    assert model.logger.name_to_value["train/explained_variance"] > 0.95


@pytest.mark.parametrize(
    ("policy", "space", "policy_kwargs"),
    [
        ("MlpPolicy", box(3), {}),
        ("CnnPolicy", IMAGE, {}),
        ("CnnPolicy", IMAGE, {"share_features_extractor": False}),
        ("MlpLstmPolicy", box(3), {"shared_lstm": True, "enable_critic_lstm": False}),
    ],
)
def test_fitting_the_critic_does_not_move_the_policy(policy, space, policy_kwargs):
    model = REINFORCE(policy, Noise(space), 0.0, n_steps=20, baseline="value", policy_kwargs=policy_kwargs, seed=0)
    policy_before, critic_before = flat(model.actor.parameters), flat(model.actor.critic_parameters)
    model.learn(60)
    log_probs = model.actor.log_probs(model.rollout_buffer.episodes)
    assert_array_equal(flat(model.actor.parameters), policy_before)
    assert not np.array_equal(flat(model.actor.critic_parameters), critic_before)
    for parameter in model.actor.critic_parameters:
        parameter.data.normal_()
    assert_array_equal(model.actor.log_probs(model.rollout_buffer.episodes), log_probs)


@pytest.mark.parametrize("baseline", ["mean", "optimal", "time", "linear", "value"])
@pytest.mark.parametrize("update", ["gradient", "natural"])
def test_the_policy_waits_while_all_episodes_pay_alike(baseline, update):
    env = Scripted(*[[-1] * 9] * 6, [-1] * 4)
    model = REINFORCE("MlpPolicy", env, n_episodes=1, baseline=baseline, update=update, seed=0)
    exploring = flat(model.actor.parameters)
    assert_array_equal(flat(model.learn(6 * 9).actor.parameters), exploring)
    assert not np.array_equal(flat(model.learn(1).actor.parameters), exploring)


@pytest.mark.parametrize("baseline", ["mean", "optimal", "time", "linear", "value"])
def test_an_unfitted_baseline_uses_the_other_episodes(baseline):
    assert_allclose(predictions(Scripted([1], [2], [6]), 1, n_episodes=3, baseline=baseline), [4, 3.5, 1.5])


def test_the_linear_baseline_takes_wide_observations():
    model = REINFORCE("MlpPolicy", Noise(box(700)), n_steps=20, seed=0).learn(60)
    assert model.fitted_baseline.samples[0][0].shape[1] == 512
    assert np.ptp(model.rollout_buffer.values) > 0


@pytest.mark.parametrize(
    "options", [{"baseline": Median, "baseline_kwargs": {"start": 9.0}}, {"baseline": Median(9.0)}]
)
def test_a_users_baseline_is_used_and_saved(options, tmp_path):
    assert_array_equal(predictions(Scripted([1, 1, 1]), 1, n_episodes=1, **options), [9, 9, 9])
    sgd_model(Scripted([1, 1, 1]), n_episodes=1, **options).learn(1).save(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model", Scripted([5])).learn(1)
    assert loaded.rollout_buffer.values.item() == 2


def test_a_prediction_of_the_wrong_shape_is_named():
    class PerEpisode(Baseline):
        def predict(self, episodes):
            return np.zeros(episodes.n_episodes)

    with pytest.raises(ValueError, match=r"PerEpisode\.predict must return one number per step"):
        sgd_model(Scripted([1, 1]), n_episodes=1, baseline=PerEpisode).learn(1)
