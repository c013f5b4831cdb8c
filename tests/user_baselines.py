"""Baselines as users write them. Saved fixtures refer to this module by name, so it stays where it is."""

import numpy as np

from sb3_reinforce import Baseline


class Median(Baseline):
    def __init__(self, start=0.0):
        self.value = start

    def predict(self, episodes):
        return np.full(episodes.n_steps, self.value)

    def fit(self, episodes):
        self.value = np.median(episodes.returns)


class KeepsEpisodes(Baseline):
    """Predicts from the last batch, which is thus pickled with it."""

    last = None

    def predict(self, episodes):
        if self.last is None:
            return np.zeros(episodes.n_steps)
        logged = np.mean([summary["r"] for summary, _ in self.last.statistics])
        return logged + self.last.returns.take(episodes.times, mode="clip")

    def fit(self, episodes):
        self.last = episodes
