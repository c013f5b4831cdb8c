"""Products with the Fisher matrix F: the Hessian of the mean KL from the current policy, over some rows of a batch."""

import threading
from collections.abc import Callable

import numpy as np
import torch as th
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies.actors import Actor, Chunk
from sb3_reinforce.policies.distributions import Factors, factors, kl_divergence
from sb3_reinforce.policies.vectors import assign, flat_gradient, flatten

Product = Callable[[th.Tensor], th.Tensor]

NUDGE = 0.02  # far above float32's rounding, and small enough for the network to be nearly linear
# torch's choice of attention kernel holds for the whole process, so threads must change and restore it in turn.
_CHOOSING_KERNEL = threading.Lock()


def fisher_product(actor: Actor, episodes: Episodes, rows: np.ndarray, ranks: Ranks) -> Product:
    """The function v -> F v, for changes v that have a length of 1 in the coordinates of the step."""
    (n_rows,) = ranks.total(len(rows))
    has_lstm = any(isinstance(module, th.nn.LSTM) for module in actor.policy.modules())
    summed = (_by_differences if has_lstm else _by_autograd)(actor, episodes, rows)
    return lambda vector: ranks.sum(summed(vector)) / n_rows


def _kl_gradient(actor: Actor, chunk: Chunk, current: Factors, create_graph: bool = False) -> th.Tensor:
    with actor.with_gradients():
        divergence = chunk.unpadded(kl_divergence(current, factors(actor.distribution(chunk)))).sum()
        return flat_gradient(divergence, actor.parameters, create_graph=create_graph)


def _by_autograd(actor: Actor, episodes: Episodes, rows: np.ndarray) -> Product:
    parameters = actor.parameters

    def gradient_with_graph(chunk: Chunk) -> th.Tensor:
        with th.no_grad():
            current = factors(actor.distribution(chunk))
        with _CHOOSING_KERNEL, sdpa_kernel(SDPBackend.MATH):  # the other attention kernels have no second derivative
            return _kl_gradient(actor, chunk, current, create_graph=True)

    # If the autograd graphs are small, they are built once. Otherwise each product rebuilds them, one at a time.
    kept = list(map(gradient_with_graph, actor.chunks(episodes, rows))) if len(rows) <= 4 * actor.chunk_steps else None

    @th.enable_grad()
    def product(vector: th.Tensor) -> th.Tensor:
        result = th.zeros_like(vector)
        for gradient in map(gradient_with_graph, actor.chunks(episodes, rows)) if kept is None else kept:
            result += flat_gradient(gradient @ vector, parameters, retain_graph=True)
        return result

    return product


@th.no_grad()
def _by_differences(actor: Actor, episodes: Episodes, rows: np.ndarray) -> Product:
    """torch takes an LSTM's second derivatives one step at a time, which is many times slower than two first ones."""
    parameters = actor.parameters
    start = flatten(parameters)
    sample = [(chunk, factors(actor.distribution(chunk))) for chunk in actor.chunks(episodes, rows)]

    def gradient_at(weights: th.Tensor) -> th.Tensor:
        assign(parameters, weights)
        return sum((_kl_gradient(actor, *each) for each in sample), th.zeros_like(weights))

    def product(vector: th.Tensor) -> th.Tensor:
        try:
            return (gradient_at(start + NUDGE * vector) - gradient_at(start - NUDGE * vector)) / (2 * NUDGE)
        finally:
            assign(parameters, start)

    return product
