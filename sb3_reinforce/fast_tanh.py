"""NumPy's tanh inside torch's autograd. On AMD processors torch's own takes longer than the layers around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_reinforce.policies import is_stock

MIN_ELEMENTS = 2**14  # below this, the detour costs more than it saves
MAX_THREADS = 4  # NumPy uses one, so with more torch catches up


class _Tanh(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor) -> th.Tensor:
        outputs = th.empty_like(inputs)
        np.tanh(inputs.detach().numpy(), out=outputs.numpy())
        ctx.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: th.Tensor) -> th.Tensor:
        return th.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


def tanh(inputs: th.Tensor) -> th.Tensor:
    if inputs.numel() < MIN_ELEMENTS or inputs.dtype != th.float32 or not inputs.is_cpu:
        return inputs.tanh()
    return _Tanh.apply(inputs)


@contextmanager
def fast_tanh(policy: Any) -> Iterator[None]:
    """For this block, the plain ``Tanh`` layers of a stock policy's MLP use ``tanh``."""
    layers = []
    if th.get_num_threads() <= MAX_THREADS and is_stock(type(policy)) and type(policy.mlp_extractor) is MlpExtractor:
        layers = [
            layer
            for net in policy.mlp_extractor.children()
            if type(net) is nn.Sequential
            for layer in net
            if type(layer) is nn.Tanh and "forward" not in vars(layer)
        ]
    try:
        for layer in layers:
            vars(layer)["forward"] = tanh
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
