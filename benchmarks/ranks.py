"""Two ranks against one on Hopper, and from those timings an estimate for many ranks."""

import json
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import torch as th

from sb3_reinforce import REINFORCE

N_STEPS, N_UPDATES = 4096, 16  # per rank
# Assumed for the estimate: a 10 Gbit/s network with 100 microseconds per hop.
BYTES_PER_SECOND, SECONDS_PER_HOP = 1.25e9, 100e-6


def worker():
    """What each rank runs. Rank 0 prints its timings and the exchanges that it took part in."""
    th.set_num_threads(1)
    model = REINFORCE(
        "MlpPolicy", gym.make("Hopper-v5"), n_steps=N_STEPS, update="gradient", seed=1000, distributed=True
    ).learn(1)
    seconds, sizes = [], []
    collector_class, dist = type(model._collector), th.distributed
    collect, all_reduce, all_gather = collector_class.collect, dist.all_reduce, dist.distributed_c10d.all_gather

    def timed_collect(*arguments):
        start = time.perf_counter()
        episodes = collect(*arguments)
        seconds.append(time.perf_counter() - start)
        return episodes

    collector_class.collect = timed_collect
    dist.all_reduce = lambda tensor, **kw: sizes.append(("sum", tensor.nbytes)) or all_reduce(tensor, **kw)
    dist.distributed_c10d.all_gather = lambda out, tensor, **kw: (
        sizes.append(("gather", tensor.nbytes)) or all_gather(out, tensor, **kw)
    )
    start = time.perf_counter()
    model.learn(N_UPDATES * N_STEPS * dist.get_world_size())
    total = time.perf_counter() - start
    if model.rank == 0:
        print(
            json.dumps({"rate": model.num_timesteps / total, "total": total, "collection": seconds, "exchanges": sizes})
        )


def launch(*ranks_per_job):
    """The reports of jobs that run at the same time."""
    jobs = []
    for port, n_ranks in enumerate(ranks_per_job, 29500):
        torchrun = f"torch.distributed.run --nproc-per-node {n_ranks} --master-addr 127.0.0.1 --master-port {port}"
        command = [sys.executable, "-m", *torchrun.split(), "-m", "benchmarks.ranks"]
        jobs.append(subprocess.Popen(command, stdout=subprocess.PIPE))
    outputs = [job.communicate()[0] for job in jobs]
    assert not any(job.returncode for job in jobs)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def main():
    from benchmarks.common import publish

    turns = [(launch(1), launch(2), launch(1, 1)) for _ in range(3)]
    alone, together, apart = np.array([[sum(job["rate"] for job in jobs) for jobs in turn] for turn in turns]).T
    [one], [two], _ = turns[0]
    n_updates = len(two["collection"])
    n_exchanges, n_bytes = len(two["exchanges"]) / n_updates, sum(size for _, size in two["exchanges"]) / n_updates
    rows = [
        [
            name,
            f"{np.median(rates):,.0f}",
            f"{np.median(rates / alone):.2f}x",
            ", ".join(f"{x:.2f}" for x in rates / alone),
        ]
        for name, rates in (("one rank", alone), ("two ranks", together), ("two unconnected jobs", apart))
    ]
    publish("ranks", ["processes", "steps a second", "speed-up", "in each turn"], rows)
    publish(
        "exchanges",
        ["exchanges per update", "sent per rank and update"],
        [[f"{n_exchanges:.0f}", f"{n_bytes / 1000:.0f} kB"]],
    )

    collection = np.array(one["collection"])
    mean, rest = collection.mean(), (one["total"] - collection.sum()) / len(collection)
    deviation = np.diff(collection).std() / 2**0.5  # between neighbouring batches, so that learning's trend is left out
    rows = []
    for count in (8, 64, 512):
        slowest = mean + deviation * np.random.default_rng(0).standard_normal((10_000, count)).max(axis=1).mean()
        transfer = 2 * n_bytes / BYTES_PER_SECOND
        exchange = [n_exchanges * 2 * hops * SECONDS_PER_HOP + transfer for hops in (np.log2(count), count - 1)]
        cells = [f"{1000 * seconds:.0f} ms, {(mean + rest) / (slowest + rest + seconds):.0%}" for seconds in exchange]
        rows.append(
            [
                count,
                f"{1000 * mean:.0f} ± {1000 * deviation:.0f} ms",
                f"{1000 * slowest:.0f} ms",
                f"{1000 * rest:.0f} ms",
                *cells,
            ]
        )
    header = [
        "ranks",
        "collection (measured)",
        "slowest rank",
        "update (measured)",
        "tree: exchange, efficiency",
        "ring: exchange, efficiency",
    ]
    publish("ranks-estimate", header, rows)


if __name__ == "__main__":
    worker()
