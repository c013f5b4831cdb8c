"""The one loss, its gradient, and products with the Fisher matrix. Gradients are flat vectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.actors import Actor, Chunk
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.distributions import factors, kl_divergence
from sb3_reinforce.episodes import Episodes


@dataclass
class Objective:
    """sum over steps of score_weight * log pi(a|s) + entropy_weight * H(s). The loss is its negative."""

    episodes: Episodes
    score_weights: np.ndarray
    entropy_weights: np.ndarray | None = None


def flat_gradient(output: th.Tensor, parameters: list[th.nn.Parameter], **options: Any) -> th.Tensor:
    if not parameters:  # all are frozen
        return th.zeros(0)
    gradients = th.autograd.grad(output, parameters, materialize_grads=True, **options)
    return th.cat([gradient.reshape(-1) for gradient in gradients])


def unflatten(vector: th.Tensor, parameters: list[th.nn.Parameter]) -> list[th.Tensor]:
    """Views of the vector in the parameters' shapes."""
    return [part.view_as(p) for part, p in zip(vector.split([p.numel() for p in parameters]), parameters, strict=True)]


def zeros_like(parameters: list[th.nn.Parameter]) -> th.Tensor:
    return parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters)) if parameters else th.zeros(0)


def descend(optimizer: th.optim.Optimizer, parameters: list[th.nn.Parameter], gradient: th.Tensor) -> None:
    """One step of the optimizer for these parameters, and none for any others that it holds."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
    for parameter, part in zip(parameters, unflatten(gradient, parameters), strict=True):
        parameter.grad = part
    optimizer.step()


@th.enable_grad()
def policy_gradient(actor: Actor, objective: Objective) -> tuple[th.Tensor, float, float]:
    """The objective's gradient, the sum of its score terms, and the sum of the steps' entropies."""
    parameters = actor.parameters
    gradient = zeros_like(parameters)
    score_sum = entropy_sum = 0.0
    for chunk in actor.chunks(objective.episodes):
        distribution = actor.distribution(chunk)
        value = score = chunk.log_probs(distribution) @ chunk.pick(objective.score_weights)
        with th.set_grad_enabled(objective.entropy_weights is not None):
            entropies = chunk.entropies(distribution)
        if objective.entropy_weights is not None:
            value = score + entropies @ chunk.pick(objective.entropy_weights)
        gradient += flat_gradient(value, parameters)
        score_sum += score.item()
        entropy_sum += entropies.sum().item()
    actor.release_graph()
    return gradient, score_sum, entropy_sum


@th.enable_grad()
def episode_gradients(actor: Actor, episodes: Episodes, *score_weights: np.ndarray) -> Iterator[list[th.Tensor]]:
    """Each episode's sum of scores under each weighting, one episode at a time so that memory stays bounded."""
    parameters = actor.parameters
    for first, last in zip(episodes.first_steps, episodes.last_steps, strict=True):
        sums = [zeros_like(parameters) for _ in score_weights]
        for chunk in actor.chunks(episodes, np.arange(first, last + 1)):
            log_probs = chunk.log_probs(actor.distribution(chunk))
            for total, weights in zip(sums, score_weights, strict=True):
                total += flat_gradient(log_probs @ chunk.pick(weights), parameters, retain_graph=True)
        actor.release_graph()
        yield sums


def fisher_product(
    actor: Actor, episodes: Episodes, rows: np.ndarray, ranks: Ranks
) -> Callable[[th.Tensor], th.Tensor]:
    """v -> F v, where F is the Hessian of the mean KL from the current policy over these rows."""
    parameters = actor.parameters
    (n_rows,) = ranks.total(len(rows))

    @th.enable_grad()
    def kl_gradient(chunk: Chunk) -> th.Tensor:
        with th.no_grad():
            current = factors(actor.distribution(chunk))
        divergence = chunk.unpadded(kl_divergence(current, factors(actor.distribution(chunk)))).sum()
        return flat_gradient(divergence / n_rows, parameters, create_graph=True)

    # Graphs that fit in memory serve every product; larger ones are rebuilt chunk by chunk.
    kept = list(map(kl_gradient, actor.chunks(episodes, rows))) if len(rows) <= 4 * actor.chunk_steps else None

    @th.enable_grad()
    def product(vector: th.Tensor) -> th.Tensor:
        result = th.zeros_like(vector)
        for gradient in map(kl_gradient, actor.chunks(episodes, rows)) if kept is None else kept:
            result += flat_gradient(gradient @ vector, parameters, retain_graph=True)
        return ranks.sum(result)

    return product


def conjugate_gradient(product: Callable[[th.Tensor], th.Tensor], target: th.Tensor, n_iterations: int) -> th.Tensor:
    """Solve product(x) = target. sb3-contrib's solver starts from torch's global noise, which no seed of ours fixes."""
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
