"""Finds an env's action masks where the ecosystem puts them: in a method, in the observation or in the info."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize

from sb3_reinforce.collecting.gymnasium_adapter import Infos, has_reset_steps
from sb3_reinforce.collecting.tuples import without_tuples
from sb3_reinforce.observations import by_key

KEY = "action_mask"
METHOD, OBSERVATION, INFO = "action_masks()", f'observation["{KEY}"]', f'info["{KEY}"]'


class LastStep(NamedTuple):
    infos: Any
    ended: list[int]  # these envs have been reset since, so their infos are those of the resets


def mask_source(env: VecEnv, expected: bool = False) -> str | None:
    """Where an env that has been reset offers masks, if it does. They are ``expected`` if the policy needs them."""
    if isinstance(env.action_space, spaces.Box):
        return None
    if _has_mask_method(env, expected):
        return METHOD
    if KEY in by_key(env.observation_space):
        return OBSERVATION
    return INFO if KEY in next(iter(getattr(env.unwrapped, "reset_infos", ())), ()) else None


def _has_mask_method(env: VecEnv, expected: bool) -> bool:
    if expected or type(env.unwrapped).has_attr is not VecEnv.has_attr:
        return env.has_attr("action_masks")
    # SB3's default has_attr asks get_attr, which in a hand-written VecEnv is often a stub that fails in some way.
    with suppress(Exception):
        return callable(env.get_attr("action_masks")[0])
    return False


def carried_by(observation: Any) -> np.ndarray | None:
    """The masks that come with an observation: from ``VecActionMasks``, or under their key and not normalised."""
    if hasattr(observation, "action_masks"):
        return observation.action_masks()
    if isinstance(observation, dict) and KEY in observation:
        masks = np.asarray(observation[KEY], bool)
        return masks if (masks == observation[KEY]).all() else None
    return None


class MaskReader:
    """Fetches the allowed actions as an (envs, logits) array."""

    def __init__(self, env: VecEnv, source: str) -> None:
        self.env, self.source = env, source
        space = env.action_space
        if isinstance(space, spaces.MultiBinary):
            sizes = np.full(space.n, 2)
        else:
            sizes = np.atleast_1d(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)  # type: ignore[attr-defined]
        self.width, self.offsets = int(sizes.sum()), np.cumsum(sizes) - sizes
        normalizer = unwrap_vec_normalize(env)
        if source == OBSERVATION and normalizer and normalizer.norm_obs and KEY in (normalizer.norm_obs_keys or ()):
            raise ValueError(f"VecNormalize would change {source}. Give it norm_obs_keys that leave out {KEY!r}.")
        if source == OBSERVATION and (size := spaces.flatdim(by_key(env.observation_space)[KEY])) != self.width:
            raise ValueError(
                f"{source} has {size} entries, and {space} needs {self.width}. If a wrapper such as VecFrameStack "
                f"changes it, give the env an {METHOD} method."
            )

    def read(self, envs: list[int], observations: Any, last_step: LastStep | None, step: int) -> np.ndarray:
        """One row for each of these envs, whose observations are given. There is no last step just after a reset."""
        if self.source == METHOD:
            found = self.env.env_method("action_masks", indices=None if len(envs) == self.env.num_envs else envs)
        elif self.source == OBSERVATION:
            found = observations[KEY]
        else:
            found = self._from_infos(envs, last_step)
        try:
            masks = np.array(found, dtype=bool).reshape(len(envs), self.width)
        except ValueError:  # perhaps one array for each part of the action, of different sizes
            masks = np.array([self._joined(mask, env) for mask, env in zip(found, envs, strict=True)])
        possible = np.logical_or.reduceat(masks, self.offsets, axis=1)
        if np.count_nonzero(possible) < possible.size:
            blocked = ~possible.all(axis=1)
            masks[blocked] = True
            if has_reset_steps(self.env):  # an env whose episode is over will ignore the action
                blocked &= ~self.env.unwrapped.awaiting_reset[envs]  # type: ignore[attr-defined]
            if blocked.any():
                env = envs[blocked.argmax()]
                raise ValueError(f"The action mask of env {env} allows no action at step {step} of the batch.")
        return masks

    def _from_infos(self, envs: list[int], last_step: LastStep | None) -> Any:
        reset_infos = self.env.unwrapped.reset_infos
        infos, restarted = (last_step.infos, set(last_step.ended)) if last_step else (reset_infos, set())
        try:
            if last_step and isinstance(infos, Infos) and KEY in infos.batched:
                found = np.array(infos.batched[KEY])  # all rows at once, which is far faster
                for env in restarted:
                    found[env] = reset_infos[env][KEY]
                return found
            return [(reset_infos if env in restarted else infos)[env][KEY] for env in envs]
        except KeyError:
            raise ValueError(f"The env's first reset gave an {INFO}, so every step and reset must.") from None

    def _joined(self, mask: Any, env: int) -> np.ndarray:
        parts = mask if isinstance(mask, list | tuple | np.ndarray) else [mask]
        joined = np.concatenate([np.zeros(0), *map(np.ravel, parts)]).astype(bool)
        if len(joined) != self.width:
            raise ValueError(
                f"{self.source} of env {env} gave {len(joined)} entries; {self.env.action_space} needs {self.width}."
            )
        return joined


class _Array(np.ndarray):
    pass


class _Dict(dict):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy is a plain dict, because copying action_masks would copy the env.


class VecActionMasks(VecEnvWrapper):
    """Passes an env's masks to ``REINFORCE.predict`` through code that knows nothing of masks.

    Put it outermost, around the env of SB3's ``evaluate_policy`` or ``EvalCallback``. Each batch of observations then
    has an ``action_masks()`` method, which ``predict`` looks for. ``EvalCallback`` expects the same wrappers around
    both of its envs, so for that, wrap the training env too.
    """

    lets_envs_wait = True
    _reader: MaskReader | None = None

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(without_tuples(venv))  # a tuple could not carry the masks

    def reset(self) -> Any:
        observations = self.venv.reset()
        if self._reader is None and (source := mask_source(self.venv)):
            self._reader = MaskReader(self.venv, source)
        return self._tagged(observations, None)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        return self._tagged(observations, LastStep(infos, dones.nonzero()[0].tolist())), rewards, dones, infos

    def _tagged(self, observations: Any, last_step: LastStep | None) -> Any:
        if (reader := self._reader) is None:
            return observations
        tagged: Any = _Dict(observations) if isinstance(observations, dict) else observations.view(_Array)
        tagged.action_masks = lambda: reader.read(list(range(self.num_envs)), observations, last_step, 0)
        return tagged
