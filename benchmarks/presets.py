"""The smaller presets run to their end, beside the defaults and the peers, and a few updates of the Atari one."""

import resource

import numpy as np

from benchmarks.common import PEERS, preset, publish, run_all, score, train, wrapped_preset

ENVS = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "LunarLander-v3"]
SEEDS = range(1000, 1005)


def atari():
    entry = {**preset("reinforce", "atari"), "n_timesteps": 20_000}
    run = train("reinforce", "PongNoFrameskip-v4", entry, 1000)
    return run, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def row(env_id):
    entry = preset("reinforce", env_id)
    runs = run_all(train, [("reinforce", env_id, entry, seed) for seed in SEEDS])
    steps, seconds = (np.mean([run[name] for run in runs]) for name in ("steps", "seconds"))
    skip = entry["env_wrapper"][0]["rl_zoo3.wrappers.FrameSkip"]["skip"] if "env_wrapper" in entry else 1
    plain = {"policy": "MlpPolicy", "n_timesteps": skip * entry["n_timesteps"]}
    defaults = runs if plain == entry else run_all(train, [("reinforce", env_id, plain, seed) for seed in SEEDS])
    peers = run_all(train, [(algo, env_id, wrapped_preset(algo, env_id), SEEDS[0], round(seconds)) for algo in PEERS])
    scores = [score(run) for run in runs]
    returns = np.mean(scores), min(scores), np.mean([score(run) for run in defaults]), *(score(r, 20) for r in peers)
    return [env_id, f"{steps:,.0f}", f"{seconds:.0f}", *(f"{round(value):,}" for value in returns)]


def main():
    header = ["env", "steps", "CPU seconds", "the preset", "its worst seed", "the defaults", *map(str.upper, PEERS)]
    publish("presets", header, [row(env_id) for env_id in ENVS])
    [(run, gigabytes)] = run_all(atari, [()])
    cells = [f"{run['steps']:,}", f"{run['seconds']:.0f}", f"{score(run):.0f}", f"{gigabytes:.1f} GB"]
    publish("atari", ["env", "steps", "CPU seconds", "return", "peak memory"], [["PongNoFrameskip-v4", *cells]])
