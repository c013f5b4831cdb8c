"""``predict`` for SB3's own policy classes, without the work that cannot change the action."""

from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch as th
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import BaseModel
from torch import nn

from sb3_reinforce.policies import FEEDFORWARD_POLICIES, replaces_a_method

# The likeliest actions, from the network's outputs.
MODES = {CategoricalDistribution: lambda logits: logits.argmax(1), DiagGaussianDistribution: lambda means: means}


def predict(policy: Any, *arguments: Any) -> Any:
    """``policy.predict(*arguments)``."""
    if type(policy) in FEEDFORWARD_POLICIES and not replaces_a_method(policy):
        return type(policy).predict(_Shortcuts(policy), *arguments)
    return policy.predict(*arguments)


@dataclass
class _Shortcuts:
    """Stands in for the policy in SB3's ``predict``, which still checks observations and converts actions."""

    policy: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def set_training_mode(self, mode: bool) -> None:
        # To set the mode of every layer takes as long as to run a small MLP.
        if not _is_in_mode(self.policy, mode):
            self.policy.set_training_mode(mode)

    def _predict(self, observations: Any, deterministic: bool = False, **masks: Any) -> th.Tensor:
        policy = self.policy
        if deterministic and type(policy.action_dist) in MODES and not replaces_a_method(policy.action_dist):
            features = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
            outputs = policy.action_net(policy.mlp_extractor.forward_actor(features))
            if isfinite(outputs.sum()):  # otherwise SB3's distribution reports the NaN
                return MODES[type(policy.action_dist)](outputs)
        return policy._predict(observations, deterministic, **masks)


def _is_in_mode(root: nn.Module, training: bool) -> bool:
    modules = [root]
    for module in modules:
        if module is not None:
            if module.training != training:
                return False
            modules += module._modules.values()  # type: ignore[arg-type]
    return True
