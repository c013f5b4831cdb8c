"""The natural gradient: a step whose size is the KL divergence between the old policy and the new."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_reinforce import argument_checks as check
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies.actors import Actor, Chunk
from sb3_reinforce.policies.distributions import factors, kl_divergence
from sb3_reinforce.policies.vectors import flat_gradient, unflatten
from sb3_reinforce.updates.base import UpdateInputs

Product = Callable[[th.Tensor], th.Tensor]


@dataclass
class NaturalUpdate:
    """A step along F^-1 g, for the Fisher matrix F, shortened until it keeps to the KL and lowers the loss.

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
        check.schedule("target_kl", self.target_kl)
        check.positive("damping", self.damping)
        check.count("cg_iterations", self.cg_iterations)
        check.count("fisher_steps", self.fisher_steps)

    def step(self, inputs: UpdateInputs) -> dict[str, float]:
        target_kl = FloatSchedule(self.target_kl)(inputs.progress_remaining)
        if not inputs.gradient.any() or target_kl <= 0:
            return {"kl": 0.0}
        actor, episodes, ranks = inputs.actor, inputs.loss.episodes, inputs.ranks
        (n_steps,) = ranks.total(episodes.n_steps)
        rows = np.flatnonzero(actor.subset_keys(episodes, ranks) < self.fisher_steps / n_steps)
        fisher = fisher_product(actor, episodes, rows, ranks)

        downhill = -inputs.gradient / inputs.gradient.abs().max()  # only its direction matters
        direction = conjugate_gradient(lambda v: fisher(v) + self.damping * v, downhill, self.cg_iterations)
        # A step x has a KL of about x (F + damping) x / 2. For the direction, that is direction . downhill / 2.
        size = th.sqrt(2 * target_kl / (direction @ downhill))
        if not size.isfinite():
            raise ValueError("The natural gradient is not finite; the weights are unchanged. Try more damping.")
        return {"kl": line_search(inputs, size * direction, target_kl, n_steps)}


def fisher_product(actor: Actor, episodes: Episodes, rows: np.ndarray, ranks: Ranks) -> Product:
    """The function v -> F v, where F is the Hessian of the mean KL from the current policy over these rows."""
    parameters = actor.parameters
    (n_rows,) = ranks.total(len(rows))

    @th.enable_grad()
    def kl_gradient(chunk: Chunk) -> th.Tensor:
        with th.no_grad():
            current = factors(actor.distribution(chunk))
        divergence = chunk.unpadded(kl_divergence(current, factors(actor.distribution(chunk)))).sum()
        return flat_gradient(divergence / n_rows, parameters, create_graph=True)

    # If the autograd graphs are small, they are built once. Otherwise each product rebuilds them, one at a time.
    kept = list(map(kl_gradient, actor.chunks(episodes, rows))) if len(rows) <= 4 * actor.chunk_steps else None

    @th.enable_grad()
    def product(vector: th.Tensor) -> th.Tensor:
        result = th.zeros_like(vector)
        for gradient in map(kl_gradient, actor.chunks(episodes, rows)) if kept is None else kept:
            result += flat_gradient(gradient @ vector, parameters, retain_graph=True)
        return ranks.sum(result)

    return product


def conjugate_gradient(product: Product, target: th.Tensor, n_iterations: int) -> th.Tensor:
    """Solve product(x) = target. sb3-contrib's solver starts from global random numbers, which would break resuming."""
    solution, residual, direction = th.zeros_like(target), target, target
    error = first_error = residual @ residual
    for _ in range(n_iterations):
        image = product(direction)
        step = error / (direction @ image)
        solution = solution + step * direction
        residual = residual - step * image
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
    start = th.nn.utils.parameters_to_vector(parameters)

    def evaluate(chunk: Chunk) -> tuple[list[th.distributions.Distribution], th.Tensor, th.Tensor | float]:
        distribution = actor.distribution(chunk)
        return factors(distribution), chunk.log_probs(distribution), loss.ent_coef and chunk.entropies(distribution)

    before = list(map(evaluate, actor.chunks(loss.episodes)))

    def move_to(vector: th.Tensor) -> None:
        for parameter, values in zip(parameters, unflatten(vector, parameters), strict=True):
            parameter.copy_(values)

    def kl_and_change_in_loss() -> list[float]:
        kl = change_in_loss = 0.0
        for chunk, (old, old_log_probs, old_entropies) in zip(actor.chunks(loss.episodes), before, strict=True):
            new, log_probs, entropies = evaluate(chunk)
            kl += chunk.unpadded(kl_divergence(old, new)).sum().item()
            # The old policy sampled the actions, so the new one is judged by importance ratios, less 1.
            change_in_loss += loss.of(chunk, th.expm1(log_probs - old_log_probs), entropies - old_entropies).item()
        return inputs.ranks.total(kl / n_steps, change_in_loss)

    accepted = start
    try:
        for attempt in range(15):
            candidate = start + 0.8**attempt * change
            move_to(candidate)
            kl, change_in_loss = kl_and_change_in_loss()
            if kl <= target_kl and change_in_loss < 0:
                accepted = candidate
                return kl
        return 0.0
    finally:  # also after Ctrl-C, on which the Zoo saves the model
        move_to(accepted)
