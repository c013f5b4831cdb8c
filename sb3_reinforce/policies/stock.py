"""Tells which parts of a policy are known to run as their libraries wrote them, so that a shortcut may replace them."""

from functools import cache
from typing import Any

from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn


def is_exactly(instance: Any, *classes: type) -> bool:
    """Whether it is of one of these very classes, with no hook and no replaced method that could change it."""
    own, hooks = vars(instance), nn.modules.module
    return (
        type(instance) in classes
        and not any(callable(own[name]) for name in own.keys() & _attribute_names(instance.__class__))
        and not (own.get("_forward_hooks") or own.get("_forward_pre_hooks"))
        and not (hooks._global_forward_hooks or hooks._global_forward_pre_hooks)
    )


@cache
def _attribute_names(cls: type) -> set[str]:
    return set(dir(cls))


def inherits(instance: Any, method: str, *classes: type) -> bool:
    """Whether its method of this name is that of one of these classes."""
    function = getattr(getattr(instance, method, None), "__func__", None)
    return any(function is getattr(cls, method) for cls in classes)


def has_stock_wiring(policy: Any, *other_classes: type) -> bool:
    """Whether its distribution comes from the extractor, any LSTM, ``forward_actor`` and ``action_net``, in turn."""
    classes = ActorCriticPolicy, MaskableActorCriticPolicy, RecurrentActorCriticPolicy, *other_classes
    return all(inherits(policy, method, *classes) for method in ("get_distribution", "_get_action_dist_from_latent"))
