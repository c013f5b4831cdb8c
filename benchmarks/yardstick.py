"""What random play and wrapped PPO score on the tasks. PPO takes an hour for each seed, so its results are stored."""

import json
from pathlib import Path

import numpy as np
import torch as th

from benchmarks.common import Progress, run_all
from benchmarks.tasks import TASKS, wrapped_ppo

STORED = Path(__file__).with_suffix(".json")
STEPS, BIN_STEPS = 300_000, 5_000
SEEDS = [1000]


def binned(episodes):
    """For each 5,000 steps, the sum of the returns of the episodes that ended in them, and their number."""
    _, steps, returns = np.transpose(episodes)
    bins = np.minimum((steps - 1) // BIN_STEPS, STEPS // BIN_STEPS - 1).astype(int)
    return np.array([np.bincount(bins, weights, STEPS // BIN_STEPS) for weights in (returns, None)])


def ppo_returns(task, seed):
    th.distributions.Distribution.set_default_validate_args(False)  # sooner, with the same results
    wrapped_ppo(task, seed).learn(STEPS, progress := Progress())
    return binned(progress.episodes)


def random_return(task):
    env = TASKS[task]()
    env.reset(seed=0)
    env.action_space.seed(0)
    total = n_steps = n_episodes = 0
    while n_steps < 50_000:
        done = False
        while not done:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, n_steps, done = total + reward, n_steps + 1, terminated or truncated
        n_episodes += 1
        env.reset()
    return float(total / n_episodes)


def main():
    entries = {}
    for task in TASKS:
        sums, counts = sum(run_all(ppo_returns, [(task, seed) for seed in SEEDS]))
        (random,) = run_all(random_return, [(task,)])
        entries[task] = {
            "random": random,
            "sums": [float(f"{x:.6g}") for x in sums],
            "counts": counts.astype(int).tolist(),
        }
    lines = ",\n".join(f"{json.dumps(task)}: {json.dumps(entry)}" for task, entry in entries.items())
    STORED.write_text(f"{{\n{lines}\n}}\n")
