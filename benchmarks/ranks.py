"""Hopper on two cores against one, and from the parts of a plain update, an estimate for many ranks."""

import time
from functools import partial

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.common import publish, run_all
from sb3_reinforce import REINFORCE, distributed
from sb3_reinforce.collecting.collector import Collector

ENV, TOTAL, PPO_TOTAL = "Hopper-v5", 1_000_000, 40_000
N_STEPS, N_UPDATES = 4096, 16  # per rank, for the estimate
# Assumed for the estimate: a 10 Gbit/s network with 100 microseconds per hop.
BYTES_PER_SECOND, SECONDS_PER_HOP = 1.25e9, 100e-6


def ours(n_processes, batch):
    """Steps a second by the wall clock, from building the model until learn() has returned, and the final score."""
    start = time.perf_counter()
    model = REINFORCE("MlpPolicy", ENV, n_steps=batch and batch // n_processes, seed=1000).learn(
        TOTAL, n_processes=n_processes
    )
    return model.num_timesteps / (time.perf_counter() - start), np.mean([info["r"] for info in model.ep_info_buffer])


def ppo():
    """Its start-up is left out, since it runs for fewer steps."""
    model = PPO("MlpPolicy", make_vec_env(ENV, 2, vec_env_cls=partial(SubprocVecEnv, start_method="fork")), seed=1000)
    start = time.perf_counter()
    return model.learn(PPO_TOTAL).num_timesteps / (time.perf_counter() - start)


def parts_of_an_update(update):
    """On rank 0 of two: the seconds of each collection and of the rest of an update, and the exchanges of one."""
    model = REINFORCE("MlpPolicy", ENV, n_steps=N_STEPS, update=update, seed=1000)
    collect, exchange, collections, exchanges = Collector.collect, distributed.TorchRanks._exchange, [], []

    def timed_collect(*arguments):
        start, episodes = time.perf_counter(), collect(*arguments)
        collections.append((start, time.perf_counter()))
        return episodes

    def timed_exchange(ranks, collective, *arguments):
        start = time.perf_counter()
        exchange(ranks, collective, *arguments)
        summed = arguments[0].nbytes if collective.__name__ == "all_reduce" else None
        exchanges.append((len(collections), time.perf_counter() - start, summed))

    Collector.collect, distributed.TorchRanks._exchange = timed_collect, timed_exchange
    model.learn(2 * N_UPDATES * N_STEPS, n_processes=2)
    starts, ends = np.array(collections[1:]).T  # the first update does more
    later = [each for each in exchanges if 1 < each[0] < len(collections)]
    n_updates = len(starts) - 1
    rest = ((starts[1:] - ends[:-1]).sum() - sum(seconds for _, seconds, _ in later)) / n_updates
    n_gathers = sum(summed is None for *_, summed in later)
    summed_bytes = sum(summed or 0 for *_, summed in later)
    return ends - starts, rest, len(later) / n_updates, n_gathers / n_updates, summed_bytes / n_updates


def estimate(update):
    [(collection, rest, n_exchanges, n_gathers, summed_bytes)] = run_all(parts_of_an_update, [(update,)])
    mean = collection.mean()
    deviation = np.diff(collection).std() / 2**0.5  # between neighbouring batches, so that learning's trend is left out
    cells = []
    for count in (64, 512):
        slowest = mean + deviation * np.random.default_rng(0).standard_normal((10_000, count)).max(axis=1).mean()
        gathered_bytes = n_gathers * max(distributed.GATHER_BYTES, count * distributed.SMALLEST_SLOT)
        transfer = (2 * summed_bytes + gathered_bytes) / BYTES_PER_SECOND
        exchanging = [n_exchanges * 2 * hops * SECONDS_PER_HOP + transfer for hops in (np.log2(count), count - 1)]
        cells.append(", ".join(f"{(mean + rest) / (slowest + rest + seconds):.0%}" for seconds in exchanging))
    measured = f"{n_exchanges:.1f}", f"{1000 * mean:.0f} ± {1000 * deviation:.0f} ms", f"{1000 * rest:.0f} ms"
    return [f'"{update}"', *measured, *cells]


def main():
    [peer], rows = run_all(ppo, [()]), []
    for name, batch in (("the default, 2,000 steps", None), ("8,000 steps", 8000)):
        (one, its_score), (two, their_score) = run_all(ours, [(1, batch), (2, batch)])
        scores = f"{its_score:,.0f}, {their_score:,.0f}"
        rows.append([name, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}x", f"{two / peer:.1f}x", scores])
    publish("ranks", ["batch", "one process", "two", "speed-up", "times PPO", "final returns"], rows)
    header = ["update", "exchanges", "collection", "the rest", "64 ranks: tree, ring", "512 ranks: tree, ring"]
    publish("ranks-estimate", header, [estimate(update) for update in ("gradient", "adaptive")])
