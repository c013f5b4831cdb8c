"""Warns of observations and actions on a scale at which a new network cannot learn, where nothing corrects that."""

import warnings
from contextlib import ExitStack
from typing import Any

import torch as th
from torch import nn

from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.policies.running_statistics import has_batch_norm
from sb3_reinforce.policies.units import range_of

LARGEST_INPUT, SMALLEST_INPUT = 100, 1e-4  # mean absolute values
FURTHEST_BOUND, NARROWEST_BOUNDS = 20, 0.01  # in sigmas
OR_THE_DEFAULTS = (
    "Or use a named policy with SB3's extractor, and leave update, learning_rate, use_sde and the optimizer at their "
    "defaults, which work in any units."
)


@th.no_grad()
def warn_of_badly_scaled_inputs(actor: Actor, episodes: Episodes, new: set[nn.Parameter]) -> None:
    """This looks at what reaches the layers, because an extractor may do its own scaling.

    Weights that are not ``new`` may have been fitted to large inputs, so their layers are judged by what they put out.
    """
    if has_batch_norm(actor.policy):  # it has not seen any data yet
        return
    sizes: list[float] = []

    def record(module: nn.Module, inputs: tuple, output: Any) -> None:
        is_head = module is getattr(actor.policy, "action_net", None)  # its outputs have the units of the actions
        values = next(iter(inputs), None) if is_head or next(module.parameters()) in new else output
        if isinstance(values, th.Tensor) and values.numel():
            sizes.append(values.abs().flatten(0, max(0, values.ndim - 2)).mean(0).max().item())

    with ExitStack() as hooks:
        for module in actor.policy.modules():
            if type(module) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.LSTM, nn.GRU):
                hooks.enter_context(module.register_forward_hook(record))
        chunk = next(actor.chunks(episodes))
        chunk.log_probs(actor.distribution(chunk))
    if sizes and (max(sizes) > LARGEST_INPUT or 0 < sizes[0] < SMALLEST_INPUT):
        warnings.warn(
            f"The policy's layers get inputs as {'large' if max(sizes) > LARGEST_INPUT else 'small'} as "
            f"{max(sizes) if max(sizes) > LARGEST_INPUT else sizes[0]:.2g}, and need sizes near 1 to learn. "
            f"Wrap the env in VecNormalize. {OR_THE_DEFAULTS}",
            stacklevel=1,
        )


@th.no_grad()
def warn_of_badly_scaled_actions(actor: Actor, new: set[nn.Parameter]) -> None:
    policy, units = actor.policy, actor.units
    if not hasattr(policy, "log_std") or policy.squash_output:
        return
    if actor.learns_std:
        if policy.log_std not in new:
            return
        sigma = policy.log_std.exp()
        fault = f"The policy starts with a sigma of {sigma.mean().item():.2g}, which will not explore"
    else:  # sigma fits any bounds, but the mean's steps must do so too
        if not new or (units.statistics is not None and units.last_layers):
            return
        sigma, fault = th.ones_like(policy.log_std), "The policy's steps suit actions of a size near 1, and not"
    bounds = range_of(policy.action_space, sigma)
    if sigma.shape != bounds.middle.shape:
        return
    mean = next((layer.bias for layer in units.last_layers if layer.bias is not None), 0)
    furthest = (bounds.middle - mean).abs() + bounds.half_width
    # A small sigma that the user chose is no sign of bad units, so this counts it as at least 1.
    if (furthest > FURTHEST_BOUND * sigma.clamp(min=1)).any() or (bounds.half_width < NARROWEST_BOUNDS * sigma).any():
        warnings.warn(
            f"{fault} the actions in {policy.action_space}. "
            f"Wrap the env in gymnasium.wrappers.RescaleAction(env, -1, 1). {OR_THE_DEFAULTS}",
            stacklevel=1,
        )
