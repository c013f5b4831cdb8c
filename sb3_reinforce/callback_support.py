"""What SB3's callbacks expect to find."""

from itertools import count
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, ProgressBarCallback
from stable_baselines3.common.utils import obs_as_tensor

from sb3_reinforce.collection import StepHook
from sb3_reinforce.distributions import log_prob


class StepLocals(dict):
    """A callback's ``locals``. PPO's three tensors, which few callbacks read, are computed when one does."""

    LAZY = ("obs_tensor", "values", "log_probs")

    @th.no_grad()
    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(
                f"{name} is not available before the first step or for an LSTM" if name in self.LAZY else name
            )
        actor = self["self"].actor
        observations = obs_as_tensor(self["obs"], actor.device)
        if name == "obs_tensor":
            return observations
        if name == "values":
            return actor.policy.predict_values(observations)
        distribution, _ = actor.act(observations, self["action_masks"], None)
        actions = th.as_tensor(self["actions"], dtype=th.float32, device=actor.device)
        return log_prob(distribution, actions.flatten(1) if actions.ndim > 2 else actions)

    def __contains__(self, name: object) -> bool:
        if name in self.LAZY and "obs" in self and (name == "obs_tensor" or not self["self"].actor.recurrent):
            return True
        return super().__contains__(name)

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


def step_hook(model: BaseAlgorithm, callback: BaseCallback) -> StepHook:
    """What SB3's own loop does after each step: count it, and show it to the callback."""
    n_envs, steps = model.n_envs, count()
    model._last_episode_starts = np.ones(n_envs, bool)

    def count_step(*_: Any) -> bool:
        model.num_timesteps += n_envs
        return True

    def call_back(
        obs: Any, masks: Any, actions: Any, clipped: Any, new_obs: Any, rewards: Any, dones: Any, infos: Any
    ) -> bool:
        model.num_timesteps += n_envs
        model._last_obs = obs
        callback.update_locals(
            {
                "obs": obs,
                "action_masks": masks,
                "actions": actions.reshape(clipped.shape),
                "clipped_actions": clipped,
                "new_obs": new_obs,
                "rewards": rewards,
                "dones": dones,
                "infos": infos,
                "n_steps": next(steps),
            }
        )
        go_on = callback.on_step()
        model._last_obs, model._last_episode_starts = new_obs, dones
        return go_on

    return count_step if does_nothing(callback) else call_back
