"""The classic-control presets run to their end, and a few updates of the Atari one."""

import resource

import numpy as np

from benchmarks.common import preset, publish, run_all, score, spread, train

ENVS = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0"]
SEEDS = range(1000, 1003)


def atari():
    entry = {**preset("reinforce", "atari"), "n_timesteps": 20_000}
    run = train("reinforce", "PongNoFrameskip-v4", entry, 1000)
    return run, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    rows = []
    for env_id in ENVS:
        entry = preset("reinforce", env_id)
        runs = run_all(train, [("reinforce", env_id, entry, seed) for seed in SEEDS])
        skip = entry["env_wrapper"][0]["rl_zoo3.wrappers.FrameSkip"]["skip"] if "env_wrapper" in entry else 1
        plain = {"n_timesteps": skip * entry["n_timesteps"]}
        defaults = run_all(train, [("reinforce", env_id, plain, seed) for seed in SEEDS])
        steps, seconds = (np.mean([run[name] for run in runs]) for name in ("steps", "seconds"))
        scores = (spread([score(run) for run in each]) for each in (runs, defaults))
        rows.append([env_id, f"{steps:,.0f}", f"{seconds:.0f}", *scores, ""])
    [(run, gigabytes)] = run_all(atari, [()])
    rows.append(
        [
            "PongNoFrameskip-v4, the start only",
            f"{run['steps']:,}",
            f"{run['seconds']:.0f}",
            f"{score(run):.0f}",
            "",
            f"{gigabytes:.1f} GB",
        ]
    )
    publish(
        "presets", ["env", "steps", "CPU seconds", "last 100 training episodes", "the defaults'", "peak memory"], rows
    )
