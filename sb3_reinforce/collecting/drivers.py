"""Step and reset some of the envs of a ``VecEnv`` while the others wait.

A driver takes the place of the innermost ``VecEnv``, so any wrappers around that see one row per env as usual. The row
of a waiting env has a reward of 0, is not done, and repeats the info of an ordinary step,
since code may expect its keys.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.util import dict_to_obs, obs_space_info

from sb3_reinforce.collecting.env_checks import explain_bad_reward, reward_as_number
from sb3_reinforce.observations import by_key

# Asks for an env's next episode. Returns the arguments of the reset that begins it, or None if the env is to wait.
type Claim = Callable[[int], dict[str, Any] | None]


def without_ending(info: dict[str, Any]) -> dict[str, Any]:
    """The info less what tells of the end of an episode."""
    kept = {key: value for key, value in info.items() if key not in ("episode", "terminal_observation", "is_success")}
    return kept | {"TimeLimit.truncated": False}


class Driver(ABC):
    claim: Claim

    def __init__(self, base: Any) -> None:
        self.base, self.n_envs = base, base.num_envs
        self.playing: list[int] = []  # the envs that are not waiting; a new list after each change
        self.active: list[int] = []  # the envs that the next step advances: all, if they cannot really wait
        self.rewarded: list[int] = []  # the envs that were playing during the last step
        self.ended: list[int] = []  # those of them whose episode it ended
        self.freshly_reset: set[int] = set()  # the envs that have been reset and not stepped since
        self.infos_are_kept = False  # True if other code may hold on to an info

    def _claims(self, envs: Iterable[int]) -> dict[int, dict[str, Any]]:
        return {env: arguments for env in envs if (arguments := self.claim(env)) is not None}

    @abstractmethod
    def pause(self, envs: set[int]) -> None:
        """Let these envs wait from now on."""

    @abstractmethod
    def reset(self) -> Any:
        """Begin an episode in each env that can claim one."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]: ...


class SeparateEnvsDriver(Driver):
    """For envs that can be stepped one by one. An env is reset only when its next episode begins."""

    def __init__(self, base: Any) -> None:
        super().__init__(base)
        keys, shapes, dtypes = obs_space_info(base.observation_space)
        self._buffers = {key: np.zeros((self.n_envs, *shapes[key]), dtypes[key]) for key in keys}
        self._infos: list[Any] = [None] * self.n_envs  # of the last step
        self._array = self._buffers.get(None)  # type: ignore[call-overload]

    @abstractmethod
    def _envs_for(self, actions: np.ndarray) -> Sequence[Any]:
        """For each env, an object whose ``step`` returns the result of its action."""

    @abstractmethod
    def _reset_envs(self, starts: dict[int, dict[str, Any]]) -> Iterable[tuple[Any, ...]]: ...

    def reset(self) -> Any:
        starts = self._claims(range(self.n_envs))
        self.base._seeds, self.base.reset_infos = list(self.base._seeds), list(self.base.reset_infos)  # as SB3 does
        self._begin({env: arguments for env, arguments in starts.items() if arguments or env not in self.freshly_reset})
        self.freshly_reset -= starts.keys()
        self.active = self.playing = list(starts)
        return self._observations()

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        """What SB3's own step returns, without the deep copies that take half of its time."""
        rewards, dones, ended = np.zeros(self.n_envs), np.zeros(self.n_envs, bool), []
        infos, array, active, self.rewarded = self._infos.copy(), self._array, self.active, self.playing
        envs, copy_info = self._envs_for(actions), deepcopy if self.infos_are_kept else dict
        for env in active:
            try:
                observation, reward, terminated, truncated, info = envs[env].step(actions[env])
            except (TypeError, ValueError) as error:
                explain_bad_reward(error)
                raise
            rewards[env] = reward if isinstance(reward, float) else reward_as_number(reward)
            infos[env] = info = copy_info(info) if info else {}
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                dones[env], info["terminal_observation"] = True, deepcopy(observation)
                ended.append(env)
            elif array is None:
                self._store(env, observation)
            else:
                array[env] = observation
        if ended:
            starts = self._claims(ended)
            self._begin(starts)
            if len(starts) < len(ended):
                self.pause(set(ended) - starts.keys())
        before, self._infos, self.ended = self._infos, infos, ended
        if not before[0]:  # at the first step, envs that wait have no info of their own yet, and borrow one
            infos[:] = [info or without_ending(infos[active[0]]) for info in infos]
        if ended:
            self._infos = infos.copy()
            for env in ended:
                self._infos[env] = without_ending(before[env] or infos[env])
        self.base.buf_infos = infos
        return self._observations(), rewards, dones, infos

    def pause(self, envs: set[int]) -> None:
        self.active = self.playing = [env for env in self.playing if env not in envs]

    def _begin(self, starts: dict[int, dict[str, Any]]) -> None:
        """Reset these envs, using up the seeds and options that ``seed`` and ``set_options`` have left for them."""
        base, arguments = self.base, {}
        for env, own in starts.items():
            pending = {"seed": base._seeds[env], "options": base._options[env] or None}
            arguments[env] = {name: value for name, value in pending.items() if value is not None} | own
            base._seeds[env], base._options[env] = None, {}
        for env, (observation, info) in zip(starts, self._reset_envs(arguments), strict=True):
            self._store(env, observation)
            base.reset_infos[env] = info

    def _store(self, env: int, observation: Any) -> None:
        for key, buffer in self._buffers.items():
            buffer[env] = observation if key is None else observation[key]

    def _observations(self) -> Any:
        if self._array is not None:
            return self._array.copy()
        return dict_to_obs(self.base.observation_space, {key: array.copy() for key, array in self._buffers.items()})


