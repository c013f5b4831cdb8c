"""The part of the returns that comes from a reward which every step gets."""

from typing import NamedTuple

import numpy as np

from sb3_reinforce import returns
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes


class Trend(NamedTuple):
    """In episodes of one fixed length, a constant in the rewards adds a known function of time to the returns.

    If the constant is large, a model's smallest error on that function would drown all else. So models get the
    returns without it.
    """

    reward: float  # the first batch's mean
    length: int
    offset: float  # the trend is shifted to start at 0, so that a critic still predicts values of the right size

    @classmethod
    def of(cls, episodes: Episodes, ranks: Ranks) -> "Trend | None":
        if sum(ranks.gather(episodes.n_episodes)) == 1:
            return None  # one episode is no sign of a fixed length
        trend = cls(float(ranks.mean_and_std(episodes.rewards)[0]), ranks.gather(int(episodes.lengths[0]))[0], 0.0)
        return trend._replace(offset=float(trend.at(episodes)[0]))

    def holds_for(self, episodes: Episodes, ranks: Ranks) -> bool:
        return all(ranks.gather(episodes.final_values is None and bool((episodes.lengths == self.length).all())))

    def at(self, episodes: Episodes) -> np.ndarray:
        """Its value at each step."""
        ones, length = np.ones(self.length), np.array([self.length])
        by_time = self.reward * returns.targets(episodes.estimator, ones, length, episodes.gamma) - self.offset
        return by_time.take(episodes.times, mode="clip")
