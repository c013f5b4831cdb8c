"""A batch of episodes as an SB3 ``RolloutBuffer``, for callbacks to read and edit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_reinforce.episodes import Episodes
from sb3_reinforce.loss import advantages
from sb3_reinforce.objectives import Weighing
from sb3_reinforce.observations import map_arrays

type PerStep = Callable[[Episodes], np.ndarray]


class EpisodeBuffer(RolloutBuffer):
    """Holds the episodes end to end, as if from one env: every array has the shape (steps, 1, ...).

    ``values`` are the baseline's predictions. The policy is trained on ``advantages`` and the
    baseline on ``returns``, as they stand after ``on_rollout_end``. An objective that ranks episodes gives the
    ``advantages`` itself, and the ``values`` are then 0.
    """

    episodes: Episodes
    ranking_weights: np.ndarray | None = None
    rewards_were_edited = False

    def reset(self) -> None:
        self.buffer_size = 0
        super().reset()
        for name in ("episodes", "_predictions", "rewards_were_edited"):
            vars(self).pop(name, None)

    def fill(
        self,
        episodes: Episodes,
        predict: PerStep,
        log_probs: PerStep,
        rank: Callable[[Episodes], Weighing] | None = None,
    ) -> None:
        """``predict`` is the baseline's, ``log_probs`` the policy's, and ``rank`` that of any ranking objective."""
        size = episodes.n_steps
        self.episodes, self.gamma = episodes, episodes.gamma
        self.buffer_size = self.pos = size
        self.full = True
        self.observations = map_arrays(
            lambda array, shape: array.reshape(size, 1, *shape), episodes.observations, self.obs_shape
        )
        self.actions = episodes.actions.reshape(size, 1, self.action_dim)
        self.rewards = episodes.rewards[:, None]
        self.episode_starts = (episodes.times == 0).astype(np.float32)[:, None]
        self._predict, self._compute_log_probs, self._rank = predict, log_probs, rank
        vars(self).pop("log_probs", None)
        self._compare_with_baseline(predict_anew=True)

    def _compare_with_baseline(self, predict_anew: bool) -> None:
        if predict_anew:
            self._predictions = (np.zeros(self.pos) if self._rank else self._predict(self.episodes))[:, None]
            self.values = self._predictions.copy()
        self.returns = self.episodes.returns[:, None].copy()
        if self._rank:
            self.ranking_weights, ranked = self._rank(self.episodes)
            self.advantages = ranked[:, None]
        else:
            self.ranking_weights, self.advantages = None, advantages(self.returns, self.values)

    def episodes_and_advantages(self) -> tuple[Episodes, np.ndarray]:
        """What to train on, with any edits that callbacks have made."""
        self.episodes.returns = np.asarray(self.returns, np.float64).ravel()
        return self.episodes, np.asarray(self.advantages, np.float64).ravel()

    @cached_property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        """Evaluated on first use, since the update has no need of them."""
        return self._compute_log_probs(self.episodes)[:, None]

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """Redo the returns and the baseline after an edit to ``rewards``. Whole episodes need neither argument."""
        edited = replace(self.episodes, rewards=np.asarray(self.rewards, np.float64).ravel())
        self.rewards_were_edited |= not np.array_equal(edited.returns, self.episodes.returns)
        if edited.references is not None and self.rewards_were_edited:
            raise ValueError(
                "The baseline's greedy reference episodes are not in the buffer, so their rewards would stay unedited. "
                'Edit self.locals["rewards"] in _on_step, or wrap the env.'
            )
        self.episodes = edited
        # If a callback has overwritten the values, they are kept.
        self._compare_with_baseline(predict_anew=np.array_equal(self.values, self._predictions))

    def get(self, batch_size: int | None = None) -> Iterator[Any]:  # type: ignore[override]
        self.log_probs  # noqa: B018 - SB3 looks for them in __dict__
        for samples in super().get(batch_size):
            # Networks are float32, and so are the samples that PPO's buffer gives them.
            names = ("old_values", "advantages", "returns")
            yield samples._replace(**{name: getattr(samples, name).float() for name in names})


class DictEpisodeBuffer(EpisodeBuffer, DictRolloutBuffer):  # type: ignore[misc]
    """The same, for Dict observations."""
