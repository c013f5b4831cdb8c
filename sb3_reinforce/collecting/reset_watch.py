"""Notices when other code has reset the training envs, as an ``EvalCallback`` does that was given them."""

from collections.abc import Iterator
from operator import is_
from typing import Any

from gymnasium import Wrapper
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_reinforce.collecting.stepping import has_reliable_reset
from sb3_reinforce.collecting.temporary_changes import Replaced, calls_reported


class ResetWatch:
    """Compares the traces that a reset leaves in SB3's and Gymnasium's own objects. The envs are not touched."""

    _pending: list[tuple[Any, Any]]  # each VecEnv's lists of seeds and options for its next reset
    _was_called: bool

    def __init__(self, env: VecEnv) -> None:
        self.base = env.unwrapped
        self._known, self._vec_envs = has_reliable_reset(self.base), [self.base]
        # A reset assigns these attributes anew: a Monitor's list of rewards, and any TimeLimit's count of steps.
        traces = [
            (vars(each), "rewards" if isinstance(each, Monitor) else "_elapsed_steps") for each in _layers(self.base)
        ]
        self._owners = [attributes for attributes, name in traces if name in attributes]
        self._names = [name for attributes, name in traces if name in attributes]
        self._callback: BaseCallback | None = None
        self.record()

    def watching(self, callback: BaseCallback) -> Replaced:
        """While callbacks run, also notice what leaves no trace in the training env's own wrappers."""
        if callback is not self._callback:
            own = set(map(id, _layers(self.base)))
            sharing = [other for other in _vec_envs_in(callback, set()) if own & set(map(id, _layers(other)))]
            self._vec_envs = [self.base, *sharing]
            self._pending[1:] = [(each._seeds, each._options) for each in sharing]
            self._callback = callback

        def on_env_method(method_name: str, *_: Any, **__: Any) -> None:
            self._was_called |= method_name in ("reset", "step")

        def on_step(*_: Any, **__: Any) -> None:
            self._was_called = True

        return calls_reported(
            self.base, {"env_method": on_env_method} | ({} if self._known else {"step_async": on_step})
        )

    def record(self) -> None:
        """The envs are as we left them."""
        self._pending = [(vars(each).get("_seeds"), vars(each).get("_options")) for each in self._vec_envs]
        self._traces = list(map(dict.get, self._owners, self._names, strict=True))
        self._was_called = False

    def saw_reset(self) -> bool:
        """Since the last ``record``."""
        for vec_env, (seeds, options) in zip(self._vec_envs, self._pending, strict=True):
            now = vars(vec_env)
            # reset() replaces both lists with empty entries. seed() and set_options() replace one each, and fill it.
            if now.get("_seeds") is not seeds and (
                now["_seeds"][0] is None or (now["_options"] is not options and not any(now["_options"]))
            ):
                return True
        traces = map(dict.get, self._owners, self._names, strict=True)
        return self._was_called or not all(map(is_, self._traces, traces, strict=True))


def _layers(base: VecEnv) -> Iterator[Any]:
    """The envs that run in this process, and their wrappers."""
    for layer in base.envs if isinstance(base, DummyVecEnv) else ():
        yield layer
        while isinstance(layer, Wrapper):
            yield (layer := layer.env)


def _vec_envs_in(item: Any, seen: set[int]) -> Iterator[VecEnv]:
    """The innermost VecEnvs that a callback holds, itself or through other callbacks."""
    if isinstance(item, VecEnv):
        yield item.unwrapped
    elif isinstance(item, BaseCallback) and id(item) not in seen:
        seen.add(id(item))
        for value in [*vars(item).values(), *getattr(item, "callbacks", ())]:
            yield from _vec_envs_in(value, seen)
