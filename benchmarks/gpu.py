"""Steps learned from per second with everything on one GPU."""

from functools import partial

import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import publish
from benchmarks.envs import ATARI, Cheap, box
from benchmarks.timing import learning, rates
from sb3_reinforce import REINFORCE

# The policy and its arguments, the observations, and the number of envs.
CASES = {
    "CNN, 4x84x84 images, 8 envs": ("CnnPolicy", {}, ATARI, 8),
    "CNN, 64 envs": ("CnnPolicy", {}, ATARI, 64),
    "MLP of 3x1024, 64 envs": ("MlpPolicy", {"net_arch": [1024] * 3}, box(256), 64),
    "LSTM of 256, 8 envs": ("MlpLstmPolicy", {}, box(8), 8),
}


def measure(policy, policy_kwargs, observation_space, n_envs):
    """Every algorithm makes one pass over rollouts of 128 steps."""

    def work(algorithm, **options):
        env = make_vec_env(partial(Cheap, observation_space, spaces.Discrete(6), 128), n_envs)
        options |= {"n_steps": 128, "policy_kwargs": dict(policy_kwargs), "seed": 0, "device": "cuda"}
        return learning(algorithm(policy, env, **options))

    if "Lstm" in policy:
        return rates(
            {
                "REINFORCE": work(REINFORCE, update="gradient"),
                "RecurrentPPO": work(RecurrentPPO, n_epochs=1, batch_size=1024),
            }
        )
    return rates({"REINFORCE": work(REINFORCE, update="gradient"), "A2C": work(A2C)})


def main():
    print(th.cuda.get_device_name(), "torch", th.__version__)
    rows = []
    for setting, case in CASES.items():
        (_, ours), (peer, theirs) = measure(*case).items()
        rows.append([setting, f"{ours:,.0f}", peer, f"{theirs:,.0f}", f"{ours / theirs:.1f}x"])
    publish("gpu", ["setting", "REINFORCE", "peer", "its steps a second", "ratio"], rows)
