"""Running averages of the returns of earlier batches."""

import numpy as np
import torch as th

from sb3_reinforce import argument_checks as check
from sb3_reinforce.baselines.fitted import FittedBaseline
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.loss import Loss, episode_gradients


class MeanBaseline(FittedBaseline):
    """The running mean of the returns.

    :param decay: The weight that earlier batches keep when a new one arrives.
    """

    saved_attributes = (*FittedBaseline.saved_attributes, "total", "weight")
    removes_trend = False  # it is one constant

    def __init__(self, decay: float = 0.8) -> None:
        check.fraction("decay", decay)
        self.decay = decay
        self.total = self.weight = 0.0

    def predict_model(self, episodes: Episodes) -> np.ndarray:
        return np.full(episodes.n_steps, self.total / self.weight if self.weight else 0.0)

    def fit_model(self, episodes: Episodes) -> None:
        total, weight = self.ranks.total(*self.weighted_sums(episodes))
        self.total = self.decay * self.total + total
        self.weight = self.decay * self.weight + weight

    def weighted_sums(self, episodes: Episodes) -> tuple[float, float]:
        return (episodes.returns * episodes.step_weights).sum(), episodes.step_weights.sum()


class OptimalBaseline(MeanBaseline):
    """The constant that minimises the variance of an episode's gradient g - b s: E[g . s] / E[s . s].

    s is the episode's score, the sum of grad log pi over its steps, and g is that sum weighted by the returns. With
    the ``"trajectory"`` estimator g = R s, which makes this the mean return weighted by |s|^2.
    """

    def before_step(self, episodes: Episodes) -> None:
        self._sums = self._score_products(episodes)

    def weighted_sums(self, episodes: Episodes) -> tuple[float, float]:
        return vars(self).pop("_sums", None) or self._score_products(episodes)

    def _score_products(self, episodes: Episodes) -> tuple[float, float]:
        total = weight = 0.0
        losses = Loss(episodes, np.ones(episodes.n_steps)), Loss(episodes, episodes.returns)
        for score, gradient in episode_gradients(self.actor, *losses):
            total += float(gradient @ score)
            weight += float(score @ score)
        return total, weight


class TimeBaseline(FittedBaseline):
    """The running mean of the returns at each step index.

    :param decay: The weight that earlier batches keep when a new one arrives.
    """

    saved_attributes = (*FittedBaseline.saved_attributes, "sums")

    def __init__(self, decay: float = 0.8) -> None:
        check.fraction("decay", decay)
        self.decay = decay
        self.sums = th.zeros(2, 1, dtype=th.float64)  # of returns and of visits, by step index

    def predict_model(self, episodes: Episodes) -> np.ndarray:
        totals, visits = self.sums.numpy()
        means = totals / np.maximum(visits, np.finfo(float).tiny)
        return means.take(episodes.times, mode="clip")

    def fit_model(self, episodes: Episodes) -> None:
        known = self.sums.shape[1]
        size = max(known, episodes.census.lengths[-1])
        new = [np.bincount(episodes.times, weights, size) for weights in (episodes.returns, None)]
        sums = self.ranks.sum(th.from_numpy(np.array(new)))
        sums[:, :known] += self.decay * self.sums
        self.sums = sums
