"""What the linear and value baselines share: features of time, and ridge regression."""

import torch as th

N_TIME_FEATURES = 3


def time_features(times: th.Tensor, horizon: int, gamma: float) -> th.Tensor:
    """(steps, 3), each 0 at the start of an episode and near 1 at the horizon.

    The last is the share of the discounted future that a time limit at the horizon cuts off.
    """
    elapsed = (times / horizon).clamp(max=1)
    cut_off = gamma ** (horizon * (1 - elapsed)) - gamma**horizon
    return th.stack([elapsed, elapsed**2, cut_off], dim=1)


def ridge(gram: th.Tensor, moments: th.Tensor, penalty: float) -> th.Tensor:
    """The w that minimises E[(w . x - y)^2] + penalty |w|^2, given E[x x] and E[x y]."""
    gram = gram.to(th.float64, copy=True)
    gram.diagonal().mul_(1 + 1e-12).add_(penalty)  # beside huge features, the penalty alone would be rounded away
    return th.linalg.solve(gram, moments.double())
