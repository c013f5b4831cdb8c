"""python -m benchmarks.tune ENV [TRIALS]: search our Optuna space for the preset that solves ENV soonest.

Settings outside that space, such as the policy and the number of envs, come from the current preset.
"""

import sys

import numpy as np
import optuna
import torch as th

from benchmarks.common import preset, train
from benchmarks.solve import TASKS
from sb3_reinforce.zoo import search_space

SEEDS = range(5)


def main(env_id, n_trials=30):
    th.set_num_threads(1)
    entry, (threshold, limit) = preset("reinforce", env_id), TASKS[env_id]
    limit /= 6

    def mean_seconds(trial):
        options = {**entry, **search_space.sample(trial, 0, entry.get("n_envs", 1), {})}
        times = []
        for seed in SEEDS:
            run = train("reinforce", env_id, options, seed, limit, threshold)
            times.append(run["seconds"] if run["solved"] and run["discarded"] <= 0.15 else 2 * limit)
            if times[:2] == [2 * limit] * 2:
                break
        return np.mean(times)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=8))
    start = {"one_minus_gamma": 1 - entry.get("gamma", 0.99), "baseline": "linear", "update": "gradient"}
    start |= {name: entry[name] for name in ("n_steps", "baseline", "update", "learning_rate") if name in entry}
    study.enqueue_trial(start | entry.get("update_kwargs", {}))
    study.optimize(mean_seconds, int(n_trials))
    print(f"{study.best_value:.2f} s:", search_space.convert(study.best_params))


if __name__ == "__main__":
    main(*sys.argv[1:])
