"""Notices a callback that changes the policy's weights during a batch. The gradient would then be off-policy."""

import warnings

import torch as th

from sb3_reinforce.policies.actors import Actor

MAX_DROPPED_BATCHES = 20  # in a row


class WeightWatch:
    def __init__(self) -> None:
        self._before: dict[th.nn.Parameter, str] = {}
        self._n_dropped = 0

    def record(self, actor: Actor) -> str:
        """Remember the weights, and return a checksum of them."""
        self._before = _checksums(actor)
        return " ".join(self._before.values())

    def saw_change(self, actor: Actor) -> bool:
        """Since the last ``record``. The critic does not count, because it chose no action."""
        critic = set(actor.critic_parameters)
        return any(value != self._before.get(p) for p, value in _checksums(actor).items() if p not in critic)

    def accept_batch(self, changed: bool) -> bool:
        """Whether to learn from the batch. If not, this warns or raises."""
        self._n_dropped = self._n_dropped + 1 if changed else 0
        cause = "A callback changed the policy's weights during a batch, which then cannot be learned from."
        if self._n_dropped > MAX_DROPPED_BATCHES:
            raise ValueError(f"{cause} It does so in every batch: change them in _on_rollout_start.")
        if changed:
            warnings.warn(f"{cause} Change them in _on_rollout_start.", stacklevel=1)
        return not changed


def _checksums(actor: Actor) -> dict[th.nn.Parameter, str]:
    """As text, so that a NaN equals itself."""
    return {p: repr(p.detach().sum(dtype=th.float64).item()) for p in actor.policy.parameters()}
