"""Rates of several contestants, taken in turns so that a change in the machine's speed hits all of them."""

import time

import numpy as np

from sb3_reinforce import REINFORCE


def rates(contestants, seconds=0.6, turns=3):
    """Each contestant is a function that does some work and returns how much. The median rate, after a warm-up."""
    found = {name: [] for name in contestants}
    for work in contestants.values():
        work()
    for _ in range(turns):
        for name, work in contestants.items():
            start, amount = time.perf_counter(), 0
            while time.perf_counter() - start < seconds:
                amount += work()
            found[name].append(amount / (time.perf_counter() - start))
    return {name: float(np.median(values)) for name, values in found.items()}


def learning(model, n_steps=1, **options):
    """Work for ``rates``: one call of learn(), which counts the steps that were learned from."""
    train, learned = model.train, []

    def counting_train():
        buffer = model.rollout_buffer
        learned.append(buffer.size() if isinstance(model, REINFORCE) else model.n_steps * model.n_envs)
        train()

    def work():
        learned.clear()
        model.learn(n_steps, reset_num_timesteps=False, **options)
        return sum(learned)

    model.train = counting_train
    return work
