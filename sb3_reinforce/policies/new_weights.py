"""Puts a new network's weights into the units of its env. Weights that were loaded or set by hand are left alone."""

import zlib
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.policies.named import is_stock
from sb3_reinforce.policies.units import Units

INITIAL_SIGMA = 0.6  # in half-widths of the action's bounds


@th.no_grad()
def start_neutral(units: Units, keep_sigma: bool) -> None:
    """Make a policy that has just been built uniform, or a Gaussian around the middle of its bounds.

    It then ignores its observations, so its first layer can be fitted to the first batch without changing it.
    """
    policy = units.policy
    if not is_stock(type(policy)):
        return
    policy.action_net.weight.zero_()
    policy.action_net.bias.zero_()
    if bounds := units.action_range:
        policy.action_net.bias.copy_(bounds.middle)
        if not keep_sigma and policy.log_std.shape[-1] == len(bounds.middle):
            policy.log_std.add_((INITIAL_SIGMA * bounds.half_width).log())


def checksums(policy: Any) -> list[int]:
    """By which to tell later which of the policy's weights are still those that it was built with."""
    return [_checksum(parameter) for parameter in policy.parameters()]


@th.no_grad()
def standardize_first_layers(units: Units, as_built: list[int]) -> bool:
    """Let the first layers read standardised inputs, if they are new and that changes no action. True if they do."""
    policy = units.policy
    if policy.action_net.weight.any() or getattr(policy, "use_sde", False):  # gSDE's sigma reads the hidden layer
        return False
    layers = units.first_layers
    new = [layer for layer in layers if all(p.requires_grad and _checksum(p) in as_built for p in layer)]
    for weight, bias in new:
        # An input that has not varied yet counts as 1. With zeros alone, no gradient would reach any layer.
        bias += weight[:, units.gain == 0].sum(1)
        bias -= weight.mul_(units.gain) @ units.centre
    return bool(layers) and (layers[0].weight is policy.action_net.weight or any(layers[0] is layer for layer in new))


def _checksum(parameter: th.Tensor) -> int:
    return zlib.crc32(np.ascontiguousarray(parameter.detach().double().cpu()).data)
