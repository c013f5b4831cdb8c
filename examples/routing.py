"""Short tours of random cities, by a pointer policy. Visited cities are masked, and the one reward comes at the end.

Instances differ far more than tours of one instance do, so each tour is compared with others of the same cities.
"""

import gymnasium as gym
import numpy as np
from matplotlib import pyplot as plt
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import REINFORCE


class Tour(gym.Env):
    """Action i goes to city i."""

    def __init__(self, n_cities=20):
        self.observation_space = gym.spaces.Dict(candidates=gym.spaces.Box(0, 1, (n_cities, 2)))
        self.action_space = gym.spaces.Discrete(n_cities)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cities = self.np_random.random((self.action_space.n, 2), np.float32)
        self.tour, self.unvisited = [], np.ones(len(self.cities), bool)
        return {"candidates": self.cities}, {}

    def action_masks(self):
        return self.unvisited

    def step(self, action):
        self.tour.append(action)
        self.unvisited[action] = False
        over = len(self.tour) == len(self.cities)
        return {"candidates": self.cities}, -self.length() if over else 0.0, over, False, {}

    def route(self):
        return self.cities[self.tour + self.tour[:1]]

    def length(self):
        return float(np.linalg.norm(np.diff(self.route(), axis=0), axis=1).sum())

    def draw(self, ax, title):
        ax.plot(*self.route().T, "o-")
        ax.set(title=f"{title}: {self.length():.2f}", aspect="equal", xticks=[], yticks=[])


def play(model, env, seed):
    """One episode of the deterministic policy. Its state goes from step to step, as an LSTM's does."""
    observation, state, over = env.reset(seed=seed)[0], None, False
    while not over:
        action, state = model.predict(observation, state, deterministic=True, action_masks=env.action_masks())
        observation, _, over, _, _ = env.step(action)
    return env


def main(path="routing.png", n_steps=2_000_000):
    groups = {"baseline": "leave_one_out", "baseline_kwargs": {"group_size": 8}, "n_episodes": 128}
    model = REINFORCE("PointerPolicy", make_vec_env(Tour, 128), gamma=1, seed=0, **groups)
    figure, axes = plt.subplots(2, 4, figsize=(10, 5.4), layout="constrained")
    for row, title, steps in zip(axes, ("before", "after"), (0, n_steps), strict=True):
        model.learn(steps)
        tours = [play(model, Tour(), 2**40 + number) for number in range(100)]
        for ax, tour in zip(row, tours, strict=False):
            tour.draw(ax, title)
        print(f"Mean tour {title} training: {(length := np.mean([tour.length() for tour in tours])):.2f}")
    figure.savefig(path, dpi=80)
    return length


if __name__ == "__main__":
    main()
