"""Checks a model's options, alone and in combination, and builds the parts that they name."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from functools import lru_cache
from typing import Any

from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.vec_env import VecFrameStack, is_vecenv_wrapped

from sb3_reinforce import requirements as require
from sb3_reinforce.actors import Actor
from sb3_reinforce.baselines import BASELINES, Baseline
from sb3_reinforce.observations import by_key
from sb3_reinforce.policies import POLICY_ALIASES
from sb3_reinforce.returns import ESTIMATORS
from sb3_reinforce.updates import UPDATES, Update
from sb3_reinforce.vec_env import has_reset_steps

# What REINFORCE saves apart from SB3's data, so that another algorithm does not adopt it with the weights.
OPTIONS = (
    "learning_rate",
    "n_steps",
    "n_episodes",
    "estimator",
    "baseline",
    "baseline_kwargs",
    "update",
    "update_kwargs",
    "average_over",
    "normalize_advantage",
    "bootstrap_truncated",
    "max_episode_steps",
    "ent_coef",
    "max_grad_norm",
)


def check_values(settings: Mapping[str, Any]) -> None:
    for name in ("learning_rate", "ent_coef"):
        require.schedule(name, settings[name])
    for name in ("n_steps", "max_episode_steps"):
        require.count(name, settings[name])
    for name in ("normalize_advantage", "bootstrap_truncated", "use_sde", "distributed"):
        require.flag(name, settings[name])
    for name in ("baseline_kwargs", "update_kwargs", "policy_kwargs"):
        require.that(isinstance(settings[name], Mapping | None), name, "a dict or None", settings[name])
    if settings["n_episodes"] is not None:
        require.count("n_episodes", settings["n_episodes"])
    if settings["max_grad_norm"] is not None:
        limit = settings["max_grad_norm"]
        require.that(require.is_number(limit) and limit > 0, "max_grad_norm", "a number above 0, or None", limit)
    if settings["seed"] is not None:
        require.count("seed", settings["seed"], least=0)
    require.fraction("gamma", settings["gamma"])
    require.choice("estimator", settings["estimator"], ESTIMATORS)
    require.choice("update", settings["update"], UPDATES)
    require.choice("average_over", settings["average_over"], ("episodes", "steps"))
    check_baseline(settings["baseline"])


def check_baseline(baseline: Any) -> None:
    if not is_custom(baseline):
        require.choice("baseline", baseline, BASELINES, ", or a Baseline")


def check_combinations(settings: Mapping[str, Any], baseline: Baseline, n_ranks: int) -> None:
    """The one list of options that make no sense together."""
    policy_class, env, n_episodes = settings["policy_class"], settings["env"], settings["n_episodes"]
    update, group_size = settings["update"], baseline.group_size or 1
    maskable = issubclass(policy_class, MaskableActorCriticPolicy)
    single_input = policy_class in [cls for name, cls in POLICY_ALIASES.items() if "Mlp" in name or "Cnn" in name]
    refusals = [
        (
            settings["bootstrap_truncated"] and settings["estimator"] == "trajectory",
            'bootstrap_truncated needs a critic of the rewards to go, which estimator="trajectory" does not train. '
            'Use estimator="discounted", which has the same expectation.',
        ),
        (
            n_episodes == 1 and baseline.compares_episodes and not baseline.greedy_reference,
            "This baseline compares each episode with others, so n_episodes must be 2 or more.",
        ),
        (
            n_episodes and n_episodes % group_size,
            f"n_episodes={n_episodes} must be a multiple of the baseline's group_size={group_size}.",
        ),
        (
            n_episodes and n_episodes < group_size * n_ranks,
            f"n_episodes={n_episodes} is the total over {n_ranks} ranks, and each needs at least {group_size}.",
        ),
        (
            baseline.greedy_reference and baseline.group_size is None,
            "A baseline with greedy_reference needs a group_size: the number of episodes per reference.",
        ),
        (
            update != "gradient" and "optimizer_class" in settings["policy_kwargs"],
            f'update="{update}" takes its own steps and would ignore optimizer_class. Use update="gradient".',
        ),
        (
            update == "williams" and settings["use_sde"],
            'update="williams" scales its steps by one sigma, but with use_sde sigma depends on the state.',
        ),
        (
            settings["use_sde"] and not isinstance(settings["action_space"], spaces.Box),
            "use_sde needs continuous (Box) actions.",
        ),
        (
            maskable and isinstance(settings["action_space"], spaces.Box),
            "A maskable policy needs discrete actions, but the action space is a Box.",
        ),
        (
            single_input
            and isinstance(settings["observation_space"], spaces.Dict)
            and "features_extractor_class" not in settings["policy_kwargs"],
            "Dict observations need a MultiInput policy.",
        ),
        (
            issubclass(policy_class, RecurrentActorCriticPolicy)
            and any(isinstance(part, spaces.MultiDiscrete) for part in by_key(settings["observation_space"]).values())
            and "features_extractor_class" not in settings["policy_kwargs"],
            "sb3-contrib's LSTM policies cannot read MultiDiscrete observations. "
            "Wrap the env in gymnasium.wrappers.FlattenObservation.",
        ),
        (
            env is not None and has_reset_steps(env) and is_vecenv_wrapped(env, VecFrameStack),
            "VecFrameStack would stack this vector env's reset step into the next episode. "
            'Build the env with autoreset_mode="SameStep", or let it stack its own frames.',
        ),
    ]
    for refused, reason in refusals:
        if refused:
            raise ValueError(reason)


def is_custom(baseline: Any) -> bool:
    return isinstance(baseline, Baseline) or (isinstance(baseline, type) and issubclass(baseline, Baseline))


def make_baseline(baseline: Any, kwargs: Mapping[str, Any] | None) -> Baseline:
    if isinstance(baseline, Baseline):
        require.that(not kwargs, "baseline_kwargs", "None when baseline is an instance", kwargs)
        return deepcopy(baseline)  # two models never share one
    return _build(baseline if is_custom(baseline) else BASELINES[baseline], kwargs, f"baseline_kwargs for {baseline!r}")


def make_update(update: str, kwargs: Mapping[str, Any] | None, actor: Actor) -> Update:
    if update == "natural" and actor.opaque:
        raise ValueError(
            f'update="natural" needs the action distribution, so {type(actor.policy).__name__}, which overrides '
            "forward() or evaluate_actions(), must override get_distribution() as well."
        )
    return _build(UPDATES[update], kwargs, f"update_kwargs for {update!r}")


@lru_cache
def parameters_of(cls: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls).parameters


def _build(cls: type, kwargs: Mapping[str, Any] | None, owner: str) -> Any:
    parameters = parameters_of(cls)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        require.known_keywords(owner, kwargs or {}, parameters)
    return cls(**(kwargs or {}))
