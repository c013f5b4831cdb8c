"""Refuses the spaces that SB3's policies would crash on or misread, and names the wrapper that fixes each."""

from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

from sb3_reinforce.observations import by_key
from sb3_reinforce.policies.named import POLICY_ALIASES


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    for part in by_key(observation_space).values():
        if not (isinstance(part, spaces.Box | spaces.MultiBinary) and part.shape) and not _counts_from_zero(part):
            raise ValueError(
                f"SB3's policies cannot read the observation space {part}. Wrap the env in "
                "gymnasium.wrappers.FlattenObservation, or in TransformObservation for an encoding of your own."
            )
    wanted = _wanted_instead(action_space)
    if wanted:
        raise ValueError(
            f"SB3's policies cannot act in the space {action_space}. Wrap the env in "
            f"gymnasium.wrappers.TransformAction so that it takes {wanted}."
        )


def check_policy_fits(
    policy_class: type, policy_kwargs: dict[str, Any], use_sde: bool, observation_space: Any, action_space: Any
) -> None:
    if use_sde and not isinstance(action_space, spaces.Box):
        raise ValueError("use_sde needs continuous (Box) actions.")
    if issubclass(policy_class, MaskableActorCriticPolicy) and isinstance(action_space, spaces.Box):
        raise ValueError("A maskable policy needs discrete actions, but the action space is a Box.")
    if "features_extractor_class" in policy_kwargs:
        return
    single_input = [cls for name, cls in POLICY_ALIASES.items() if "Mlp" in name or "Cnn" in name]
    if policy_class in single_input and isinstance(observation_space, spaces.Dict):
        raise ValueError("Dict observations need a MultiInput policy.")
    has_multi_discrete = any(isinstance(part, spaces.MultiDiscrete) for part in by_key(observation_space).values())
    if issubclass(policy_class, RecurrentActorCriticPolicy) and has_multi_discrete:
        raise ValueError(
            "sb3-contrib's LSTM policies cannot read MultiDiscrete observations. "
            "Wrap the env in gymnasium.wrappers.FlattenObservation."
        )


def _counts_from_zero(space: Any) -> bool:
    is_flat = isinstance(space, spaces.Discrete) or (isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1)
    return is_flat and not np.any(space.start)


def _wanted_instead(space: spaces.Space) -> str | None:
    if isinstance(space, spaces.Box):
        if space.dtype.kind != "f":
            return "a MultiDiscrete space, or a Box of floats"
        return None if space.is_bounded() else "a Box with finite bounds"
    if isinstance(space, spaces.MultiBinary):
        return None if isinstance(space.n, int) else "MultiBinary(n) with an integer n"
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None if _counts_from_zero(space) else "a Discrete or flat MultiDiscrete space that starts at 0"
    return "a Discrete, MultiDiscrete, MultiBinary or Box space"
