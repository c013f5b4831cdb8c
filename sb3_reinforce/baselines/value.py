"""The policy's own critic as a baseline."""

from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce import argument_checks as check
from sb3_reinforce.baselines.fitted import FittedBaseline
from sb3_reinforce.baselines.regression import N_TIME_FEATURES, ridge, time_features
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.loss import RELATIVE_TOLERANCE
from sb3_reinforce.policies.actors import Actor
from sb3_reinforce.policies.vectors import flat_gradient, zeros_like
from sb3_reinforce.updates.optimizer import ADAM_EPSILON, descend

DECAY = 0.8  # the weight that earlier batches keep in the running statistics


class ValueBaseline(FittedBaseline):
    """SB3's critic V(s), fitted to earlier batches, with a correction for the time: a(t) V(s) + c(t).

    The critic predicts in the reward's own units, but its errors and the steps of its last layer are measured
    against the standard deviation of the returns, so their scale does not matter. Layers that it shares with the policy
    are left alone.

    :param learning_rate: Of the critic's own Adam.
    :param n_epochs: Passes over each batch.
    :param batch_size: Steps per minibatch; more where that would make over ``max_minibatches``.
    :param max_minibatches: Per pass.
    """

    saved_attributes = (*FittedBaseline.saved_attributes, "mean", "spread", "horizon", "time_sums")
    _optimizer_state: dict[str, Any] | None = None  # loaded or copied, and waiting for the optimizer to be built

    def __init__(
        self, learning_rate: float = 5e-3, n_epochs: int = 2, batch_size: int = 256, max_minibatches: int = 32
    ) -> None:
        check.positive("learning_rate", learning_rate)
        check.count("n_epochs", n_epochs)
        check.count("batch_size", batch_size)
        check.count("max_minibatches", max_minibatches)
        self.learning_rate, self.n_epochs = learning_rate, n_epochs
        self.batch_size, self.max_minibatches = batch_size, max_minibatches
        self.mean = self.spread = 0.0  # the running mean and standard deviation of the returns
        self.horizon = 0  # the longest episode so far
        # Running sums of x x and x y, side by side, for the regression that gives a(t) and c(t).
        self.time_sums = th.zeros(2 * N_TIME_FEATURES, 2 * N_TIME_FEATURES + 1, dtype=th.float64)

    def bind(self, actor: Actor, ranks: Ranks) -> None:
        super().bind(actor, ranks)
        copied = vars(self).pop("optimizer", None)  # that of a copied baseline holds another policy's parameters
        if copied is not None:
            self._optimizer_state = copied.state_dict()

    @property
    def head(self) -> th.nn.Linear:
        return [module for module in self.actor.policy.value_net.modules() if isinstance(module, th.nn.Linear)][-1]

    @cached_property
    def optimizer(self) -> th.optim.Adam:
        """Built at the first fit, because finding the critic's parameters takes a real observation."""
        head = list(self.head.parameters())
        body = [parameter for parameter in self.actor.critic_parameters if parameter not in set(head)]
        groups = [{"params": head}, {"params": body}]
        optimizer = th.optim.Adam(groups, lr=self.learning_rate, eps=ADAM_EPSILON, fused=True)
        if self._optimizer_state is not None:
            optimizer.load_state_dict(vars(self).pop("_optimizer_state"))
        return optimizer

    def state_dict(self) -> dict[str, Any]:
        optimizer_state = self.optimizer.state_dict() if "optimizer" in vars(self) else self._optimizer_state
        return {**super().state_dict(), "optimizer": optimizer_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({name: state[name] for name in self.saved_attributes})
        vars(self).pop("optimizer", None)
        self._optimizer_state = state["optimizer"]

    def _time_features(self, episodes: Episodes) -> th.Tensor:
        times = time_features(th.from_numpy(episodes.times).double(), self.horizon, episodes.gamma)
        # Bootstrapped returns do not depend on the time, and V(s) alone must then be the value.
        return times if episodes.final_values is None else th.zeros_like(times)

    def _time_correction(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """a(t) and c(t), for values that are standardised like the returns."""
        weights = ridge(self.time_sums[:, :-1], self.time_sums[:, -1], penalty=1e-3)
        slope, shift = (self._time_features(episodes) @ weights.reshape(2, -1).T).numpy().T
        return 1 + slope, shift

    def predict_model(self, episodes: Episodes) -> np.ndarray:
        if not self.spread:
            return np.full(episodes.n_steps, self.mean)
        slope, shift = self._time_correction(episodes)
        return slope * (self.actor.predict_values(episodes) - self.mean) + self.spread * shift + self.mean

    def fit_model(self, episodes: Episodes) -> None:
        self.horizon = max(self.horizon, int(episodes.census.lengths[-1]))
        first = not self.spread
        self._track_returns(*self.ranks.mean_and_std(episodes.returns))
        if first and self.head.weight.requires_grad:
            self._calibrate(episodes)
        if self.spread:
            targets = (episodes.returns - self.mean) / self.spread
            self._fit_time_correction(episodes, targets, self._fit_critic(episodes, targets))

    def _track_returns(self, mean: float, spread: float) -> None:
        all_equal = spread <= RELATIVE_TOLERANCE * abs(mean)
        if not self.spread:
            self.mean, self.spread = mean, abs(mean) if all_equal else spread
            return
        mixed = (DECAY * self.spread**2 + (1 - DECAY) * (spread**2 + (mean - self.mean) ** 2)) ** 0.5
        # The critic's errors are divided by the spread, so a run of equal returns must not shrink it towards zero.
        self.spread = max(mixed, self.spread) if all_equal else mixed
        self.mean += (1 - DECAY) * (mean - self.mean)

    @th.no_grad()
    def _calibrate(self, episodes: Episodes) -> None:
        """Regress the returns on the critic's output, which brings a new critic, or one from PPO, to their scale."""
        values = self.actor.predict_values(episodes)
        centre, spread = self.ranks.mean_and_std(values)
        covariance = self.ranks.mean_and_std((values - centre) * (episodes.returns - self.mean))[0]
        slope = covariance / spread**2 if spread > 1e-4 * abs(centre) else 0.0
        # Where a new critic barely varies, an exact fit would take enormous weights.
        limit = 10 * self.spread / max(float(self.head.weight.norm()), 1e-30)
        slope = float(np.clip(slope, -limit, limit))
        self.head.weight *= slope
        self.head.bias.copy_(slope * (self.head.bias - centre) + self.mean)

    def _fit_critic(self, episodes: Episodes, targets: np.ndarray) -> np.ndarray:
        """Minibatch Adam on the squared error. Returns the standardised values as they were last seen."""
        actor, ranks = self.actor, self.ranks
        parameters = [parameter for parameter in actor.critic_parameters if parameter.requires_grad]
        slope, shift = self._time_correction(episodes)
        shifted_targets = targets - shift
        n_parts = min(ceil(episodes.census.n_steps / self.batch_size), self.max_minibatches)
        part_of_step = (actor.sampling_keys(episodes) * n_parts).astype(np.int16)
        sizes = ranks.total(*np.bincount(part_of_step, minlength=n_parts))
        minibatches = [(np.flatnonzero(part_of_step == part), size) for part, size in enumerate(sizes) if size]
        # The last layer's weights scale with the returns and its gradient inversely, so lr and eps are rescaled.
        self.optimizer.param_groups[0].update(lr=self.learning_rate * self.spread, eps=ADAM_EPSILON / self.spread)

        last_values = np.empty(episodes.n_steps)
        for rows, size in minibatches * self.n_epochs:
            gradient = zeros_like(parameters)
            with actor.with_gradients():
                for chunk in actor.chunks(episodes, rows):
                    values = (actor.values(chunk) - self.mean) / self.spread
                    errors = chunk.select(slope) * values - chunk.select(shifted_targets)
                    gradient += flat_gradient(errors @ errors / size, parameters)
                    last_values[chunk.rows] = values.detach().cpu().numpy()
            descend(self.optimizer, parameters, ranks.sum(gradient), actor.units)
        return last_values

    def _fit_time_correction(self, episodes: Episodes, targets: np.ndarray, values: np.ndarray) -> None:
        times = self._time_features(episodes)
        features = th.cat([times * th.from_numpy(values)[:, None], times], dim=1)
        sums = self.ranks.sum(features.T @ th.column_stack([features, th.from_numpy(targets - values)]))
        self.time_sums = DECAY * self.time_sums + (1 - DECAY) * sums / episodes.census.n_steps
