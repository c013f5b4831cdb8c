"""Every option and space, on a small and a large input, against its SB3 counterpart."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch as th
from gymnasium import spaces
from sb3_contrib import TRPO
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from benchmarks.common import publish, run_all
from benchmarks.envs import Cheap, box
from benchmarks.timing import learning, rates
from sb3_reinforce import REINFORCE
from sb3_reinforce.baselines import BASELINES

# The number of envs, the width of observations and actions, and the hidden layers.
SIZES = {"small": (1, 8, 4, [64, 64]), "large": (16, 256, 32, [256, 256])}
N_STEPS = {"small": 500, "large": 200}

OPTIONS = {
    **{f"baseline={name}": {"baseline": name} for name in BASELINES},
    **{f"estimator={name}": {"estimator": name} for name in ("discounted", "trajectory")},
    **{f"update={name}": {"update": name} for name in ("gradient", "natural", "williams")},
}
SETUPS = {
    "Box actions": lambda n, k: {"action_space": box(k)},
    "Box actions, use_sde": lambda n, k: {"action_space": box(k), "use_sde": True},
    "MultiDiscrete actions": lambda n, k: {"action_space": spaces.MultiDiscrete([3] * k)},
    "MultiBinary actions": lambda n, k: {"action_space": spaces.MultiBinary(k)},
    "Discrete observations": lambda n, k: {"observation_space": spaces.Discrete(n)},
    "MultiDiscrete observations": lambda n, k: {"observation_space": spaces.MultiDiscrete([4] * (n // 4))},
    "MultiBinary observations": lambda n, k: {"observation_space": spaces.MultiBinary(n)},
    "Dict observations": lambda n, k: {
        "observation_space": spaces.Dict(a=box(n), b=spaces.Discrete(k)),
        "policy": "MultiInputPolicy",
    },
    "one-step episodes": lambda n, k: {"length": 1},
    "a policy that goes through torch": lambda n, k: {"activation_fn": th.nn.GELU},
    "VecNormalize": lambda n, k: {"wrap": VecNormalize},
    "SubprocVecEnv": lambda n, k: {"vec_env_cls": partial(SubprocVecEnv, start_method="fork")},
    "EvalCallback and a progress bar": lambda n, k: {"callbacks": True},
    "torch's default threads": lambda n, k: {},
    "torch's default threads, beside a second run": lambda n, k: {"busy": True},
}


def build(
    algorithm, size, policy="MlpPolicy", wrap=lambda env: env, vec_env_cls=None, activation_fn=th.nn.Tanh, **options
):
    n_envs, n, k, net_arch = SIZES[size]
    env_options = {"observation_space": box(n), "action_space": spaces.Discrete(k), "length": 50}
    env_options = {name: options.pop(name, default) for name, default in env_options.items()}
    env = wrap(make_vec_env(partial(Cheap, **env_options), n_envs, vec_env_cls=vec_env_cls))
    policy_kwargs = {"net_arch": net_arch, "activation_fn": activation_fn}
    return algorithm(policy, env, n_steps=N_STEPS[size], policy_kwargs=policy_kwargs, seed=0, **options)


def keep_busy(size):
    build(A2C, size).learn(10**9)


def training(name, size):
    setup = SETUPS[name](*SIZES[size][1:3]) if name in SETUPS else {}
    if setup.pop("busy", False):
        multiprocessing.get_context("fork").Process(target=keep_busy, args=(size,), daemon=True).start()
    callbacks, contestants = setup.pop("callbacks", False), {}
    peer = TRPO if name == "update=natural" else A2C
    for algorithm, options in ((REINFORCE, OPTIONS.get(name, {})), (peer, {})):
        learn_options = {}
        if callbacks:
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115 - for the rest of this process
            learn_options = {
                "callback": EvalCallback(build(A2C, size).env, eval_freq=10_000, verbose=0),
                "progress_bar": True,
            }
        contestants[algorithm] = learning(
            build(algorithm, size, **setup, **options),
            2000 if size == "small" and algorithm is REINFORCE else 1,
            **learn_options,
        )
    found = rates(contestants, seconds=0.15)
    return found[REINFORCE], found[peer]


def training_with_its_threads(name, size):
    if "default threads" not in name:
        return training(name, size)
    # Once torch's threads have been set, only a new process has the default again.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(training, name, size).result()


def main():
    def row(name, results):
        cells = [name]
        for ours, peer in results:
            digits = 1 if ours > 2 * peer else 2
            cells += [f"{ours:,.0f}", f"{ours / peer:.{digits}f}x"]
        return cells

    rows = [
        row(name, run_all(training_with_its_threads, [(name, size) for size in SIZES])) for name in [*OPTIONS, *SETUPS]
    ]
    publish("width", ["setting", "small", "times SB3", "large", "times SB3"], rows)
