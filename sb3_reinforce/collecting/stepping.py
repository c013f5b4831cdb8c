"""The two ways to run a ``VecEnv``: envs with no episode left either wait, or run on and are ignored.

The loop calls a stepper, which calls the outermost wrapper. To make envs wait, it puts a driver beneath the innermost.
"""

import warnings
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_reinforce.collecting.drivers import Claim, Driver, InProcessDriver, SubprocessDriver, WholeEnvDriver
from sb3_reinforce.collecting.gymnasium_adapter import GymnasiumVecEnv, has_reset_steps
from sb3_reinforce.collecting.masks import LastStep
from sb3_reinforce.collecting.sequences import SequenceDriver, SequenceEnv
from sb3_reinforce.collecting.temporary_changes import driven_by, early_resets_allowed, wrappers_of

# These treat each row apart and start afresh at reset(), so a waiting env does them no harm.
# VecNormalize pools the rows, but those of waiting envs are kept out of its statistics.
WRAPPERS_THAT_CAN_WAIT = (
    *(sb3.VecNormalize, sb3.VecMonitor, sb3.VecFrameStack),
    *(sb3.VecTransposeImage, sb3.VecCheckNan, sb3.VecExtractDictObs),
)


class Stepper(ABC):
    """Tells the collector which envs the next step advances, and offers each an episode when it can begin one."""

    def __init__(self, env: VecEnv, driver: Driver | None) -> None:
        self.env, self.base, self.driver = env, env.unwrapped, driver
        self.maybe_mid_episode: set[int] = set()  # envs whose reset may not have begun a new episode
        self.last_step: LastStep | None = None  # that which gave the observations of start(), unless a reset did

    @property
    def between_episodes(self) -> np.ndarray | None:
        """For each env, whether it is stepped although its episode is over. None where that cannot happen."""
        over = self.base.awaiting_reset if has_reset_steps(self.env) else None  # type: ignore[attr-defined]
        if isinstance(self.driver, WholeEnvDriver):
            return ~self.driver.is_playing if over is None else over | ~self.driver.is_playing
        return over

    def restarted(self, ended: list[int]) -> list[int]:
        """The envs whose episodes the last step ended, given those that it reported."""
        return self.driver.restarted if isinstance(self.driver, WholeEnvDriver) else ended

    @property
    @abstractmethod
    def active(self) -> list[int]:
        """The envs that the next step advances. It is a new list whenever they change."""

    @abstractmethod
    def open(self) -> Any:
        """Give the envs their first reset, and return its observations."""

    @abstractmethod
    def start(self, claim: Claim) -> Any:
        """Offer an episode to each env that can begin one now, and to the others as their episodes end."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]: ...

    @abstractmethod
    def require_reset(self) -> None:
        """Other code has used the envs, so they need a reset before the next step."""

    def discard_first_starts(self, except_for: set[int]) -> None:
        """Where possible, do not play the episodes that the first reset began."""
        if self.driver is not None:
            self.driver.freshly_reset &= except_for

    def assume_mid_episode(self) -> None:  # noqa: B027 - only envs that run on have starts left from earlier
        """Other code may have stepped the envs without our noticing."""

    def _between_lives(self, envs: set[int]) -> set[int]:
        """Those of the envs in which Atari's ``EpisodicLifeEnv`` only goes on with the game when it is reset."""
        if not (envs and self.env.has_attr("was_real_done")):
            return set()
        return envs - set(np.flatnonzero(self.env.get_attr("was_real_done")).tolist())


class WaitingStepper(Stepper):
    """Each batch begins with the resets of its first episodes, and ends with all envs waiting."""

    driver: Driver

    def __init__(self, env: VecEnv, driver: Driver) -> None:
        super().__init__(env, driver)
        self._unfinished: set[int] = set()  # envs that may have been left in the middle of an episode
        if env is self.base:
            self.step = driver.step  # type: ignore[method-assign]

    @property
    def active(self) -> list[int]:
        return self.driver.active

    def open(self) -> Any:
        self.require_reset()
        observations = self._reset(lambda _: {}, count_observations=False)
        self.driver.freshly_reset = set(self.driver.playing)
        return observations

    def start(self, claim: Claim) -> Any:
        observations = self._reset(claim, count_observations=True)
        if not self.active:
            raise ValueError(
                f"Episodes cannot share a start, because the reset() of {self.env} does not reach the envs."
            )
        return observations

    def _reset(self, claim: Claim, count_observations: bool) -> Any:
        driver = self.driver
        self._unfinished |= set(driver.playing)  # after the first reset, or if a callback stopped the last batch
        if not isinstance(driver, WholeEnvDriver):
            self.maybe_mid_episode |= self._between_lives(self._unfinished)
        driver.claim, driver.playing, driver.active = claim, [], []
        with early_resets_allowed(self.base, self._unfinished), driven_by(self.env, driver, count_observations):
            observations = self.env.reset() if self.env is not self.base else driver.reset()
        self._unfinished -= set(driver.playing)
        self._driven = driven_by(self.env, driver)
        return observations

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        with self._driven:
            observations, rewards, dones, infos = self.env.step(actions)
        if ended_by_a_wrapper := set(dones.nonzero()[0].tolist()).difference(self.driver.ended):
            self.driver.pause(ended_by_a_wrapper)
        return observations, rewards, dones, infos

    def require_reset(self) -> None:
        self._unfinished, self.driver.freshly_reset = set(range(self.env.num_envs)), set()


