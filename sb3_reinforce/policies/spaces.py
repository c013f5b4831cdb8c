"""Refuses the spaces and arguments that SB3's policies would crash on or misread, and says how to fix each."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space

from sb3_reinforce import argument_checks as check
from sb3_reinforce.observations import by_key
from sb3_reinforce.policies.named import MASKABLE, POLICY_ALIASES, takes_masks

SMALLEST_IMAGE = 36  # The convolutions of SB3's NatureCNN leave nothing of an image with a shorter side.
WRAP = "Wrap the env (each copy, in a vector env) with gymnasium.wrappers:"
FLATTEN = f"{WRAP} pass FlattenObservation(env), and use an Mlp policy."


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        check.that(isinstance(space, spaces.Space), f"The env's {name}", "from gymnasium.spaces", type(space))
    for part in by_key(observation_space).values():
        if not (isinstance(part, spaces.Box | spaces.MultiBinary) and part.shape) and not _counts_from_zero(part):
            raise ValueError(
                f"SB3's policies cannot read the observation space {part}. {_how_to_encode(observation_space)}"
            )
    if wanted := _suggested_action_space(action_space):
        raise ValueError(
            f"SB3's policies cannot act in the space {action_space}. {WRAP} pass TransformAction(env, decode, space), "
            f"where space is {wanted}, and decode turns its actions into the env's."
        )


def check_policy_fits(
    policy_class: type, policy_kwargs: dict[str, Any], use_sde: bool, observation_space: Any, action_space: Any
) -> None:
    if use_sde and not isinstance(action_space, spaces.Box):
        raise ValueError("use_sde needs continuous (Box) actions.")
    if issubclass(policy_class, MASKABLE) and isinstance(action_space, spaces.Box):
        raise ValueError("A maskable policy needs discrete actions, but the action space is a Box.")
    if use_sde and takes_masks(policy_class):
        raise ValueError(f"{policy_class.__name__} does not support use_sde.")
    # A class of the user's own has no name here, and may take other arguments and other spaces.
    name = next((name for name, cls in POLICY_ALIASES.items() if cls is policy_class), "")
    if name and (layers := policy_kwargs.get("net_arch")) is not None:
        check.that(_is_net_arch(layers), "net_arch", "a list of layer widths, such as [64] or [64, 64]", layers)
    if "features_extractor_class" in policy_kwargs:
        return
    is_dict, parts = isinstance(observation_space, spaces.Dict), by_key(observation_space).values()
    if is_dict and ("Mlp" in name or "Cnn" in name):
        raise ValueError("Dict observations need a MultiInput policy.")
    if not is_dict and "MultiInput" in name:
        raise ValueError(f"{name} needs Dict observations. Use an Mlp policy, or a Cnn policy for images.")
    uses_cnn = "Cnn" in name or (is_dict and name)
    for part in parts:
        if issubclass(policy_class, RecurrentActorCriticPolicy) and isinstance(part, spaces.MultiDiscrete):
            raise ValueError(f"sb3-contrib's LSTM policies cannot read MultiDiscrete observations. {FLATTEN}")
        if uses_cnn and is_image_space(part) and min(part.shape[1:]) < SMALLEST_IMAGE:
            raise ValueError(f"SB3's CNN needs images of {SMALLEST_IMAGE} pixels a side or more, not {part}. {FLATTEN}")


def _is_net_arch(layers: Any) -> bool:
    """A list of widths, or a dict of such lists for the actor and the critic, which older code puts in a list."""
    if isinstance(layers, dict):
        return all(map(_is_net_arch, layers.values()))
    return isinstance(layers, Iterable) and all(isinstance(width, Integral | dict) for width in layers)


def _how_to_encode(space: spaces.Space) -> str:
    if _can_flatten(space):
        return FLATTEN
    if keys := [key for key, part in by_key(space).items() if _can_flatten(part)]:
        return (
            f"{WRAP} pass FlattenObservation(FilterObservation(env, {keys})), and use an Mlp policy. "
            "That drops the other keys; if the agent needs them, encode them with TransformObservation."
        )
    return (
        f"{WRAP} pass TransformObservation(env, encode, space), where space is a Box, and encode turns an "
        "observation into an array of that fixed shape, for example by padding it."
    )


def _can_flatten(space: spaces.Space) -> bool:
    try:
        return isinstance(spaces.flatten_space(space), spaces.Box)
    except NotImplementedError:  # Gymnasium does not know the spaces of other packages, such as MiniGrid's missions.
        return False


def _counts_from_zero(space: Any) -> bool:
    is_flat = isinstance(space, spaces.Discrete) or (isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1)
    return is_flat and not np.any(space.start)


def _suggested_action_space(space: spaces.Space) -> str | None:
    if isinstance(space, spaces.Box):
        if space.dtype.kind != "f":
            return "a MultiDiscrete space, or a Box of floats"
        return None if space.is_bounded() else "a Box with finite bounds"
    if isinstance(space, spaces.MultiBinary):
        return None if isinstance(space.n, int) else "MultiBinary(n) with an integer n"
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None if _counts_from_zero(space) else "a Discrete or flat MultiDiscrete space that starts at 0"
    return "a Discrete, MultiDiscrete, MultiBinary or Box space"
