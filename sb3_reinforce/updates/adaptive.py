"""The default rule: a natural step that needs no tuning."""

from dataclasses import dataclass

from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce.policies.units import Coordinates
from sb3_reinforce.updates.base import UpdateInputs
from sb3_reinforce.updates.natural import NaturalUpdate

DECAY = 0.9  # the weight that earlier batches keep in the typical size of the gradient


@dataclass
class AdaptiveUpdate(NaturalUpdate):
    """A natural step for the standardised weights. Unless ``target_kl`` is given, the step chooses its own KL.

    ``min_std`` is a share of the action's larger bound.
    """

    target_kl: float | Schedule | None = None  # type: ignore[assignment]
    damping: float = 0.2
    fisher_steps: int = 512
    min_std: float = 1e-5

    @property
    def chooses_its_kl(self) -> bool:
        return self.target_kl is None

    def coordinates(self, inputs: UpdateInputs) -> Coordinates:
        return inputs.actor.units

    def kl_for(self, inputs: UpdateInputs, gradient_size: float, n_steps: float) -> float:
        if not self.chooses_its_kl:
            return super().kl_for(inputs, gradient_size, n_steps)
        # A batch with less to say than usual takes a shorter step. At full length, noise would undo a good policy.
        size = gradient_size * inputs.loss.divisor / n_steps**0.5  # for pure noise, the same in a batch of any size
        total, weight = DECAY * self.memory.get("total", 0) + size, DECAY * self.memory.get("weight", 0) + 1
        self.memory = self.memory | {"total": total, "weight": weight}
        typical = total / weight
        return inputs.experience.target_kl(n_steps) * min(1, size / typical) ** 2
