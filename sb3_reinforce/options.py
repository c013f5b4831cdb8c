"""A model's options as one validated value, and the rules for overriding them."""

import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from numbers import Real
from types import MappingProxyType
from typing import Any

from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce import argument_checks as check
from sb3_reinforce.baselines import BASELINES, Baseline
from sb3_reinforce.baselines.in_batch import LeaveOneOutBaseline
from sb3_reinforce.experience import BATCH_STEPS, Experience
from sb3_reinforce.objectives import OBJECTIVES, Ranking
from sb3_reinforce.policies import reference
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.returns import ESTIMATORS
from sb3_reinforce.scoring import RewardFunction
from sb3_reinforce.updates import UPDATES, UpdateRule


@dataclass(frozen=True, eq=False)
class Options:
    """The arguments of ``REINFORCE`` that can change between two batches. Its docstring explains each."""

    learning_rate: float | Schedule | None
    n_steps: int | None
    n_episodes: int | None
    gamma: float | None
    estimator: str
    baseline: str | Baseline | type[Baseline] | None
    baseline_kwargs: Mapping[str, Any] | None
    update: str | None
    update_kwargs: Mapping[str, Any] | None
    average_over: str
    normalize_advantage: bool
    bootstrap_truncated: bool
    max_episode_steps: int
    ent_coef: float | Schedule
    action_std: float | Schedule | None
    max_grad_norm: float | None
    reward_fn: RewardFunction | None
    objective: str
    objective_kwargs: Mapping[str, Any] | None
    reference_policy: Any
    kl_coef: float | Schedule

    def __post_init__(self) -> None:
        optional = {"learning_rate": check.schedule, "n_steps": check.count, "n_episodes": check.count}
        for name, check_value in {**optional, "gamma": check.fraction}.items():
            if vars(self)[name] is not None:
                check_value(name, vars(self)[name])
        check.choice("estimator", self.estimator, ESTIMATORS)
        check_baseline(self.baseline)
        check.choice("update", self.update, (*UPDATES, None))
        for name in ("baseline_kwargs", "update_kwargs", "objective_kwargs"):
            check.mapping(name, kwargs := vars(self)[name])
            vars(self)[name] = None if kwargs is None else dict(kwargs)  # a copy, which the caller cannot edit
        check.choice("average_over", self.average_over, ("episodes", "steps"))
        check.flag("normalize_advantage", self.normalize_advantage)
        check.flag("bootstrap_truncated", self.bootstrap_truncated)
        check.count("max_episode_steps", self.max_episode_steps)
        check.schedule("ent_coef", self.ent_coef)
        if not (self.action_std is None or callable(self.action_std)):
            check.positive("action_std", self.action_std)
        limit = self.max_grad_norm
        check.that(limit is None or (check.is_number(limit) and limit > 0), "max_grad_norm", "above 0, or None", limit)
        holds = self.reward_fn is None or callable(self.reward_fn)
        check.that(holds, "reward_fn", "a function of a batch of episodes, or None", self.reward_fn)
        check.choice("objective", self.objective, OBJECTIVES)
        check.schedule("kl_coef", self.kl_coef)

    @property
    def ranking(self) -> Ranking | None:
        """The objective, unless that is the mean return."""
        if cls := OBJECTIVES[self.objective]:
            return _build(cls, self.objective_kwargs, f"objective_kwargs for {self.objective!r}")
        check.that(not self.objective_kwargs, "objective_kwargs", 'None when objective="mean"', self.objective_kwargs)
        return None

    @property
    def baseline_in_use(self) -> Any:
        """An objective that ranks episodes compares them with each other, in place of the default baseline."""
        return "leave_one_out" if self.objective != "mean" and self.baseline in ("linear", None) else self.baseline

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Options:
        """From settings that may hold other things too."""
        return cls(**{name: settings[name] for name in OPTION_NAMES})

    def overridden(self, changes: Mapping[str, Any]) -> Options:
        return replace(self, **overridden(vars(self), changes))

    def warn_of_ignored_rate(self) -> None:
        if self.update in KL_RULES and self.learning_rate is not None:
            message = f'update="{self.update}" sizes its steps by their KL, and ignores learning_rate.'
            warnings.warn(message, stacklevel=3)

    def discount(self, rule_name: str, experience: Experience) -> float:
        if self.gamma is not None:
            return self.gamma
        if self.objective != "mean" or self.kl_coef != 0:  # these are defined on whole episodes
            return 1.0
        # With the other estimators gamma is part of the objective, and a critic's values hold for one gamma only.
        adapts = rule_name == "adaptive" and self.estimator == "reward_to_go" and not self.bootstrap_truncated
        return experience.gamma if adapts else GAMMA

    @staticmethod
    def batch_steps(rule_name: str) -> int:
        """Over all envs and ranks, if the batch is left open. A natural step is longer, and needs more evidence."""
        return BATCH_STEPS if rule_name in KL_RULES else OPTIMIZER_BATCH_STEPS

    def plain_values(self) -> dict[str, Any]:
        """The options other than schedules and custom baselines."""

        def is_plain(value: Any) -> bool:
            if isinstance(value, dict):
                return all(map(is_plain, value.values()))
            return isinstance(value, str | Real | None)

        return {name: value for name, value in vars(self).items() if is_plain(value)}

    def check_same_objects_as(self, before: Options) -> None:
        """Under ``n_processes``, only plain values can follow a callback's changes to the other processes."""
        for name in sorted(vars(self).keys() - self.plain_values().keys()):
            if getattr(self, name) != getattr(before, name):
                raise ValueError(
                    f"A new {name} cannot reach the other processes during learn(n_processes=...). Assign it between "
                    "two calls of learn()."
                )

    def same_baseline_as(self, other: Options) -> bool:
        if is_custom(self.baseline) or is_custom(other.baseline):
            return self.baseline is other.baseline and not self.baseline_kwargs
        ours, theirs = ((options.baseline_in_use, options.baseline_kwargs or {}) for options in (self, other))
        return ours == theirs

    def check_combinations(self, baseline: Baseline, actor: Actor, own_optimizer: bool, n_ranks: int) -> None:
        """The one list of options that make no sense together."""
        n_episodes, group_size = self.n_episodes, baseline.group_size or 1
        if self.bootstrap_truncated and self.estimator == "trajectory":
            raise ValueError(
                'bootstrap_truncated needs a critic of the rewards to go, which estimator="trajectory" does not '
                'train. Use estimator="discounted", which has the same expectation.'
            )
        if n_episodes == 1 and baseline.compares_episodes and not baseline.greedy_reference:
            raise ValueError("This baseline compares each episode with others, so n_episodes must be 2 or more.")
        if n_episodes and n_episodes % group_size:
            raise ValueError(f"n_episodes={n_episodes} must be a multiple of the baseline's group_size={group_size}.")
        if n_episodes and n_episodes < group_size * n_ranks:
            raise ValueError(
                f"n_episodes={n_episodes} is the total over {n_ranks} ranks, and each needs at least {group_size}."
            )
        if baseline.greedy_reference and baseline.group_size is None:
            raise ValueError("A baseline with greedy_reference needs a group_size: the episodes per reference.")
        if self.update not in (None, "gradient") and own_optimizer:
            raise ValueError(
                f'update="{self.update}" takes its own steps and would ignore optimizer_class. Use update="gradient".'
            )
        if self.update == "williams" and actor.uses_sde:
            raise ValueError('update="williams" needs one sigma, but with use_sde sigma depends on the state.')
        if self.action_std is not None and actor.log_std is None:
            raise ValueError("action_std needs continuous actions, and a policy with one sigma for each: no use_sde.")
        if self.update in KL_RULES and actor.hides_distribution:
            raise ValueError(
                f'update="{self.update}" needs the action distribution, so {type(actor.policy).__name__}, which '
                "overrides forward() or evaluate_actions(), must override get_distribution() as well."
            )
        if self.reference_policy is not None:
            reference.check_fits(self.reference_policy, actor)
        elif self.kl_coef != 0:
            raise ValueError("kl_coef weighs the KL from a reference_policy, but there is none. Set that first.")

        if (ranking := self.ranking) is None:
            return
        objective = f'objective="{self.objective}"'
        if type(baseline) is not LeaveOneOutBaseline:
            raise ValueError(
                f"{objective} compares each episode with the others, and would ignore baseline={self.baseline!r}. "
                'Leave that out or, to share starts, use "leave_one_out" with a group_size.'
            )
        if self.estimator == "discounted" or self.bootstrap_truncated:
            other = "bootstrap_truncated" if self.bootstrap_truncated else 'estimator="discounted"'
            raise ValueError(f"{objective} ranks the whole returns that episodes really had, so it cannot use {other}.")
        name, n_ranked = ("group_size", group_size) if baseline.group_size else ("n_episodes", n_episodes)
        if n_ranked and n_ranked < ranking.fewest_episodes:
            raise ValueError(
                f"{objective} with {vars(ranking)} needs at least {ranking.fewest_episodes} episodes to rank, but "
                f"{name} is {n_ranked}."
            )


