"""NumPy's tanh in place of torch's, which on some processors is seven times slower, and then a sixth of a large run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.policies.numpy_sampler import is_small_mlp
from sb3_reinforce.policies.stock import is_exactly

MIN_NUMBERS = 2**14  # below this, the call costs more than it saves


class _Tanh(th.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: th.Tensor) -> th.Tensor:
        outputs = th.empty_like(inputs)
        np.tanh(inputs.detach().numpy(), out=outputs.numpy())
        context.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: th.Tensor) -> th.Tensor:
        return th.ops.aten.tanh_backward(gradient, *context.saved_tensors)


def _tanh(inputs: th.Tensor) -> th.Tensor:
    worthwhile = inputs.numel() >= MIN_NUMBERS and inputs.is_cpu and inputs.dtype == th.float32
    return _Tanh.apply(inputs) if worthwhile else inputs.tanh()


@contextmanager
def fast_tanh(policy: Any) -> Iterator[None]:
    """For a stock MLP's update on one thread. On more, torch's tanh would use them all."""
    applies = th.get_num_threads() == 1 and is_small_mlp(policy)
    layers = [layer for layer in policy.mlp_extractor.modules() if is_exactly(layer, th.nn.Tanh)] if applies else []
    try:
        for layer in layers:
            vars(layer)["forward"] = _tanh
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
