"""Whether the defaults stay at a solution, and whether they suit very many envs and very long runs."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import publish, run_all
from benchmarks.everyday import box
from sb3_reinforce import REINFORCE

SOLVED, WINDOW = 475, 20
MANY_ENVS = {
    "make_vec_env": lambda: make_vec_env("CartPole-v1", 256),
    "gym.make_vec": lambda: gym.make_vec("CartPole-v1", 256),
}


class Bandit(gym.Env):
    """One step, in which the best price is 137."""

    observation_space, action_space = box([0], [1]), box([50], [400])

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), -((float(action[0]) - 137) ** 2), True, False, {}


def batches(env, seed, n_steps):
    """The step count and the mean return of each batch."""
    model = REINFORCE("MlpPolicy", env, seed=seed)
    while model.num_timesteps < n_steps:
        episodes = model.learn(1, reset_num_timesteps=False).rollout_buffer.episodes
        yield model.num_timesteps, episodes.rewards.sum() / episodes.n_episodes


def lowest_once_solved(seed):
    steps, returns = np.transpose(list(batches("CartPole-v1", seed, 2_000_000)))
    means = np.convolve(returns, np.ones(WINDOW) / WINDOW, "valid")
    first = np.flatnonzero(means >= SOLVED)[0]
    return steps[first + WINDOW - 1], means[first:].min()


def steps_to_solve(kind, seed):
    return next((steps for steps, mean in batches(MANY_ENVS[kind](), seed, 3_000_000) if mean >= SOLVED), np.inf)


def bandit_error(seed):
    model = REINFORCE("MlpPolicy", Bandit(), seed=seed).learn(2_000_000)
    return abs(model.predict(np.ones(1, np.float32), deterministic=True)[0].item() - 137)


def main():
    steps, lowest = np.transpose(run_all(lowest_once_solved, [(seed,) for seed in range(1000, 1010)]))
    rows = [
        [f"CartPole, one env: steps until the mean of {WINDOW} updates is {SOLVED}", 10, f"{steps.max():,.0f}"],
        ["the lowest such mean from then until 2M steps", 10, f"{lowest.min():.0f}"],
    ]
    for kind in MANY_ENVS:
        steps = run_all(steps_to_solve, [(kind, seed) for seed in range(1000, 1004)])
        rows.append(
            [f"CartPole, 256 envs from `{kind}`: steps until a batch averages {SOLVED}", 4, f"{max(steps):,.0f}"]
        )
    errors = run_all(bandit_error, [(1000,), (1001,)])
    rows.append(
        ["A bandit with actions from 50 to 400: distance from the best after 2M steps", 2, f"{max(errors):.2g}"]
    )
    publish("stability", ["measure", "seeds", "worst seed"], rows)
