"""A ``gymnasium.vector.VectorEnv`` as an SB3 ``VecEnv``."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_reinforce.observations import take


class GymnasiumVecEnv(VecEnv):
    """Adapts a Gymnasium or EnvPool vector env, and reports episode statistics as ``Monitor`` does.

    ``REINFORCE`` applies it by itself. Use it to put SB3 wrappers, such as ``VecNormalize``, around such an env.

    An env in ``NEXT_STEP`` mode that cannot reset one copy on demand (native, EnvPool or wrapped) still spends
    one step after each episode on its reset. ``REINFORCE`` skips that step; other algorithms learn from it.

    :param env: The vector env.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        base = env.unwrapped
        self._has_copies = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        self._mode = AutoresetMode(
            getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
        )
        next_step = self._mode is AutoresetMode.NEXT_STEP
        self.has_reset_steps = next_step and not (self._has_copies and env is base)
        if next_step and isinstance(base, AsyncVectorEnv) and not base.shared_memory:
            raise ValueError(
                "AsyncVectorEnv(shared_memory=False) can spend a step on an autoreset even after reset(). "
                'Pass it autoreset_mode="SameStep", or shared_memory=True.'
            )
        pool = getattr(base, "config", None) if type(base).__name__.endswith("EnvPool") else None
        if pool and pool["batch_size"] != pool["num_envs"]:
            raise ValueError("An asynchronous EnvPool is not supported: leave its batch_size equal to num_envs.")
        self._takes_seeds = pool is None
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._started = time.time()
        self._returns = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, int)
        self._awaiting_reset = np.zeros(self.num_envs, bool)

    def reset(self) -> Any:
        seeds: Any = self._seeds
        if seeds[0] is None or not self._takes_seeds:
            seeds = None
        elif not self._has_copies:
            if seeds != list(range(seeds[0], seeds[0] + self.num_envs)):
                raise ValueError(
                    f"{self.env} takes one seed for all its copies, so episodes can share a start only if the number "
                    f"of groups (n_episodes / group_size) is a multiple of its {self.num_envs} envs."
                )
            seeds = seeds[0]
        observations, infos = self.env.reset(seed=seeds, options=self._options[0] or None)
        if not isinstance(infos, dict):
            raise ValueError("The vector env must return its infos as one dict: remove the DictInfoToList wrapper.")
        self.reset_infos = _Infos(self.num_envs, infos)  # type: ignore[assignment]
        self._reset_seeds()
        self._reset_options()
        self._returns[:] = self._lengths[:] = self._awaiting_reset[:] = 0
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, batched = self.env.step(self._actions)
        dones = terminated | truncated
        self._returns += rewards
        self._lengths += 1
        if self.has_reset_steps:
            self._returns[self._awaiting_reset] = self._lengths[self._awaiting_reset] = 0
            self._awaiting_reset = dones.copy()
        infos = _Infos(self.num_envs, batched)
        ended = dones.nonzero()[0]
        if len(ended):
            self._describe_endings(infos, ended, observations, truncated & ~terminated)
            self._returns[ended] = self._lengths[ended] = 0
            if self._mode is not AutoresetMode.SAME_STEP and not self.has_reset_steps:
                rewards = rewards.copy()
                observations, _ = self.env.reset(options={"reset_mask": dones.copy()})
        return observations, rewards, dones, infos

    def _describe_endings(self, infos: "_Infos", ended: np.ndarray, observations: Any, cut_off: np.ndarray) -> None:
        if self._mode is AutoresetMode.SAME_STEP:
            finals, source = infos.batched["final_obs"][ended], infos.batched.get("final_info", {})
        else:
            rows, source = take(observations, ended), infos.batched
            finals = [take(rows, row) for row in range(len(ended))] if isinstance(rows, dict) else rows
        if self._mode is AutoresetMode.DISABLED and self.env is not self.env.unwrapped:
            # Gymnasium's vector RecordEpisodeStatistics takes a partial reset for a full one, and miscounts.
            source = {key: values for key, values in source.items() if key not in ("episode", "_episode")}
        elapsed = round(time.time() - self._started, 6)
        columns = (ended, self._returns[ended], self._lengths[ended], cut_off[ended])
        for final, env, total, length, was_cut_off in zip(
            finals, *(column.tolist() for column in columns), strict=True
        ):
            infos.made[env] = {
                "episode": {"r": total, "l": length, "t": elapsed},
                **(_unbatch(source, env) if source else {}),
                "TimeLimit.truncated": was_cut_off,
                "terminal_observation": final,
            }

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Any:
        return self.env.render()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._has_copies:
            return self.env_method("get_wrapper_attr", attr_name, indices=indices)
        return [getattr(self.env.unwrapped, attr_name) for _ in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        if self._has_copies:
            return all(self.env_method("has_wrapper_attr", attr_name))
        return hasattr(self.env.unwrapped, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        if self._has_copies:
            self.env_method("set_wrapper_attr", attr_name, value)
        else:
            setattr(self.env.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> Any:
        """Calls every copy. A native env's method is called once, and returns one row per copy."""
        base: Any = self.env.unwrapped
        if method_name != "get_wrapper_attr":
            self._require_all(indices)
        if not self._has_copies:
            return getattr(base, method_name)(*args, **kwargs)
        results = base.call(method_name, *args, **kwargs)
        return [results[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices) -> None:
        if indices is not None and list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError("A Gymnasium vector env can only change or call all of its copies: pass indices=None.")


class _Infos(Sequence):
    """SB3's one dict per env, made when asked for from Gymnasium's one dict of arrays."""

    def __init__(self, n_envs: int, batched: dict[str, Any]) -> None:
        self.envs, self.batched = range(n_envs), batched
        self.made: dict[int, dict[str, Any]] = {}

    def __len__(self) -> int:
        return len(self.envs)

    def __getitem__(self, index: Any) -> Any:
        env = self.envs[index]
        if isinstance(env, range):
            return [self[each] for each in env]
        if env not in self.made:
            self.made[env] = {**_unbatch(self.batched, env), "TimeLimit.truncated": False}
        return self.made[env]


def _unbatch(batched: dict[str, Any], env: int) -> dict[str, Any]:
    info = {}
    for key, values in batched.items():
        is_mask = key.startswith("_") and key[1:] in batched
        if not is_mask and (f"_{key}" not in batched or batched[f"_{key}"][env]):
            info[key] = (
                _unbatch(values, env) if isinstance(values, dict) else values[env] if np.ndim(values) else values
            )
    return info


def has_reset_steps(env: VecEnv) -> bool:
    """Whether the step after each episode is only a reset."""
    return isinstance(env.unwrapped, GymnasiumVecEnv) and env.unwrapped.has_reset_steps
