"""Shortest tours of random cities: visited cities are masked, and the only reward is the tour's length.

Instances differ far more than tours of one instance do, so baselines that share the instance suit the task.
Each learner gets the same CPU time, and all are scored on the same unseen instances.
"""

import time

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import REINFORCE

N_CITIES, N_ENVS = 10, 32


class Tour(gym.Env):
    """Starts and ends in city 0. Action i goes to city i."""

    # For each city still to visit: its distance from here, its distance from home, and 1.
    observation_space = gym.spaces.Box(0, 2, (3 * N_CITIES,))
    action_space = gym.spaces.Discrete(N_CITIES)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cities = self.np_random.random(N_CITIES) + 1j * self.np_random.random(N_CITIES)
        self.distances = np.abs(cities[:, None] - cities)
        self.open, self.here, self.length = np.arange(N_CITIES) > 0, 0, 0.0
        return self.observe(), {}

    def observe(self):
        parts = self.distances[self.here] * self.open, self.distances[0] * self.open, self.open
        return np.concatenate(parts, dtype=np.float32)

    def action_masks(self):
        return self.open

    def step(self, action):
        self.length += self.distances[self.here, action]
        self.here, self.open[action] = action, False
        over = not self.open.any()
        return self.observe(), -(self.length + self.distances[action, 0]) if over else 0.0, over, False, {}


def mean_length(choose, n_instances):
    env, total = Tour(), 0.0
    for instance in range(n_instances):
        observation, over = env.reset(seed=2**31 + instance)[0], False
        while not over:
            observation, reward, over, _, _ = env.step(choose(observation, env.action_masks()))
        total -= reward
    return total / n_instances


def nearest_neighbour(observation, mask):
    return np.where(mask, observation[:N_CITIES], np.inf).argmin()


def shared(seed):
    return {"gamma": 1, "policy_kwargs": {"net_arch": {"pi": [], "vf": [64, 64]}}, "seed": seed}


def reinforce(**options):
    return lambda env, seed: REINFORCE("MaskableMlpPolicy", env, 0.03, n_episodes=128, **options, **shared(seed))


LEARNERS = {
    "REINFORCE, groups of 4": reinforce(baseline="leave_one_out", baseline_kwargs={"group_size": 4}),
    "REINFORCE, greedy": reinforce(baseline="greedy"),
    "MaskablePPO": lambda env, seed: MaskablePPO(
        "MlpPolicy", env, 3e-3, 72, batch_size=576, n_epochs=4, **shared(seed)
    ),
}


def trained_length(build, seed, seconds, n_instances):
    model = build(make_vec_env(Tour, N_ENVS), seed)
    deadline = time.process_time() + seconds
    model.learn(10**9, callback=lambda *_: time.process_time() < deadline)
    return mean_length(
        lambda observation, mask: model.predict(observation, deterministic=True, action_masks=mask)[0], n_instances
    )


def main(seconds=15, seeds=(1, 2, 3), n_instances=500):
    th.set_num_threads(1)
    lengths = {"nearest neighbour": [mean_length(nearest_neighbour, n_instances)]}
    lengths |= {
        name: [trained_length(build, seed, seconds, n_instances) for seed in seeds] for name, build in LEARNERS.items()
    }
    for name, found in lengths.items():
        print(f"{name}: mean tour {np.mean(found):.3f} ({min(found):.3f} to {max(found):.3f})")
    return lengths


if __name__ == "__main__":
    main()
