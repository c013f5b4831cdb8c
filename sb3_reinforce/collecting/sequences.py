"""A batched env in which each action appends a token to a sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_reinforce import argument_checks as check
from sb3_reinforce.collecting.drivers import Driver
from sb3_reinforce.collecting.gymnasium_adapter import Infos


class SequenceEnv(VecEnv):
    """Writes many sequences of tokens at once. It pays nothing itself: score them with ``reward_fn``.

    For a grammar, subclass it and override any of ``allowed``, ``is_complete`` and ``observe``. Each is given the
    sequences so far, as an integer array of shape (sequences, tokens so far), and returns one row for each.

    :param n_tokens: The size of the vocabulary.
    :param max_length: A sequence ends when it has this many tokens.
    :param end_token: It also ends with this token.
    :param n_envs: How many are written at once. An episode is one sequence.
    """

    render_mode = None

    def __init__(self, n_tokens: int, max_length: int, end_token: int | None = None, n_envs: int = 256) -> None:
        for name, count in (("n_tokens", n_tokens), ("max_length", max_length), ("n_envs", n_envs)):
            check.count(name, count)
        check.that(end_token in (None, *range(n_tokens)), "end_token", f"None or from 0 to {n_tokens - 1}", end_token)
        self.n_tokens, self.max_length, self.end_token = n_tokens, max_length, end_token
        self._tokens, self._lengths = np.zeros((n_envs, max_length), int), np.zeros(n_envs, int)
        first = np.asarray(self.observe(self._tokens[:1, :0]))
        space: Any = spaces.Discrete(n_tokens + 1)
        if type(self).observe is not SequenceEnv.observe:
            check.that(first.ndim > 1, "The shape that observe() returns", "(sequences, features)", first.shape)
            space = spaces.Box(-np.inf, np.inf, first.shape[1:])
        super().__init__(n_envs, space, spaces.Discrete(n_tokens))
        self._observations = np.zeros((n_envs, *space.shape), space.dtype)

    def allowed(self, tokens: np.ndarray) -> np.ndarray:
        """Which tokens may come next, in the shape (sequences, ``n_tokens``). It needs a maskable policy."""
        return np.ones((len(tokens), self.n_tokens), bool)

    def is_complete(self, tokens: np.ndarray) -> np.ndarray:
        """Whether each sequence ends here. By default it does with ``end_token``."""
        return tokens[:, -1] == self.end_token

    def observe(self, tokens: np.ndarray) -> np.ndarray:
        """What the policy sees. By default that is the latest token, or ``n_tokens`` before the first."""
        return tokens[:, -1] if tokens.shape[1] else np.full(len(tokens), self.n_tokens)

    def action_masks(self, indices: VecEnvIndices = None) -> np.ndarray:
        envs = np.array(self._get_indices(indices))
        return self._ask(self.allowed, envs, np.empty((len(envs), self.n_tokens), bool))

    def _ask(self, method: Callable[[np.ndarray], np.ndarray], envs: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Call the method once for each length. Under REINFORCE there is one, since all sequences begin together."""
        lengths = self._lengths[envs]
        for length in np.flatnonzero(np.bincount(lengths)):
            rows = np.flatnonzero(lengths == length)
            answer, shape = method(self._tokens[envs[rows], :length]), (len(rows), *answers.shape[1:])
            if np.shape(answer) != shape:
                raise ValueError(f"{method.__name__}() must return the shape {shape} here, not {np.shape(answer)}.")
            answers[rows] = answer
        return answers

    def _look(self, envs: np.ndarray) -> None:
        self._observations[envs] = self._ask(self.observe, envs, self._observations[envs])

    def _begin(self, envs: np.ndarray) -> np.ndarray:
        self._lengths[envs] = 0
        self._look(envs)
        return self._observations.copy()

    def _append(self, envs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, Infos]:
        """A step of these envs alone, which begins no new sequence."""
        self._tokens[envs, self._lengths[envs]] = actions[envs]
        self._lengths[envs] += 1
        self._look(envs)
        seen = self._observations
        dones, infos = np.zeros(self.num_envs, bool), Infos(self.num_envs, {}, {"TimeLimit.truncated": False})
        dones[envs] = self._ask(self.is_complete, envs, dones[envs]) | (self._lengths[envs] == self.max_length)
        for env, length, final in zip(
            dones.nonzero()[0].tolist(), self._lengths[dones].tolist(), seen[dones], strict=True
        ):
            infos.made[env] = {"episode": {"r": 0.0, "l": length}, "terminal_observation": final, **infos.extra}
        return seen.copy(), np.zeros(self.num_envs), dones, infos

    # The rest of SB3's interface

    def reset(self) -> np.ndarray:
        self._reset_seeds()
        self._reset_options()
        return self._begin(np.arange(self.num_envs))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> Any:
        _, rewards, dones, infos = self._append(np.arange(self.num_envs), self._actions)
        return self._begin(dones.nonzero()[0]), rewards, dones, infos

    def close(self) -> None:
        pass

    def has_attr(self, attr_name: str) -> bool:
        has_grammar = type(self).allowed is not SequenceEnv.allowed
        return has_grammar if attr_name == "action_masks" else hasattr(self, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> Any:
        if method_name == "action_masks":
            return self.action_masks(indices)
        return [getattr(self, method_name)(*args, **kwargs)] * len(list(self._get_indices(indices)))

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class SequenceDriver(Driver):
    """All sequences begin together, and a finished one waits for the others at no cost."""

    base: SequenceEnv

    def reset(self) -> Any:
        self.freshly_reset = set()
        self._play(np.array(list(self._claims(range(self.n_envs))), int))
        return self.base.reset()

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        _, _, dones, _ = result = self.base._append(self._envs, actions)
        self.rewarded, self.ended = self.playing, dones.nonzero()[0].tolist()
        if self.ended:
            self._play(self._envs[~dones[self._envs]])
        return result

    def pause(self, envs: set[int]) -> None:
        self._play(np.setdiff1d(self._envs, list(envs)))

    def _play(self, envs: np.ndarray) -> None:
        self._envs = envs
        self.active = self.playing = envs.tolist()
