"""The one loop that steps an environment."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sb3_reinforce.collecting import memory
from sb3_reinforce.collecting.drivers import without_ending
from sb3_reinforce.collecting.env_checks import finite_check
from sb3_reinforce.collecting.masks import LastStep, MaskReader
from sb3_reinforce.collecting.plan import Quota
from sb3_reinforce.collecting.recording import Recording
from sb3_reinforce.collecting.reset_watch import ResetWatch
from sb3_reinforce.collecting.stepping import Stepper
from sb3_reinforce.observations import copied_rows, take
from sb3_reinforce.options import Options
from sb3_reinforce.policies.sampling import Sampler

MAX_INTERRUPTIONS = 20  # in a row, with no episode ending in between
NO_REWARDS = np.empty(0)


class EnvStep(NamedTuple):
    """One step as a callback sees it, under PPO's names. Each of PPO's items has one row per env."""

    obs: Any
    action_masks: np.ndarray | None
    actions: np.ndarray
    clipped_actions: np.ndarray
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: Any
    playing_envs: list[int]  # the envs whose rows are steps of the batch


# Is called after each step, with the number of envs that it advanced. It returns False to stop the batch.
type StepHook = Callable[[EnvStep, int], bool]


@dataclass
class Loop:
    """Plays one quota of episodes into a recording."""

    quota: Quota
    recording: Recording
    options: Options
    stepper: Stepper
    watch: ResetWatch
    sampler: Sampler
    to_env: Callable[[np.ndarray], np.ndarray]  # from sampled actions to those that the env takes
    mask_reader: MaskReader | None
    on_step: StepHook | None
    n_steps: int = 0  # taken so far, whether learned from or not
    starting: dict[int, int] = field(default_factory=dict)  # env: group, of the episodes that the next step begins
    interruptions: int = 0
    last_step: LastStep | None = None  # its infos may hold the masks

    def __post_init__(self) -> None:
        self._check_finite = finite_check(self.stepper.env)

    def run(self) -> bool:
        """False if ``on_step`` stopped it."""
        stepper, recording, n_envs = self.stepper, self.recording, self.stepper.env.num_envs
        active: list[int] = []
        observations, masks, next_check = self._start(), None, 0
        while recording.running or self._episodes_remain():
            if stepper.active is not active:
                if not stepper.active:
                    observations = self._start()
                active = stepper.active
                rows = None if len(active) == n_envs else np.array(active)
            if self.starting:
                for env, group in self.starting.items():
                    recording.begin(env, group)
                self.starting.clear()
            if recording.step >= next_check:
                next_check = self._check_limits()

            # The policy acts only for the envs that are not waiting.
            seen = observations if rows is None else take(observations, rows)
            if self.mask_reader:
                masks = self.mask_reader.read(active, seen, self.last_step, recording.step)
            if self.sampler.memory:
                self.sampler.memory.rewind(stepper.between_episodes)
            actions = self.sampler.sample(seen, masks, rows)
            recording.add_decision(rows, seen, actions, masks)

            actions = actions if rows is None else _spread(actions, rows, n_envs)
            env_actions = self.to_env(actions)
            new_observations, rewards, dones, infos = stepper.step(env_actions)
            self.n_steps += len(active)
            self._check_finite(new_observations, rewards, recording.step)
            ended = dones.nonzero()[0].tolist()
            if self.mask_reader:
                self.last_step = LastStep(infos, stepper.restarted(ended))

            interrupted = False
            if self.on_step is not None:
                if len(recording.running) < len(active):
                    rewards, dones, infos = self._without_ignored(ended, rewards, dones, infos)
                decision = _spread(masks, rows, n_envs, filler=True), actions
                outcome = new_observations, rewards, dones, infos
                step = EnvStep(observations, *decision, env_actions, *outcome, sorted(recording.running))
                self.watch.record()
                go_on = self.on_step(step, len(active))
                if interrupted := self.watch.saw_reset():
                    stepper.require_reset()
                if not go_on:
                    return False

            recording.add_rewards(rewards)
            if ended:
                self._end_episodes(ended, observations, infos)
            observations = self._start_again() if interrupted else new_observations
        return True

    def _start(self) -> Any:
        observations = self.stepper.start(self._claim)
        self._check_finite(observations, NO_REWARDS, 0)
        self.last_step = self.stepper.last_step
        was_reset = self.stepper.last_step is None
        self._forget(self.stepper.active if was_reset else list(self.starting))
        return observations

    def _forget(self, envs: list[int]) -> None:
        if self.sampler.memory:
            self.sampler.memory.starting[envs] = True

    def _claim(self, env: int) -> dict[str, Any] | None:
        """The stepper asks this whenever an env can begin an episode. See ``Claim``."""
        group = self.quota.next_group(env, *self.recording.played(env))
        if group is None:
            return None
        if env in self.stepper.maybe_mid_episode:  # this may be a fragment, so it is played but not recorded
            self.stepper.maybe_mid_episode.remove(env)
            return {}
        self.starting[env] = group
        return {} if self.quota.first_seed is None else {"seed": self.quota.first_seed + group}

    def _episodes_remain(self) -> bool:
        envs = range(self.stepper.env.num_envs)
        return bool(self.starting) or any(self.quota.next_group(n, *self.recording.played(n)) is not None for n in envs)

    def _end_episodes(self, ended: list[int], observations: Any, infos: Any) -> None:
        self._forget(ended)
        recording = self.recording
        if not (ended := [env for env in ended if env in recording.running]):
            return
        self.interruptions = 0
        if recording.reset_steps:  # the step that has just been taken was only a reset
            endings = copied_rows(observations, ended)
        else:
            endings = [infos[env].get("terminal_observation") for env in ended]
        for env, ending in zip(ended, endings, strict=True):
            recording.end(env, infos[env], ending)

    def _without_ignored(self, ended: list[int], rewards: Any, dones: Any, infos: Any) -> tuple[Any, Any, Any]:
        """To a callback, an env whose episode is not learned from looks like one that waits."""
        learning = np.zeros(len(dones), bool)
        learning[list(self.recording.running)] = True
        if hidden := set(ended) - self.recording.running.keys():
            infos = [without_ending(info) if env in hidden else info for env, info in enumerate(infos)]
        return np.where(learning, rewards, 0), dones & learning, infos

    def _start_again(self) -> Any:
        """After other code has reset the envs, their running episodes are lost."""
        for env in list(self.recording.running):
            self.recording.drop(env)
        self.starting.clear()
        if not self._episodes_remain():
            return None
        self.interruptions += 1
        cause = "A callback reset the training env (was it given to an EvalCallback?)"
        if self.interruptions > MAX_INTERRUPTIONS:
            raise ValueError(f"{cause} so often that no episode can end. Evaluate on a separate env.")
        warnings.warn(
            f"{cause}, so the running episodes start again. That loses long ones most: evaluate on a separate env.",
            stacklevel=1,
        )
        return self._start()

    def _check_limits(self) -> int:
        """Raise if an episode is too long or the memory is full. Returns the step at which to check again."""
        recording, limit, env = self.recording, self.options.max_episode_steps, self.stepper.env
        began_at, which = min(
            ((recording.began_at[episode], f"env {index}") for index, episode in recording.running.items()),
            default=(recording.last_ending, "an env"),
        )
        deadline = began_at + limit + recording.reset_steps
        if recording.step >= deadline:
            raise ValueError(
                f"An episode of {which} has not ended after max_episode_steps={limit} steps. "
                "REINFORCE needs whole episodes: wrap the env in gymnasium.wrappers.TimeLimit, or raise the limit."
            )
        growth = memory.bytes_per_step(env.observation_space) * env.num_envs
        if recording.step * growth >= memory.CHECK_BYTES:
            memory.require_free(2 * memory.CHECK_BYTES)
        return min(deadline, recording.step + 1 + memory.CHECK_BYTES // growth)


def _spread(array: Any, rows: np.ndarray | None, n_envs: int, filler: bool = False) -> Any:
    """From one row for each active env to one row for each env."""
    if rows is None or array is None:
        return array
    result = (np.ones if filler else np.zeros)((n_envs, *array.shape[1:]), array.dtype)
    result[rows] = array
    return result
