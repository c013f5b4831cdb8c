"""A layer that standardises features by the statistics of one batch."""

import numpy as np
import torch as th
from torch import nn

from sb3_reinforce.distributed import Ranks

RESOLUTION = 1e-5  # float32 cannot resolve a spread that is a smaller share of the mean


class Standardizer(nn.Module):
    """It changes nothing until it is fitted. Its statistics are frozen parameters, and so travel with the weights."""

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(th.zeros(n_features), requires_grad=False)
        self.gain = nn.Parameter(th.ones(n_features), requires_grad=False)

    def forward(self, features: th.Tensor) -> th.Tensor:
        features = features.to(th.promote_types(features.dtype, th.float32))  # float64 is kept until it is centred
        return ((features - self.centre) * self.gain).float()

    @th.no_grad()
    def fit(self, array: np.ndarray, ranks: Ranks) -> None:
        """The features are along the last axis. One that has not varied is measured against its own size."""
        for feature in range(array.shape[-1]):
            mean, std = ranks.mean_and_std(array[..., feature].astype(float).ravel())
            self.centre[feature], self.gain[feature] = (
                mean,
                1 / (std if std > RESOLUTION * abs(mean) else abs(mean) or 1),
            )
