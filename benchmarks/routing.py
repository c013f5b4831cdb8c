"""The pointer policy on random tours, beside rl4co's POMO, after the same CPU time on one core."""

import time
from importlib.util import find_spec

import numpy as np
import torch as th

from benchmarks.common import publish, run_all
from benchmarks.tours import Tours, cities, lengths, optimal_length
from sb3_reinforce import REINFORCE

SECONDS = 180
SEEDS = {20: range(1000, 1003), 50: range(1000, 1002)}
N_INSTANCES = {20: 500, 50: 100}
FIRST_TEST_SEED = 2**40  # beyond those of training and of tuning


def instances(n_cities):
    return np.array([cities(n_cities, FIRST_TEST_SEED + number) for number in range(N_INSTANCES[n_cities])])


def optima(n_cities):
    return np.array([optimal_length(points) for points in instances(n_cities)])


def countdown():
    """A function that gives the share of the time that is left."""
    start = time.process_time()
    return lambda: max(0, 1 - (time.process_time() - start) / SECONDS)


def greedy_tours(model, points):
    state, unvisited, tours = None, np.ones(points.shape[:2], bool), []
    while unvisited.any():
        picks, state = model.predict({"candidates": points}, state, deterministic=True, action_masks=unvisited)
        unvisited[np.arange(len(points)), picks] = False
        tours.append(picks)
    return np.transpose(tours)


def ours(n_cities, seed):
    left = countdown()
    options = {"n_episodes": 256, "gamma": 1, "baseline": "leave_one_out", "baseline_kwargs": {"group_size": 16}}
    model = REINFORCE("PointerPolicy", Tours(256, n_cities), lambda _: 0.004 * left(), seed=seed, **options)
    while left():
        model.learn(1, reset_num_timesteps=False)
    return greedy_tours(model, instances(n_cities)), model.num_timesteps // n_cities


def pomo(n_cities, seed, small):
    from rl4co.envs import TSPEnv
    from rl4co.models import POMO
    from rl4co.utils.ops import unbatchify
    from tensordict import TensorDict

    left, n_tours = countdown(), 0
    env = TSPEnv(generator_params={"num_loc": n_cities}, check_solution=False, seed=seed)
    shape = {"embed_dim": 64, "num_encoder_layers": 2, "feedforward_hidden": 256} if small else {}
    model = POMO(env, policy_kwargs=shape)
    optimizer = th.optim.Adam(model.parameters(), 1e-4)
    while share := left():
        if small:
            optimizer.param_groups[0]["lr"] = 1e-3 * share
        start = env.reset(batch_size=[32])
        out = model.policy(start, env, phase="train", num_starts=n_cities)
        rewards, log_probs = (unbatchify(out[name], n_cities) for name in ("reward", "log_likelihood"))
        optimizer.zero_grad()
        model.calculate_loss(start, start, out, rewards, log_probs)["loss"].backward()
        th.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # as rl4co's trainer does
        optimizer.step()
        n_tours += rewards.numel()
    points = th.tensor(instances(n_cities))
    with th.no_grad():
        start = env.reset(TensorDict({"locs": points}, [len(points)]))
        return model.policy.eval()(start, env, phase="test", decode_type="greedy")["actions"].numpy(), n_tours


def main():
    rows = []
    for n_cities, seeds in SEEDS.items():
        methods = {"PointerPolicy": [ours]}
        if find_spec("rl4co"):
            methods["POMO, width 64, 2 layers, rate falling from 0.001"] = [pomo, True]
            if n_cities == 20:
                methods["POMO, default network and rate"] = [pomo, False]
        [best] = run_all(optima, [(n_cities,)])
        for name, (train, *settings) in methods.items():
            tours, counts = zip(*run_all(train, [(n_cities, seed, *settings) for seed in seeds]), strict=True)
            assert all((np.sort(each) == np.arange(n_cities)).all() for each in tours)
            gaps = [(lengths(instances(n_cities), each) / best - 1).mean() for each in tours]
            each_seed = ", ".join(f"{gap:.2%}" for gap in gaps)
            rows.append([n_cities, name, f"{np.mean(gaps):.2%}", each_seed, f"{np.mean(counts):,.0f}"])
    publish("routing", ["cities", "method", "gap", "each seed", "tours trained on"], rows)
