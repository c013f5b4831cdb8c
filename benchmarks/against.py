"""python -m benchmarks.against COMMIT [SETTING ...]: steps learned from per second, here and at that commit.

Each side runs in a process of its own, and the two take turns, so that a change in the machine's speed hits both.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.envs import Lognormal

ROOT = Path(__file__).parents[1]
SECONDS = 60  # for each setting. Many short turns cancel the drift best.
# The env and n_steps.
SETTINGS = {
    "cartpole-1": (lambda: make_vec_env("CartPole-v1"), 2048),
    "cartpole-8": (lambda: make_vec_env("CartPole-v1", 8), 2048),
    "cartpole-1024": (lambda: gym.make_vec("CartPole-v1", 1024), 1024),
    "lognormal-8": (lambda: make_vec_env(Lognormal, 8), 512),
    "lognormal-64": (lambda: make_vec_env(Lognormal, 64), 512),
}


def worker(source, setting, pipe):
    sys.path.insert(0, str(source))
    import sb3_reinforce

    assert Path(sb3_reinforce.__file__).is_relative_to(source)
    th.set_num_threads(1)
    make_env, n_steps = SETTINGS[setting]
    model = sb3_reinforce.REINFORCE("MlpPolicy", make_env(), n_steps=n_steps, update="gradient", seed=1000)
    train, learned = model.train, []
    model.train = lambda: (learned.append(model.rollout_buffer.size()), train())
    while pipe.recv():
        learned.clear()
        start = time.perf_counter()
        model.learn(4096, reset_num_timesteps=False)
        pipe.send((sum(learned), time.perf_counter() - start))


def rates(sources, setting):
    pipes = []
    for source in sources:
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=worker, args=(source, setting, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    turns, start = [], time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        turns.append([pipe.send(True) or pipe.recv() for pipe in pipes])
    for pipe in pipes:
        pipe.send(False)
    steps, seconds = np.sum(turns[1:], axis=0).T  # the first turn is a warm-up
    return steps / seconds


def main(commit, *settings):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit, "sb3_reinforce"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for setting in settings or SETTINGS:
            here, there = rates([ROOT, folder], setting)
            print(
                f"{setting}: {here:,.0f} steps a second here, {there:,.0f} at {commit}: {here / there:.2f}x", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
