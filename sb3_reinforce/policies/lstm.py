"""sb3-contrib's LSTM policies: with action masks, and behind the interface of a policy with memory."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution
from sb3_contrib.common.recurrent import policies as recurrent
from stable_baselines3.common.distributions import Distribution, StateDependentNoiseDistribution
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce.observations import map_arrays, n_rows
from sb3_reinforce.policies.memory import Memory, State, Steps
from sb3_reinforce.policies.stock import has_stock_wiring, is_exactly


class MaskableLstmPolicy(recurrent.RecurrentActorCriticPolicy):
    """An LSTM policy with sb3-contrib's maskable distributions. Its ``predict`` takes both a state and masks."""

    action_dist: Any

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        self.action_dist = make_masked_proba_distribution(self.action_space)
        self.action_net = self.action_dist.proba_distribution_net(self.mlp_extractor.latent_dim_pi)
        if self.ortho_init:
            self.action_net.apply(partial(self.init_weights, gain=0.01))

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Distribution:
        return self.action_dist.proba_distribution(self.action_net(latent_pi))

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        unmasked, state = super().predict(observation, state, episode_start, deterministic=True)
        self.action_dist.apply_masking(action_masks)  # it still holds the logits of that call
        return self.action_dist.get_actions(deterministic).cpu().numpy().reshape(unmasked.shape), state


class MaskableCnnLstmPolicy(MaskableLstmPolicy, recurrent.RecurrentActorCriticCnnPolicy):
    """The same, for images."""


class MaskableMultiInputLstmPolicy(MaskableLstmPolicy, recurrent.RecurrentMultiInputActorCriticPolicy):
    """The same, for Dict observations."""


class LstmMemory(Memory):
    """Any of sb3-contrib's LSTM policies as a ``Memory``. Its outputs are already distributions."""

    def __init__(self, policy: recurrent.RecurrentActorCriticPolicy) -> None:
        self.policy, self.device = policy, policy.device

    def has_plain_outputs(self) -> bool:
        policy, lstm = self.policy, self.policy.lstm_actor
        return (
            has_stock_wiring(policy, MaskableLstmPolicy)
            and policy._process_sequence is recurrent.RecurrentActorCriticPolicy._process_sequence
            and not isinstance(policy.action_dist, StateDependentNoiseDistribution)
            and is_exactly(lstm, th.nn.LSTM)
            and not (lstm.bidirectional or lstm.proj_size)
        )

    def initial_state(self, observations: Any) -> State:
        n_layers, _, size = self.policy.lstm_hidden_state_shape
        return tuple(th.zeros(2, n_rows(observations), n_layers, size, device=self.device))

    def step(self, steps: Steps, state: State) -> tuple[Distribution, State]:
        distribution, after = self._call(self.policy.get_distribution, steps.observations, state, len(steps.times))
        return distribution, tuple(tensor.transpose(0, 1) for tensor in after)

    def plain_step(self, steps: Steps, state: State) -> tuple[th.Tensor, State]:
        """For a single step, a cell is several times faster than the kernel for sequences."""
        policy, after = self.policy, []
        values = BaseModel.extract_features(policy, steps.observations, policy.pi_features_extractor)
        values = values.reshape(len(steps.times), -1)
        for layer, weights in enumerate(policy.lstm_actor.all_weights):
            after.append(th.lstm_cell(values, [tensor[:, layer] for tensor in state], *weights))
            values = after[-1][0]
        outputs = policy.action_net(policy.mlp_extractor.forward_actor(values))
        return outputs, tuple(th.stack(layers, 1) for layers in zip(*after, strict=True))

    def replay(self, steps: Steps) -> Distribution:
        return self._replay(self.policy.get_distribution, steps)[0]

    def replay_values(self, steps: Steps) -> th.Tensor:
        return self._replay(self.policy.predict_values, steps)

    def action_distribution(self, outputs: Any, masks: th.Tensor | None) -> Distribution:
        if masks is not None:
            outputs.apply_masking(masks)
        return outputs

    def _call(self, method: Any, observations: Any, state: State, n_steps: int) -> Any:
        # If any step were marked as a start, sb3-contrib would run the LSTM in a slow Python loop.
        no_starts = th.zeros(n_steps, device=self.device)
        return method(observations, tuple(tensor.transpose(0, 1).contiguous() for tensor in state), no_starts)

    def _replay(self, method: Any, steps: Steps) -> Any:
        rows = map_arrays(lambda tensor: tensor.flatten(0, 1), steps.observations)
        arguments = method, rows, self.initial_state(steps.observations), steps.times.numel()
        if self.device.type != "cuda":
            return self._call(*arguments)
        with th.backends.cudnn.flags(enabled=False):  # its LSTM has no backward pass in eval mode
            return self._call(*arguments)
