"""The base of the baselines that learn from earlier batches."""

from abc import abstractmethod

import numpy as np
import torch as th

from sb3_reinforce.baselines.base import Baseline
from sb3_reinforce.baselines.in_batch import LeaveOneOutBaseline
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.loss import advantages


class FittedBaseline(Baseline):
    """A model of the returns, fitted to earlier batches.

    In the first batch there is no model yet, so each episode is compared with the others, as by leave-one-out.

    While all episodes so far have had the same returns, as when no goal has been reached yet, those returns are the
    prediction and the gradient is exactly zero. A model's small errors would otherwise be the whole gradient, and Adam
    or a natural step would scale them up to full-size steps that make the policy stop exploring.
    """

    saved_attributes: tuple[str, ...] = ("varied", "common_returns")
    varied = False  # whether any two episodes so far have had different returns
    common_returns: th.Tensor | None = None  # if not, the returns that they all had

    @abstractmethod
    def predict_model(self, episodes: Episodes) -> np.ndarray: ...

    @abstractmethod
    def fit_model(self, episodes: Episodes) -> None: ...

    def predict(self, episodes: Episodes) -> np.ndarray:
        if self.varied:
            return self.predict_model(episodes)
        if self.common_returns is not None:
            return self.common_returns.numpy().take(episodes.times, mode="clip")
        if self._common_returns(episodes) is not None:
            return episodes.returns.copy()  # also for a single episode, which has no other to be compared with
        others = LeaveOneOutBaseline()
        others.bind(self.actor, self.ranks)
        return others.predict(episodes)

    def fit(self, episodes: Episodes) -> None:
        self.fit_model(episodes)
        if not self.varied:
            self.common_returns = self._common_returns(episodes)
            self.varied = self.common_returns is None

    def _common_returns(self, episodes: Episodes) -> th.Tensor | None:
        """The returns that these episodes and all earlier ones share up to rounding, if they do.

        They are listed by step index, and the last also stands for all later steps.
        """
        common = self.common_returns
        if common is None:
            shortest = episodes.lengths.argmin()
            own = episodes.returns[episodes.first_steps[shortest] : episodes.last_steps[shortest] + 1]
            common = th.tensor(min(self.ranks.gather(own), key=len))
        differ = advantages(episodes.returns, common.numpy().take(episodes.times, mode="clip")).any()
        return None if any(self.ranks.gather(differ)) else common
