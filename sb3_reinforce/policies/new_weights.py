"""Puts a new network's weights into the units of its env. Weights that were loaded or set by hand are left alone."""

import zlib
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies import scale_warning
from sb3_reinforce.policies.actors import Actor, MemoryActor
from sb3_reinforce.policies.memory import MemoryPolicy
from sb3_reinforce.policies.named import is_stock
from sb3_reinforce.policies.units import Units

INITIAL_SIGMA = 0.8  # in half-widths of the action's bounds


def checksums(policy: Any) -> dict[str, int]:
    """By which to tell later which of a policy's parameters are still as it was built."""
    return {
        name: zlib.crc32(np.ascontiguousarray(parameter.detach().cpu().double()).data)
        for name, parameter in policy.named_parameters()
    }


def _untouched(policy: Any, as_built: dict[str, int]) -> set[th.nn.Parameter]:
    """The trainable parameters that nobody has changed."""
    now = checksums(policy)
    return {p for name, p in policy.named_parameters() if p.requires_grad and now[name] == as_built.get(name)}


@th.no_grad()
def start_neutral(units: Units, as_built: dict[str, int], keep_sigma: bool) -> None:
    """Make a new policy uniform, or a Gaussian around the middle of its bounds.

    It then ignores its observations, so its first layer can be fitted to the first batch without changing it.
    """
    policy, new = units.policy, _untouched(units.policy, as_built)
    if not is_stock(type(policy)) or dict(policy.named_parameters()).get("action_net.weight") not in new:
        return
    policy.action_net.weight.zero_()
    bounds = units.action_range
    if policy.action_net.bias in new:
        policy.action_net.bias[:] = bounds.middle if bounds else 0
    if bounds and policy.log_std in new and not keep_sigma and policy.log_std.shape[-1] == len(bounds.middle):
        policy.log_std.add_((INITIAL_SIGMA * bounds.half_width).log())


def fit_to_first_batch(
    actor: Actor, as_built: dict[str, int], episodes: Episodes, ranks: Ranks, adaptive: bool
) -> None:
    """Standardise a new network's inputs where that is possible, and warn of bad scales where it is not."""
    new = _untouched(actor.policy, as_built)
    if isinstance(actor, MemoryActor) and isinstance(actor.policy, MemoryPolicy):
        actor.check_replay(episodes)
        standardized = actor.policy.fit_to_first_batch(episodes, ranks)
    else:
        standardized = adaptive and _standardize_first_layers(actor.units, new)
    if ranks.index == 0:
        scale_warning.warn_of_badly_scaled_actions(actor, new)
        if not standardized:
            scale_warning.warn_of_badly_scaled_inputs(actor, episodes, new)


@th.no_grad()
def _standardize_first_layers(units: Units, new: set[th.nn.Parameter]) -> bool:
    """Let the new first layers read standardised inputs, if that changes no action. True if the actor's now does."""
    policy, layers = units.policy, units.first_layers
    if not layers:
        return False
    ignores_inputs = type(policy.action_net) is th.nn.Linear and not policy.action_net.weight.any()
    # Under gSDE, sigma reads the hidden layer even while the mean does not.
    if not ignores_inputs or getattr(policy, "use_sde", False):
        return False
    for weight, bias in filter(new.issuperset, layers):
        # An input that has not varied yet counts as 1. With zeros alone, no gradient would reach any layer.
        bias.add_(weight[:, units.gain == 0].sum(1))
        bias.sub_(weight.mul_(units.gain) @ units.centre)
    return layers[0].weight is policy.action_net.weight or new.issuperset(layers[0])
