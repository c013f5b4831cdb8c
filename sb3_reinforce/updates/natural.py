"""The natural gradient: a step whose size is the KL divergence between the old policy and the new."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_reinforce import argument_checks as check
from sb3_reinforce.policies.actors import MAX_CHUNK_NUMBERS, Actor, Chunk
from sb3_reinforce.policies.distributions import Factors, factors, kl_divergence
from sb3_reinforce.policies.units import Coordinates
from sb3_reinforce.policies.vectors import assign, flatten, unflatten
from sb3_reinforce.updates.base import UpdateInputs, UpdateRule
from sb3_reinforce.updates.fisher import Product, fisher_product

# A chunk's distributions, log-probabilities and entropies.
type Evaluation = tuple[Factors, th.Tensor, th.Tensor | float]


@dataclass
class NaturalUpdate(UpdateRule):
    """A step along F^-1 g, for the Fisher matrix F, shortened until it keeps to the KL and lowers the loss.

    :param target_kl: The mean KL per step between the old and the new policy; a number or a schedule.
    :param damping: Added to the diagonal of F.
    :param cg_iterations: Conjugate-gradient iterations.
    :param fisher_steps: F is estimated on about this many steps of the batch. The gradient uses all.
    :param min_std: A step takes no Gaussian's sigma below this. Near float32's resolution, its score would be noise.
    :param momentum: The weight of the last step's g in this one's. Each batch's own gradient has the weight 1.
    """

    target_kl: float | Schedule = 0.01
    damping: float = 0.1
    cg_iterations: int = 10
    fisher_steps: int = 2048
    min_std: float = 1e-6
    momentum: float = 0.0
    memory: dict[str, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not self.chooses_its_kl:
            check.schedule("target_kl", self.target_kl)
        check.positive("damping", self.damping)
        check.count("cg_iterations", self.cg_iterations)
        check.count("fisher_steps", self.fisher_steps)
        check.positive("min_std", self.min_std)
        check.that(check.is_number(self.momentum) and 0 <= self.momentum < 1, "momentum", "in [0, 1)", self.momentum)

    @property
    def chooses_its_kl(self) -> bool:
        return False

    def step(self, inputs: UpdateInputs) -> dict[str, float]:
        actor, episodes, ranks = inputs.actor, inputs.loss.episodes, inputs.ranks
        coordinates, parameters = self.coordinates(inputs), actor.parameters
        gradient = coordinates.standard_gradient(inputs.gradient, parameters)
        if not gradient.any():
            return {"kl": 0.0}
        n_steps = episodes.census.n_steps
        rows = np.flatnonzero(actor.sampling_keys(episodes) < self.fisher_steps / n_steps)
        fisher = fisher_product(actor, episodes, rows, ranks)

        def damped_fisher(vector: th.Tensor) -> th.Tensor:
            length = vector.norm()
            product = length * fisher(coordinates.real_change(vector / length, parameters))
            return coordinates.standard_gradient(product, parameters) + self.damping * vector

        largest = gradient.abs().max().item()
        downhill = self._with_momentum(-gradient / largest)  # scaled so that the solver's squares cannot overflow
        direction = conjugate_gradient(damped_fisher, downhill, self.cg_iterations)
        # A step x has a KL of about x (F + damping) x / 2. For the direction, that is direction . downhill / 2.
        kl_of_direction = (direction @ downhill).item() / 2
        if not np.isfinite(kl_of_direction):
            raise ValueError("The natural gradient is not finite; the weights are unchanged. Try more damping.")
        if kl_of_direction <= 0:  # rounding errors have left no direction that leads downhill
            return {"kl": 0.0}
        gradient_size = largest * kl_of_direction**0.5
        target_kl = self.kl_for(inputs, gradient_size, n_steps)
        if episodes.kl_coef:
            # The penalty curves the loss by kl_coef * F for each step, so a longer step would overshoot its minimum.
            target_kl = min(target_kl, (gradient_size * inputs.loss.divisor / (episodes.kl_coef * n_steps)) ** 2)
        if target_kl <= 0:
            return {"kl": 0.0}
        change = coordinates.real_change(direction * (target_kl / kl_of_direction) ** 0.5, parameters)
        return {"kl": line_search(inputs, self._keeping_min_std(actor, coordinates, change), target_kl, n_steps)}

    def coordinates(self, inputs: UpdateInputs) -> Coordinates:
        """They matter because of the damping, and because the solver stops early."""
        return Coordinates()

    def kl_for(self, inputs: UpdateInputs, gradient_size: float, n_steps: float) -> float:
        """The KL to aim at, for a batch of this many steps whose gradient has this size in the Fisher metric."""
        return FloatSchedule(self.target_kl)(inputs.progress_remaining)

    def _with_momentum(self, downhill: th.Tensor) -> th.Tensor:
        """Gradients are added up at a length of 1, so that a batch with large returns does not outweigh the next."""
        if not self.momentum:
            self.memory = {name: item for name, item in self.memory.items() if name != "velocity"}
            return downhill
        length, earlier = downhill.norm(), self.memory.get("velocity")
        if earlier is not None and len(earlier) == len(downhill):  # layers may have been frozen since
            downhill = downhill + self.momentum * length * earlier.to(downhill)
        self.memory = self.memory | {"velocity": downhill / length}
        return downhill

    @th.no_grad()
    def _keeping_min_std(self, actor: Actor, coordinates: Coordinates, change: th.Tensor) -> th.Tensor:
        parameters, bounds = actor.parameters, coordinates.action_range
        log_unit = (bounds.middle.abs() + bounds.half_width).log() if bounds and not actor.uses_sde else 0
        for parameter, part in zip(parameters, unflatten(change, parameters), strict=True):
            if parameter is getattr(actor.policy, "log_std", None):
                part.clamp_(min=(np.log(self.min_std) + log_unit - parameter).clamp(max=0))
        return change


def conjugate_gradient(product: Product, target: th.Tensor, n_iterations: int) -> th.Tensor:
    """Solve product(x) = target. sb3-contrib's solver starts from global random numbers, which would break resuming."""
    solution, residual, direction = th.zeros_like(target), target, target
    error = first_error = residual @ residual
    for _ in range(n_iterations):
        times_direction = product(direction)
        curvature = direction @ times_direction
        if curvature <= 0:  # only rounding errors cause this, as when a tiny sigma makes F dwarf the damping
            break
        step = error / curvature
        solution = solution + step * direction
        residual = residual - step * times_direction
        previous, error = error, residual @ residual
        if error <= 1e-12 * first_error:
            break
        direction = residual + error / previous * direction
    return solution


