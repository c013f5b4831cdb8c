"""A policy that picks one of a set of candidates at each step, by attention."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn
from torch.nn.functional import embedding, scaled_dot_product_attention

from sb3_reinforce import argument_checks as check
from sb3_reinforce.distributed import Ranks
from sb3_reinforce.episodes import Episodes
from sb3_reinforce.observations import by_key
from sb3_reinforce.policies.memory import MemoryPolicy, State, Steps
from sb3_reinforce.policies.standardizer import Standardizer

LOGIT_LIMIT = 10  # keeps every allowed candidate possible
NEARNESS_GAIN = 3  # one weight alone would otherwise take hundreds of steps to matter
PAIRS_PER_PASS = 2**17  # of a candidate with a step, or with another candidate
# The gradient shrinks quickly at first, and with its usual long memory Adam would then take steps that are too short.
ADAM_BETAS = 0.9, 0.95


class Encoding(NamedTuple):
    """What the encoder makes of each instance. Shapes are (instances, candidates, width) unless noted."""

    start: th.Tensor  # (instances, 1, width): the query before any pick
    if_first: th.Tensor  # is added to the query if this candidate was the first pick
    if_last: th.Tensor  # and this if it was the latest
    keys: th.Tensor  # (instances, heads, candidates, width / heads), as are the values
    values: th.Tensor
    pointers: th.Tensor  # a candidate's score is the product of this and the query
    points: th.Tensor  # (instances, candidates, features), in a space where distances are learned


class PointerPolicy(MemoryPolicy):
    """Picks candidates by attention, in the manner of Kool et al. (2019). No weight depends on their number or order.

    The observation is a Dict with ``"candidates"``, of shape (n, features) and fixed during an episode. It may also
    have ``"candidate_state"`` (n, features) and ``"context"`` (features,), which may change. The action is
    ``Discrete(n)``. The policy remembers its first and its latest pick.

    ``policy_kwargs`` may set the ``width`` (32), and the encoder's ``n_layers`` (2) and ``n_heads`` (4).
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("optimizer_class", th.optim.Adam) is th.optim.Adam:
            kwargs["optimizer_kwargs"] = {"betas": ADAM_BETAS, **(kwargs.get("optimizer_kwargs") or {})}
        super().__init__(*args, **kwargs)

    def build(self, width: int = 32, n_layers: int = 2, n_heads: int = 4) -> None:
        check.count("n_layers", n_layers, least=0)
        check.count("n_heads", n_heads)
        check.count("width", width)
        check.that(width % n_heads == 0, "width", f"a multiple of n_heads={n_heads}", width)
        sizes = _feature_counts(self.observation_space, self.action_space)
        self.width, self.n_heads = width, n_heads
        self.standardizers = nn.ModuleDict({key: Standardizer(size) for key, size in sizes.items()})
        self.encoder = nn.Sequential(
            nn.Linear(sizes["candidates"], width),
            *(
                nn.TransformerEncoderLayer(width, n_heads, 2 * width, dropout=0, batch_first=True, norm_first=True)
                for _ in range(n_layers)
            ),
            nn.LayerNorm(width),
        )
        self.start_net = nn.Linear(width, width)
        self.projections = nn.Linear(width, 4 * width, bias=False)
        self.metric = nn.Parameter(th.eye(sizes["candidates"]))
        if "context" in sizes:
            self.context_net = nn.Sequential(*create_mlp(sizes["context"], width, [width]))
        if "candidate_state" in sizes:
            self.state_net = nn.Linear(sizes["candidate_state"], width)
        # These start at zero, so a new policy is uniform.
        self.output_weights = nn.ParameterDict({"pointers": th.zeros(width, width), "nearness": th.zeros(1)})
        if "candidate_state" in sizes:
            self.output_weights["state"] = th.zeros(width, width)

    def initial_state(self, observations: Any) -> State:
        encoding = self._encode(observations["candidates"])
        first_picks = th.zeros(len(encoding.start), dtype=th.int64, device=encoding.start.device)
        return first_picks, *encoding

    def step(self, steps: Steps, state: State) -> tuple[th.Tensor, State]:
        first_picks, *encoding = state
        first_picks = th.where(steps.times == 1, steps.last_actions, first_picks)
        logits = self._decode(Encoding(*encoding), steps.map(lambda tensor: tensor[:, None]), first_picks[:, None])
        return logits[:, 0], (first_picks, *encoding)

    def replay(self, steps: Steps) -> th.Tensor:
        encoding, counts = self._encode_once(steps)
        first_picks = _first_picks(steps)
        if (counts != counts[0]).any():
            return self._decode(_repeated(encoding, counts), steps, first_picks)

        def by_instance(tensor: th.Tensor) -> th.Tensor:
            """All steps of an instance's episodes in one row, so that its encoding need not be copied."""
            return tensor.reshape(len(counts), -1, *tensor.shape[2:])

        return self._decode(encoding, steps.map(by_instance), by_instance(first_picks)).reshape(*steps.times.shape, -1)

    def episodes_per_pass(self, length: int) -> int:
        n_candidates = spaces.flatdim(self.action_space)
        return max(1, PAIRS_PER_PASS // (n_candidates * max(length, n_candidates)))

    def _encode(self, candidates: th.Tensor) -> Encoding:
        features = self.standardizers["candidates"](candidates)
        embeddings = self.encoder(features)
        if_first, if_last, *for_attention = self.projections(embeddings).chunk(4, -1)
        keys, values = map(self._by_head, for_attention)
        start = self.start_net(embeddings.mean(1, keepdim=True))
        return Encoding(
            start, if_first, if_last, keys, values, embeddings @ self.output_weights["pointers"], features @ self.metric
        )

    def _encode_once(self, steps: Steps) -> tuple[Encoding, th.Tensor]:
        """The encoding of each run of episodes that share their candidates, and the length of each run."""
        instances, counts = th.unique_consecutive(steps.observations["candidates"][:, 0], return_counts=True, dim=0)
        return self._encode(instances), counts

    def _decode(self, encoding: Encoding, steps: Steps, first_picks: th.Tensor) -> th.Tensor:
        """The logits, of shape (instances, steps, candidates)."""
        query, state_features = self._query(encoding, steps, first_picks)
        allowed = None if steps.masks is None else steps.masks[:, None]
        glimpse = scaled_dot_product_attention(self._by_head(query), encoding.keys, encoding.values, allowed)
        query = query + glimpse.transpose(1, 2).flatten(2)

        scores = query @ encoding.pointers.mT
        if state_features is not None:
            scores = scores + (state_features @ (query @ self.output_weights["state"])[..., None])[..., 0]
        # Attention is slow to learn which candidates lie near the latest pick, so that is given to it.
        distances = _distances(_picked(encoding.points, steps.last_actions), encoding.points)
        nearness = NEARNESS_GAIN * self.output_weights["nearness"] * (steps.times > 0)[..., None]
        return LOGIT_LIMIT * th.tanh(scores / self.width**0.5 - nearness * distances)

    def _query(self, encoding: Encoding, steps: Steps, first_picks: th.Tensor) -> tuple[th.Tensor, th.Tensor | None]:
        """A summary of each step's situation, and the features of each candidate's state, if there is one."""
        picks = _picked(encoding.if_first, first_picks) + _picked(encoding.if_last, steps.last_actions)
        query = encoding.start + (steps.times > 0)[..., None] * picks
        if "context" in self.standardizers:
            query = query + self.context_net(self.standardizers["context"](steps.observations["context"]))
        if "candidate_state" not in self.standardizers:
            return query, None
        states = self.standardizers["candidate_state"](steps.observations["candidate_state"])
        features = (self.state_net(states) + encoding.values.transpose(1, 2).flatten(2)[:, None]).relu()
        return query + features.mean(2), features

    def _by_head(self, tensor: th.Tensor) -> th.Tensor:
        return tensor.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)

    # The critic

    def n_critic_inputs(self) -> int:
        return 2 * self.width

    def replay_values(self, steps: Steps) -> th.Tensor:
        with th.no_grad():
            encoding = _repeated(*self._encode_once(steps))
            query, _ = self._query(encoding, steps, _first_picks(steps))
            picks = (steps.times > 0)[..., None] * _picked(encoding.if_last, steps.last_actions)
            all_picks_so_far = picks.cumsum(1) / encoding.if_last.shape[1]
        return self.value_net(th.cat([query, all_picks_so_far], -1))[..., 0]

    # Inputs

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """Unlike SB3's, this takes any number of candidates."""
        check.that(isinstance(observation, dict), "The observation", "a dict", type(observation))
        is_batch = np.ndim(observation["candidates"]) == 3
        arrays = {key: np.array(observation[key], ndmin=2 if key == "context" else 3) for key in self.standardizers}
        return {key: th.as_tensor(array, device=self.device) for key, array in arrays.items()}, is_batch

    def fit_to_first_batch(self, episodes: Episodes, ranks: Ranks) -> bool:
        arrays = by_key(episodes.observations)
        if not np.array_equal(*(arrays["candidates"][rows] for rows in (episodes.first_steps, episodes.last_steps))):
            warnings.warn(
                'The "candidates" changed during an episode, but PointerPolicy reads them only at its start. Put what '
                'changes in "candidate_state". It needs no VecNormalize.',
                stacklevel=1,
            )
        if any(weights.any() for weights in self.output_weights.values()):
            return False
        for key, standardizer in self.standardizers.items():
            standardizer.fit(arrays[key], ranks)  # type: ignore[operator]
        return True


