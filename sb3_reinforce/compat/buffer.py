"""A batch of episodes as an SB3 ``RolloutBuffer``, for callbacks to read and edit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_reinforce.episodes import Episodes
from sb3_reinforce.loss import advantages
from sb3_reinforce.observations import map_arrays


class EpisodeBuffer(RolloutBuffer):
    """Holds the episodes end to end, as if from one env: every array has the shape (steps, 1, ...).

    ``values`` are the baseline's predictions. The policy is trained on ``advantages`` and the
    baseline on ``returns``, as they stand after ``on_rollout_end``.
    """

    episodes: Episodes

    def reset(self) -> None:
        self.buffer_size = 0
        super().reset()
        vars(self).pop("episodes", None)

    def fill(self, episodes: Episodes, values: np.ndarray, log_probs: Callable[[Episodes], np.ndarray]) -> None:
        size = episodes.n_steps
        self.episodes = episodes
        self.buffer_size = self.pos = size
        self.full = True
        self.observations = map_arrays(
            lambda array, shape: array.reshape(size, 1, *shape), episodes.observations, self.obs_shape
        )
        self.actions = episodes.actions.reshape(size, 1, self.action_dim)
        self.rewards = episodes.rewards[:, None]
        self.episode_starts = (episodes.times == 0).astype(np.float32)[:, None]
        self.values = values[:, None]
        self.returns = episodes.returns[:, None]
        self.advantages = advantages(self.returns, self.values)
        self._compute_log_probs = log_probs
        vars(self).pop("log_probs", None)

    def episodes_and_advantages(self) -> tuple[Episodes, np.ndarray]:
        """What to train on, with any edits that callbacks have made."""
        self.episodes.returns = np.asarray(self.returns, np.float64).ravel()
        return self.episodes, np.asarray(self.advantages, np.float64).ravel()

    @cached_property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        """Evaluated on first use, since the update has no need of them."""
        return self._compute_log_probs(self.episodes)[:, None]

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """Redo the Monte Carlo returns after an edit to ``rewards``. Whole episodes need neither argument."""
        self.returns = replace(self.episodes, rewards=self.rewards.ravel()).returns[:, None]
        self.advantages = advantages(self.returns, self.values)

    def get(self, batch_size: int | None = None) -> Iterator[Any]:  # type: ignore[override]
        self.log_probs  # noqa: B018 - SB3 looks for them in __dict__
        for samples in super().get(batch_size):
            # Networks are float32, and so are the samples that PPO's buffer gives them.
            names = ("old_values", "advantages", "returns")
            yield samples._replace(**{name: getattr(samples, name).float() for name in names})


class DictEpisodeBuffer(EpisodeBuffer, DictRolloutBuffer):  # type: ignore[misc]
    """The same, for Dict observations."""
