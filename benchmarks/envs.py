"""An env of any spaces that costs almost nothing, so that a timing shows the algorithm."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def box(*shape):
    return spaces.Box(-1, 1, shape)


class Lognormal(gym.Wrapper):
    """CartPole's physics, with episodes whose lengths are lognormal with sigma 1.5, whatever the pole does."""

    def __init__(self, median=50):
        super().__init__(gym.make("CartPole-v1").unwrapped)
        self.median = median

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.steps_left = min(1 + int(self.median * self.np_random.lognormal(sigma=1.5)), 100_000)
        return result

    def step(self, action):
        observation, reward, fell, _, info = self.env.step(action)
        if fell:
            observation, _ = self.env.reset()
        self.steps_left -= 1
        return observation, reward - fell, self.steps_left == 0, False, info


class Cheap(gym.Env):
    def __init__(self, observation_space=None, action_space=None, length=50):
        self.observation_space, self.action_space = observation_space or box(8), action_space or spaces.Discrete(4)
        self.length = length
        self.observations = [self.observation_space.sample() for _ in range(17)]
        self.rewards = np.random.default_rng(0).normal(size=17).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.shift = 0, int(self.np_random.integers(17))
        return self.observations[self.shift], {}

    def step(self, action):
        self.time += 1
        index = (self.time + self.shift) % 17
        return self.observations[index], self.rewards[index], self.time == self.length, False, {}


class Uneven(Cheap):
    """Its lengths are lognormal, with a median of 30."""

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.length = 1 + int(30 * self.np_random.lognormal())
        return result


class CheapMasked(Cheap):
    def action_masks(self):
        return np.arange(self.action_space.n) != self.time % self.action_space.n