LEARNING_RATE, GAMMA, OPTIMIZER_BATCH_STEPS = 3e-3, 0.99, 512  # where they are left open and do not adapt
KL_RULES = ("adaptive", "natural")
OPTION_NAMES = tuple(field.name for field in fields(Options))


def option(name: str, default: Callable[[Any], Any] | None = None) -> Any:
    """An attribute of a model that reads one of its options, and overrides it when assigned.

    If the option is left open, it reads as ``default(model)``.
    """

    def read(model: Any) -> Any:
        value = getattr(model.training_options, name)
        if value is None and default:
            return default(model)
        # An edit in place would have no effect, so dicts are read-only.
        return MappingProxyType(value) if isinstance(value, dict) else value

    def assign(model: Any, value: Any) -> None:
        model.training_options = model.training_options.overridden({name: value})

    return property(read, assign)


def rule_of(settings: Mapping[str, Any], own_optimizer: bool = False) -> str:
    """The update rule. Left open, it is the optimizer if the user has chosen that or its rate."""
    own_optimizer |= settings.get("learning_rate") is not None or sets_optimizer(settings.get("policy_kwargs"))
    return settings.get("update") or ("gradient" if own_optimizer else "adaptive")


def overridden(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the changes to the constructor's arguments, and clear old ones that conflict with them.

    These are the rules for assignment, for ``load``, and for the Zoo's command line and search.
    """
    result = dict(settings)
    if "n_steps" in changes:
        result["n_episodes"] = None
    old, new = settings.get("baseline", "linear"), changes.get("baseline")
    if "baseline" in changes and not (new is old or (isinstance(new, str) and new == old)):
        result["baseline_kwargs"] = None
    if rule_of(settings) != rule_of({**settings, **changes}):
        result["update_kwargs"] = None
    if changes.get("objective", objective := settings.get("objective", "mean")) != objective:
        result["objective_kwargs"] = None
    if changes.get("reference_policy", True) is None:
        result["kl_coef"] = 0.0
    if changes.get("baseline_kwargs") and isinstance(settings.get("baseline"), Baseline):
        result["baseline"] = type(settings["baseline"])  # only a class takes arguments
    if isinstance(settings.get("policy_kwargs"), Mapping):
        if changes.get("update") not in (None, "gradient"):
            result["policy_kwargs"] = without_optimizer(result["policy_kwargs"])
        if changes.get("policy") == "LinearPolicy":
            result["policy_kwargs"] = {key: item for key, item in result["policy_kwargs"].items() if key != "net_arch"}
    return {**result, **changes}


def without_optimizer(policy_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (policy_kwargs or {}).items() if not key.startswith("optimizer_")}


def sets_optimizer(policy_kwargs: Mapping[str, Any] | None) -> bool:
    given = policy_kwargs if isinstance(policy_kwargs, Mapping) else {}  # in a Zoo config they may still be text
    return any(key.startswith("optimizer_") and value for key, value in given.items())


def is_custom(baseline: Any) -> bool:
    """Whether a baseline is given as a class or an instance, and not by name."""
    return isinstance(baseline, Baseline) or (isinstance(baseline, type) and issubclass(baseline, Baseline))


def check_baseline(baseline: Any) -> None:
    if not is_custom(baseline):
        check.choice("baseline", baseline, BASELINES, ", or a Baseline")


def make_baseline(baseline: Any, kwargs: Mapping[str, Any] | None) -> Baseline:
    check_baseline(baseline)
    if isinstance(baseline, Baseline):
        check.that(not kwargs, "baseline_kwargs", "None when baseline is an instance", kwargs)
        return deepcopy(baseline)  # two models never share one
    return _build(baseline if is_custom(baseline) else BASELINES[baseline], kwargs, f"baseline_kwargs for {baseline!r}")


def make_update_rule(update: str, kwargs: Mapping[str, Any] | None) -> UpdateRule:
    return _build(UPDATES[update], kwargs, f"update_kwargs for {update!r}")


def _build(cls: type, kwargs: Mapping[str, Any] | None, owner: str) -> Any:
    check.keywords_of(cls, owner, kwargs or {})
    return cls(**(kwargs or {}))