def _feature_counts(observation_space: spaces.Space, action_space: spaces.Space) -> dict[str, int]:
    if not isinstance(action_space, spaces.Discrete):
        raise ValueError(
            f"PointerPolicy picks one of n candidates, so it needs Discrete(n) actions, not {action_space}."
        )
    n = int(action_space.n)
    leading = {"candidates": (n,), "candidate_state": (n,), "context": ()}
    parts = {key: part for key, part in by_key(observation_space).items() if key != "action_mask"}
    if "candidates" not in parts or any(
        not part.shape or part.shape[:-1] != leading.get(key) for key, part in parts.items()
    ):
        raise ValueError(
            f'For {action_space}, PointerPolicy needs a Dict observation with "candidates" of shape ({n}, features), '
            f'and optionally "candidate_state" ({n}, features), "context" (features,) and "action_mask". '
            f"The env has {observation_space}."
        )
    return {key: part.shape[-1] for key, part in parts.items()}


def _first_picks(steps: Steps) -> th.Tensor:
    """For each step of whole episodes. Like the latest pick, it is not read at the first step."""
    return steps.last_actions[:, :2][:, -1:].expand_as(steps.times)


def _repeated(encoding: Encoding, counts: th.Tensor) -> Encoding:
    return Encoding(*(tensor.repeat_interleave(counts, 0) for tensor in encoding))


def _picked(table: th.Tensor, picks: th.Tensor) -> th.Tensor:
    """``table[i, picks[i, t]]`` for each instance i and step t. An embedding has the fastest backward pass."""
    offsets = table.shape[1] * th.arange(len(table), device=table.device)
    return embedding(picks + offsets[:, None], table.flatten(0, 1))


def _distances(some: th.Tensor, others: th.Tensor) -> th.Tensor:
    """Like ``th.cdist``, but smooth at zero, and with the second derivative that natural steps need."""
    squares = some.square().sum(-1)[:, :, None] + others.square().sum(-1)[:, None] - 2 * some @ others.mT
    return (squares.clamp(min=0) + 1e-3).sqrt()
