"""Records steps in the order in which envs take them, and sorts them into episodes."""

from typing import Any

import numpy as np

from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import Observations, by_key
from sb3_reinforce.returns import first_steps


class Column:
    """Rows in one growing block of bytes: cheap to add to, and a copy of whatever the env may reuse."""

    def __init__(self, example: np.ndarray, dtype: Any = None) -> None:
        self.data = bytearray()
        self.dtype = np.dtype(dtype or example.dtype)
        self.shape = example.shape[1:]

    def add(self, array: np.ndarray, rows: np.ndarray | None) -> None:
        self.data += np.asarray(array if rows is None else array[rows], self.dtype).tobytes()

    def finish(self, order: np.ndarray | None) -> np.ndarray:
        array = np.frombuffer(self.data, self.dtype).reshape(-1, *self.shape)
        self.data = bytearray()
        return array if order is None else array.take(order, axis=0)


class DictColumn:
    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns

    def add(self, arrays: dict[str, np.ndarray], rows: np.ndarray | None) -> None:
        for key, column in self.columns.items():
            column.add(arrays[key], rows)

    def finish(self, order: np.ndarray | None) -> dict[str, np.ndarray]:
        return {key: column.finish(order) for key, column in self.columns.items()}


class Recording:
    """Keeps the steps of envs that are running an episode to be learned from, and no others."""

    def __init__(self, n_envs: int, observation_space: Any) -> None:
        self.observation_space = observation_space
        self.step = 0
        self.running: dict[int, int] = {}  # env: episode
        self.began_at: list[int] = []
        self.lengths: list[int] = []  # 0 until the episode ends, and for good if it is abandoned
        self.groups: list[int] = []
        self.summaries: list[dict | None] = []
        self.successes: list[bool | None] = []
        self.final_observations: dict[int, Any] = {}
        self._episode_of_env = np.full(n_envs, -1, np.int32)
        self._changed = True
        self._rows: np.ndarray | None = None  # the running envs; None for all
        self._row_episodes = b""
        self._episodes = bytearray()
        self._episode_bytes_per_step: list[int] = []

    def begin(self, env: int, group: int) -> None:
        self.running[env] = self._episode_of_env[env] = len(self.lengths)
        self.began_at.append(self.step)
        self.lengths.append(0)
        self.groups.append(group)
        self.summaries.append(None)
        self.successes.append(None)
        self._changed = True

    def drop(self, env: int) -> int:
        self._episode_of_env[env] = -1
        self._changed = True
        return self.running.pop(env)

    def end(self, env: int, info: dict[str, Any], keep_final: bool) -> int:
        """Close the env's episode and return its length."""
        episode = self.drop(env)
        length = self.lengths[episode] = self.step - self.began_at[episode]
        self.summaries[episode], self.successes[episode] = info.get("episode"), info.get("is_success")
        if keep_final and info.get("TimeLimit.truncated"):
            self.final_observations[episode] = info["terminal_observation"]
        return length

    def add_decision(self, observations: Any, actions: np.ndarray, masks: np.ndarray | None) -> None:
        if self._changed:
            if self.step == 0:
                self._make_columns(observations, actions, masks)
            everyone = len(self.running) == len(self._episode_of_env)
            self._rows = None if everyone else np.flatnonzero(self._episode_of_env >= 0)
            self._row_episodes = (self._episode_of_env if everyone else self._episode_of_env[self._rows]).tobytes()
            self._changed = False
        self._observations.add(observations, self._rows)
        self._actions.add(actions, self._rows)
        if masks is not None:
            self._masks.add(masks, self._rows)

    def add_rewards(self, rewards: np.ndarray) -> None:
        self._rewards.add(rewards, self._rows)
        self._episodes += self._row_episodes
        self._episode_bytes_per_step.append(len(self._row_episodes))
        self.step += 1

    def _make_columns(self, observations: Observations, actions: np.ndarray, masks: np.ndarray | None) -> None:
        # Wrappers may return floats for an integer space, and an env may start with integers in a float space.
        space = by_key(self.observation_space)
        columns = {
            key: Column(array, np.result_type(array, space[key].dtype)) for key, array in by_key(observations).items()
        }
        self._observations: Any = DictColumn(columns) if isinstance(observations, dict) else columns[None]
        self._actions = Column(actions)
        self._rewards = Column(np.empty(0))
        self._masks: Any = None if masks is None else Column(masks)

    def finish(self, by_group: bool) -> tuple[Episodes, dict[int, Any]]:
        """The finished episodes, and the final observations kept for them by their new numbers."""
        lengths, groups = np.array(self.lengths), np.array(self.groups)
        kept = np.flatnonzero(lengths)
        if by_group:
            kept = kept[np.argsort(groups[kept], kind="stable")]
        order = self._row_order(lengths, kept)
        numbers = kept.tolist()
        episodes = Episodes(
            self._observations.finish(order),
            self._actions.finish(order),
            self._rewards.finish(order),
            lengths[kept],
            masks=self._masks and self._masks.finish(order),
            groups=groups[kept] if by_group else None,
            statistics=[(self.summaries[n], self.successes[n]) for n in numbers],
        )
        finals = self.final_observations
        return episodes, {new: finals[old] for new, old in enumerate(numbers) if old in finals} if finals else {}

    def _row_order(self, lengths: np.ndarray, kept: np.ndarray) -> np.ndarray | None:
        """The recorded rows of the kept episodes, episode after episode; None if that is how they stand."""
        if len(self._episode_of_env) == 1 and np.array_equal(kept, np.arange(len(lengths))):
            return None
        episode = np.frombuffer(self._episodes, np.int32)
        step = np.repeat(np.arange(self.step), np.array(self._episode_bytes_per_step) // episode.itemsize)
        total = lengths.sum()
        shift = np.full(len(lengths), total)  # abandoned rows all land on one spare place at the end
        shift[kept] = first_steps(lengths[kept]) - np.array(self.began_at)[kept]
        order = np.empty(total + 1, np.int64)
        order[np.minimum(shift[episode] + step, total)] = np.arange(len(episode))
        return order[:total]
