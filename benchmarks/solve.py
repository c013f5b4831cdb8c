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


def median(runs, column="seconds"):
    return np.median([run[column] if run["solved"] else np.inf for run in runs])


def race(env_id, entries):
    """Each algorithm's runs, and the seconds that they were given."""
    results, seconds = {}, TASKS[env_id][1]
    for algo, entry in entries.items():
        cases = [(algo, env_id, entry, seed, seconds) for seed in SEEDS]
        runs = run_all(solve, cases[:6])
        if any(run["solved"] for run in runs):  # six failures already settle the median
            runs += run_all(solve, cases[6:])
        results[algo] = runs, seconds
        if algo != "reinforce":  # a peer that takes longer than this one cannot be the fastest
            seconds = round(min(seconds, median(runs)), 1)
    return results


def table_rows(title, results):
    ours = median(results["reinforce"][0])
    for algo, (runs, limit) in results.items():
        seconds, is_ours = median(runs), algo == "reinforce"
        known = np.isfinite(seconds)
        ratio = f"{seconds / ours:.1f}x" if known else f"over {limit / ours:.1f}x"
        yield [
            title if is_ours else "",
            algo.upper(),
            f"{seconds:.2f}" if known else f"over {limit:g}",
            "" if is_ours else ratio,
            f"{median(runs, 'steps'):,.0f}" if known else "",
            f"{sum(run['solved'] for run in runs)} of {len(runs)} in {limit:g} s",
        ]


def plot(ax, env_id, results):
    for number, (algo, (runs, _)) in enumerate(results.items()):
        for run in runs:
            label = algo.upper() if run is runs[0] else None
            ax.plot(*curve(run), color=f"C{number}", linewidth=0.8, alpha=0.7, label=label)
    threshold, limit = TASKS[env_id]
    ax.axhline(threshold, color="grey", linestyle="--")
    ax.set(title=env_id, xlabel="seconds", xscale="log", xlim=(0.03, limit))


def main():
    rows = []
    figure, axes = plt.subplots(1, len(TASKS), figsize=(12, 3.6), layout="constrained")
    for ax, (env_id, (threshold, _)) in zip(axes, TASKS.items(), strict=True):
        entries = {algo: preset(algo, env_id) for algo in ALGOS}
        results = race(env_id, entries)
        rows += table_rows(f"{env_id} ({threshold})", results)
        plot(ax, env_id, results)
        if wrapper := entries["reinforce"].get("env_wrapper"):  # which might help the peers as much
            wrapped = {algo: {**entry, "env_wrapper": wrapper} for algo, entry in entries.items()}
            rows += table_rows("the same, with our wrapper for all", race(env_id, wrapped))
    axes[0].set_ylabel("mean of the last 20 returns")
    axes[0].legend()
    save_figure(figure, "solve")
    header = ["env (threshold)", "algorithm", "seconds", "REINFORCE is sooner by", "steps", "solved"]
    publish("solve", header, rows)
