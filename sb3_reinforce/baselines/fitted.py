"""What stands in for a model of the returns before there is anything to fit it to."""

from abc import abstractmethod

import numpy as np
import torch as th

from sb3_reinforce.baselines.base import Baseline
from sb3_reinforce.baselines.in_batch import LeaveOneOutBaseline
from sb3_reinforce.episodes import Episodes


class FittedBaseline(Baseline):
    """A model of the returns, fitted to earlier batches.

    In the first batch, the other episodes stand in for it. And while every episode so far has been paid alike, as
    when a search for a distant goal begins, their returns are the prediction. A model's small misfit would then be
    the whole gradient, which Adam or a natural step would enlarge into a random walk away from exploring.
    """

    learned: tuple[str, ...] = ("varied", "common_returns")
    varied = False
    common_returns: th.Tensor | None = None

    @abstractmethod
    def predict_model(self, episodes: Episodes) -> np.ndarray: ...

    @abstractmethod
    def fit_model(self, episodes: Episodes) -> None: ...

    def predict(self, episodes: Episodes) -> np.ndarray:
        if self.varied:
            return self.predict_model(episodes)
        if self.common_returns is not None:
            return self.common_returns.numpy().take(episodes.times, mode="clip")
        if self.ranks.total(episodes.n_episodes) == [1]:
            return np.zeros(episodes.n_steps)
        if self._common_returns(episodes) is not None:
            return episodes.returns.copy()  # the mean of the others, without its rounding
        others = LeaveOneOutBaseline()
        others.bind(self.actor, self.ranks)
        return others.predict(episodes)

    def fit(self, episodes: Episodes) -> None:
        self.fit_model(episodes)
        if not self.varied:
            self.common_returns = self._common_returns(episodes)
            self.varied = self.common_returns is None

    def _common_returns(self, episodes: Episodes) -> th.Tensor | None:
        """The returns that these episodes and all earlier ones share, if they do."""
        own = th.tensor(episodes.returns[: episodes.lengths[0]])
        alike = np.ptp(episodes.lengths) == 0 and (episodes.returns.reshape(-1, len(own)) == own.numpy()).all()
        known = own if self.common_returns is None else self.common_returns
        return known if all(same and other.equal(known) for same, other in self.ranks.gather((alike, own))) else None
