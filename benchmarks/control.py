"""The continuous-control presets, beside the Zoo's PPO at the same CPU time."""

import numpy as np
from matplotlib import pyplot as plt

from benchmarks.common import curve, preset, publish, run_all, save_figure, score, spread, train
from sb3_reinforce.plotting import plot_curves

SEEDS = range(1000, 1003)  # tuning used seeds below 100
TARGETS = {
    "Hopper-v5": 1600,
    "HalfCheetah-v5": 1800,
    "Walker2d-v5": 950,
    "Swimmer-v5": 105,
    "InvertedDoublePendulum-v5": 2200,
    "LunarLander-v3": 200,
    "InvertedPendulum-v5": 950,
    "MountainCarContinuous-v0": 90,
}


def train_seeds(env_id, entry, seeds=SEEDS):
    return run_all(train, [("reinforce", env_id, entry, seed) for seed in seeds])


def main():
    rows = []
    figure, axes = plt.subplots(2, 4, figsize=(14, 6.4), layout="constrained")
    for ax, (env_id, target) in zip(axes.flat, TARGETS.items(), strict=True):
        ours = train_seeds(env_id, preset("reinforce", env_id))
        entry = preset("ppo", env_id)
        ppo = run_all(
            train, [("ppo", env_id, entry, seed, run["seconds"]) for seed, run in zip(SEEDS, ours, strict=True)]
        )
        rows.append(
            [
                env_id,
                f"{target:,}",
                spread([score(run) for run in ours]),
                spread([score(run) for run in ppo]),
                spread([score(run, 10) for run in ppo]),
                f"{np.mean([run['seconds'] for run in ours]):.0f}",
                " / ".join(f"{np.mean([run['steps'] for run in runs]) / 1000:,.0f}k" for runs in (ours, ppo)),
            ]
        )
        plot_curves({"REINFORCE": list(map(curve, ours)), "PPO": list(map(curve, ppo))}, "CPU seconds", "return", ax)
        ax.axhline(target, color="grey", linestyle="--")
        ax.set_title(env_id)
    save_figure(figure, "control")
    header = ["env", "target", "REINFORCE", "PPO", "PPO's last 10", "CPU seconds", "steps, ours / PPO's"]
    publish("control", header, rows)
