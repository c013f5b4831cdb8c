"""Sutton and Barto's short corridor (example 13.1), and their figures 13.1 and 13.2 redrawn.

Three cells look alike and the middle one swaps left and right, so the best policy is a random one:
go right with probability 2 - sqrt(2) = 0.586, which is worth -11.66.
"""

import sys
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import torch as th
from matplotlib import pyplot as plt

from sb3_reinforce import REINFORCE, Baseline

BEST_VALUE = -6 - 4 * 2**0.5


class ShortCorridor(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)  # left, right
    blank = np.zeros(1, np.float32)  # so the policy is its two biases

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return self.blank, {}

    def step(self, action):
        move = 1 if action else -1
        self.cell = max(0, self.cell + (-move if self.cell == 1 else move))
        return self.blank, -1.0, self.cell == 3, False, {}


class OneWeight(Baseline):
    """The book's baseline: v(s) = w, moved towards each step's return."""

    def __init__(self, step_size):
        self.step_size, self.w = step_size, 0.0

    def predict(self, episodes):
        return np.full(episodes.n_steps, self.w)

    def fit(self, episodes):
        for target in episodes.returns.tolist():
            self.w += self.step_size * (target - self.w)


SETTINGS = {
    "step size 2^-12": (2**-12, None),
    "step size 2^-13": (2**-13, None),
    "step size 2^-14": (2**-14, None),
    "with baseline, 2^-9 and 2^-6": (2**-9, OneWeight(2**-6)),
}


def run(name, seed, n_episodes):
    """Each episode's return, and the final chance of going right."""
    th.set_num_threads(1)
    step_size, baseline = SETTINGS[name]
    env = gym.wrappers.TimeLimit(ShortCorridor(), 1000)  # a run that has gone astray would never end
    options = dict(n_episodes=1, gamma=1, estimator="discounted", update="williams", stats_window_size=n_episodes)
    model = REINFORCE("LinearPolicy", env, step_size, baseline=baseline, seed=seed, **options)
    model.policy.action_net.bias.data = th.tensor([0.95, 0.05]).log()
    model.learn(10**9, callback=lambda *_: len(model.ep_info_buffer) < n_episodes, log_interval=None)
    return [episode["r"] for episode in model.ep_info_buffer], model.policy.action_net.bias.softmax(0)[1].item()


def main(path="short_corridor.png", n_runs=30, n_episodes=1000, map_runs=map):
    returns, chances = {}, {}
    for name in SETTINGS:
        runs = list(map_runs(run, [name] * n_runs, range(n_runs), [n_episodes] * n_runs))
        returns[name], chances[name] = np.mean([r for r, _ in runs], axis=0), np.median([p for _, p in runs])
        print(f"{name}: median P(right) = {chances[name]:.3f}, mean final return {returns[name][-100:].mean():.1f}")

    names = list(SETTINGS)
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    for ax, title, shown in zip(axes, ("Figure 13.1", "Figure 13.2"), (names[:3], [names[1], names[3]]), strict=True):
        for name in shown:
            ax.plot(returns[name], color=f"C{names.index(name)}", label=name, linewidth=0.8)
        ax.axhline(BEST_VALUE, color="grey", linestyle="--", label="best possible")
        ax.set(title=title, xlabel="episode", ylim=(-100, -5))
        ax.legend(loc="lower right")
    axes[0].set_ylabel(f"return, mean of {n_runs} runs")
    figure.savefig(path)
    return chances


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        main(*sys.argv[1:], map_runs=pool.map)
