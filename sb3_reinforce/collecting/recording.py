"""Records steps in the order in which the envs take them, and sorts them into episodes."""

from typing import Any

import numpy as np

from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import Observations, by_key
from sb3_reinforce.returns import first_steps

WIDE_ROW_BYTES = 256


class Column:
    """Rows in one growing block of bytes. That is cheap to add to, and copies arrays that the env may reuse."""

    def __init__(self, example: np.ndarray, dtype: Any = None) -> None:
        self.data = bytearray()
        self.dtype = np.dtype(dtype or example.dtype)
        self.shape = example.shape[1:]

    def add(self, array: np.ndarray, rows: np.ndarray | None) -> None:
        array = array if rows is None else array.take(rows, axis=0)
        self.data += np.ascontiguousarray(array, self.dtype).data

    def finish(self, order: np.ndarray | None) -> np.ndarray:
        array = np.frombuffer(self.data, self.dtype).reshape(-1, *self.shape)
        self.data = bytearray()
        if order is None:
            return array
        return array.take(order, axis=0) if array[0].nbytes <= WIDE_ROW_BYTES else _taken_in_place(array, order)


def _taken_in_place(array: np.ndarray, order: np.ndarray) -> np.ndarray:
    """``array[order]``, for rows such as images that must not be held twice. Each row is moved once."""
    sources = [*order.tolist(), *np.setdiff1d(np.arange(len(array)), order).tolist()]
    for start in range(len(order)):
        if sources[start] == start:
            continue
        first, place = array[start].copy(), start
        while (source := sources[place]) != start:  # follow one cycle of the permutation
            array[place], sources[place] = array[source], place
            place = source
        array[place], sources[place] = first, place
    return array[: len(order)]


class DictColumn:
    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns

    def add(self, arrays: dict[str, np.ndarray], rows: np.ndarray | None) -> None:
        for key, column in self.columns.items():
            column.add(arrays[key], rows)

    def finish(self, order: np.ndarray | None) -> dict[str, np.ndarray]:
        return {key: column.finish(order) for key, column in self.columns.items()}


