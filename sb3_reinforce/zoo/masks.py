"""The Zoo never passes action masks to ``predict``. Here the observations carry them."""

from typing import Any

import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


class _Array(np.ndarray):
    pass


class _Dict(dict):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy is a plain dict, because copying action_masks would copy the env.


class ObservationsWithMasks(VecEnvWrapper):
    """Gives each batch of observations an ``action_masks()`` method, which ``REINFORCE.predict`` looks for."""

    lets_envs_wait = True

    def reset(self) -> Any:
        return self._tagged(self.venv.reset())

    def step_wait(self) -> Any:
        observations, *rest = self.venv.step_wait()
        return self._tagged(observations), *rest

    def _tagged(self, observations: Any) -> Any:
        tagged: Any = _Dict(observations) if isinstance(observations, dict) else observations.view(_Array)
        tagged.action_masks = lambda: get_action_masks(self.venv)
        return tagged


def with_masks(env: VecEnv) -> VecEnv:
    return ObservationsWithMasks(env) if env.has_attr("action_masks") else env
