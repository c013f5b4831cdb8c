"""The one loss, as docs/maths.md derives it, and its gradient."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.policies.actors import Actor, Chunk
from sb3_reinforce.policies.vectors import flat_gradient, zeros_like

RELATIVE_TOLERANCE = 1e-12  # returns that differ by less than this share of their size count as equal


def advantages(returns: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """y_t - b_t: each step's return, less the baseline's prediction of it."""
    differences = returns - predictions
    # Adam and natural steps would scale pure rounding errors up to a step of full size.
    return differences * (np.abs(differences).max() > RELATIVE_TOLERANCE * np.abs(returns).max())


@dataclass
class Loss:
    """L = -1/K sum_t w_t [(y_t - b_t) log pi(a_t | s_t) + beta H_t], over the steps t of all episodes."""

    episodes: Episodes  # their step_weights are w_t
    advantages: np.ndarray  # y_t - b_t
    divisor: float = 1.0  # K
    ent_coef: float = 0.0  # beta, the weight of the policy's entropy H_t
    # An objective that ranks episodes multiplies each one's bracket by a weight u. The advantages already include it.
    ranking_weights: np.ndarray | None = None

    def on_chunk(self, chunk: Chunk, log_probs: th.Tensor, entropies: th.Tensor | float = 0.0) -> th.Tensor:
        """The part of the sum that comes from one chunk of steps."""
        weights, advantages = chunk.select(self.episodes.step_weights), chunk.select(self.advantages)
        if self.ent_coef and self.ranking_weights is not None:
            entropies = entropies * chunk.select(self.ranking_weights)
        return -weights @ (advantages * log_probs + self.ent_coef * entropies) / self.divisor

    @property
    def rows(self) -> np.ndarray | None:
        """The steps of the episodes that add to the sum, or None if that is all of them."""
        if self.ranking_weights is None:
            return None
        adds = np.logical_or.reduceat((self.ranking_weights != 0) | (self.advantages != 0), self.episodes.first_steps)
        return None if adds.all() else np.flatnonzero(self.episodes.per_step(adds))

    def gradient(self, actor: Actor) -> tuple[th.Tensor, float, float, int]:
        """dL/dtheta as one flat vector. For the logs, also L without its entropy term, and H_t's sum and count."""
        parameters, rows = actor.parameters, self.rows
        gradient, policy_loss, entropy = zeros_like(parameters), 0.0, 0.0
        with actor.with_gradients():
            for chunk in actor.chunks(self.episodes, rows):  # one chunk at a time, so that memory stays bounded
                distribution = actor.distribution(chunk)
                log_probs = chunk.log_probs(distribution)
                with th.set_grad_enabled(self.ent_coef != 0):
                    entropies = chunk.entropies(distribution)
                loss = self.on_chunk(chunk, log_probs, entropies)
                gradient += flat_gradient(loss, parameters)
                policy_loss += (self.on_chunk(chunk, log_probs) if self.ent_coef else loss).item()
                entropy += entropies.sum().item()
        return gradient, policy_loss, entropy, self.episodes.n_steps if rows is None else len(rows)


def standardized(advantages: np.ndarray, ranks: Ranks) -> np.ndarray:
    """With mean 0 and standard deviation 1 over the batch. This biases the gradient."""
    mean, std = ranks.mean_and_std(advantages)
    return (advantages - mean) / std if std > RELATIVE_TOLERANCE * abs(mean) else 0 * advantages


def episode_gradients(actor: Actor, *losses: Loss) -> Iterator[list[th.Tensor]]:
    """For one episode after another, its own gradient under each of these losses on the same batch."""
    parameters, episodes = actor.parameters, losses[0].episodes
    for first, last in zip(episodes.first_steps, episodes.last_steps, strict=True):
        gradients = [zeros_like(parameters) for _ in losses]
        with actor.with_gradients():
            for chunk in actor.chunks(episodes, np.arange(first, last + 1)):
                log_probs = chunk.log_probs(actor.distribution(chunk))
                for gradient, loss in zip(gradients, losses, strict=True):
                    gradient += flat_gradient(loss.on_chunk(chunk, log_probs), parameters, retain_graph=True)
        yield gradients
