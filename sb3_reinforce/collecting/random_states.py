"""The states of the envs' ``np_random`` generators, so that a run can go on without reseeding its envs."""

from typing import Any

import numpy as np
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

type States = list[dict[str, Any] | None]  # None for an env that is to be left alone


def _generators(env: VecEnv) -> list[Any]:
    base = env.unwrapped
    if isinstance(base, DummyVecEnv | SubprocVecEnv):
        return base.get_attr("np_random")
    if getattr(base, "can_cut_episodes", False) and base.has_attr("np_random"):
        return base.get_attr("np_random", 0)  # a native Gymnasium env has one for all its copies
    return []


def _is_gymnasiums(generator: Any) -> bool:
    return type(getattr(generator, "bit_generator", None)) is np.random.PCG64


def read(env: VecEnv) -> States:
    """One state for each generator. The list is empty for a vector env whose generators are out of reach."""
    return [generator.bit_generator.state if _is_gymnasiums(generator) else None for generator in _generators(env)]


def draw_new(env: VecEnv, rng: np.random.Generator) -> States:
    """A new random state for each generator."""
    return [state and dict(np.random.PCG64(rng.integers(2**63)).state) for state in read(env)]


def restore(env: VecEnv, states: States) -> None:
    for index, (generator, state) in enumerate(zip(_generators(env), states, strict=True)):
        if state is not None and _is_gymnasiums(generator):
            generator.bit_generator.state = state
            if isinstance(env.unwrapped, SubprocVecEnv):  # from which we only got a copy
                env.unwrapped.set_attr("np_random", generator, index)


def to_resume(env: VecEnv, saved: States, seed: int) -> States:
    """Where the generators go on after ``load``: from the saved states if they fit, and otherwise from this seed."""
    set_random_seed(seed)  # for envs that draw from the global generators
    new = draw_new(env, np.random.default_rng(seed))
    if not new:
        env.seed(seed)
    return saved if len(saved) == len(new) else new
