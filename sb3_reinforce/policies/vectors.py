"""Gradients and steps are flat vectors, with one entry for each number in a list of parameters."""

from collections.abc import Iterable
from typing import Any

import torch as th


def flat_gradient(output: Any, parameters: list[th.nn.Parameter], **options: Any) -> th.Tensor:
    if not parameters:  # all are frozen
        return th.zeros(0)
    return flatten(th.autograd.grad(output, parameters, materialize_grads=True, **options))


def flatten(tensors: Iterable[th.Tensor]) -> th.Tensor:
    """Unlike torch's ``parameters_to_vector``, this also takes tensors that are not contiguous."""
    return th.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten(vector: th.Tensor, parameters: list[th.nn.Parameter]) -> list[th.Tensor]:
    """Views of the vector in the parameters' shapes."""
    return [part.view_as(p) for part, p in zip(vector.split([p.numel() for p in parameters]), parameters, strict=True)]


def zeros_like(parameters: list[th.nn.Parameter]) -> th.Tensor:
    return parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters)) if parameters else th.zeros(0)


@th.no_grad()
def assign(parameters: list[th.nn.Parameter], vector: th.Tensor) -> None:
    for parameter, values in zip(parameters, unflatten(vector, parameters), strict=True):
        parameter.copy_(values)
