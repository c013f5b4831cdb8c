"""Tells which parts of a policy are known to run as their libraries wrote them, so that a shortcut may replace them."""

from contextlib import suppress
from functools import cache, partial
from types import SimpleNamespace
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


def unrolled(module: nn.Module) -> list[nn.Module]:
    """The layers that it applies one after another, if that is all that it does. Otherwise the module itself."""
    if not is_exactly(module, type(module)) or not any(True for _ in module.children()):
        return [module]
    chain = list(module) if type(module) is nn.Sequential else _chain_of(module)
    return [module] if chain is None else [layer for part in chain for layer in unrolled(part)]


def _chain_of(module: Any) -> list[nn.Module] | None:
    """Runs its ``forward`` on stand-ins, which support nothing but passing each layer's output to the next."""
    chain: list[nn.Module] = []
    values = [object()]

    def call(layer: nn.Module, inputs: object) -> object:
        if inputs is not values[-1]:
            raise TypeError("This is not a chain.")
        chain.append(layer)
        values.append(object())
        return values[-1]

    calls = {name: partial(call, layer) for name, layer in module.named_children()}
    with suppress(Exception):
        forward = type(module).forward
        # Code that names anything but its layers might tell the stand-ins from the real things.
        plain = set(forward.__code__.co_names) <= calls.keys() and not forward.__closure__
        if (
            plain
            and inherits(module, "__call__", nn.Module)
            and forward(SimpleNamespace(**calls), values[0]) is values[-1]
        ):
            return chain
    return None


def has_stock_wiring(policy: Any, *other_classes: type) -> bool:
    """Whether its distribution comes from the extractor, any LSTM, ``forward_actor`` and ``action_net``, in turn."""
    classes = ActorCriticPolicy, MaskableActorCriticPolicy, RecurrentActorCriticPolicy, *other_classes
    return all(inherits(policy, method, *classes) for method in ("get_distribution", "_get_action_dist_from_latent"))
