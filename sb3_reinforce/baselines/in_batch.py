"""Baselines that come from the batch itself and learn nothing.

Returns are compared at the same step index. For an episode that has already ended, its last return is used. So with
a reward that comes only at the end, or with the ``"trajectory"`` estimator, whole returns are compared.
"""

import numpy as np
import torch as th

from sb3_reinforce import argument_checks as check
from sb3_reinforce import returns
from sb3_reinforce.baselines.base import Baseline
from sb3_reinforce.episodes import Episodes


class LeaveOneOutBaseline(Baseline):
    """The mean return of the other episodes at the same step index.

    :param group_size: Run this many episodes from each start state, and compare only those (RLOO).
    """

    compares_episodes = True

    def __init__(self, group_size: int | None = None) -> None:
        if group_size is not None:
            check.count("group_size", group_size, least=2)
        self.group_size = group_size

    def predict(self, episodes: Episodes) -> np.ndarray:
        if self.group_size is None:
            totals, bins = _totals_by_time(episodes, np.zeros(episodes.n_episodes, int), episodes.census.lengths[-1:])
            totals, size = self.ranks.sum(th.from_numpy(totals)).numpy(), episodes.census.n_episodes
        else:
            assert episodes.groups is not None
            longest_per_group = np.zeros(episodes.groups.max() + 1, int)
            np.maximum.at(longest_per_group, episodes.groups, episodes.lengths)
            (totals, bins), size = _totals_by_time(episodes, episodes.groups, longest_per_group), self.group_size
        return (totals[bins] - episodes.returns) / (size - 1)


def _totals_by_time(
    episodes: Episodes, groups: np.ndarray, longest_per_group: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sum of the returns in a bin per group and step index, and each step's bin."""
    bins = episodes.per_step(returns.first_steps(longest_per_group)[groups]) + episodes.times
    size, last = longest_per_group.sum(), episodes.last_steps
    running = np.bincount(bins, episodes.returns, size)
    ending = np.bincount(bins[last], episodes.returns[last], size)
    # A cumulative sum within each group, computed as the rewards to go of the reversed bins.
    ended_earlier = returns.rewards_to_go(ending[::-1], longest_per_group[::-1], gamma=1.0)[::-1] - ending
    return running + ended_earlier, bins


class GreedyBaseline(Baseline):
    """The return of the deterministic policy from the same start, at the same step index (self-critical training).

    :param group_size: The number of sampled episodes that share one start and one reference episode.
    """

    compares_episodes = True
    greedy_reference = True

    def __init__(self, group_size: int = 1) -> None:
        check.count("group_size", group_size)
        self.group_size = group_size

    def predict(self, episodes: Episodes) -> np.ndarray:
        references = episodes.references
        assert references is not None and episodes.groups is not None
        group = episodes.per_step(episodes.groups)
        same_time, last = references.first_steps[group] + episodes.times, references.last_steps[group]
        rows = np.minimum(same_time, last)
        return references.returns[rows]


class RemainingRewardBaseline(Baseline):
    """The mean of the episode's remaining rewards. Biased: the step's own action changes it."""

    def predict(self, episodes: Episodes) -> np.ndarray:
        return returns.rewards_to_go(episodes.rewards, episodes.lengths, gamma=1.0) / returns.steps_left(
            episodes.lengths
        )
