"""Small envs whose right results are known."""

from copy import deepcopy
from itertools import cycle

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnvWrapper


def box(*shape, bound=1.0):
    return spaces.Box(-bound, bound, shape, np.float32)


IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
OBSERVATION_SPACES = {
    "box": box(3),
    "matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "integers": spaces.Box(0, 9, (2,), np.int64),
    "discrete": spaces.Discrete(4),
    "multi_discrete": spaces.MultiDiscrete([2, 3]),
    "multi_binary": spaces.MultiBinary([2, 2]),
    "dict": spaces.Dict(a=box(2), b=spaces.Discrete(3), c=spaces.MultiDiscrete([2, 2])),
}
ACTION_SPACES = {
    "discrete": spaces.Discrete(3),
    "box": box(2),
    "matrix": box(2, 2),
    "multi_discrete": spaces.MultiDiscrete([2, 3]),
    "multi_binary": spaces.MultiBinary(3),
}


class Scripted(gym.Env):
    """Pays the given reward sequences in turn, whatever the agent does. Observes the time."""

    observation_space = box(1, bound=np.inf)

    def __init__(self, *episodes, action_space=None, terminated=True, truncated=False):
        self.action_space = action_space or spaces.Discrete(2)
        self.episodes = cycle(episodes)
        self.ending = terminated, truncated
        self.rewards, self.time = next(self.episodes), 0
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(np.copy(action))
        reward = self.rewards[self.time]
        self.time += 1
        over = self.time == len(self.rewards)
        if over:
            self.rewards = next(self.episodes)
        return np.array([self.time], np.float32), reward, over and self.ending[0], over and self.ending[1], {}


class Diary(gym.Env):
    """Random observations and lengths from its seed. The reward says which episode and step it belongs to."""

    def __init__(self, observation_space=None, action_space=None, lengths=(1, 2, 5), name=0):
        self.observation_space = deepcopy(observation_space or box(3))
        self.action_space = action_space or spaces.Discrete(3)
        self.lengths, self.name = lengths, name
        self.pages = {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.observation = self.observation_space.sample()
        return self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = 1000 * len(self.pages) + self.name
        self.length = self.np_random.choice(self.lengths)
        self.pages[self.number] = []
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        page = self.pages[self.number]
        page.append((self.observation, np.copy(action)))
        return self.observe(), self.number + len(page) / 64, len(page) == self.length, False, {}


class Noise(Diary):
    """The same with a small reward, and so determined by its seed alone."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(np.sum(action)) + self.np_random.normal(), *rest


class Masked(Noise):
    """Allows a random part of its actions, and fails on any other."""

    def __init__(self, observation_space=None, action_space=None, share=0.5):
        super().__init__(observation_space, action_space)
        space, self.share = self.action_space, share
        self.sizes = (
            [2] * space.n
            if isinstance(space, spaces.MultiBinary)
            else np.ravel(getattr(space, "nvec", None) if space.shape else space.n)
        )

    def observe(self):
        self.masks = [self.np_random.random(size) < self.share for size in self.sizes]
        for mask in self.masks:
            mask[self.np_random.integers(len(mask))] = True
        return super().observe()

    def action_masks(self):
        return np.concatenate(self.masks)

    def step(self, action):
        assert all(mask[int(part)] for mask, part in zip(self.masks, np.ravel(action), strict=True)), "masked action"
        return super().step(action)


class MasksIn(gym.Env):
    """``Masked``, with its masks in the "info" or in the "observation" and not in a method."""

    def __init__(self, place):
        self.inner, self.place = Masked(), place
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space
        if place == "observation":
            masks = spaces.Box(0, 1, (3,), np.int8)
            self.observation_space = spaces.Dict(observation=self.observation_space, action_mask=masks)

    def with_masks(self, observation, *rest):
        masks = {"action_mask": self.inner.action_masks().astype(np.int8)}
        return (
            (observation, *rest, masks) if self.place == "info" else ({"observation": observation, **masks}, *rest, {})
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.with_masks(self.inner.reset(seed=seed)[0])

    def step(self, action):
        return self.with_masks(*self.inner.step(action)[:4])


class Picks(gym.Env):
    """Pick distinct candidates, up to candidate 0 or all but one. ``choose`` turns a reset's seed into an instance."""

    def __init__(self, n, choose=None):
        self.n, self.choose = n, choose or (lambda _: self.np_random.integers(2**31))
        self.observation_space = spaces.Dict(candidates=box(n, 2), candidate_state=box(n, 1), context=box(2))
        self.action_space = spaces.Discrete(n)

    def observe(self):
        parts = self.candidates, self.candidates[:, :1] * self.last, [self.last, self.open.mean()]
        return dict(zip(("candidates", "candidate_state", "context"), (np.float32(x) for x in parts), strict=True))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.candidates = np.random.default_rng(self.choose(seed)).uniform(-1, 1, (self.n, 2))
        self.open, self.last = np.ones(self.n, bool), 0.5
        return self.observe(), {}

    def action_masks(self):
        return self.open

    def step(self, action):
        assert self.open[action], "masked action"
        reward = 5 * self.last * self.candidates[action, 0]
        self.open[action], self.last = False, self.candidates[action, 1]
        return self.observe(), reward, bool(action == 0 or self.open.sum() == 1), False, {}


class Bandit(gym.Env):
    """One step, one constant observation."""

    observation_space = box(1, bound=9)

    def __init__(self, payoff, action_space=None, observation=0.0):
        self.payoff, self.action_space = payoff, action_space or spaces.Discrete(2)
        self.observation = np.array([observation], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation, {}

    def step(self, action):
        return self.observation, float(self.payoff(action)), True, False, {}


class Unknown(VecEnvWrapper):
    """Does nothing, but under a wrapper that it does not know, REINFORCE lets no env wait."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


gym.register("test/Masked-v0", Masked)
gym.register("test/MasksInInfo-v0", MasksIn, kwargs={"place": "info"})
gym.register("test/Picks-v0", Picks, kwargs={"n": 5})
