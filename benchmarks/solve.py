"""Wall-clock time until the last 20 training episodes average the threshold."""

import time

import numpy as np
from matplotlib import pyplot as plt

from benchmarks.common import curve, preset, publish, run_all, save_figure, train

# The threshold, and the seconds after which a run has failed.
TASKS = {"CartPole-v1": (475, 12), "Acrobot-v1": (-100, 8), "Pendulum-v1": (-200, 30)}
SEEDS = range(1000, 1010)  # tuning used seeds below 100
ALGOS = ["reinforce", "ppo", "a2c", "trpo"]


def solve(algo, env_id, entry, seed, seconds):
    return train(algo, env_id, entry, seed, seconds, TASKS[env_id][0], time.perf_counter)


def median_seconds(runs):
    return np.median([run["seconds"] if run["solved"] else np.inf for run in runs])


def main():
    rows = []
    figure, axes = plt.subplots(1, len(TASKS), figsize=(12, 3.6), layout="constrained")
    for ax, (env_id, (threshold, limit)) in zip(axes, TASKS.items(), strict=True):
        results = {}
        for number, algo in enumerate(ALGOS):
            # A peer that takes longer than the fastest one so far cannot be the fastest, so it is stopped there.
            fastest = min(
                (median_seconds(runs) for name, (runs, _) in results.items() if name != "reinforce"), default=np.inf
            )
            seconds = round(min(limit, fastest), 1)
            cases = [(algo, env_id, preset(algo, env_id), seed, seconds) for seed in SEEDS]
            runs = run_all(solve, cases[:6])
            if any(run["solved"] for run in runs):  # six failures already settle the median
                runs += run_all(solve, cases[6:])
            results[algo] = runs, seconds
            for run in runs:
                ax.plot(
                    *curve(run),
                    color=f"C{number}",
                    linewidth=0.8,
                    alpha=0.7,
                    label=algo.upper() if run is runs[0] else None,
                )
        ax.axhline(threshold, color="grey", linestyle="--")
        ax.set(title=env_id, xlabel="seconds", xscale="log", xlim=(0.03, limit))
        ours = median_seconds(results["reinforce"][0])
        for algo, (runs, seconds) in results.items():
            median, steps = median_seconds(runs), np.median([run["steps"] if run["solved"] else np.inf for run in runs])
            known = np.isfinite(median)
            rows.append(
                [
                    f"{env_id} ({threshold})" if algo == "reinforce" else "",
                    algo.upper(),
                    f"{median:.2f}" if known else f"over {seconds:g}",
                    "" if algo == "reinforce" else f"{median / ours:.1f}x" if known else f"over {seconds / ours:.1f}x",
                    f"{steps:,.0f}" if known else "",
                    f"{sum(run['solved'] for run in runs)} of {len(runs)} in {seconds:g} s",
                    f"{np.mean([run['discarded'] for run in runs]):.0%}" if algo == "reinforce" else "",
                ]
            )
    axes[0].set_ylabel("mean of the last 20 returns")
    axes[0].legend()
    save_figure(figure, "solve")
    publish(
        "solve",
        ["env (threshold)", "algorithm", "seconds", "REINFORCE is sooner by", "steps", "solved", "discarded"],
        rows,
    )
