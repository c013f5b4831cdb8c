"""``reward_fn``: rewards that the user computes for a whole batch, after it has been played."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import map_arrays

type RewardFunction = Callable[[Episodes], Any]


@dataclass(frozen=True)
class Unsaved:
    """Stands for the ``reward_fn`` of a loaded model until it is given one."""

    name: str

    def __call__(self, episodes: Episodes | None = None) -> None:
        raise ValueError(
            f"This model was trained with a reward_fn, which is not saved ({self.name}). Pass it to "
            "load(..., reward_fn=...) or assign model.reward_fn. To go on with the env's rewards alone, give None."
        )


def name_of(reward_fn: RewardFunction) -> str:
    if isinstance(reward_fn, Unsaved):
        return reward_fn.name
    return getattr(reward_fn, "__qualname__", type(reward_fn).__qualname__)


def is_same(old: RewardFunction | None, new: RewardFunction | None) -> bool:
    """Whether totals under the two can be compared. A function that was not saved is known by its name."""
    return old == new or (isinstance(old, Unsaved) and new is not None and old.name == name_of(new))


def scored(episodes: Episodes, reward_fn: RewardFunction, env_actions: np.ndarray) -> Episodes:
    """With the function's numbers added to the rewards, and to the returns that are logged."""
    # It gets copies, since an edit in place would change what is learned from.
    arrays = {name: getattr(episodes, name) for name in ("observations", "rewards", "lengths", "masks", "groups")}
    copies = {name: map_arrays(np.copy, array) for name, array in arrays.items() if array is not None}
    copies["endings"] = deepcopy(episodes.endings)
    scores = _per_step(reward_fn(replace(episodes, actions=env_actions, **copies)), episodes)

    result = replace(episodes, rewards=episodes.rewards + scores)
    added = np.add.reduceat(scores, episodes.first_steps).tolist()
    rows = zip(episodes.statistics, added, result.totals.tolist(), episodes.lengths.tolist(), strict=True)
    result.statistics = [
        ({**summary, "r": summary["r"] + score} if summary else {"r": total, "l": length}, success)
        for (summary, success), score, total, length in rows
    ]
    return result


def _per_step(returned: Any, episodes: Episodes) -> np.ndarray:
    """A number for an episode is the reward of its last step."""
    wanted = (
        f"reward_fn must return one number for each of the {episodes.n_episodes} episodes, or for each of their "
        f"{episodes.n_steps} steps"
    )
    try:
        scores = np.array(returned.tolist() if isinstance(returned, th.Tensor) else returned, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{wanted}, in one flat array or list: {error}") from error
    if scores.shape not in ((episodes.n_episodes,), (episodes.n_steps,)):
        raise ValueError(f"{wanted}, not {'None' if returned is None else f'the shape {scores.shape}'}.")
    per_step = scores
    if len(scores) != episodes.n_steps:
        per_step = np.zeros(episodes.n_steps)
        per_step[episodes.last_steps] = scores
    if len(bad := np.flatnonzero(~np.isfinite(per_step))):
        number = np.searchsorted(episodes.last_steps, bad[0])
        raise ValueError(
            f"reward_fn returned {per_step[bad[0]]} for episode {number}, so nothing is learned from this batch. Give "
            f"an invalid episode a low, finite score. Its actions were {episodes[number].actions}."
        )
    return per_step
