"""Wall-clock time until the last 20 training episodes average the threshold."""

import os
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
from matplotlib import pyplot as plt

from benchmarks import rejax_peer
from benchmarks.common import ROOT, curve, preset, publish, run_all, save_figure, train

# The threshold, and the seconds after which a run has failed.
TASKS = {"CartPole-v1": (475, 12), "Acrobot-v1": (-100, 8), "Pendulum-v1": (-200, 30)}
SEEDS = range(1000, 1010)  # tuning used seeds below 100
ALGOS = ["reinforce", "ppo", "a2c", "trpo"]


def solve(algo, env_id, entry, seed, seconds):
    return train(algo, env_id, entry, seed, seconds, TASKS[env_id][0], time.perf_counter)


def median(runs, column="seconds"):
    return np.median([run[column] if run["solved"] else np.inf for run in runs])


def race(env_id):
    """Each algorithm's runs, and the seconds that they were given."""
    results, seconds = {}, TASKS[env_id][1]
    for algo in ALGOS:
        cases = [(algo, env_id, preset(algo, env_id), seed, seconds) for seed in SEEDS]
        runs = run_all(solve, cases[:6])
        if any(run["solved"] for run in runs):  # six failures already settle the median
            runs += run_all(solve, cases[6:])
        results[algo] = runs, seconds
        if algo != "reinforce":  # a peer that takes longer than this one cannot be the fastest
            seconds = round(min(seconds, median(runs)), 1)
    return results


def table_row(title, results):
    """A peer's cell has its seconds, and how many times ours that is."""
    runs, _ = results["reinforce"]
    ours = median(runs)
    cells = [title, f"{ours:.2f} ({sum(run['solved'] for run in runs)} of {len(runs)} seeds)"]
    for runs, limit in (results[algo] for algo in ALGOS[1:]):
        seconds = median(runs)
        cells.append(
            f"{'over ' if seconds > limit else ''}{min(seconds, limit):.1f} ({min(seconds, limit) / ours:.1f}x)"
        )
    return cells


def seconds_in_a_new_interpreter(code):
    """On one core; the median of three."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    found = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-W", "ignore", "-c", f"{code}; import os; os._exit(0)"], cwd=ROOT, check=True)
        found.append(time.perf_counter() - start)
    return np.median(found)


def rows_beside_rejax(env_id, our_runs):
    """A cold start adds the imports, building the model and its first update, in which JAX compiles."""
    [its_runs] = run_all(rejax_peer.seconds_to_solve, [(env_id, TASKS[env_id][0], SEEDS)])
    ours = f"import sb3_reinforce; sb3_reinforce.REINFORCE('MlpPolicy', {env_id!r}, n_steps=1).learn(1)"
    theirs = f"from benchmarks import rejax_peer; rejax_peer.start_up({env_id!r})"
    for name, runs, code in (("REINFORCE", our_runs, ours), ("rejax's PPO", its_runs, theirs)):
        [start_up], solved = run_all(seconds_in_a_new_interpreter, [(code,)]), sum(run["solved"] for run in runs)
        seconds = f"{median(runs):.2f}", f"{start_up + median(runs):.1f}"
        yield [
            env_id if code is ours else "",
            name,
            *seconds,
            f"{median(runs, 'steps'):,.0f}",
            f"{solved} of {len(runs)}",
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
    rows, compiled = [], []
    figure, axes = plt.subplots(1, len(TASKS), figsize=(12, 3.6), layout="constrained")
    for ax, (env_id, (threshold, _)) in zip(axes, TASKS.items(), strict=True):
        results = race(env_id)
        rows.append(table_row(f"{env_id} ({threshold})", results))
        plot(ax, env_id, results)
        if env_id in rejax_peer.CONFIGS and find_spec("rejax"):
            compiled += rows_beside_rejax(env_id, results["reinforce"][0])
    axes[0].set_ylabel("mean of the last 20 returns")
    axes[0].legend()
    save_figure(figure, "solve")
    publish("solve", ["env (threshold)", *map(str.upper, ALGOS)], rows)
    if compiled:
        publish("solve-compiled", ["env", "algorithm", "warm", "from a cold start", "steps", "solved"], compiled)