class Recording:
    """Keeps the steps of the episodes that are to be learned from, and no others.

    :param has_reset_steps: Each episode ends with a reset step, in which the env only reports its end and resets.
    """

    def __init__(self, n_envs: int, observation_space: Any, has_reset_steps: bool) -> None:
        self.observation_space, self.reset_steps = observation_space, int(has_reset_steps)
        self.step = self.last_ending = 0  # the number of steps so far, and that at which an episode last ended
        self.running: dict[int, int] = {}  # env: episode
        self.steps_of_env, self.episodes_of_env = [0] * n_envs, [0] * n_envs  # of finished episodes
        # One entry per episode:
        self.began_at: list[int] = []
        self.lengths: list[int] = []  # 0 until the episode ends, and for good if it is dropped
        self.groups: list[int] = []
        self.statistics: list[Any] = []
        self.endings: list[Any] = []
        self.truncated: list[int] = []  # the episodes that a time limit ended
        self._episode_of_env = np.full(n_envs, -1, np.int32)
        self._envs: np.ndarray | None = None
        self._changed = True
        self._episode_of_row, self._rows_per_step = bytearray(), bytearray()

    def begin(self, env: int, group: int) -> None:
        if env in self.running:
            raise ValueError(
                f"A wrapper hid the end of an episode of env {env}. Such episodes cannot share a start, and the "
                "wrapper must not declare lets_envs_wait."
            )
        self.running[env] = self._episode_of_env[env] = len(self.lengths)
        self.began_at.append(self.step)
        self.lengths.append(0)
        self.groups.append(group)
        self.statistics.append(None)
        self.endings.append(None)
        self._changed = True

    def played(self, env: int) -> tuple[int, int]:
        """The env's episodes and steps, if its running episode ends with the current step."""
        episode = self.running.get(env)
        if episode is None:
            return self.episodes_of_env[env], self.steps_of_env[env]
        return self.episodes_of_env[env] + 1, self.steps_of_env[env] + self.step - self.began_at[
            episode
        ] - self.reset_steps

    def drop(self, env: int) -> int:
        self._episode_of_env[env] = -1
        self._changed = True
        return self.running.pop(env)

    def end(self, env: int, info: dict[str, Any], final_observation: Any) -> None:
        episode = self.drop(env)
        length = self.lengths[episode] = self.step - self.began_at[episode] - self.reset_steps
        self.episodes_of_env[env] += 1
        self.steps_of_env[env] += length
        self.last_ending = self.step
        self.statistics[episode] = info.get("episode"), info.get("is_success")
        self.endings[episode] = final_observation
        if info.get("TimeLimit.truncated"):
            self.truncated.append(episode)

    def add_decision(self, envs: np.ndarray | None, observations: Any, actions: np.ndarray, masks: Any) -> None:
        """Begin a step. The arrays have one row for each of these envs, or for all if that is None."""
        if self._changed or envs is not self._envs:
            if self.step == 0:
                self._make_columns(observations, actions, masks)
            episodes = self._episode_of_env if envs is None else self._episode_of_env[envs]
            self._rows = None if len(self.running) == len(episodes) else np.flatnonzero(episodes >= 0)
            self._reward_rows = self._rows if envs is None else envs if self._rows is None else envs[self._rows]
            self._episodes = (episodes if self._rows is None else episodes[self._rows]).tobytes()
            self._count = np.int32(len(self.running)).tobytes()
            self._envs, self._changed = envs, False
        self._observations.add(observations, self._rows)
        self._actions.add(actions, self._rows)
        if masks is not None:
            self._masks.add(masks, self._rows)
        self._episode_of_row += self._episodes
        self._rows_per_step += self._count
        self.step += 1

    def add_rewards(self, rewards: np.ndarray) -> None:
        """Complete the step, with one reward for every env."""
        self._rewards.add(rewards, self._reward_rows)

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

    def finish(self, by_group: bool) -> Episodes:
        """The finished episodes."""
        lengths, groups = np.array(self.lengths), np.array(self.groups)
        kept = np.flatnonzero(lengths)
        if by_group:
            kept = kept[np.argsort(groups[kept], kind="stable")]
        rewards, order = self._rewards.finish(None), None
        if len(self._episode_of_env) > 1 or len(rewards) > lengths.sum() or np.any(np.diff(kept) < 0):
            rewards, order = self._sorted(rewards, lengths, kept)
        numbers = kept.tolist()
        return Episodes(
            self._observations.finish(order),
            self._actions.finish(order),
            rewards,
            lengths[kept],
            masks=self._masks and self._masks.finish(order),
            groups=groups[kept] if by_group else None,
            statistics=[self.statistics[number] for number in numbers],
            endings=[self.endings[number] for number in numbers],
            truncated=np.bincount(self.truncated, minlength=len(lengths))[kept] > 0,
        )

    def _sorted(self, rewards: np.ndarray, lengths: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards of the kept episodes, episode after episode, and the recorded rows in that order."""
        episode = np.frombuffer(self._episode_of_row, np.int32)
        time = np.repeat(np.arange(self.step), np.frombuffer(self._rows_per_step, np.int32))
        time -= np.array(self.began_at)[episode]
        first = np.zeros(len(lengths), int)
        first[kept] = first_steps(lengths[kept])
        is_step, total = time < lengths[episode], lengths.sum()
        order = np.empty(total + 1, int)  # reset steps and those of dropped episodes all go to the spare last place
        order[np.where(is_step, first[episode] + time, total)] = np.arange(len(episode))
        in_order = rewards[order[:total]]
        # A reset step brings the reward of the last real one.
        in_order[first[kept] + lengths[kept] - 1] += np.bincount(episode[~is_step], rewards[~is_step], len(lengths))[
            kept
        ]
        return in_order, order[:total]
