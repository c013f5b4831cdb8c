"""Objectives other than the mean return. Each ranks n episodes, and gives each a weight u and a baseline b.

The mean of u (R - b) grad log p(episode) over the n episodes is then an unbiased gradient of what the function names.
Returns R have the shape (groups, n), and each row is ranked on its own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import ceil

import numpy as np

from sb3_reinforce import argument_checks as check
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.loss import RELATIVE_TOLERANCE

type Weighing = tuple[np.ndarray, np.ndarray]  # u, and u (R - b)


def best_of(returns: np.ndarray, k: int) -> Weighing:
    """The expected best of k episodes, for returns in ascending order.

    An episode is credited with the margin by which it beats k - 1 of the others, averaged over all choices of them.
    """
    n = returns.shape[-1]
    lower = np.arange(n - 1, 0, -1)  # the number of lower returns, from the best episode downwards
    # For the i-th lowest, C(i - 1, k - 1) / C(n - 1, k - 1) is the chance that it beats k - 1 others.
    chances = np.cumprod([1.0, *np.maximum(lower - k + 1, 0) / lower])[::-1]
    # A margin is a sum of gaps between neighbours, and a gap counts when all the k - 1 lie below it.
    gaps = np.diff(returns, prepend=returns[..., :1])
    return np.broadcast_to(k * chances, returns.shape), k * np.cumsum(chances * gaps, axis=-1)


def top(returns: np.ndarray, fraction: float) -> Weighing:
    """The expected mean of the best m = fraction * n episodes, for returns in ascending order.

    Their baseline is the best return outside them, which would take the place of any one of them.
    """
    n = returns.shape[-1]
    m = min(max(round(fraction * n), 1), n - 1)
    weights = np.broadcast_to(np.where(np.arange(n) < n - m, 0, n / m), returns.shape)
    return weights, weights * (returns - returns[..., n - m - 1, None])


def worst(returns: np.ndarray, fraction: float) -> Weighing:
    """The expected mean of the worst m = fraction * n episodes, for returns in ascending order."""
    weights, advantages = top(-returns[..., ::-1], fraction)
    return weights[..., ::-1], -advantages[..., ::-1]


class Ranking(ABC):
    """One of the functions above, with its arguments."""

    @property
    @abstractmethod
    def fewest_episodes(self) -> int:
        """That can be ranked together."""

    @property
    def usual_episodes(self) -> int:
        """A batch whose number of episodes is left open has at least this many."""
        return 8 * self.fewest_episodes

    @abstractmethod
    def of_sorted(self, returns: np.ndarray) -> Weighing: ...

    def __call__(self, returns: np.ndarray) -> Weighing:
        """For returns in any order."""
        order = returns.argsort(kind="stable")
        weights, advantages = self.of_sorted(np.take_along_axis(returns, order, -1))
        if np.abs(advantages).max() <= RELATIVE_TOLERANCE * np.abs(returns).max() * weights.max():
            advantages = np.zeros_like(advantages)  # a step would scale these rounding errors up to full size
        places = order.argsort()
        return np.take_along_axis(weights, places, -1), np.take_along_axis(advantages, places, -1)

    def weigh(self, episodes: Episodes, group_size: int | None, ranks: Ranks) -> Weighing:
        """One entry per step. Episodes are ranked within their group, or else among those of all processes."""
        own = np.add.reduceat(episodes.rewards * episodes.gamma**episodes.times, episodes.first_steps)
        if group_size:
            weights, advantages = (part.ravel() for part in self(own.reshape(-1, group_size)))
        else:
            first, of_all = episodes.census.first_episode, np.concatenate(ranks.gather(own))
            weights, advantages = (part[first : first + len(own)] for part in self(of_all))
        return episodes.per_step(weights), episodes.per_step(advantages)


@dataclass
class BestOf(Ranking):
    k: int = 4

    def __post_init__(self) -> None:
        check.count("k", self.k, least=2)

    @property
    def fewest_episodes(self) -> int:
        return self.k

    def of_sorted(self, returns: np.ndarray) -> Weighing:
        return best_of(returns, self.k)


@dataclass
class Top(Ranking):
    fraction: float = 0.1

    def __post_init__(self) -> None:
        holds = check.is_number(self.fraction) and 0 < self.fraction < 1
        check.that(holds, "fraction", "a number above 0 and below 1", self.fraction)

    @property
    def fewest_episodes(self) -> int:
        return ceil(round(1 / self.fraction, 6))

    def of_sorted(self, returns: np.ndarray) -> Weighing:
        return top(returns, self.fraction)


class Worst(Top):
    def of_sorted(self, returns: np.ndarray) -> Weighing:
        return worst(returns, self.fraction)


OBJECTIVES: dict[str, type[Ranking] | None] = {"mean": None, "best_of": BestOf, "top": Top, "worst": Worst}
