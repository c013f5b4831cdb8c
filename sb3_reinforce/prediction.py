"""SB3's ``predict`` without setting each layer's mode anew, which takes as long as running a small MLP."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from sb3_reinforce.policies import is_stock, replaces_a_method


def predict(policy: Any, *arguments: Any) -> Any:
    """``policy.predict(*arguments)``."""
    if is_stock(type(policy)) and not replaces_a_method(policy) and _is_in_eval_mode(policy):
        return type(policy).predict(_KeepingItsMode(policy), *arguments)
    return policy.predict(*arguments)


@dataclass
class _KeepingItsMode:
    policy: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def set_training_mode(self, mode: bool) -> None:
        pass


def _is_in_eval_mode(root: nn.Module) -> bool:
    pending: list[Any] = [root]  # modules() would cost most of the gain
    while pending:
        if (module := pending.pop()) is not None:
            if module.training:
                return False
            pending += module._modules.values()
    return True
