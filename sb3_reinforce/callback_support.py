"""What SB3's callbacks expect to find."""

from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, ProgressBarCallback

from sb3_reinforce.actors import Actor
from sb3_reinforce.distributions import log_prob


class StepLocals(dict):
    """A callback's ``locals``. Under PPO three of them are tensors that few callbacks read; here they cost only those."""

    def __init__(self, actor: Actor, given: dict[str, Any]) -> None:
        super().__init__(given)
        self.actor = actor
        self.lazy = ("obs_tensor",) if actor.recurrent else ("obs_tensor", "values", "log_probs")

    @th.no_grad()
    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        observations = self.actor.tensors(self["obs"])
        if name == "obs_tensor":
            return observations
        if name == "values":
            return self.actor.policy.predict_values(observations)
        distribution, _ = self.actor.act(observations, self["action_masks"], None)
        actions = th.as_tensor(self["actions"], dtype=th.float32, device=self.actor.device)
        return log_prob(distribution, actions.flatten(1) if actions.ndim > 2 else actions)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name in self.lazy and super().__contains__("obs"))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 - this is get()


class ProgressBar(ProgressBarCallback):
    """Follows the model's step count, which covers all ranks, and stops at the total although episodes run on."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self.first_step = self.num_timesteps

    def _on_step(self) -> bool:
        if self.n_calls % 64 == 0:
            self._catch_up()
        return True

    def _on_rollout_end(self) -> None:
        self._catch_up()

    def _catch_up(self) -> None:
        self.pbar.update(min(self.model.num_timesteps - self.first_step, self.pbar.total) - self.pbar.n)


def does_nothing(callback: BaseCallback) -> bool:
    """Whether this is SB3's stand-in for ``callback=None``."""
    return type(callback) is ConvertCallback and callback.callback is None