@th.no_grad()
def line_search(inputs: UpdateInputs, change: th.Tensor, target_kl: float, n_steps: float) -> float:
    """Apply the largest acceptable fraction of the change, which may be none, and return its KL."""
    actor, loss = inputs.actor, inputs.loss
    parameters = actor.parameters
    start = flatten(parameters)

    def evaluate(chunk: Chunk, weights: th.Tensor) -> Evaluation:
        assign(parameters, weights)
        distribution = actor.distribution(chunk)
        return factors(distribution), chunk.log_probs(distribution), loss.ent_coef and chunk.entropies(distribution)

    # The old distributions are kept if they are small. Otherwise each attempt evaluates them again, a chunk at a time.
    small = loss.episodes.n_steps * actor.n_outputs <= MAX_CHUNK_NUMBERS
    kept = [evaluate(chunk, start) for chunk in actor.chunks(loss.episodes)] if small else None

    def kl_and_change_in_loss(candidate: th.Tensor) -> list[float]:
        kl = change_in_loss = 0.0
        for number, chunk in enumerate(actor.chunks(loss.episodes)):
            old, old_log_probs, old_entropies = kept[number] if kept else evaluate(chunk, start)
            new, log_probs, entropies = evaluate(chunk, candidate)
            kl += chunk.unpadded(kl_divergence(old, new)).sum().item()
            # The old policy sampled the actions, so the new one's loss weighs them by their importance ratios.
            # It changes by advantage * (ratio - 1), and ratio - 1 is expm1 of the change in log-probability.
            change_in_loss += loss.on_chunk(
                chunk, th.expm1(log_probs - old_log_probs), entropies - old_entropies
            ).item()
        return inputs.ranks.total(kl / n_steps, change_in_loss)

    accepted = start
    try:
        for attempt in range(15):
            candidate = start + 0.8**attempt * change
            kl, change_in_loss = kl_and_change_in_loss(candidate)
            if kl <= target_kl and change_in_loss < 0:
                accepted = candidate
                return kl
        return 0.0
    finally:  # also after Ctrl-C, on which the Zoo saves the model
        assign(parameters, accepted)
