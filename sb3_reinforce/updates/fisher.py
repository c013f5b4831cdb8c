"""Products with the Fisher matrix F: the Hessian of the mean KL from the current policy, over some rows of a batch."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies.actors import Actor, Chunk
from sb3_reinforce.policies.distributions import factors, kl_divergence
from sb3_reinforce.policies.vectors import assign, flat_gradient, flatten

type Product = Callable[[th.Tensor], th.Tensor]

KNOWN_FAMILIES = th.distributions.Normal, th.distributions.Bernoulli, th.distributions.Categorical
NUDGE = 0.02  # far above float32's rounding, and small enough for the network to be nearly linear
# torch's choice of attention kernel holds for the whole process, so threads must change and restore it in turn.
_CHOOSING_KERNEL = threading.Lock()


def fisher_product(actor: Actor, episodes: Episodes, rows: np.ndarray, ranks: Ranks) -> Product:
    """The function v -> F v, for changes v that have a length of 1 in the coordinates of the step."""
    (n_rows,) = ranks.total(len(rows))
    method = _by_autograd if _suits_autograd(actor, episodes, rows) else _by_differences
    summed = method(actor, episodes, rows)
    return lambda vector: ranks.sum(summed(vector)) / n_rows


@th.no_grad()
def _suits_autograd(actor: Actor, episodes: Episodes, rows: np.ndarray) -> bool:
    """torch takes an LSTM's second derivatives one step at a time, which is many times slower than two first ones."""
    if any(isinstance(module, th.nn.LSTM) for module in actor.policy.modules()):
        return False
    found = [factor for chunk in actor.chunks(episodes, rows[:1]) for factor in factors(actor.distribution(chunk))]
    return all(isinstance(factor, KNOWN_FAMILIES) for factor in found)


def _curvatures(factor: Any) -> list[tuple[th.Tensor, th.Tensor]]:
    """The tensors z that define a distribution, each with the diagonal M of the Fisher matrix in terms of it."""
    if isinstance(factor, th.distributions.Normal):
        return [(factor.loc, factor.scale**-2), (factor.scale, 2 * factor.scale**-2)]
    if isinstance(factor, th.distributions.Bernoulli):
        return [(factor.logits, factor.probs * (1 - factor.probs))]
    return [(factor.logits, factor.probs)]  # these logits are log-probabilities


def _by_autograd(actor: Actor, episodes: Episodes, rows: np.ndarray) -> Product:
    """F v = J^T M J v, for the Jacobian J of z. J^T u is linear in u, so its derivative by u along v is J v."""
    parameters = actor.parameters

    @actor.with_gradients()
    def product_on(chunk: Chunk) -> Product:
        with _CHOOSING_KERNEL, sdpa_kernel(SDPBackend.MATH):  # the other attention kernels have no second derivative
            pairs = [pair for factor in factors(actor.distribution(chunk)) for pair in _curvatures(factor)]
        is_step = 1 if chunk.is_step is None else chunk.is_step.reshape(-1, 1)
        z, m = zip(*((z, m.detach() * is_step) for z, m in pairs if z.requires_grad), strict=True)
        u = [th.zeros_like(each, requires_grad=True) for each in z]
        transposed = flat_gradient(z, parameters, grad_outputs=u, create_graph=True)

        def product(vector: th.Tensor) -> th.Tensor:
            # A sigma that is prescribed is not among the parameters, and gets a slope of zero.
            slopes = th.autograd.grad(transposed, u, vector, retain_graph=True, materialize_grads=True)
            weighted = list(map(th.mul, m, slopes, strict=True))
            return flat_gradient(z, parameters, grad_outputs=weighted, retain_graph=True)

        return product

    # If the autograd graphs are small, they are built once. Otherwise each product rebuilds them, one at a time.
    kept = list(map(product_on, actor.chunks(episodes, rows))) if len(rows) <= 4 * actor.chunk_steps else None
    return lambda vector: sum(
        (product(vector) for product in kept or map(product_on, actor.chunks(episodes, rows))), th.zeros_like(vector)
    )


@th.no_grad()
def _by_differences(actor: Actor, episodes: Episodes, rows: np.ndarray) -> Product:
    """F v is the change in the KL's gradient along v. This works for any network and any distribution."""
    parameters = actor.parameters
    start = flatten(parameters)
    sample = [(chunk, factors(actor.distribution(chunk))) for chunk in actor.chunks(episodes, rows)]

    @actor.with_gradients()
    def gradient_at(weights: th.Tensor) -> th.Tensor:
        assign(parameters, weights)
        gradient = th.zeros_like(weights)
        for chunk, current in sample:
            divergences = kl_divergence(current, factors(actor.distribution(chunk)))
            gradient += flat_gradient(chunk.unpadded(divergences).sum(), parameters)
        return gradient

    def product(vector: th.Tensor) -> th.Tensor:
        try:
            return (gradient_at(start + NUDGE * vector) - gradient_at(start - NUDGE * vector)) / (2 * NUDGE)
        finally:
            assign(parameters, start)

    return product
