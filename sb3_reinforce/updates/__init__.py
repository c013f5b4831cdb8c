"""Update rules: how the gradient of the loss becomes a change of the policy's weights."""

from sb3_reinforce.updates.adaptive import AdaptiveUpdate
from sb3_reinforce.updates.base import UpdateInputs, UpdateRule
from sb3_reinforce.updates.natural import NaturalUpdate
from sb3_reinforce.updates.optimizer import OptimizerUpdate
from sb3_reinforce.updates.williams import WilliamsUpdate

__all__ = ["UPDATES", "UpdateInputs", "UpdateRule"]

UPDATES: dict[str, type[UpdateRule]] = {
    "adaptive": AdaptiveUpdate,
    "gradient": OptimizerUpdate,
    "natural": NaturalUpdate,
    "williams": WilliamsUpdate,
}
