"""Each piece of advice in docs/options.md, run beside the defaults on a task that it is meant for."""

from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from benchmarks.common import publish, run_all
from benchmarks.defaults import number
from benchmarks.tasks import TASKS
from examples.routing import Tour
from sb3_reinforce import REINFORCE

SEEDS = range(1000, 1003)
ENVS = {
    "Swimmer": partial(gym.make, "Swimmer-v5"),
    "Taxi": TASKS["Taxi"],
    "20 cities": Tour,
    "CartPole": partial(gym.make, "CartPole-v1"),
}
# The case, the task with its policy, and the advice as it is printed.
ADVICE = [
    ("rewards are dense, but the real payoff comes hundreds of steps later", "Swimmer", "MlpPolicy", "gamma=0.999"),
    ("the env says which actions are allowed", "Taxi", "MlpPolicy", 'policy="MaskableMlpPolicy"'),
    (
        "each episode is a new problem instance",
        "20 cities",
        "PointerPolicy",
        'baseline="leave_one_out", baseline_kwargs={"group_size": 8}',
    ),
    (
        "you want the textbook's estimator, which is slower",
        "CartPole",
        "MlpPolicy",
        'estimator="discounted", baseline=None, n_episodes=1, learning_rate=0.0003',
    ),
]


def final_return(task, policy, advice, seed):
    env = Monitor(ENVS[task]())
    REINFORCE(**{"policy": policy, "env": env, "seed": seed, **eval(f"dict({advice})")}).learn()
    ends = np.cumsum(env.get_episode_lengths())
    return np.mean(env.get_episode_rewards(), where=ends > 0.9 * ends[-1])


def main():
    rows = []
    for case, task, policy, advice in ADVICE:
        returns = run_all(final_return, [(task, policy, options, seed) for options in ("", advice) for seed in SEEDS])
        rows.append([case, f"`{advice}`", task, *map(number, np.reshape(returns, (2, -1)).mean(1))])
    publish("advice", ["If", "Pass", "Run on", "Without", "With"], rows)
