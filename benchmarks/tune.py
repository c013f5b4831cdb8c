"""python -m benchmarks.tune ENV [TRIALS]: search for the preset that solves ENV soonest.

The space is that of the Zoo's ``-optimize``, plus the network and the env's set-up. The study is kept under build/,
so a second call continues it, and calls at the same time share it.
"""

import sys
import warnings

import gymnasium as gym
import numpy as np
import optuna
import torch as th
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage

from benchmarks.common import ROOT, preset, train
from benchmarks.solve import TASKS
from sb3_reinforce.zoo import search_space

SEEDS = range(10)
PATIENCE = 3  # CPU seconds, after which a run has failed and counts as twice as long
NETWORKS = {"linear": [], "32": [32], "32x32": [32, 32], "64x64": [64, 64]}


def sample_entry(trial, env_id):
    entry = search_space.sample(trial, 0, 1, {})  # first, since it converts all that the trial has sampled
    entry["n_envs"] = 2 ** trial.suggest_int("log2_n_envs", 0, 4)
    entry["n_steps"] //= entry["n_envs"]
    entry["n_timesteps"] = preset("reinforce", env_id)["n_timesteps"]
    if trial.suggest_categorical("normalize", [False, True]):
        entry["normalize"] = {"norm_obs": True, "norm_reward": False}
    policy = f"net_arch={NETWORKS[trial.suggest_categorical('network', list(NETWORKS))]}"
    policy += f", activation_fn=nn.{trial.suggest_categorical('activation', ['Tanh', 'ReLU'])}"
    if isinstance(gym.make(env_id).action_space, gym.spaces.Box):
        policy += f", log_std_init={trial.suggest_float('log_std_init', -1, 1, step=0.25)}"
    if entry["baseline"] == "linear":
        entry["baseline_kwargs"] = {"n_features": trial.suggest_categorical("n_features", [16, 64, 128, 256])}
    if entry["update"] == "natural":
        entry["update_kwargs"] |= {"cg_iterations": trial.suggest_int("cg_iterations", 3, 12), "fisher_steps": 512}
    return {**entry, "policy": "MlpPolicy", "policy_kwargs": f"dict({policy})"}


def mean_seconds(trial, env_id):
    entry, times = sample_entry(trial, env_id), []
    trial.set_user_attr("entry", entry)
    for seed in SEEDS:
        run = train("reinforce", env_id, entry, seed, PATIENCE, TASKS[env_id][0])
        times.append(run["seconds"] if run["solved"] else 2 * PATIENCE)
        trial.report(np.mean(times), seed)
        if trial.should_prune() or np.mean(times) == 2 * PATIENCE:
            raise optuna.TrialPruned
    return np.mean(times)


def main(env_id, n_trials=100):
    warnings.simplefilter("ignore")
    th.set_num_threads(1)
    (ROOT / "build").mkdir(exist_ok=True)
    study = optuna.create_study(
        study_name=env_id,
        storage=JournalStorage(JournalFileBackend(str(ROOT / f"build/tune-{env_id}.log"))),
        sampler=optuna.samplers.TPESampler(multivariate=True, group=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=1),
        load_if_exists=True,
    )
    study.optimize(lambda trial: mean_seconds(trial, env_id), int(n_trials))
    print(f"# {study.best_value:.2f} s\n{yaml.safe_dump({env_id: study.best_trial.user_attrs['entry']})}")


if __name__ == "__main__":
    main(*sys.argv[1:])
