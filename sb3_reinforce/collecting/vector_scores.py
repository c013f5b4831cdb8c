"""``info["episode"]`` for a vector env: the return and length of a whole game, from the env's unaltered rewards."""

import re
import time
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv

from sb3_reinforce.collecting.vector_backends import Atari, Copies, Native, Pool


class Scores:
    """Sums the rewards that the env gives beneath its vector wrappers."""

    def __init__(self, n_envs: int) -> None:
        self.self_recording: set[int] = set()  # These envs report their own episodes, perhaps once in several lives.
        self.altered: set[int] = set()  # The rewards or the endings of these envs are not those of the game.
        self.step_rewards = np.zeros(n_envs)
        self.step_infos: dict[str, Any] = {}
        self._returns, self._lengths = np.zeros(n_envs), np.zeros(n_envs, int)
        self._started = time.time()

    @property
    def are_known(self) -> bool:
        return self.altered <= self.self_recording

    def observe(self, rewards: np.ndarray, infos: dict[str, Any]) -> None:
        """Take note of a step of the unwrapped env. A wrapper may take several for each of its own."""
        self.step_rewards += rewards
        self.step_infos = dict(infos)

    def count_step(self, playing: np.ndarray) -> None:
        np.add(self._returns, self.step_rewards, out=self._returns, where=playing)
        self._lengths += playing
        self.step_rewards[:] = 0

    def restart(self) -> None:
        self.step_rewards[:] = 0
        self._clear(slice(None))

    def report(self, ended: np.ndarray, endings: dict[int, dict[str, Any]]) -> None:
        """Add ``"episode"`` to the infos of the envs whose episode has ended."""
        elapsed = round(time.time() - self._started, 6)
        columns = (ended, self._returns[ended], self._lengths[ended])
        for env, total, length in zip(*(column.tolist() for column in columns), strict=True):
            info = endings[env]
            if isinstance(info.get("episode"), dict):
                self.self_recording.add(env)
            # A recorder stays silent when a life is lost, and also when a time limit above it ends the game.
            elif env not in self.altered and (env not in self.self_recording or info["TimeLimit.truncated"]):
                info["episode"] = {"r": total, "l": length, "t": elapsed}
        self._clear(ended)

    def _clear(self, envs: Any) -> None:
        self._returns[envs] = self._lengths[envs] = 0


class PoolAtariScores(Scores):
    """EnvPool's Atari games may clip rewards and end an episode per life, but their infos describe the real game."""

    def observe(self, rewards: np.ndarray, infos: dict[str, Any]) -> None:
        super().observe(infos["reward"], infos)

    def report(self, ended: np.ndarray, endings: dict[int, dict[str, Any]]) -> None:
        infos = self.step_infos
        over = np.array([env for env in ended if infos["terminated"][env] or endings[env]["TimeLimit.truncated"]], int)
        # If a reset only continued a game, its beginning was not counted and its score is unknown.
        super().report(over[self._lengths[over] == infos["elapsed_step"][over]], endings)
        self._clear(over)


def scores_of(backend: Native) -> Scores:
    """The scores of this env. Warns if they cannot be known."""
    env, advice = backend.env, ""
    if isinstance(backend, Pool) and "reward_clip" in env.config:
        return PoolAtariScores(env.num_envs)
    scores = Scores(env.num_envs)
    if isinstance(backend, Copies):
        scores.self_recording, scores.altered = _recording_copies(env), _altered_copies(env)
        advice = "Wrap each copy in stable_baselines3.common.monitor.Monitor, beneath the wrappers that do so."
    elif isinstance(backend, Atari) and not _plays_plain_games(env):
        scores.altered = set(range(env.num_envs))
        advice = (
            'Build it with gymnasium.make_vec("ALE/...", reward_clipping=False), without episodic_life or '
            "life_loss_info. To clip the rewards that are learned from, add gymnasium.wrappers.vector.ClipReward."
        )
    elif isinstance(backend, Pool) and env.config.get("episodic_life"):
        scores.altered = set(range(env.num_envs))
        advice = "Build it with episodic_life=False."
    if not scores.are_known:
        warnings.warn(
            f"No episode statistics are recorded, because this {type(env).__name__} may alter its rewards or end an "
            f"episode at each lost life. {advice}",
            stacklevel=3,
        )
    return scores


def _plays_plain_games(env: Any) -> bool:
    """An ``AtariVectorEnv`` does not keep its settings, so they are known only from the spec of ``make_vec``."""
    settings = {"reward_clipping": True, **(env.spec.kwargs if env.spec else {})}
    return not any(settings.get(name) for name in ("reward_clipping", "episodic_life", "life_loss_info"))


def _recording_copies(env: Any) -> set[int]:
    """The copies with a ``Monitor``, or with a ``RecordEpisodeStatistics`` that writes to ``info["episode"]``."""
    found = np.array(env.call("has_wrapper_attr", "get_episode_rewards"))
    if all(env.call("has_wrapper_attr", "_stats_key")):
        found |= np.array(env.get_attr("_stats_key")) == "episode"
    return set(np.flatnonzero(found).tolist())


def _altered_copies(env: Any) -> set[int]:
    """The copies with a reward or life wrapper. A copy in another process can tell only the names of its wrappers."""
    classes: list[type] = [gym.RewardWrapper, gym.wrappers.NormalizeReward, EpisodicLifeEnv]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    names = {cls.__name__ for cls in classes}
    return {index for index, text in enumerate(env.call("__str__")) if names & set(re.findall(r"<(\w+)(?=<)", text))}
