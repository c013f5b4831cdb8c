"""A ``gymnasium.vector.VectorEnv`` as an SB3 ``VecEnv``."""

import warnings
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_reinforce.collecting.temporary_changes import Replaced
from sb3_reinforce.collecting.vector_backends import OPTIONS_PER_ENV, Copies, backend_of, unbatch
from sb3_reinforce.collecting.vector_scores import scores_of
from sb3_reinforce.observations import copied_rows

NAME_THE_MODE = (
    'Give its class metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}, '
    "or NEXT_STEP or DISABLED, whichever it follows."
)

type Endings = dict[int, dict[str, Any]]  # The last info of each env whose episode has ended.


class GymnasiumVecEnv(VecEnv):
    """Adapts a Gymnasium or EnvPool vector env, and reports episode statistics as ``Monitor`` does.

    ``REINFORCE`` applies it by itself. Use it to put SB3 wrappers, such as ``VecNormalize``, around such an env.

    An env in ``NEXT_STEP`` mode that cannot reset one copy on demand (native, EnvPool or wrapped) spends one step
    after each episode on its reset. The episode's last reward, ``done`` and info are reported on that step, so that
    they come with the next episode's first observation, as SB3 expects. ``REINFORCE`` skips the extra step; other
    algorithms learn from it.

    :param env: The vector env.
    :ivar awaiting_reset: For each env, whether its next step is only a reset.
    :ivar can_cut_episodes: Whether ``reset`` is known to end every episode, and nothing beneath counts episodes.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self._backend = backend_of(env.unwrapped)
        self._scores = scores_of(self._backend)
        self.has_copies = isinstance(self._backend, Copies)
        self.seeds_each_copy = self._backend.seeds_each_copy
        self._is_wrapped = env is not env.unwrapped
        self._named_mode = _named_mode(env)
        self._mode = self._named_mode or AutoresetMode.NEXT_STEP
        if self._named_mode is None:
            warnings.warn(
                f"{env} names no autoreset mode, so the step after each episode is taken to be only a reset. "
                + NAME_THE_MODE,
                stacklevel=2,
            )
        self.has_reset_steps = self._mode is AutoresetMode.NEXT_STEP and (self._is_wrapped or not self.has_copies)
        self.can_cut_episodes = self._backend.can_cut_episodes and not self._is_wrapped
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.awaiting_reset = np.zeros(self.num_envs, bool)
        self._late_rewards = np.zeros(self.num_envs)
        self._late_endings: Endings = {}

    def reset(self) -> Any:
        seeded = any(seed is not None for seed in self._seeds)
        seed = self._backend.seed_argument(self._seeds) if seeded else None
        observations, infos = self._call("reset", seed=seed, options=_options_argument(self._options))
        if not isinstance(infos, dict):
            raise ValueError("The vector env must return its infos as one dict: remove the DictInfoToList wrapper.")
        self.reset_infos = Infos(self.num_envs, infos, {})  # type: ignore[assignment]
        self._scores.restart()
        self.awaiting_reset, self._late_endings = np.zeros(self.num_envs, bool), {}
        self._reset_seeds()
        self._reset_options()
        return deepcopy(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, batched = self._call("step", self._actions)
        rewards, dones = np.array(rewards, float), np.logical_or(terminated, truncated)
        if self._named_mode is None:
            self._check_next_step_mode(dones, batched)
        playing = ~self.awaiting_reset
        dones &= playing
        self._scores.count_step(playing)
        # A vector wrapper's statistics may come from altered rewards, so only those of the env itself are passed on.
        unrecorded = {key: values for key, values in batched.items() if key not in ("episode", "_episode")}
        endings = {}
        if dones.any():
            source = batched if "episode" in self._scores.step_infos else unrecorded
            endings = self._describe_endings(dones.nonzero()[0], observations, terminated, source)

        reset_infos = unrecorded
        if self.has_reset_steps:
            rewards, dones, endings = self._delay_endings(rewards, dones, endings)
        elif endings and self._mode is not AutoresetMode.SAME_STEP:
            observations, reset_infos = self._call("reset", options={"reset_mask": dones.copy()})
        if endings:
            self.reset_infos.renew(endings, reset_infos)  # type: ignore[attr-defined]
        infos = Infos(self.num_envs, unrecorded, {"TimeLimit.truncated": False})
        infos.made.update(endings)
        # The env may write its next observations into the same arrays.
        return deepcopy(observations), rewards, dones, infos

    def _describe_endings(
        self, ended: np.ndarray, observations: Any, terminated: np.ndarray, batched: dict[str, Any]
    ) -> Endings:
        endings = {}
        same_step = self._mode is AutoresetMode.SAME_STEP
        finals = () if same_step else copied_rows(observations, ended)
        for row, (env, was_terminated) in enumerate(zip(ended.tolist(), terminated[ended].tolist(), strict=True)):
            info = unbatch(batched, env) if batched else {}
            if same_step:
                final = {"terminal_observation": info.pop("final_obs")} if "final_obs" in info else {}
                info = {**info.get("final_info", info), **final}
            else:
                info["terminal_observation"] = finals[row]
            info["TimeLimit.truncated"] = not was_terminated
            endings[env] = info
        self._scores.report(ended, endings)
        return endings

    def _delay_endings(
        self, rewards: np.ndarray, dones: np.ndarray, endings: Endings
    ) -> tuple[np.ndarray, np.ndarray, Endings]:
        """Hold back the endings of this step, and give out those of the step before."""
        reported_rewards = np.where(self.awaiting_reset, self._late_rewards, rewards)
        reported_rewards[dones] = 0
        reported = reported_rewards, self.awaiting_reset.copy(), self._late_endings
        self._late_rewards, self.awaiting_reset, self._late_endings = rewards, dones, endings
        return reported

    def _check_next_step_mode(self, dones: np.ndarray, batched: dict[str, Any]) -> None:
        """A step that is only a reset has no reward and ends nothing, and it makes a final observation needless."""
        was_played = dones | (self._scores.step_rewards != 0)
        if was_played[self.awaiting_reset].any() or "final_obs" in batched or "final_observation" in batched:
            raise ValueError(
                f"{self.env} names no autoreset mode, and does not follow the default one, in which the step after "
                f"each episode is only a reset. {NAME_THE_MODE}"
            )

    def _call(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        """Call the env through its wrappers. During the call, the innermost wrapper's calls go to the backend."""
        methods: dict[str, Any] = {"reset": self._backend.reset, "step": self._step, "render": self._backend.render}
        if not self._is_wrapped:
            return methods[method_name](*args, **kwargs)
        with Replaced(*((self.env.unwrapped, name, method) for name, method in methods.items())):
            return getattr(self.env, method_name)(*args, **kwargs)

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        _, rewards, _, _, infos = result = self._backend.step(*args, **kwargs)
        self._scores.observe(rewards, infos)
        return result

    def close(self) -> None:
        self.env.close()
        if self._backend.env is not self.env.unwrapped:
            self._backend.env.close()

    def get_images(self) -> Any:
        return self._call("render")

    def has_attr(self, attr_name: str) -> bool:
        if self.has_copies:
            return all(self.env_method("has_wrapper_attr", attr_name))
        return self._backend.has_np_random if attr_name == "np_random" else hasattr(self._backend.env, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        # Asking an AsyncVectorEnv for a missing attribute would end its workers.
        if not self.has_attr(attr_name):
            raise AttributeError(f"The envs of this {type(self._backend.env).__name__} have no {attr_name!r}.")
        if self.has_copies:
            return self.env_method("get_wrapper_attr", attr_name, indices=indices)
        return [getattr(self._backend.env, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        if self.has_copies:
            self.env_method("set_wrapper_attr", attr_name, value)
        else:
            setattr(self._backend.env, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> Any:
        """Calls every copy. A native env's method is called once, and returns one row per copy."""
        base = self._backend.env
        if method_name != "get_wrapper_attr":
            self._require_all(indices)
        if not self.has_copies:
            return getattr(base, method_name)(*args, **kwargs)
        results = base.call(method_name, *args, **kwargs)
        return [results[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # evaluate_policy asks only the first env, and would then wait for ever for an env that reports nothing.
        is_monitored = wrapper_class is Monitor and self._scores.are_known
        return [is_monitored for _ in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices) -> None:
        if indices is not None and list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError("A Gymnasium vector env can only change or call all of its copies: pass indices=None.")


class Infos(Sequence):
    """SB3's one dict per env, made when asked for from Gymnasium's one dict of arrays."""

    def __init__(self, n_envs: int, batched: dict[str, Any], extra: dict[str, Any]) -> None:
        self.envs, self.batched, self.extra = range(n_envs), batched, extra
        self.made: dict[int, dict[str, Any]] = {}

    def __len__(self) -> int:
        return len(self.envs)

    def __getitem__(self, index: Any) -> Any:
        env = self.envs[index]
        if isinstance(env, range):
            return [self[each] for each in env]
        if env not in self.made:
            self.made[env] = {**unbatch(self.batched, env), **self.extra}
        return self.made[env]

    def renew(self, envs: Iterable[int], batched: dict[str, Any]) -> None:
        """Take the infos of these envs from a later reset."""
        if batched or self.batched or self.made:
            batched = {key: values for key, values in batched.items() if not str(key).startswith("final_")}
            self.made.update({env: unbatch(batched, env) for env in envs})


def _named_mode(env: VectorEnv) -> AutoresetMode | None:
    base = env.unwrapped
    outer, inner = (layer.metadata.get("autoreset_mode") for layer in (env, base))
    if outer and outer != inner:
        return AutoresetMode(outer)
    # An env without metadata of its own inherits the dict of VectorEnv, into which ale_py writes its mode.
    mode = getattr(base, "autoreset_mode", None) or (base.metadata is not VectorEnv.metadata and inner)
    return AutoresetMode(mode) if mode else None


def _options_argument(options: list[dict[str, Any]]) -> dict[str, Any] | None:
    if not any(options):
        return None
    if all(each is options[0] or data_equivalence(each, options[0], exact=True) for each in options):
        return options[0]
    return {OPTIONS_PER_ENV: [each or {} for each in options]}


def takes_one_seed(env: VecEnv) -> bool:
    """Whether one seed starts all the copies, so that two of them cannot be given the same start at once."""
    return isinstance(env.unwrapped, GymnasiumVecEnv) and not env.unwrapped.seeds_each_copy


def has_reset_steps(env: VecEnv) -> bool:
    """Whether each episode takes one more step, which is only a reset."""
    return isinstance(env.unwrapped, GymnasiumVecEnv) and env.unwrapped.has_reset_steps
