"""Plays the batches that the model plans, and keeps track of the envs between them."""

import warnings

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_reinforce.collecting import memory, random_states
from sb3_reinforce.collecting.drivers import InProcessDriver
from sb3_reinforce.collecting.env_checks import warn_of_unshared_starts
from sb3_reinforce.collecting.gymnasium_adapter import has_reset_steps
from sb3_reinforce.collecting.history import Report
from sb3_reinforce.collecting.loop import Loop, StepHook
from sb3_reinforce.collecting.masks import INFO, METHOD, OBSERVATION, MaskReader, mask_source
from sb3_reinforce.collecting.plan import Plan
from sb3_reinforce.collecting.recording import Recording
from sb3_reinforce.collecting.reset_watch import ResetWatch
from sb3_reinforce.collecting.stepping import WaitingStepper, has_reliable_reset, make_stepper
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import take
from sb3_reinforce.options import Options
from sb3_reinforce.policies import numpy_sampler, reference
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.policies.sampling import EnvMemories, Sampler, TorchSampler, action_converter
from sb3_reinforce.scoring import scored


class Collector:
    """Plays whole episodes in one ``VecEnv``. Constructing it gives the envs their first reset.

    :param shares_starts: Whether the episodes of a group are to start from one seed.
    :param states: Are given to the envs' generators after that first reset, which may be a seeded one.
    """

    def __init__(self, env: VecEnv, shares_starts: bool, states: random_states.States | None = None) -> None:
        self.env, self.shares_starts = env, shares_starts
        self.stepper = make_stepper(env, shares_starts)
        options = list(vars(env.unwrapped).get("_options", ()))
        self._first_seeds = list(vars(env.unwrapped).get("_seeds", ()))
        self.first_observations = self.stepper.open()
        self._mask_sources: dict[bool, str | None] = {}
        self._has_warned_of_masks = False
        if any(options) and (states or shares_starts):  # they are meant for an episode that is played
            env.set_options(options)
        if states:
            random_states.restore(env, states)
            self.stepper.discard_first_starts(except_for={index for index, state in enumerate(states) if state is None})
        self.watch = ResetWatch(env)
        self.n_steps = 0  # taken in the last batch, whether learned from or not
        self._played: list[tuple[int, int]] | None = None
        self._memories: dict[Actor, EnvMemories | None] = {}  # of the episodes that run on into the next batch

    @property
    def idle_envs_are_free(self) -> bool:
        """Whether the envs run one after another, and those that play no episode are not stepped."""
        return isinstance(self.stepper, WaitingStepper) and isinstance(self.stepper.driver, InProcessDriver)

    def resume(self) -> None:
        """Training goes on after a pause, in which other code may have used the envs without leaving a trace."""
        if not has_reliable_reset(self.env.unwrapped):
            self.stepper.assume_mid_episode()

    def _reset_if_used_by_others(self) -> None:
        driver, pending = self.stepper.driver, vars(self.env.unwrapped).get("_seeds", [])
        if self.watch.saw_reset() or any(seed is not None for seed in pending):
            for env in driver.freshly_reset if driver and pending else ():  # its seeded episode is yet to be played
                pending[env] = self._first_seeds[env] if pending[env] is None else pending[env]
            self.stepper.require_reset()

    def collect(
        self, plan: Plan, actor: Actor, use_masks: bool, rng: np.random.Generator, on_step: StepHook | None = None
    ) -> Episodes | None:
        """One batch, or None if ``on_step`` stopped it."""
        env, stepper, self.n_steps, self._played = self.env, self.stepper, 0, None
        mask_reader = self._mask_reader(actor) if use_masks else None
        to_env, step_bytes = action_converter(actor.policy), memory.bytes_per_step(env.observation_space)
        actor.policy.set_training_mode(False)
        if stepper.driver:
            stepper.driver.infos_are_kept = on_step is not None
        self._reset_if_used_by_others()

        loops: list[Loop] = []
        try:
            if plan.expected_steps * step_bytes > memory.CHECK_BYTES:
                memory.require_free(plan.expected_steps * step_bytes)
            for quota in plan.quotas:
                recording = Recording(env.num_envs, env.observation_space, has_reset_steps(env))
                sampler = self._sampler(actor, None if quota.greedy else rng)
                sampler.memory = self._memories.get(actor) or sampler.memory
                loop = Loop(quota, recording, plan.options, stepper, self.watch, sampler, to_env, mask_reader, on_step)
                loops.append(loop)
                if not loop.run():
                    return None
                self._memories = {actor: sampler.memory} if stepper.last_step else {}  # unless a reset follows
        except BaseException as error:
            stepper.require_reset()
            if isinstance(error, MemoryError):
                n_steps = max(plan.expected_steps, sum(loop.n_steps for loop in loops))
                raise memory.too_large(n_steps, step_bytes, env.num_envs) from error
            raise
        finally:
            self.n_steps = sum(loop.n_steps for loop in loops)
            self.watch.record()

        played, *references = (loop.recording for loop in sorted(loops, key=lambda loop: loop.quota.greedy))
        episodes = self._finish(played, actor, plan.options)
        if references:
            episodes.references = self._finish(references[0], actor, plan.options)
        if self.shares_starts and unwrap_vec_normalize(env) is None:
            warn_of_unshared_starts(episodes)
        self._played = list(zip(played.steps_of_env, played.episodes_of_env, strict=True))
        return episodes

    def report(self, with_random_states: bool) -> Report:
        """Of the last batch. An env that has not played yet needs no state: its first seed restores it."""
        freshly_reset = self.stepper.driver.freshly_reset if self.stepper.driver else ()
        states = random_states.read(self.env) if with_random_states else []
        return Report(
            self.n_steps, self._played, [None if n in freshly_reset else state for n, state in enumerate(states)]
        )

    def mask_source(self, actor: Actor) -> str | None:
        if actor.needs_masks not in self._mask_sources:
            self._mask_sources[actor.needs_masks] = mask_source(self.env, expected=actor.needs_masks)
        return self._mask_sources[actor.needs_masks]

    def _mask_reader(self, actor: Actor) -> MaskReader | None:
        source = self.mask_source(actor)
        if source and actor.masked:
            return MaskReader(self.env, source)
        if actor.needs_masks:
            raise ValueError(
                f"A maskable policy needs an env with an {METHOD} method, an {OBSERVATION} or an {INFO}. Wrap the "
                "env in sb3_contrib.common.wrappers.ActionMasker, or call learn(use_masking=False)."
            )
        if source and not self._has_warned_of_masks:
            self._has_warned_of_masks = True
            warnings.warn(
                f"The env says in {source} which actions are allowed, but this policy ignores that. Use a maskable "
                'policy, such as "MaskableMlpPolicy", or call learn(use_masking=False).',
                stacklevel=1,
            )
        return None

    def _sampler(self, actor: Actor, rng: np.random.Generator | None) -> Sampler:
        if numpy_sampler.supports(actor):
            return numpy_sampler.NumpySampler(actor, rng)
        return TorchSampler(actor, rng, self.env.num_envs, self.shares_starts)

    def _finish(self, recording: Recording, actor: Actor, options: Options) -> Episodes:
        episodes = recording.finish(by_group=self.shares_starts)
        actor.real_observation = take(episodes.observations, [0])
        assert options.gamma is not None and not callable(options.kl_coef)
        episodes.gamma, episodes.estimator = options.gamma, options.estimator
        if options.reward_fn is not None:
            episodes = scored(episodes, options.reward_fn, action_converter(actor.policy)(episodes.actions))
        if options.reference_policy is not None:
            episodes.log_ratios = reference.log_ratios(actor, options.reference_policy, episodes)
            episodes.kl_coef = options.kl_coef
        if options.bootstrap_truncated:
            episodes.final_values = np.zeros(episodes.n_episodes)
            if len(truncated := np.flatnonzero(episodes.truncated)):  # type: ignore[arg-type]
                observations = episodes.final_observations_of(truncated)
                episodes.final_values[truncated] = actor.values_after(episodes, truncated, observations)
        return episodes
