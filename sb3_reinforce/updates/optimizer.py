"""One step of the policy's torch optimizer."""

import inspect
import warnings
from dataclasses import dataclass

import numpy as np
import torch as th
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import update_learning_rate

from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.policies.running_statistics import has_batch_norm
from sb3_reinforce.policies.units import Units
from sb3_reinforce.policies.vectors import assign, flatten, unflatten
from sb3_reinforce.updates.base import UpdateInputs, UpdateRule

# Adam ignores the scale of the reward as long as its epsilon is far below every real gradient.
ADAM_EPSILON = 1e-16
SMALLEST_RETURN = 1e-12  # below this, the gradient's entries come near that epsilon
# The default eps objects of torch and SB3, to be compared by identity. SB3's is a literal in its constructors.
LIBRARY_DEFAULTS = (
    inspect.signature(th.optim.Adam).parameters["eps"].default,
    *ActorCriticPolicy.__init__.__code__.co_consts,
    *MaskableActorCriticPolicy.__init__.__code__.co_consts,
)


@dataclass
class OptimizerUpdate(UpdateRule):
    def step(self, inputs: UpdateInputs) -> dict[str, float]:
        if 0 < np.abs(inputs.loss.episodes.returns).max() < SMALLEST_RETURN:
            warnings.warn(
                f"All returns of a batch are below {SMALLEST_RETURN} in size, so small that the optimizer may "
                "stall. If that is the scale of the rewards, multiply them by a constant.",
                stacklevel=1,
            )
        optimizer = inputs.actor.policy.optimizer
        update_learning_rate(optimizer, inputs.learning_rate)
        descend(optimizer, inputs.actor.parameters, inputs.gradient, inputs.actor.units)
        return {"learning_rate": inputs.learning_rate}


def descend(
    optimizer: th.optim.Optimizer, parameters: list[th.nn.Parameter], gradient: th.Tensor, units: Units
) -> None:
    """One step of the optimizer. For a network that has been fitted to its units, it is for the standardised weights.

    A weight on an input of 50,000 is tiny, and a step of the usual size would wreck it.
    """
    own = set(parameters)
    rescaled = [parameter for parameter in units.rescaled_parameters if parameter in own]
    if not rescaled:
        return _step(optimizer, parameters, gradient)
    start = flatten(rescaled).detach()
    assign(rescaled, th.zeros_like(start))  # so that they then hold the step alone
    try:
        _step(optimizer, parameters, units.standard_gradient(gradient, parameters))
    finally:
        assign(rescaled, start + units.real_change(flatten(rescaled).detach(), rescaled))


def _step(optimizer: th.optim.Optimizer, parameters: list[th.nn.Parameter], gradient: th.Tensor) -> None:
    """One step of the optimizer for these parameters, and none for any others that it holds."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
        # torch's fused step pairs numbers by their place in memory, so it would scramble tensors in any other layout.
        if group.get("fused") and not all(_is_contiguous(optimizer, parameter) for parameter in group["params"]):
            group["fused"] = False
    for parameter, part in zip(parameters, unflatten(gradient, parameters), strict=True):
        parameter.grad = part
    optimizer.step()


def _is_contiguous(optimizer: th.optim.Optimizer, parameter: th.nn.Parameter) -> bool:
    """Whether the parameter is contiguous, and its state too, which keeps the layout that it was created in."""
    state = optimizer.state.get(parameter, {}).values()
    return all(tensor.is_contiguous() for tensor in (parameter, *state) if isinstance(tensor, th.Tensor))


def needs_optimizer(actor: Actor) -> bool:
    """Whether the default rule for this policy is its optimizer, and not a natural step."""
    optimizer = actor.policy.optimizer
    has_convolutions = any(isinstance(module, th.nn.Conv2d) for module in actor.policy.modules())
    return (
        type(optimizer) is not th.optim.Adam  # the policy's class has chosen it, or its settings
        or bool(getattr(actor.policy, "optimizer_kwargs", {}).keys() - {"eps"})
        or not _is_library_default(optimizer.defaults["eps"])
        or actor.hides_distribution  # no KL can be measured
        or has_batch_norm(actor.policy)  # it would change the policy again after a step of a set KL
        or (has_convolutions and not actor.units.columns)  # Adam learns from images alone in less time
    )


def _is_library_default(eps: float) -> bool:
    """An eps that someone wrote is another object than a library's default, even where the two are equal."""
    return any(eps is default for default in LIBRARY_DEFAULTS)


def tune_adam(optimizer: th.optim.Optimizer, given: dict) -> None:
    """Fill in the settings of Adam that neither the user, in ``given``, nor the policy's class has chosen."""
    if type(optimizer) is not th.optim.Adam:
        return
    eps = optimizer.defaults["eps"]
    eps_is_default = "eps" not in given and _is_library_default(eps)
    for group in optimizer.param_groups:
        if eps_is_default and group["eps"] == eps:
            group["eps"] = ADAM_EPSILON
        if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
            group["fused"] = True
