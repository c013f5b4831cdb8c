"""What the estimator needs from an SB3 action distribution."""

from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution, StateDependentNoiseDistribution

Factors = list[th.distributions.Distribution]


def factors(distribution: Distribution) -> Factors:
    """The independent torch distributions inside. Unlike SB3's wrapper, the next evaluation leaves them alone."""
    inner: Any = getattr(distribution, "distributions", None) or distribution.distribution
    return list(inner) if isinstance(inner, list) else [inner]


def log_prob(distribution: Distribution, actions: th.Tensor) -> th.Tensor:
    if type(distribution) is StateDependentNoiseDistribution:
        # These actions are recorded before squashing, which saturates and cannot be undone exactly.
        return _per_row(distribution.distribution.log_prob(actions))
    return distribution.log_prob(actions)


def entropy(distribution: Distribution) -> th.Tensor:
    """The entropy of each row; before squashing where the squashed one has no closed form."""
    exact = distribution.entropy()
    if exact is not None:
        return exact
    return th.stack([_per_row(factor.entropy()) for factor in factors(distribution)]).sum(0)


def kl_divergence(old: Factors, new: Factors) -> th.Tensor:
    """KL(old || new) of each row."""
    return th.stack([_per_row(th.distributions.kl_divergence(p, q)) for p, q in zip(old, new, strict=True)]).sum(0)


def _per_row(values: th.Tensor) -> th.Tensor:
    return values.reshape(len(values), -1).sum(1)
