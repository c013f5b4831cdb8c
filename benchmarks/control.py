"""The locomotion preset on MuJoCo, beside the Zoo's TRPO and PPO at the same CPU time."""

from math import ceil

import numpy as np
from matplotlib import pyplot as plt

from benchmarks.common import PEERS, curve, publish, run_all, save_figure, score, train, wrapped_preset
from sb3_reinforce.plotting import plot_curves

ENVS = ["Ant-v5", "Walker2d-v5", "Hopper-v5", "Swimmer-v5", "HalfCheetah-v5"]  # the slowest first, to fill the cores
SEEDS = dict.fromkeys(ENVS, range(2000, 2005))  # no preset was chosen with these
PEER_SEEDS = {env_id: seeds[: 3 if env_id == "Swimmer-v5" else 1] for env_id, seeds in SEEDS.items()}  # a close race


def run_envs(algo, seeds, seconds=None):
    """For each env, its runs on its seeds."""
    cases = [
        (algo, env_id, wrapped_preset(algo, env_id), seed, seconds[env_id] if seconds else np.inf)
        for env_id in ENVS
        for seed in seeds[env_id]
    ]
    runs = iter(run_all(train, cases))
    return {env_id: [next(runs) for _ in seeds[env_id]] for env_id in ENVS}


def mean(runs, name):
    return np.mean([run[name] for run in runs])


def peer_cell(runs):
    """A peer is still improving when its time is up, so it is scored on its last 20 episodes, and not 100."""
    return f"{np.mean([score(run, 20) for run in runs]):,.0f} ({mean(runs, 'steps') / 1000:,.0f}k steps)"


def plot(results):
    figure, axes = plt.subplots(2, len(ENVS), figsize=(15, 6), sharey="col", layout="constrained")
    for column, env_id in zip(axes.T, ENVS, strict=True):
        for index, (ax, unit) in enumerate(zip(column, ["CPU seconds", "steps"], strict=True)):
            curves = {algo.upper(): [curve(run, index) for run in runs[env_id]] for algo, runs in results.items()}
            plot_curves(curves, unit, "mean of the last 20 returns" if env_id == ENVS[0] else "", ax)
        column[0].set_title(env_id)
    for ax in axes.flat[1:]:
        ax.get_legend().remove()
    save_figure(figure, "control")


def main():
    ours = run_envs("reinforce", SEEDS)
    seconds = {env_id: ceil(mean(runs, "seconds")) for env_id, runs in ours.items()}
    peers = {algo: run_envs(algo, PEER_SEEDS, seconds) for algo in PEERS}
    rows = []
    for env_id, runs in ours.items():
        scores = [score(run) for run in runs]
        peer_cells = [peer_cell(peers[algo][env_id]) for algo in PEERS]
        rows.append([env_id, f"{np.mean(scores):,.0f}", f"{min(scores):,.0f}", seconds[env_id], *peer_cells])
    publish("control", ["env", "REINFORCE", "its worst seed", "CPU seconds", *map(str.upper, PEERS)], rows)
    plot({"reinforce": ours, **peers})
