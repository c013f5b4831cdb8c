"""The base of the baselines that learn from earlier batches."""

from abc import abstractmethod
from copy import copy

import numpy as np
import torch as th

from sb3_reinforce.baselines.base import Baseline
from sb3_reinforce.baselines.in_batch import LeaveOneOutBaseline
from sb3_reinforce.baselines.trend import Trend, first_trend, next_trend, trend_values
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.loss import advantages

MIN_ALIKE = 4  # episodes in a row


class FittedBaseline(Baseline):
    """A model of the returns, fitted to earlier batches.

    In the first batch there is no model yet, so each episode is compared with the others, as by leave-one-out.

    While the latest episodes have all had the same returns, as when no goal is reached or the task is solved, those
    returns are the prediction and the gradient is exactly zero. A model's small errors would otherwise be the whole
    gradient, and Adam or a natural step would scale them up to full-size steps that undo the policy.
    """

    saved_attributes: tuple[str, ...] = ("varied", "common_returns", "n_alike", "trend")
    removes_trend = True
    varied = False  # whether any two episodes so far have had different returns
    common_returns: th.Tensor | None = None  # those of all episodes of the latest batches, if they were alike
    n_alike = 0  # the number of those episodes
    trend: Trend | None = None

    @abstractmethod
    def predict_model(self, episodes: Episodes) -> np.ndarray: ...

    @abstractmethod
    def fit_model(self, episodes: Episodes) -> None: ...

    def predict(self, episodes: Episodes) -> np.ndarray:
        if self.varied and self.n_alike < MIN_ALIKE:
            return self.predict_model(episodes) + (trend_values(self.trend, episodes) if self.trend else 0)
        if self.common_returns is not None:
            return self.common_returns.numpy().take(episodes.times, mode="clip")
        if self._common_returns(episodes, None) is not None:
            return episodes.returns.copy()  # also for a single episode, which has no other to be compared with
        others = LeaveOneOutBaseline()
        others.bind(self.actor, self.ranks)
        return others.predict(episodes)

    def fit(self, episodes: Episodes) -> None:
        self.fit_model(self._without_trend(episodes))
        self.common_returns = self._common_returns(episodes, self.common_returns)
        self.varied |= self.common_returns is None
        self.n_alike = 0 if self.common_returns is None else self.n_alike + episodes.census.n_episodes

    def _without_trend(self, episodes: Episodes) -> Episodes:
        if not self.removes_trend or episodes.final_values is not None:  # bootstrapped returns have none
            self.trend = None
        elif self.trend:
            self.trend = next_trend(self.trend, episodes)
        elif not self.varied and self.common_returns is None:  # the first batch
            self.trend = first_trend(episodes, self.ranks)
        if not self.trend:
            return episodes
        remainder = copy(episodes)
        remainder.returns = episodes.returns - trend_values(self.trend, episodes)
        return remainder

    def _common_returns(self, episodes: Episodes, common: th.Tensor | None) -> th.Tensor | None:
        """The returns that these episodes share up to rounding, with each other and with ``common``, if they do.

        They are listed by step index, and the last also stands for all later steps.
        """
        if common is None:
            shortest = episodes.lengths.argmin()
            own = episodes.returns[episodes.first_steps[shortest] : episodes.last_steps[shortest] + 1]
        else:
            own = common.numpy()
        each_rank = self.ranks.gather(own if _agree(episodes.returns, episodes.times, own) else own[:0])
        if not all(map(len, each_rank)):
            return None
        shared = min(each_rank, key=len)
        return th.tensor(shared) if all(_agree(each, np.arange(len(each)), shared) for each in each_rank) else None


def _agree(returns: np.ndarray, times: np.ndarray, common: np.ndarray) -> bool:
    return not advantages(returns, common.take(times, mode="clip")).any()
