"""Every option, space and policy, on a small and a large input, against its SB3 counterpart."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from benchmarks.common import publish, run_all
from benchmarks.envs import Cheap, CheapMasked, Uneven, box
from benchmarks.timing import learning, rates
from sb3_reinforce import REINFORCE

# The number of envs, the width of observations and actions, and the hidden layers.
SIZES = {"small": (1, 8, 4, [64, 64]), "large": (16, 256, 32, [256, 256])}
N_STEPS = {"small": 500, "large": 200}


def rows(size):
    """For each row, its cases. What is under "ours" and "theirs" goes to one side alone."""
    _, n, k, (width, _) = SIZES[size]

    def ours(name, *values):
        return [{"ours": {name: value}} for value in values]

    lstm = {"env_class": CheapMasked, "policy_kwargs": {"lstm_hidden_size": width}, "peer": RecurrentPPO}
    lstm["theirs"] = {"policy": "MlpLstmPolicy", "n_epochs": 1, "batch_size": N_STEPS[size]}
    candidates = {"observation_space": spaces.Dict(candidates=box(k, 2)), "policy": "MultiInputPolicy"}
    return {
        "no options": [{}],
        "update gradient or williams": ours("update", "gradient", "williams"),
        "update natural, against TRPO": [{"ours": {"update": "natural"}, "peer": TRPO}],
        "baseline value or optimal": ours("baseline", "value", "optimal"),
        "other baselines and estimators": [
            *ours("baseline", None, "mean", "time", "leave_one_out", "greedy", "remaining_reward"),
            *ours("estimator", "discounted", "trajectory"),
        ],
        "objectives": ours("objective", "best_of", "top", "worst"),
        "reward_fn": ours("reward_fn", lambda episodes: [episode.actions.mean() for episode in episodes]),
        "reference_policy": [{"reference": True}],
        "Box actions, with or without gSDE": [{"action_space": box(k), "use_sde": sde} for sde in (False, True)],
        "other actions": [{"action_space": space} for space in (spaces.MultiDiscrete([3] * k), spaces.MultiBinary(k))],
        "other observations": [
            {"observation_space": spaces.Discrete(n)},
            {"observation_space": spaces.MultiDiscrete([4] * (n // 4))},
            {"observation_space": spaces.MultiBinary(n)},
            {"observation_space": spaces.Dict(a=box(n), b=spaces.Discrete(k)), "policy": "MultiInputPolicy"},
        ],
        "episodes of one step, or of uneven lengths": [{"length": 1}, {"env_class": Uneven}],
        "GELU layers": [{"policy_kwargs": {"activation_fn": th.nn.GELU}}],
        "masked LSTM, against one epoch of RecurrentPPO": [{**lstm, "policy": "MaskableMlpLstmPolicy"}],
        "the same with Adam": [{**lstm, "policy": "MaskableMlpLstmPolicy", "ours": {"update": "gradient"}}],
        "pointer, against A2C's MLP": [{**candidates, "ours": {"policy": "PointerPolicy", "policy_kwargs": {}}}],
        "run_episodes, against evaluate_policy": [{"playing": True}],
        "VecNormalize": [{"wrap": VecNormalize}],
        "SubprocVecEnv": [{"vec_env_cls": partial(SubprocVecEnv, start_method="fork")}],
        "EvalCallback and a progress bar": [{"callbacks": True}],
        "default threads, alone or beside a second run": [{}, {"busy": True}],
    }


def build(algorithm, size, policy="MlpPolicy", wrap=lambda env: env, vec_env_cls=None, env_class=Cheap, **options):
    n_envs, n, k, net_arch = SIZES[size]
    env_options = {"observation_space": box(n), "action_space": spaces.Discrete(k), "length": 50}
    env_options = {name: options.pop(name, default) for name, default in env_options.items()}
    env = wrap(make_vec_env(partial(env_class, **env_options), n_envs, vec_env_cls=vec_env_cls))
    if policy != "PointerPolicy":
        options["policy_kwargs"] = {"net_arch": net_arch, **options.get("policy_kwargs", {})}
    return algorithm(policy, env, n_steps=N_STEPS[size], seed=0, **options)


def keep_busy(size):
    build(A2C, size).learn(10**9)


def measure(row, number, size):
    """Our rate and the peer's."""
    case = rows(size)[row][number]
    if case.pop("busy", False):
        multiprocessing.get_context("fork").Process(target=keep_busy, args=(size,), daemon=True).start()
    callbacks, playing, reference = (case.pop(name, False) for name in ("callbacks", "playing", "reference"))
    sides = (REINFORCE, case.pop("ours", {})), (case.pop("peer", A2C), case.pop("theirs", {}))
    ours, peer = (build(algorithm, size, **case | options) for algorithm, options in sides)
    if reference:
        ours.reference_policy, ours.kl_coef = ours, 0.1

    def learn_options():
        if not callbacks:
            return {}
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 - for the rest of this process
        return {"callback": EvalCallback(build(A2C, size).env, eval_freq=10_000, verbose=0), "progress_bar": True}

    works = learning(ours, 2000 if size == "small" else 1, **learn_options()), learning(peer, **learn_options())
    if playing:
        works = (
            lambda: ours.run_episodes(32).n_steps,
            lambda: np.sum(evaluate_policy(peer, peer.env, 32, deterministic=False, return_episode_rewards=True)[1]),
        )
    return tuple(rates(dict(enumerate(works)), seconds=0.15).values())


def measure_with_its_threads(row, number, size):
    if "default threads" not in row:
        return measure(row, number, size)
    # Once torch's threads have been set, only a new process has the default again.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, row, number, size).result()


def main():
    table = []
    for row, cases in rows("small").items():
        table.append([row])
        for size in SIZES:
            found = run_all(measure_with_its_threads, [(row, number, size) for number in range(len(cases))])
            ours, peer = min(found, key=lambda pair: pair[0] / pair[1])
            table[-1] += [f"{ours:,.0f}", f"{ours / peer:.1f}x"]
    publish("width", ["setting", "small", "times SB3", "large", "times SB3"], table)
