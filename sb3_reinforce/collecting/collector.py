"""The one loop that steps an environment."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, is_vecenv_wrapped, unwrap_vec_normalize

from sb3_reinforce.collecting import stepping
from sb3_reinforce.collecting.env_checks import MaskReader, finite_check
from sb3_reinforce.collecting.gymnasium_adapter import has_reset_steps
from sb3_reinforce.collecting.normalization import NormalizerSnapshot
from sb3_reinforce.collecting.plan import Plan, Round
from sb3_reinforce.collecting.recording import Recording
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import by_key, map_arrays
from sb3_reinforce.policies import numpy_sampler
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.policies.sampling import Sampler, TorchSampler, action_converter

MAX_INTERRUPTIONS = 20  # in a row, with no episode ending in between
NO_REWARDS = np.empty(0)

# Called with observations, masks, actions, env actions, and the env's four results. False stops the batch.
StepHook = Callable[..., bool]


class Collector:
    """Runs whole episodes. A VecEnv cannot pause one env, so those with nothing left to run are stepped and ignored."""

    def __init__(self, env: VecEnv, actor: Actor, use_masks: bool) -> None:
        if (masked := use_masks and actor.masked) and not env.has_attr("action_masks"):
            raise ValueError(
                "A maskable policy needs an env with an action_masks() method. Wrap the env in "
                "sb3_contrib.common.wrappers.ActionMasker, or call learn(use_masking=False)."
            )
        if has_reset_steps(env) and is_vecenv_wrapped(env, VecFrameStack):
            raise ValueError(
                "VecFrameStack would stack this vector env's reset step into the next episode. "
                'Build the env with autoreset_mode="SameStep", or let it stack its own frames.'
            )
        self.settings = self.env, self.actor, _ = env, actor, use_masks
        self.mask_reader = MaskReader(env) if masked else None
        self.check_finite = finite_check(env)
        self.to_env = action_converter(actor.policy)
        self.has_reset_steps = has_reset_steps(env)
        self.watch = stepping.ResetWatch()
        self.monitor_files = stepping.MonitorFiles(env)
        self.normalizer = NormalizerSnapshot(env)
        self.learns = True  # False if the episodes are only measured
        self.attached = False
        self.unplayed: tuple[list[int] | None, Any] | None = None  # seeds and observations, if all envs are at a start
        stepping.allow_early_resets(env)

    @contextmanager
    def attach(self, callbacks: bool) -> Iterator[None]:
        """Take charge of the env. With ``callbacks``, other code runs between steps."""
        with ExitStack() as stack:
            if not self.attached:
                stack.enter_context(stepping.lean_steps(self.env, infos_are_kept=callbacks))
                if callbacks:
                    stack.enter_context(self.watch.watching(self.env))
                self.attached = True
                stack.callback(vars(self).update, attached=False, unplayed=None)
            yield

    def collect(self, plan: Plan, rng: np.random.Generator, seeded: bool, on_step: StepHook) -> Episodes | None:
        """One batch, or None if ``on_step`` stopped it."""
        grouped = plan.group_size is not None
        self.max_episode_steps, self.bootstrap = plan.options.max_episode_steps, plan.options.bootstrap_truncated
        self.actor.policy.set_training_mode(False)
        sampled, greedy = (Recording(self.env.num_envs, self.env.observation_space) for _ in range(2))
        samplers = {False: self._sampler(rng)}
        try:
            for round_ in plan.rounds(self.env.num_envs, rng, seeded):
                if round_.greedy not in samplers:
                    samplers[True] = self._sampler(None)
                if not self._play(round_, samplers[round_.greedy], greedy if round_.greedy else sampled, on_step):
                    return None
        except ValueError:
            self.normalizer.restore()
            raise
        finally:
            self.monitor_files.unmute()
        episodes = self._finish(sampled, grouped)
        episodes.references = self._finish(greedy, grouped) if greedy.step else None
        for batch in filter(None, (episodes, episodes.references)):
            batch.gamma, batch.estimator = plan.options.gamma, plan.options.estimator
        if grouped and unwrap_vec_normalize(self.env) is None:
            _warn_of_unshared_starts(episodes)
        return episodes

    def _sampler(self, rng: np.random.Generator | None) -> Sampler:
        if numpy_sampler.supports(self.actor.policy):
            return numpy_sampler.NumpySampler(self.actor.policy, self.env.num_envs, rng)
        return TorchSampler(self.actor, rng)

    def prepare_reset(self, round_: Round) -> None:
        base = self.env.unwrapped  # below the wrappers, so that their statistics do not notice
        if round_.spare_reset and isinstance(base, VecEnv):
            options = base._options
            base.reset()
            base.set_options(options)
        if round_.seeds is not None:
            pending = self.env.seed(round_.seeds[0])
            # seed() can only count upwards, but the list that it returns is the one that reset() reads.
            if isinstance(pending, list):
                pending[:] = round_.seeds

    def _reset(self, round_: Round) -> Any:
        unplayed, self.unplayed = self.unplayed, None
        if unplayed is not None and unplayed[0] == round_.seeds and not self.watch.tripped:
            observations = unplayed[1]
        else:
            self.prepare_reset(round_)
            observations = self.env.reset()
        self.check_finite(observations, NO_REWARDS, 0)
        return observations

    def _play(self, round_: Round, sampler: Sampler, recording: Recording, on_step: StepHook) -> bool:
        step, sample = self.env.step, sampler.sample
        to_env, check_finite, watch = self.to_env, self.check_finite, self.watch
        running = recording.running
        observations = self._reset(round_)
        self.monitor_files.unmute()
        learning = round_.groups if self.learns and not round_.greedy else {}
        self.monitor_files.mute(self.monitor_files.writing.keys() - learning.keys())
        starting = list(round_.groups)  # envs whose next step is an episode's first
        resetting: list[int] = []  # envs whose next step is only their reset
        masks = None
        deadline = interruptions = 0

        while running or starting or resetting:
            if starting:
                sampler.clear_memory(starting)
                for env in starting:
                    recording.begin(env, round_.groups.get(env, 0))
            if recording.step >= deadline:
                deadline = self._next_deadline(recording)
            if self.mask_reader:
                masks = self.mask_reader.read(running, recording.step)

            actions = sample(observations, masks)
            recording.add_decision(observations, actions, masks)
            env_actions = to_env(actions)
            new_observations, rewards, dones, infos = step(env_actions)
            check_finite(new_observations, rewards, recording.step + 1)
            watch.tripped = False
            if not on_step(observations, masks, actions, env_actions, new_observations, rewards, dones, infos):
                return False
            recording.add_rewards(rewards)
            observations = new_observations

            starting, resetting = resetting, []
            for env in dones.nonzero()[0].tolist():
                if env in running:
                    interruptions = 0
                    if round_.claim_another(env, recording.end(env, infos[env], self.bootstrap)):
                        (resetting if self.has_reset_steps else starting).append(env)
                    else:
                        self.monitor_files.mute([env])

            if watch.tripped and (running or starting or resetting):
                interruptions += 1
                _report_interruption(interruptions)
                starting, resetting = [*running, *starting, *resetting], []
                for env in list(running):
                    recording.drop(env)
                observations = self._reset(round_ if round_.shares_starts else replace(round_, seeds=None))

        if dones.all() and round_.seeds is None and not self.has_reset_steps:
            self.unplayed = (None, observations)
        return True

    def _next_deadline(self, recording: Recording) -> int:
        """The step at which the oldest running episode would be too long."""
        began_at, env = min(
            ((recording.began_at[n], env) for env, n in recording.running.items()), default=(recording.step, 0)
        )
        if recording.step - began_at >= self.max_episode_steps:
            raise ValueError(
                f"An episode of env {env} has not ended after max_episode_steps={self.max_episode_steps} steps. "
                "REINFORCE needs whole episodes: wrap the env in gymnasium.wrappers.TimeLimit, or raise the limit."
            )
        return began_at + self.max_episode_steps

    def _finish(self, recording: Recording, grouped: bool) -> Episodes:
        episodes, finals = recording.finish(by_group=grouped)
        if self.bootstrap:
            episodes.final_values = np.zeros(episodes.n_episodes)
        if episodes.final_values is not None and finals:
            which = np.array(list(finals))
            observations = map_arrays(lambda *rows: np.stack(rows), *finals.values())
            episodes.final_values[which] = self.actor.values_after(episodes, which, observations)
        return episodes


def _report_interruption(count: int) -> None:
    cause = "A callback reset the training env (was it given to an EvalCallback?)"
    if count > MAX_INTERRUPTIONS:
        raise ValueError(f"{cause} so often that no episode can end. Evaluate on a separate env.")
    warnings.warn(
        f"{cause}, so the running episodes start again. That loses long ones most: evaluate on a separate env.",
        stacklevel=1,
    )


def _warn_of_unshared_starts(episodes: Episodes) -> None:
    assert episodes.groups is not None
    leaders = episodes.references or episodes
    leader_rows = leaders.first_steps[np.searchsorted(leaders.groups, episodes.groups)]  # type: ignore[arg-type]
    for key, array in by_key(episodes.observations).items():
        if not np.array_equal(array[episodes.first_steps], by_key(leaders.observations)[key][leader_rows]):
            warnings.warn(
                "The baseline compares episodes from one start, but reset(seed=...) gave different first observations "
                "for one seed. The gradient is still unbiased, but noisier. Draw the start from the env's np_random.",
                stacklevel=1,
            )
