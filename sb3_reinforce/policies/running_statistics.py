"""Lets BatchNorm and other layers with running statistics follow the data.

The policy samples and is scored in eval mode, where these layers learn nothing. So their statistics are updated
between batches, and each batch is still scored by exactly the policy that sampled it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies.actors import Actor, Chunk


@contextmanager
def updating_running_statistics(actor: Actor, episodes: Episodes, ranks: Ranks) -> Iterator[None]:
    """A block for the step on this batch. When it ends, the statistics have taken in the batch and the new weights."""
    layers = _layers_that_learn(actor.policy)
    if not layers:
        yield
        return
    keys = actor.sampling_keys(episodes)
    sample = next(actor.chunks(episodes, np.flatnonzero(keys <= np.sort(keys)[: actor.chunk_steps][-1])))
    norms = [_Normalization(layer, sample) for layer in layers if _is_torch_norm(layer)]
    others = [layer for layer in layers if not _is_torch_norm(layer)]

    _evaluate(actor, sample, {norm.layer: norm.record_before_step for norm in norms}, in_training=[])
    yield
    # Other layers update their own buffers in training mode, where they may need two rows for a variance.
    in_training = others if len(sample.actions) > 1 else []
    _evaluate(actor, sample, {norm.layer: norm.record_after_step for norm in norms}, in_training)

    if any([norm.finish(ranks) for norm in norms]):  # noqa: C419 - every layer must finish
        # This gradient came from inputs that were not normalised yet. Its size would stall Adam for a long time.
        actor.policy.optimizer.state.clear()
    for layer in others:  # there is no general way to pool their buffers
        for buffer in layer.buffers(recurse=False):
            buffer.copy_(ranks.broadcast(buffer.cpu()))


def has_batch_norm(policy: Any) -> bool:
    return any(isinstance(module, _NormBase) and module.track_running_stats for module in policy.modules())


class _Normalization:
    """The update of one BatchNorm or InstanceNorm layer, from its inputs before and after the step.

    The running statistics move towards the batch's by the layer's momentum. They also move, in full, by whatever the
    step has done to the layer's inputs: with observations near 1,000, one step shifts those by several deviations.
    """

    def __init__(self, layer: Any, sample: Chunk) -> None:
        self.layer, self.sample = layer, sample
        self.old_mean, self.old_variance = layer.running_mean.double().clone(), layer.running_var.double().clone()
        # For each channel, the number of inputs, their sum, and the sum of their squares.
        self.before, self.after = self.old_mean.new_zeros(2, 3, layer.num_features)

    def record_before_step(self, _: nn.Module, inputs: tuple[th.Tensor, ...]) -> None:
        self.before += self._sums(inputs[0])

    def record_after_step(self, _: nn.Module, inputs: tuple[th.Tensor, ...]) -> None:
        self.after += self._sums(inputs[0])
        self._set_statistics()  # at once, so that the layers after this one see the inputs that they will get

    def finish(self, ranks: Ranks) -> bool:
        """Set the statistics from the inputs of all ranks. True if they are the layer's first."""
        self.before, self.after = ranks.sum(th.stack([self.before, self.after]))
        return self._set_statistics() and int(self.layer.num_batches_tracked.add_(1)) == 1

    def _sums(self, inputs: th.Tensor) -> th.Tensor:
        if len(inputs) == len(self.sample.actions):
            inputs = self.sample.unpadded(inputs)
        all_but_channels = [0, *range(2, inputs.ndim)]
        variance, mean = th.stack(th.var_mean(inputs.float(), all_but_channels, correction=0)).double()
        return inputs[:, 0].numel() * th.stack([th.ones_like(mean), mean, variance + mean**2])

    def _set_statistics(self) -> bool:
        """False if there are too few inputs for a variance."""
        if min(self.before[0, 0], self.after[0, 0]) < 2:
            return False
        (mean, variance), (mean_after, variance_after) = map(_mean_and_variance, (self.before, self.after))
        # The first batches are averaged evenly, so that the initial mean of 0 and variance of 1 leave no trace.
        batch_weight = max(self.layer.momentum or 0, 1 / (int(self.layer.num_batches_tracked) + 1))
        # These are the moments of a mixture of the old data and the batch, shifted by the effect of the step.
        offset = (1 - batch_weight) * (self.old_mean - mean)
        mixed_variance = th.lerp(self.old_variance, variance, batch_weight) + batch_weight * offset * (
            self.old_mean - mean
        )
        self.layer.running_mean.copy_(mean_after + offset)
        self.layer.running_var.copy_(
            (mixed_variance + variance_after - variance).maximum(batch_weight * variance_after)
        )
        return True


def _is_torch_norm(layer: nn.Module) -> bool:
    """A subclass with a ``forward`` of its own does not count, since its input may have the channels elsewhere."""
    return isinstance(layer, _NormBase) and type(layer).forward.__module__.startswith("torch.")


def _mean_and_variance(sums: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    mean, mean_square = sums[1:] / sums[0]
    return mean, (mean_square - mean**2).clamp(min=0)


@th.no_grad()
def _evaluate(actor: Actor, sample: Chunk, hooks: dict[nn.Module, Callable], in_training: list[nn.Module]) -> None:
    """Run the sample through the actor and the critic, and leave the modes and the global generators as they were."""
    with th.random.fork_rng([actor.device] if actor.device.type == "cuda" else []), ExitStack() as undo:
        undo.callback(actor.policy.set_training_mode, False)
        for layer, hook in hooks.items():
            undo.enter_context(layer.register_forward_pre_hook(hook))
        for layer in in_training:
            layer.training = True  # train() would also switch on any dropout inside it
        sample.log_probs(actor.distribution(sample))
        actor.values(sample)


def _layers_that_learn(policy: Any) -> list[nn.Module]:
    """The modules with buffers of their own, less those that the user has frozen in any of the usual ways."""
    if next(policy.buffers(), None) is None:
        return []
    try:
        policy.set_training_mode(True)  # a network can override train() to keep a layer in eval mode
        return [
            module
            for module in dict.fromkeys(_unfrozen_modules(policy))
            if module.training
            and list(module.buffers(recurse=False))
            and getattr(module, "track_running_stats", True)
            and getattr(module, "momentum", None) != 0
        ]
    finally:
        policy.set_training_mode(False)


def _unfrozen_modules(module: nn.Module) -> Iterator[nn.Module]:
    """This module and those inside it, unless it has parameters and all are frozen."""
    parameters = list(module.parameters())
    if not parameters or any(parameter.requires_grad for parameter in parameters):
        yield module
        for child in module.children():
            yield from _unfrozen_modules(child)
