"""The interface of a baseline."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies.actors import Actor


class Baseline(ABC):
    """Predicts each step's return. Subclass it and pass the class or an instance as ``baseline``.

    For every batch :meth:`predict` is called first and :meth:`fit` afterwards. The gradient stays unbiased as
    long as the prediction for a step uses nothing that the step's action could have changed.
    """

    #: True if predictions use the batch's other episodes. Their number is then fixed before the batch.
    compares_episodes = False
    #: The number of episodes to run from each start state, or None if starts are not shared.
    group_size: int | None = None
    #: True to run the deterministic policy once from each start state, into ``episodes.references``.
    greedy_reference = False

    actor: Actor
    ranks: Ranks
    saved_attributes: tuple[str, ...] = ()  # what a built-in baseline has learned, as plain data or tensors

    @abstractmethod
    def predict(self, episodes: Episodes) -> np.ndarray:
        """One prediction of ``episodes.returns`` per step."""

    def fit(self, episodes: Episodes) -> None:  # noqa: B027 - optional
        """Learn from a batch, for the sake of later ones."""

    def before_step(self, episodes: Episodes) -> None:  # noqa: B027 - optional
        """The last moment at which the policy is the one that sampled these episodes."""

    def checked_prediction(self, episodes: Episodes) -> np.ndarray:
        values = np.asarray(self.predict(episodes), np.float64)
        if values.shape != (episodes.n_steps,):
            raise ValueError(
                f"{type(self).__name__}.predict must return one number per step, of shape ({episodes.n_steps},), "
                f"not of shape {values.shape}."
            )
        return values

    def bind(self, actor: Actor, ranks: Ranks) -> None:
        self.actor, self.ranks = actor, ranks

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.saved_attributes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, Actor | Ranks)}


class NoBaseline(Baseline):
    """Subtracts nothing."""

    def predict(self, episodes: Episodes) -> np.ndarray:
        return np.zeros(episodes.n_steps)
