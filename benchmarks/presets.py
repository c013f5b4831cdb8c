"""The classic-control presets run to their end, and a few updates of the Atari one."""

import resource

import numpy as np

from benchmarks.common import preset, publish, run_all, score, spread, train

ENVS = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0"]


def atari():
    entry = {**preset("reinforce", "atari"), "n_timesteps": 20_000}
    run = train("reinforce", "PongNoFrameskip-v4", entry, 1000)
    return run, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    rows = []
    for env_id in ENVS:
        runs = run_all(train, [("reinforce", env_id, preset("reinforce", env_id), seed) for seed in range(1000, 1003)])
        steps, seconds = (np.mean([run[name] for run in runs]) for name in ("steps", "seconds"))
        rows.append([env_id, f"{steps:,.0f}", f"{seconds:.0f}", spread([score(run) for run in runs]), ""])
    [(run, gigabytes)] = run_all(atari, [()])
    rows.append(
        [
            "PongNoFrameskip-v4, the start only",
            f"{run['steps']:,}",
            f"{run['seconds']:.0f}",
            f"{score(run):.0f}",
            f"{gigabytes:.1f} GB",
        ]
    )
    publish("presets", ["env", "steps", "CPU seconds", "last 100 training episodes", "peak memory"], rows)
