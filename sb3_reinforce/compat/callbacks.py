"""What SB3's callbacks expect to find."""

import warnings
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback, ProgressBarCallback
from stable_baselines3.common.utils import obs_as_tensor

from sb3_reinforce.collecting.loop import EnvStep
from sb3_reinforce.policies.distributions import log_prob


class StepLocals(dict):
    """A callback's ``locals``. PPO's three tensors, which few callbacks read, are computed when one does."""

    LAZY = ("obs_tensor", "values", "log_probs")

    @th.no_grad()
    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(
                f"{name} is not available before the first step or for a policy with memory"
                if name in self.LAZY
                else name
            )
        actor = self["self"].actor
        observations = obs_as_tensor(self["obs"], actor.device)
        if name == "obs_tensor":
            return observations
        if name == "values":
            return actor.policy.predict_values(observations)
        distribution = actor.distribution_for(observations, self["action_masks"])
        actions = actor.action_tensor(self["actions"])
        return log_prob(distribution, actions.flatten(1) if actions.ndim > 2 else actions)

    def __contains__(self, name: object) -> bool:
        if name in self.LAZY and "obs" in self and (name == "obs_tensor" or not self["self"].actor.recurrent):
            return True
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default


class ProgressBar(ProgressBarCallback):
    """Follows the model's step count, which covers all ranks, up to the total, and shows the mean return."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self.first_step = self.num_timesteps

    def _on_step(self) -> bool:
        if self.n_calls % 64 == 0:
            self._catch_up()
        return True

    def _on_rollout_end(self) -> None:
        if episodes := self.model.ep_info_buffer:
            self.pbar.set_description_str(f"return {sum(each['r'] for each in episodes) / len(episodes):.4g}", False)
        self._catch_up()

    def _on_training_end(self) -> None:
        if hasattr(self, "pbar"):  # the Zoo also calls this after an error that came before the start
            super()._on_training_end()

    def _catch_up(self) -> None:
        self.pbar.update(min(self.model.num_timesteps - self.first_step, self.pbar.total) - self.pbar.n)


def is_empty_callback(callback: BaseCallback) -> bool:
    """Whether this is what SB3 makes of ``callback=None``."""
    return type(callback) is ConvertCallback and callback.callback is None


def warn_of_unscored_evaluation(callback: BaseCallback | None) -> None:
    """For a model with a ``reward_fn``."""
    if isinstance(callback, EvalCallback):
        warnings.warn(
            "EvalCallback sees only the env's rewards, and not those of reward_fn, so its means and its best model "
            "leave those out. Evaluate with model.run_episodes(n).totals instead.",
            stacklevel=1,
        )
    elif callback is not None:
        for child in (*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)):
            warn_of_unscored_evaluation(child if isinstance(child, BaseCallback) else None)


def call_on_step(callback: BaseCallback, number: int, step: EnvStep) -> bool:
    """Call the callback with one step of the envs in its ``locals``."""
    actions = step.actions.reshape(step.clipped_actions.shape)
    callback.update_locals({**step._asdict(), "actions": actions, "n_steps": number})
    return callback.on_step()
