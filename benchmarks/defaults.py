"""REINFORCE with no options on sixteen tasks, beside wrapped PPO, on seeds that played no part in choosing them."""

import json
import time

import numpy as np
from stable_baselines3.common.monitor import Monitor

from benchmarks import yardstick
from benchmarks.common import publish, run_all
from benchmarks.tasks import TASKS, TUNED_ON, policy_for, wrapped_ppo
from benchmarks.yardstick import BIN_STEPS, STEPS
from sb3_reinforce import REINFORCE

SEEDS = range(1000, 1003)
FINAL_BINS = 6  # a score is the mean return of the last 30,000 steps
CAP = 1.5


def final(sums, counts):
    return np.sum(sums[-FINAL_BINS:]) / np.sum(counts[-FINAL_BINS:])


def ppo_seconds(task):
    """The CPU time of PPO's whole run on this machine, from its second and third rollouts with their updates."""
    model = wrapped_ppo(task, 0).learn(1)
    start = time.process_time()
    model.learn(2 * model.n_steps)
    return (time.process_time() - start) * STEPS / (2 * model.n_steps)


def our_run(task, seed, goal, time_limit):
    """The score and the CPU time after 300,000 steps, and the time at which the score first reached the goal.

    If it has not by then, training goes on until the time limit. Short calls to learn add up to one long one.
    """
    env = Monitor(TASKS[task]())
    start, result, reached = time.process_time(), None, np.inf
    model = REINFORCE(policy_for(env), env, seed=seed)
    while result is None or (reached == np.inf and time.process_time() - start < time_limit):
        model.learn(BIN_STEPS - model.num_timesteps % BIN_STEPS, reset_num_timesteps=False)
        ends, seconds = np.cumsum(env.get_episode_lengths()), time.process_time() - start
        score = np.mean(env.get_episode_rewards(), where=ends > ends[-1] - FINAL_BINS * BIN_STEPS)
        if score >= goal and ends[-1] >= FINAL_BINS * BIN_STEPS:
            reached = min(reached, seconds)
        if result is None and model.num_timesteps >= STEPS:
            result = score, seconds
    return *result, reached


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def main(tasks=TASKS):
    stored = json.loads(yardstick.STORED.read_text())
    goals = {task: final(stored[task]["sums"], stored[task]["counts"]) for task in tasks}
    ppo_times = dict(zip(tasks, run_all(ppo_seconds, [(task,) for task in tasks]), strict=True))
    runs = run_all(our_run, [(task, seed, goals[task], ppo_times[task] / 5) for task in tasks for seed in SEEDS])
    by_steps, by_time, scores, shares, n_ahead = [], [], {}, [], 0
    for task, own_runs in zip(tasks, np.reshape(runs, (len(tasks), len(SEEDS), 3)), strict=True):
        (returns, seconds, reached), ppo = own_runs.T, stored[task]
        scores[task] = min(CAP, (returns.mean() - ppo["random"]) / (goals[task] - ppo["random"]))
        name = task + " *" * (task in TUNED_ON)
        figures = ppo["random"], goals[task], returns.mean(), returns.min()
        by_steps.append([name, *map(number, figures), f"{scores[task]:.2f}"])

        # PPO's return in the 5,000 steps that it is in when our run ends.
        now = int(seconds.mean() / ppo_times[task] * STEPS / BIN_STEPS)
        ppo_return = ppo["sums"][now] / ppo["counts"][now]
        n_ahead += returns.mean() >= ppo_return
        shares.append(np.median(reached) / ppo_times[task])
        share = f"{shares[-1]:.1%}" if shares[-1] <= 0.2 else "over 20%"
        by_time.append(
            [task, f"{seconds.mean():.0f} / {ppo_times[task]:.0f}", number(returns.mean()), number(ppo_return), share]
        )

    held_out = [score for task, score in scores.items() if task not in TUNED_ON]
    by_steps.append(["mean of the tasks without a star", "", "", "", "", f"{np.mean(held_out):.2f}"])
    by_steps.append(["**mean of all**", "", "", "", "", f"**{np.mean(list(scores.values())):.2f}**"])
    median = f"{np.median(shares):.1%}" if np.median(shares) <= 0.2 else "over 20%"
    by_time.append(["**all**", "", f"**level or ahead on {n_ahead} of {len(tasks)}**", "", f"**median {median}**"])
    publish("defaults", ["task", "random", "PPO", "REINFORCE", "its worst seed", "score"], by_steps)
    header = [
        "task",
        "CPU seconds, ours / PPO's",
        "our final return",
        "PPO's by then",
        "our time to PPO's final return",
    ]
    publish("defaults-time", header, by_time)
