"""What the estimator needs from an SB3 action distribution."""

from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution, StateDependentNoiseDistribution

type Factors = list[th.distributions.Distribution]


class HiddenDistribution:
    """Stands for the distribution of a policy that shows it only through ``forward`` and ``evaluate_actions``."""

    def __init__(self, policy: Any, observations: Any, masks: dict[str, Any]) -> None:
        self.policy, self.observations, self.masks = policy, observations, masks

    def sample(self, deterministic: bool = False) -> th.Tensor:
        actions = self.policy(self.observations, deterministic=deterministic, **self.masks)[0]
        return actions.flatten(1) if actions.ndim > 2 else actions

    def mode(self) -> th.Tensor:
        return self.sample(deterministic=True)

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        _, log_probs, entropies = self.policy.evaluate_actions(self.observations, actions, **self.masks)
        self.entropies = -log_probs if entropies is None else entropies
        return log_probs

    def entropy(self) -> th.Tensor:
        """Known once ``log_prob`` has been called."""
        return self.entropies


def factors(distribution: Distribution) -> Factors:
    """The independent torch distributions inside. SB3 reuses its own object at the next evaluation, but not these."""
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


def release_graph(distribution: Distribution) -> None:
    """SB3's object keeps its last results, and ``deepcopy`` refuses a policy while they hold an autograd graph."""
    attributes = vars(distribution)
    for name, value in attributes.items():
        if name in ("distribution", "distributions", "weights_dist"):  # each is rebuilt before its next use
            attributes[name] = None
        elif isinstance(value, th.Tensor) and not value.is_leaf:
            attributes[name] = value.detach()


def _per_row(values: th.Tensor) -> th.Tensor:
    return values.reshape(len(values), -1).sum(1)