class InProcessDriver(SeparateEnvsDriver):
    """For a ``DummyVecEnv``."""

    def _envs_for(self, actions: np.ndarray) -> Sequence[Any]:
        return self.base.envs

    def _reset_envs(self, starts: dict[int, dict[str, Any]]) -> Iterable[tuple[Any, ...]]:
        return (self.base.envs[env].reset(**arguments) for env, arguments in starts.items())


class SubprocessDriver(SeparateEnvsDriver):
    """For a ``SubprocVecEnv``. Its workers' own step would reset a finished env, so they are asked to call methods."""

    def __init__(self, base: Any) -> None:
        super().__init__(base)
        self._replies = [SimpleNamespace(step=lambda _, remote=remote: remote.recv()) for remote in base.remotes]

    def _envs_for(self, actions: np.ndarray) -> Sequence[Any]:
        for env in self.active:
            self.base.remotes[env].send(("env_method", ("step", (actions[env],), {})))
        return self._replies

    def _reset_envs(self, starts: dict[int, dict[str, Any]]) -> Iterable[tuple[Any, ...]]:
        for env, arguments in starts.items():
            self.base.remotes[env].send(("env_method", ("reset", (), arguments)))
        return [self.base.remotes[env].recv() for env in starts]


class WholeEnvDriver(Driver):
    """For a vector env that steps and resets all its copies at once. Those that should wait run on, unreported."""

    def __init__(self, base: Any) -> None:
        super().__init__(base)
        self.is_playing = np.zeros(self.n_envs, bool)
        self._observations: Any = None
        self.restarted: list[int] = []  # the copies whose episode the last step ended, reported or not
        self._seeded = False
        self._unchanged_starts: dict[int, list[bytes]] = {}

    def reset(self) -> Any:
        starts = self._claims(range(self.n_envs))
        seeds = [arguments["seed"] for arguments in starts.values() if arguments]
        self._seeded = bool(seeds)
        if seeds:
            seeds = [starts[env]["seed"] if env in starts else seeds[0] for env in range(self.n_envs)]
            # seed() can only count upwards, but the list that it returns is the one that reset() reads.
            if isinstance(pending := self.base.seed(seeds[0]), list):
                pending[:] = seeds
        if seeds or not self.freshly_reset:
            before, self._observations = self._observations, self.base.reset()
            self._refuse_idle_reset(before, seeds)
        self.freshly_reset = set()
        self.is_playing[:] = True
        self.active = list(range(self.n_envs))
        self.pause(set(range(self.n_envs)) - starts.keys())
        return self._observations

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        self._observations, rewards, dones, infos = self.base.step(actions)
        self.rewarded, self.restarted = self.playing, dones.nonzero()[0].tolist()
        if len(self.playing) < self.n_envs:
            rewards, dones = np.where(self.is_playing, rewards, 0), dones & self.is_playing
        # Only a reset of all copies can seed one, so where starts are shared each plays a single episode.
        self.ended = dones.nonzero()[0].tolist()
        if finished := {env for env in self.ended if self._seeded or self.claim(env) is None}:
            self.pause(finished)
        return self._observations, rewards, dones, infos

    def pause(self, envs: set[int]) -> None:
        self.is_playing[list(envs)] = False
        self.playing = np.flatnonzero(self.is_playing).tolist()
        self.active = self.active if self.playing else []

    def _refuse_idle_reset(self, before: Any, seeds: list[int]) -> None:
        """Some VecEnvs only return their current observations from ``reset``, in the middle of their episodes."""
        after = by_key(self._observations)
        if before is None or not all(np.array_equal(after[key], array) for key, array in by_key(before).items()):
            return
        for env, seed in enumerate(seeds):
            start = [array[env].tobytes() for array in after.values()]
            if self._unchanged_starts.setdefault(seed, start) != start:
                raise ValueError(
                    f"{type(self.base).__name__}.reset() does not begin new episodes, so they cannot share a start. "
                    'Use a baseline without groups, such as "leave_one_out" with no group_size.'
                )
