"""Time and peak memory as episodes and batches grow, and memory over a long run. Linux only."""

import re
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import publish, run_all
from benchmarks.envs import ATARI, Cheap, box
from sb3_reinforce import REINFORCE

# The policy, its observations and options, and the usual episode length and episodes per batch.
KINDS = {
    "MLP": ("MlpPolicy", box(64), {}, 1000, 16),
    "MLP, value baseline, natural steps": ("MlpPolicy", box(64), {"baseline": "value", "update": "natural"}, 1000, 16),
    "LSTM": ("MlpLstmPolicy", box(64), {"policy_kwargs": {"lstm_hidden_size": 64}}, 500, 8),
    "CNN": ("CnnPolicy", ATARI, {}, 100, 4),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def two_updates(kind, length, n_episodes):
    policy, space, options, *_ = KINDS[kind]
    options = {"update": "gradient", **options}

    def model(length, n_episodes):
        return REINFORCE(
            policy, make_vec_env(partial(Cheap, space, length=length), 4), n_episodes=n_episodes, seed=0, **options
        )

    model(2, 4).learn(16)  # loads the libraries' code, which is not the job's memory
    measured = model(length, n_episodes)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before, start = megabytes("VmRSS"), time.perf_counter()
    measured.learn(2 * length * n_episodes)
    return (time.perf_counter() - start) / 2, megabytes("VmHWM") - before


def long_run():
    model, resident = (
        REINFORCE("MlpPolicy", gym.make_vec("CartPole-v1", 32), n_steps=512, update="gradient", seed=0),
        [],
    )
    for _ in range(5):
        model.learn(1_000_000, reset_num_timesteps=False)
        resident.append(megabytes("VmRSS"))
    return resident


def main():
    rows = []
    for kind, (*_, length, count) in KINDS.items():
        usual, *larger = run_all(
            two_updates, [(kind, length, count), (kind, 10 * length, count), (kind, length, 10 * count)]
        )
        growth = [f"{seconds / usual[0]:.1f}x, {memory / usual[1]:.1f}x" for seconds, memory in larger]
        rows.append([kind, f"{count} of {length:,}", f"{usual[0]:.2f} s, {usual[1]:.0f} MB", *growth])
    publish("scaling", ["policy", "usual episodes", "time and memory", "10x the length", "10x the episodes"], rows)
    [resident] = run_all(long_run, [()])
    publish(
        "long-run",
        ["steps", *(f"{n}M" for n in range(1, 6))],
        [["resident MB", *(f"{value:.0f}" for value in resident)]],
    )