class ContinuingStepper(Stepper):
    """All envs always step, and are reset once. An episode that is under way when a batch begins runs to its end."""

    def __init__(self, env: VecEnv, driver: Driver | None) -> None:
        super().__init__(env, driver)
        self._all = list(range(env.num_envs))
        self._observations: Any = None
        if driver is not None:  # no env waits, but it is still the faster way to step them
            driver.claim, driver.playing, driver.active = lambda _: {}, self._all, self._all
        self._driven = driven_by(env, driver)

    @property
    def active(self) -> list[int]:
        return self._all

    def open(self) -> Any:
        seeds = vars(self.base).get("_seeds")
        with early_resets_allowed(self.base, set(self._all)), self._driven:
            self._observations = self.env.reset()
        self._at_start, self.last_step = self._all, None
        # Some VecEnvs cannot be reset on demand, and only return their current observations.
        was_reset = has_reliable_reset(self.base) and vars(self.base)["_seeds"] is not seeds
        self.maybe_mid_episode = self._between_lives(set(self._all)) if was_reset else set(self._all)
        return self._observations

    def start(self, claim: Claim) -> Any:
        # Without a driver, only a reset of all envs can pass on what set_options() has left.
        if self._observations is None or (self.driver is None and any(vars(self.base).get("_options", ()))):
            self.open()
        self._claim = claim
        for env in self._at_start:
            claim(env)
        return self._observations

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        with self._driven:
            self._observations, rewards, dones, infos = self.env.step(actions)
        self._at_start = np.flatnonzero(dones).tolist()
        self.last_step = LastStep(infos, self._at_start)
        for env in self._at_start:
            self._claim(env)
        return self._observations, rewards, np.asarray(dones, bool), infos

    def require_reset(self) -> None:
        self._observations = None

    def assume_mid_episode(self) -> None:
        self._at_start = []


def make_stepper(env: VecEnv, shares_starts: bool) -> Stepper:
    base = env.unwrapped
    unknown = [type(wrapper).__name__ for wrapper in wrappers_of(env) if not _lets_envs_wait(wrapper)]
    driver: Driver | None = None
    if _behaves_as(base, DummyVecEnv):
        driver = InProcessDriver(base)
    elif _behaves_as(base, SubprocVecEnv):
        driver = SubprocessDriver(base)
    elif _behaves_as(base, SequenceEnv) and (shares_starts or not unknown):  # with its driver, envs always wait
        driver = SequenceDriver(base)
    can_wait = driver is not None or (isinstance(base, GymnasiumVecEnv) and base.can_cut_episodes)
    if shares_starts and not can_wait and _copies_write_monitor_files(base):
        raise ValueError(
            "Shared starts reset all copies of this vector env at once, so their Monitor files would miss long "
            "episodes. Use make_vec_env, or put a VecMonitor around GymnasiumVecEnv(env) in place of those Monitors."
        )
    if shares_starts and unknown and env.num_envs > 1:
        warnings.warn(
            f"Episodes share their starts, so finished envs wait, and {unknown[0]} sees their last rows again. That "
            "would skew any statistics that it keeps. If it keeps none, set lets_envs_wait = True on its class.",
            stacklevel=1,
        )
    if shares_starts or (can_wait and not unknown):  # shared starts need a reset before each episode
        return WaitingStepper(env, driver or WholeEnvDriver(base))
    return ContinuingStepper(env, driver)


def has_reliable_reset(base: VecEnv) -> bool:
    """Whether ``reset`` is known to reset each env, and to leave a new ``_seeds`` list as a sign of that."""
    if isinstance(base, GymnasiumVecEnv):
        return base.can_cut_episodes or base.has_copies
    return any(_behaves_as(base, cls) for cls in (DummyVecEnv, SubprocVecEnv, SequenceEnv))


def _copies_write_monitor_files(base: VecEnv) -> bool:
    return (
        isinstance(base, GymnasiumVecEnv) and base.has_attr("results_writer") and any(base.get_attr("results_writer"))
    )


def _lets_envs_wait(wrapper: VecEnvWrapper) -> bool:
    declared = getattr(type(wrapper), "lets_envs_wait", False)
    return declared or any(_behaves_as(wrapper, cls) for cls in WRAPPERS_THAT_CAN_WAIT)


def _behaves_as(env: VecEnv, cls: type) -> bool:
    """Whether it is of this class, and has none of its own code in the methods that run it."""
    return isinstance(env, cls) and all(
        getattr(type(env), name) is getattr(cls, name) and name not in vars(env)
        for name in ("reset", "step", "step_async", "step_wait")
    )
