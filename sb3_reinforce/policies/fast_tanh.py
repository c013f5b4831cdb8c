"""NumPy's tanh in place of torch's, which on some processors is seven times slower, and then a sixth of a large run."""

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


def tanh_replacements(policy: Any) -> list[tuple[Any, str, Any]]:
    """As (layer, name, value), for a stock MLP's update on one thread. On more, torch's tanh would use them all."""
    if th.get_num_threads() > 1 or not is_small_mlp(policy):
        return []
    return [(layer, "forward", _tanh) for layer in policy.mlp_extractor.modules() if is_exactly(layer, th.nn.Tanh)]
