"""The update of Williams (1992), section 6."""

from dataclasses import dataclass

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution

from sb3_reinforce import argument_checks as check
from sb3_reinforce.policies.vectors import unflatten
from sb3_reinforce.updates.base import UpdateInputs, UpdateRule


@dataclass
class WilliamsUpdate(UpdateRule):
    """A plain gradient step. For a Gaussian's mu and sigma, the learning rate is multiplied by sigma^2.

    :param min_std: Sigma is kept at or above this.
    """

    min_std: float = 1e-3

    def __post_init__(self) -> None:
        check.positive("min_std", self.min_std)

    @th.no_grad()
    def step(self, inputs: UpdateInputs) -> dict[str, float]:
        policy, parameters = inputs.actor.policy, inputs.actor.parameters
        changes = dict(zip(parameters, unflatten(-inputs.learning_rate * inputs.gradient, parameters), strict=True))
        if isinstance(policy.action_dist, DiagGaussianDistribution):
            std = policy.log_std.exp()
            if policy.action_net.bias in changes:
                changes[policy.action_net.bias] *= std**2
            if policy.log_std in changes:
                # The gradient for sigma is that for log sigma over sigma, so one factor of sigma remains.
                policy.log_std.copy_((std + std * changes.pop(policy.log_std)).clamp(min=self.min_std).log())
        for parameter, change in changes.items():
            parameter.add_(change)
        return {"learning_rate": inputs.learning_rate}
