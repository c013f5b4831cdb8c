"""The frozen policy that a KL penalty keeps the trained one near."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_reinforce import argument_checks as check
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies import distributions
from sb3_reinforce.policies.actors import Actor, make_actor, uncompiled
from sb3_reinforce.policies.memory import MemoryPolicy
from sb3_reinforce.policies.pointer import PointerPolicy


def policy_of(model_or_policy: Any) -> Any:
    policy = uncompiled(getattr(model_or_policy, "policy", model_or_policy))
    holds = isinstance(policy, ActorCriticPolicy | MaskableActorCriticPolicy | MemoryPolicy)
    takes = "a model of REINFORCE, PPO or their relatives, the policy of one, or None"
    check.that(holds, "reference_policy", takes, model_or_policy if isinstance(policy, str) else type(model_or_policy))
    return policy


def frozen_copy(model_or_policy: Any, device: th.device | str) -> Any:
    """It has no optimizer and no gradients, and nothing that happens to the original reaches it."""
    policy = policy_of(model_or_policy)
    distributions.release_graph(policy.action_dist)
    copy = deepcopy(policy, {id(policy.optimizer): None}).to(device).requires_grad_(False)
    copy.zero_grad()
    last_results = vars(copy.action_dist)  # such as gSDE's noise, which to() does not reach
    last_results |= {name: value.to(device) for name, value in last_results.items() if isinstance(value, th.Tensor)}
    copy.set_training_mode(False)
    return copy


def check_fits(reference: Any, actor: Actor) -> None:
    """Raise unless it gives probabilities to the same actions, from the same observations."""
    policy = actor.policy
    if not (isinstance(reference, PointerPolicy) and isinstance(policy, PointerPolicy)):  # these take any candidates
        for name in ("observation_space", "action_space"):
            theirs, ours = getattr(reference, name), getattr(policy, name)
            if theirs != ours:
                raise ValueError(f"reference_policy has the {name} {theirs}, but this model has {ours}.")
    if reference.squash_output != policy.squash_output:
        raise ValueError("reference_policy and this model's policy must have the same squash_output.")


def log_ratios(actor: Actor, reference: Any, episodes: Episodes) -> np.ndarray:
    """log pi(a_t) - log pi_reference(a_t) for each step. An episode's sum has the KL divergence as its mean."""
    reference_actor = make_actor(reference)
    seen = episodes if reference_actor.masked else replace(episodes, masks=None)
    reference_log_probs = reference_actor.log_probs(seen)
    if not np.isfinite(reference_log_probs).all():
        raise ValueError(
            "reference_policy gives no probability to an action that was taken, so the KL is infinite. Forbid such "
            "actions with the env's masks."
        )
    return actor.log_probs(episodes).astype(np.float64) - reference_log_probs
