"""The part of the returns that comes from a reward which every step gets."""

from typing import TypedDict

import numpy as np

from sb3_reinforce import returns
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes

FADING = 0.9


class Trend(TypedDict):
    """In episodes of one fixed length, a constant in the rewards adds a known function of time to the returns.

    If the constant is large, a model's smallest error on that function would drown all else. So models get the
    returns without it.
    """

    reward: float  # the first batch's mean
    length: int
    offset: float  # the trend is shifted to start at 0, so that a critic still predicts values of the right size


def first_trend(episodes: Episodes, ranks: Ranks) -> Trend | None:
    lengths = episodes.census.lengths.tolist()
    if len(lengths) > 1:
        return None
    trend = Trend(reward=float(ranks.mean_and_std(episodes.rewards)[0]), length=lengths.pop(), offset=0.0)
    return trend | {"offset": float(trend_values(trend, episodes)[0])}


def next_trend(trend: Trend, episodes: Episodes) -> Trend:
    """Once no episode has that length, the trend fades: slowly, since the model was fitted to returns without it."""
    if trend["length"] in episodes.census.lengths:
        return trend
    return trend | {"reward": FADING * trend["reward"], "offset": FADING * trend["offset"]}


def trend_values(trend: Trend, episodes: Episodes) -> np.ndarray:
    """Its value at each step."""
    length = trend["length"]
    of_ones = returns.targets(episodes.estimator, np.ones(length), np.array([length]), episodes.gamma)
    return (trend["reward"] * of_ones - trend["offset"]).take(episodes.times, mode="clip")
