"""The kinds of vector env that lie beneath Gymnasium's vector wrappers, and how each takes seeds and options."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

# The key under which a list of options, one per env, passes through the vector wrappers.
OPTIONS_PER_ENV = "options_per_env"


class Native:
    """An env that steps all of its copies at once. It takes one dict of options for all, and usually one seed."""

    has_np_random = True

    @property
    def seeds_each_copy(self) -> bool:
        return bool(self.env.metadata.get("seeds_each_copy"))

    def __init__(self, env: VectorEnv) -> None:
        self._use(env)
        self.can_cut_episodes = type(env).__module__.startswith("gymnasium.")

    def _use(self, env: Any) -> None:
        # The methods are kept because the adapter replaces those of a wrapped env during each call.
        self.env, self.step, self._render, self._reset = env, env.step, env.render, env.reset

    def render(self, *args: Any, **kwargs: Any) -> Any:
        return self._render(*args, **kwargs)

    def seed_argument(self, seeds: list[Any]) -> Any:
        """What ``reset`` takes in place of one seed per env."""
        if self.seeds_each_copy:
            return [None if seed is None else int(seed) for seed in seeds]
        if None in seeds or seeds != list(range(seeds[0], seeds[0] + len(seeds))):
            raise ValueError(f"{self.env} takes one seed for all its copies, and cannot give each its own.")
        return int(seeds[0])

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        if options := kwargs.get("options"):
            if OPTIONS_PER_ENV in options:
                return self._reset_each(kwargs.get("seed"), options[OPTIONS_PER_ENV])
            # Gymnasium pops "reset_mask" from the options, and its wrappers then take a partial reset for a full one.
            kwargs["options"] = dict(options)
        return self._reset(*args, **kwargs)

    def _reset_each(self, seed: Any, options: list[dict[str, Any]]) -> Any:
        raise ValueError(
            f"{type(self.env).__name__} takes one dict of options for all its copies, but set_options() gave them "
            "different ones. Pass a single dict, or use a SyncVectorEnv."
        )


class Copies(Native):
    """A ``SyncVectorEnv`` or an ``AsyncVectorEnv``, whose copies are ordinary envs."""

    seeds_each_copy = True

    def __init__(self, env: SyncVectorEnv | AsyncVectorEnv) -> None:
        if isinstance(env, AsyncVectorEnv) and env.autoreset_mode is AutoresetMode.NEXT_STEP and not env.shared_memory:
            raise ValueError(
                "AsyncVectorEnv(shared_memory=False) can spend a step on an autoreset even after reset(). "
                'Pass it autoreset_mode="SameStep", or shared_memory=True.'
            )
        super().__init__(env)
        self.can_cut_episodes = self._was_reset = False

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        result = super().reset(*args, **kwargs)
        self._was_reset = True
        return result

    def _reset_each(self, seed: Any, options: list[dict[str, Any]]) -> Any:
        if not self._was_reset:
            self._reset()  # Gymnasium cannot reset one copy while another has no observation yet.
        infos: dict[str, Any] = {}
        for index, mask in enumerate(np.eye(len(options), dtype=bool)):
            observations, batched = self._reset(seed=seed, options={**options[index], "reset_mask": mask})
            infos = self.env._add_info(infos, unbatch(batched, index), index)
        return observations, infos


class Compiled(Native):
    """An env written in C++, which has a generator per copy and never draws from ``np_random``."""

    has_np_random, seeds_each_copy = False, True

    def __init__(self, env: VectorEnv, batch_size: int) -> None:
        if batch_size != env.num_envs:
            raise ValueError(
                f"An asynchronous {type(env).__name__} is not supported, because each step returns only some of its "
                "envs. Leave its batch_size equal to num_envs."
            )
        super().__init__(env)

    def seed_argument(self, seeds: list[Any]) -> Any:
        if None in seeds:
            raise ValueError(f"{type(self.env).__name__} needs a seed for each of its envs, or for none.")
        return np.array([seed % 2**31 for seed in seeds])  # Its seeds are 32-bit integers.


class Atari(Compiled):
    """``ale_py``'s ``AtariVectorEnv``."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, env.batch_size)


class Pool(Compiled):
    """An EnvPool env. A pool takes its seeds when it is built, so a seeded reset moves on to a new pool."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, env.config["batch_size"])
        if env.config["max_num_players"] > 1:
            raise ValueError("An EnvPool with several players is not supported: each step must give one row per env.")
        self.can_cut_episodes = "episodic_life" not in env.config

    def reset(self, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
        if seed is not None:
            old = self.env
            new = type(old)(type(old.spec)(old.spec.config._replace(env_seed=list(map(int, seed)))))
            vars(new).update({name: value for name, value in vars(old).items() if name.startswith("_render")})
            self._use(new)
        return super().reset(*args, **kwargs)


def backend_of(env: VectorEnv) -> Native:
    """The backend of an unwrapped env. The optional packages are known by name, so that they need no import."""
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        return Copies(env)
    names = {cls.__name__ for cls in type(env).__mro__}
    return (Pool if "EnvPoolMixin" in names else Atari if "AtariVectorEnv" in names else Native)(env)


def unbatch(batched: dict[str, Any], env: int) -> dict[str, Any]:
    """One env's info from Gymnasium's dict of arrays, where ``_key`` says which envs have a ``key``."""
    info = {}
    for key, values in batched.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in batched
        if not is_mask and (f"_{key}" not in batched or batched[f"_{key}"][env]):
            value = unbatch(values, env) if isinstance(values, dict) else values[env] if np.ndim(values) else values
            # An env may write its next step into the same arrays.
            info[key] = value.copy() if isinstance(value, np.ndarray) else value
    return info
