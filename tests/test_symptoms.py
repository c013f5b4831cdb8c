"""A run that fails says why, once, and a healthy run says nothing."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_reinforce import REINFORCE, NotLearningWarning, symptoms
from tests.envs import Bandit, Scripted, box
from tests.helpers import Hooks


def told(model, n_steps, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(n_steps, **options)
    return [str(each.message) for each in caught if each.category is NotLearningWarning]


def new(env, **options):
    return REINFORCE("MlpPolicy", env, seed=0, **options)


class Corridor(gym.Env):
    """Action 0 leads towards a goal, any other stays, and the time is up after 20 steps."""

    observation_space, action_space = box(1, bound=20), gym.spaces.Discrete(2)

    def __init__(self, length, moving=-1, staying=-1, goal=0):
        self.length, self.rewards, self.goal = length, (moving, staying), goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.place, self.time = self.place + (action == 0), self.time + 1
        arrived = self.place == self.length
        return (
            np.float32([self.place]),
            self.rewards[min(action, 1)] + self.goal * arrived,
            arrived,
            self.time == 20,
            {},
        )


@pytest.mark.parametrize("options", [{}, {"baseline": None, "learning_rate": 0.001}, {"bootstrap_truncated": True}])
def test_no_signal(options):
    [message] = told(new("MountainCar-v0", **options), 10_000)
    assert "the same return, -200" in message and "no signal" in message


def test_later_calls_wait_for_the_whole_patience(monkeypatch):
    monkeypatch.setattr(symptoms, "PATIENCE_WITH_EQUAL_RETURNS", 20_000)
    model = new(Scripted([0] * 50), n_steps=1000)
    assert [len(told(model, n_steps)) for n_steps in (1000, 18_000, 1000, 5000)] == [0, 0, 1, 0]


def test_no_signal_beneath_normalised_rewards():
    [message] = told(new(VecNormalize(make_vec_env("MountainCar-v0", 4))), 10_000)
    assert "the same return, -200" in message


def test_no_signal_is_told_once_for_all_processes():
    [message] = told(new("MountainCar-v0"), 10_000, n_processes=2)
    assert "no signal" in message


def test_a_policy_that_collapses_and_the_advice():
    [message] = told(new("CartPole-v1", learning_rate=1.0), 20_000)
    assert "stopped exploring" in message and "has fallen to 9." in message
    assert told(new("CartPole-v1", learning_rate=0.01), 20_000) == []


def test_a_gaussian_that_is_too_narrow_to_explore():
    env = Bandit(lambda action: -((action[0] - 0.5) ** 2), box(1))
    for log_std_init, n_warnings in ((-7, 1), (-1, 0)):
        messages = told(new(env, learning_rate=1e-8, policy_kwargs={"log_std_init": log_std_init}), 10_000)
        assert ["stopped exploring" in each and "no better than" in each for each in messages] == [True] * n_warnings


def test_a_policy_that_gives_up_a_goal_which_it_has_seen():
    [message] = told(new(Corridor(14, moving=-1, staying=0, goal=18), gamma=1, n_steps=1000), 30_000)
    assert "stopped exploring" in message and "earlier ones reached a goal" in message


def test_a_policy_that_avoids_penalties_until_the_time_is_up():
    env = Corridor(10, moving=-5, goal=35)
    env.action_space = gym.spaces.Discrete(3)  # with two ways to stay, the entropy does not fall
    [message] = told(new(env, gamma=1, n_steps=500), 25_000)
    assert "stopped exploring" in message and "time limit and returns -20" in message


@pytest.mark.slow
def test_actions_on_their_bounds_and_the_advice():
    [message] = told(new("Pendulum-v1", learning_rate=0.3), 30_000)
    assert "sit on their bounds" in message
    assert told(new("Pendulum-v1"), 30_000) == []


def test_discarded_steps_and_the_advice():
    def make():  # one episode in twenty is long
        lengths = np.random.default_rng(0).choice([2, 60], (16, 50), p=[0.95, 0.05])
        return gym.vector.SyncVectorEnv([lambda row=row: Scripted(*([1] * n for n in row)) for row in lengths])

    [message] = told(new(make(), n_episodes=16), 15_000)
    assert "% of the steps are being discarded" in message
    assert told(new(make(), n_episodes=1000), 15_000) == []


class Tightrope(Corridor):
    """Action 0 goes on until the time is up, and action 1 ends the episode with a random reward."""

    def __init__(self, going_on, endings):
        self.going_on, self.endings = going_on, endings

    def step(self, action):
        self.time += 1
        reward = self.np_random.choice(self.endings) if action else self.going_on
        return np.float32([0]), reward, bool(action), self.time == 4, {}


HEALTHY = {
    "a shortest path": lambda: new(Corridor(5), n_steps=400),
    "the same reward, but sooner": lambda: new(Corridor(2, moving=0, staying=0, goal=1), gamma=0.9),
    "a cost for each step, and a crash": lambda: new(Tightrope(-1, [-100]), n_steps=200),
    "a wage, and a gamble that sometimes pays more": lambda: new(Tightrope(1, [0] * 19 + [10]), n_steps=200),
    "the best action on a bound": lambda: new(Bandit(lambda action: float(action[0]), box(1)), n_steps=200),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_silent(name):
    model = HEALTHY[name]()
    assert told(model, 15_000) == []
    batch = model.run_episodes(50, seed=0)
    assert np.mean(batch.totals == batch.totals.max()) > 0.9  # it has the outward signs of a stuck one


def test_a_solved_task_is_silent_when_it_goes_on(tmp_path):
    solved = new(Corridor(5)).learn(4000)
    with th.no_grad():
        solved.policy.action_net.bias[0] += 50
    solved.save(tmp_path / "model")
    assert told(REINFORCE.load(tmp_path / "model", Corridor(5)), 10_000) == []
    twin = new(Corridor(5))
    twin.set_parameters(tmp_path / "model")
    assert told(twin, 10_000) == []


def test_full_force_amid_noise_is_silent():
    """The gain is too small beside the noise to show in the mean returns."""
    rng = np.random.default_rng(0)
    model = new(Bandit(lambda action: action[0] + 100 * rng.normal(), box(1)), learning_rate=1e-8)
    push = Hooks(rollout_start=lambda _: model.policy.action_net.bias.data.fill_(5 * bool(model.num_timesteps)))
    assert told(model, 15_000, callback=push) == [] and model.rollout_buffer.actions.mean() > 4


def test_shaping_between_a_monitor_and_normalisation_is_a_signal():
    class Shaped(gym.Wrapper):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + action / 2, *rest

    assert told(new(VecNormalize(make_vec_env(lambda: Scripted([-1] * 20), 8, wrapper_class=Shaped))), 15_000) == []


def test_rewards_from_a_callback_are_a_signal():
    def reward_pushing_right(callback):
        buffer = callback.model.rollout_buffer
        buffer.rewards += buffer.actions[..., 0]
        buffer.compute_returns_and_advantage()

    assert told(new(Scripted([0] * 50)), 10_000, callback=Hooks(rollout_end=reward_pushing_right)) == []
