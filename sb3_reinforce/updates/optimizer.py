"""The default rule: one step of the policy's torch optimizer."""

from dataclasses import dataclass

import torch as th
from stable_baselines3.common.utils import update_learning_rate

from sb3_reinforce.policies.vectors import unflatten
from sb3_reinforce.updates.base import UpdateInputs

# Adam ignores the scale of the reward as long as its epsilon is far below every real gradient.
ADAM_EPSILON = 1e-16


@dataclass
class OptimizerUpdate:
    def step(self, inputs: UpdateInputs) -> dict[str, float]:
        optimizer = inputs.actor.policy.optimizer
        update_learning_rate(optimizer, inputs.learning_rate)
        descend(optimizer, inputs.actor.parameters, inputs.gradient)
        return {"learning_rate": inputs.learning_rate}


def descend(optimizer: th.optim.Optimizer, parameters: list[th.nn.Parameter], gradient: th.Tensor) -> None:
    """One step of the optimizer for these parameters, and none for any others that it holds."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
    for parameter, part in zip(parameters, unflatten(gradient, parameters), strict=True):
        parameter.grad = part
    optimizer.step()


def tune_adam(optimizer: th.optim.Optimizer, given: dict) -> None:
    """Fill in the settings of Adam that are not among those ``given`` by the user."""
    if type(optimizer) is th.optim.Adam:
        for group in optimizer.param_groups:
            if "eps" not in given:
                group["eps"] = ADAM_EPSILON
            if not {"fused", "foreach", "differentiable"} & set(given):
                group["fused"] = True
