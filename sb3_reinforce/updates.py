"""What is done with the gradient: an optimizer's step, Williams's step, or a natural step."""

from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate

from sb3_reinforce import requirements as require
from sb3_reinforce.actors import Actor
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.distributions import factors, kl_divergence
from sb3_reinforce.gradients import Objective, conjugate_gradient, descend, fisher_product, unflatten

# Adam ignores the scale of the reward as long as its epsilon is far below every real gradient.
ADAM_EPSILON = 1e-16


@dataclass
class Step:
    """All that an update rule may use."""

    actor: Actor
    objective: Objective
    gradient: th.Tensor
    learning_rate: float
    progress_remaining: float
    ranks: Ranks


class Update:
    def apply(self, step: Step) -> dict[str, float]:
        """Move the policy uphill, and return what is worth logging."""
        raise NotImplementedError


@dataclass
class GradientUpdate(Update):
    """One step of the policy's torch optimizer."""

    def apply(self, step: Step) -> dict[str, float]:
        optimizer = step.actor.policy.optimizer
        update_learning_rate(optimizer, step.learning_rate)
        descend(optimizer, step.actor.parameters, -step.gradient)
        return {"learning_rate": step.learning_rate}


@dataclass
class WilliamsUpdate(Update):
    """Plain ascent. A Gaussian's mu and sigma take the rate times sigma^2 (Williams, 1992, section 6).

    :param min_std: Sigma is kept at or above this.
    """

    min_std: float = 1e-3

    def __post_init__(self) -> None:
        require.positive("min_std", self.min_std)

    @th.no_grad()
    def apply(self, step: Step) -> dict[str, float]:
        policy, parameters = step.actor.policy, step.actor.parameters
        changes = dict(zip(parameters, unflatten(step.learning_rate * step.gradient, parameters), strict=True))
        if isinstance(policy.action_dist, DiagGaussianDistribution):
            std = policy.log_std.exp()
            if policy.action_net.bias in changes:
                changes[policy.action_net.bias] *= std**2
            if policy.log_std in changes:
                # d/d sigma = d/d log sigma / sigma
                policy.log_std.copy_((std + std * changes.pop(policy.log_std)).clamp(min=self.min_std).log())
        for parameter, change in changes.items():
            parameter.add_(change)
        return {"learning_rate": step.learning_rate}


@dataclass
class NaturalUpdate(Update):
    """A step along F^-1 g, shortened until it keeps to the KL and improves the objective.

    :param target_kl: The mean KL per step between the old and the new policy; a number or a schedule.
    :param damping: Added to the diagonal of F.
    :param cg_iterations: Conjugate-gradient iterations.
    :param fisher_steps: F is estimated on about this many steps of the batch. The gradient uses all.
    """

    target_kl: float | Schedule = 0.01
    damping: float = 0.1
    cg_iterations: int = 10
    fisher_steps: int = 2048

    def __post_init__(self) -> None:
        require.schedule("target_kl", self.target_kl)
        require.positive("damping", self.damping)
        require.count("cg_iterations", self.cg_iterations)
        require.count("fisher_steps", self.fisher_steps)

    def apply(self, step: Step) -> dict[str, float]:
        target_kl = FloatSchedule(self.target_kl)(step.progress_remaining)
        if not step.gradient.any() or target_kl <= 0:
            return {"kl": 0.0}
        episodes = step.objective.episodes
        (n_steps,) = step.ranks.total(episodes.n_steps)
        rows = np.flatnonzero(step.actor.scatter(episodes, step.ranks) < self.fisher_steps / n_steps)
        fisher = fisher_product(step.actor, episodes, rows, step.ranks)

        gradient = step.gradient / step.gradient.abs().max()  # only its direction matters
        direction = conjugate_gradient(lambda v: fisher(v) + self.damping * v, gradient, self.cg_iterations)
        # KL = x (F + damping) x / 2, and conjugate gradients make that quadratic form equal to x . g.
        size = th.sqrt(2 * target_kl / (direction @ gradient))
        if not size.isfinite():
            raise ValueError("The natural gradient is not finite; the weights are unchanged. Try more damping.")
        return {"kl": _backtrack(step, size * direction, target_kl, n_steps)}


@th.no_grad()
def _backtrack(step: Step, change: th.Tensor, target_kl: float, n_steps: float) -> float:
    """Apply the largest acceptable fraction of the change, which may be none. Returns its KL."""
    actor, objective = step.actor, step.objective
    parameters = actor.parameters
    start = th.nn.utils.parameters_to_vector(parameters)
    before = []
    for chunk in actor.chunks(objective.episodes):
        distribution = actor.distribution(chunk)
        entropies = None if objective.entropy_weights is None else chunk.entropies(distribution)
        before.append((factors(distribution), chunk.log_probs(distribution), entropies))

    def move_to(vector: th.Tensor) -> None:
        for parameter, values in zip(parameters, unflatten(vector, parameters), strict=True):
            parameter.copy_(values)

    def kl_and_gain() -> list[float]:
        kl = gain = 0.0
        for chunk, (old, log_probs, entropies) in zip(actor.chunks(objective.episodes), before, strict=True):
            distribution = actor.distribution(chunk)
            kl += chunk.unpadded(kl_divergence(old, factors(distribution))).sum().item()
            gain += (th.expm1(chunk.log_probs(distribution) - log_probs) @ chunk.pick(objective.score_weights)).item()
            if objective.entropy_weights is not None and entropies is not None:
                gain += ((chunk.entropies(distribution) - entropies) @ chunk.pick(objective.entropy_weights)).item()
        return step.ranks.total(kl / n_steps, gain)

    accepted = start
    try:
        for attempt in range(15):
            candidate = start + 0.8**attempt * change
            move_to(candidate)
            kl, gain = kl_and_gain()
            if kl <= target_kl and gain > 0:
                accepted = candidate
                return kl
        return 0.0
    finally:  # also after Ctrl-C, on which the Zoo saves the model
        move_to(accepted)


UPDATES: dict[str, type[Update]] = {"gradient": GradientUpdate, "natural": NaturalUpdate, "williams": WilliamsUpdate}


def tune_adam(optimizer: th.optim.Optimizer, given: dict) -> None:
    """Fill in the settings of Adam that the user left open."""
    if type(optimizer) is th.optim.Adam:
        for group in optimizer.param_groups:
            if "eps" not in given:
                group["eps"] = ADAM_EPSILON
            if not {"fused", "foreach", "differentiable"} & set(given):
                group["fused"] = True
