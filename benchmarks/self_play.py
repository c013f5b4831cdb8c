"""The self-play example beside MaskablePPO, in the same CPU time."""

import numpy as np
from sb3_contrib import MaskablePPO

from benchmarks.common import Progress, publish, run_all
from examples.self_play import KeepVersions, OneSeat, share_won
from sb3_reinforce import REINFORCE

SECONDS, GAMES, SEEDS = 45, 1000, range(1000, 1003)
MODELS = {"REINFORCE": (REINFORCE, "MaskableMlpPolicy"), "MaskablePPO": (MaskablePPO, "MlpPolicy")}


def self_play(name, seed):
    (algorithm, policy), opponents = MODELS[name], []
    model = algorithm(policy, OneSeat(opponents), seed=seed, device="cpu")
    model.learn(10**9, [KeepVersions(opponents), Progress(seconds=SECONDS)])
    return share_won(model, GAMES), model.num_timesteps


def main():
    rows = []
    for name in MODELS:
        shares, steps = zip(*run_all(self_play, [(name, seed) for seed in SEEDS]), strict=True)
        each = ", ".join(f"{share:.1%}" for share in shares)
        rows.append([name, f"{np.mean(shares):.1%}", each, f"{np.mean(steps):,.0f}"])
    publish("self-play", ["algorithm", "games won", "each seed", "moves trained on"], rows)
