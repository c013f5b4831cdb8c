"""The policies that can be chosen by name."""

from typing import Any

from gymnasium import spaces
from sb3_contrib.common.maskable import policies as maskable
from sb3_contrib.common.recurrent import policies as recurrent
from stable_baselines3.common import policies as sb3
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce.policies import lstm
from sb3_reinforce.policies.memory import MemoryPolicy
from sb3_reinforce.policies.pointer import PointerPolicy


class LinearPolicy(sb3.ActorCriticPolicy):
    """An ``ActorCriticPolicy`` with no hidden layer.

    Discrete actions follow a softmax over ``theta_a . s + bias_a``. Continuous ones follow a Gaussian with mean
    ``theta . s + mu`` and a learned sigma. ``theta`` is ``action_net.weight``, the bias or ``mu`` is
    ``action_net.bias``, and sigma is ``log_std.exp()``.
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        net_arch = kwargs.pop("net_arch", None) or []
        if net_arch.get("pi") if isinstance(net_arch, dict) else net_arch:
            raise ValueError(f'LinearPolicy has no hidden layer, but net_arch is {net_arch}. Use "MlpPolicy".')
        if isinstance(observation_space, spaces.Dict):
            kwargs.setdefault("features_extractor_class", CombinedExtractor)
        super().__init__(observation_space, action_space, lr_schedule, net_arch=net_arch, **kwargs)


POLICY_ALIASES: dict[str, type[sb3.BasePolicy]] = {
    "MlpPolicy": sb3.ActorCriticPolicy,
    "CnnPolicy": sb3.ActorCriticCnnPolicy,
    "MultiInputPolicy": sb3.MultiInputActorCriticPolicy,
    "LinearPolicy": LinearPolicy,
    "MaskableMlpPolicy": maskable.MaskableActorCriticPolicy,
    "MaskableCnnPolicy": maskable.MaskableActorCriticCnnPolicy,
    "MaskableMultiInputPolicy": maskable.MaskableMultiInputActorCriticPolicy,
    "MlpLstmPolicy": recurrent.RecurrentActorCriticPolicy,
    "CnnLstmPolicy": recurrent.RecurrentActorCriticCnnPolicy,
    "MultiInputLstmPolicy": recurrent.RecurrentMultiInputActorCriticPolicy,
    "MaskableMlpLstmPolicy": lstm.MaskableLstmPolicy,
    "MaskableCnnLstmPolicy": lstm.MaskableCnnLstmPolicy,
    "MaskableMultiInputLstmPolicy": lstm.MaskableMultiInputLstmPolicy,
    "PointerPolicy": PointerPolicy,
}
MASKABLE = maskable.MaskableActorCriticPolicy, lstm.MaskableLstmPolicy  # these need masks


def takes_masks(policy_class: type) -> bool:
    return issubclass(policy_class, (*MASKABLE, MemoryPolicy))


def is_stock(policy_class: type) -> bool:
    """Whether it is exactly one of the named classes, and so known to hold no code of the user's."""
    return policy_class in POLICY_ALIASES.values()
