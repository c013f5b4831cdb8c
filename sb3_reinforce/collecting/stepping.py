"""Changes to an env that last while a model learns: a cheaper step, notice of resets, and true Monitor files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


@contextmanager
def _method_replaced(instance: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    own = vars(instance).get(name)
    setattr(instance, name, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(instance, name)
        else:
            setattr(instance, name, own)


def _lean_step_wait(vec_env: DummyVecEnv, copy_info: Callable[[dict], dict]) -> tuple[Any, ...]:
    """What ``DummyVecEnv.step_wait`` returns, without the deep copies that take half of its time."""
    buffer = vec_env.buf_obs.get(None)  # type: ignore[call-overload]
    actions, rewards, infos = vec_env.actions, [], []
    dones = np.zeros(vec_env.num_envs, bool)
    for index, env in enumerate(vec_env.envs):
        observation, reward, terminated, truncated, info = env.step(actions[index])
        info = copy_info(info) if info else {}
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            dones[index] = True
            info["terminal_observation"] = deepcopy(observation)
            observation, vec_env.reset_infos[index] = env.reset()
        if buffer is None:
            vec_env._save_obs(index, observation)
        else:
            buffer[index] = observation
        rewards.append(float(reward))
        infos.append(info)
    vec_env.buf_infos = infos
    observations = {key: array.copy() for key, array in vec_env.buf_obs.items()} if buffer is None else buffer.copy()
    return observations, np.array(rewards), dones, infos


@contextmanager
def lean_steps(env: VecEnv, infos_are_kept: bool) -> Iterator[None]:
    """Step a stock ``DummyVecEnv`` cheaply, under whatever wrappers it has."""
    base = env.unwrapped
    with ExitStack() as stack:
        if type(base) is DummyVecEnv and "step_wait" not in vars(base):
            step_wait = partial(_lean_step_wait, base, deepcopy if infos_are_kept else dict)
            stack.enter_context(_method_replaced(base, "step_wait", step_wait))
        yield


class ResetWatch:
    """Notices resets, such as that of an ``EvalCallback`` which was given the training env."""

    def __init__(self) -> None:
        self.tripped = False

    def _reset(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.tripped = True
        return reset(*args, **kwargs)

    @contextmanager
    def watching(self, env: VecEnv) -> Iterator[None]:
        base = env.unwrapped
        # In-process envs can be reached around their VecEnv, so they are watched at the very bottom.
        targets = [inner.unwrapped for inner in base.envs] if isinstance(base, DummyVecEnv) else [base]
        with ExitStack() as stack:
            for target in targets:
                stack.enter_context(_method_replaced(target, "reset", partial(self._reset, target.reset)))
            yield


def allow_early_resets(env: VecEnv) -> None:
    """Each batch starts with a reset, which a strict ``Monitor`` would refuse."""
    if isinstance(env.unwrapped, DummyVecEnv) or hasattr(env.unwrapped, "remotes"):
        monitored = np.flatnonzero(env.env_is_wrapped(Monitor)).tolist()
        env.env_method("set_wrapper_attr", "allow_early_resets", True, indices=monitored)


class MonitorFiles:
    """Keeps episodes that are not learned from out of in-process ``Monitor`` files; they are mostly short ones."""

    def __init__(self, env: VecEnv) -> None:
        envs = env.unwrapped.envs if isinstance(env.unwrapped, DummyVecEnv) else []
        monitors: Any = enumerate(unwrap_wrapper(inner, Monitor) for inner in envs)
        self.writing = {index: monitor for index, monitor in monitors if monitor and monitor.results_writer}
        self.muted: dict[int, Any] = {}

    def mute(self, envs: Iterable[int]) -> None:
        for index in envs:
            if index in self.writing and index not in self.muted:
                self.muted[index], self.writing[index].results_writer = self.writing[index].results_writer, None

    def unmute(self) -> None:
        while self.muted:
            index, writer = self.muted.popitem()
            self.writing[index].results_writer = writer
