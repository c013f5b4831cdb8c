"""Connect Four from PettingZoo, learned by playing against the policy's own earlier versions."""

import gymnasium as gym
import numpy as np
from pettingzoo.classic.connect_four.connect_four import raw_env
from stable_baselines3.common.callbacks import BaseCallback

from sb3_reinforce import REINFORCE


class OneSeat(gym.Env):
    """The game as one player sees it. Each episode draws a seat, and one of the opponents or else a random player."""

    def __init__(self, opponents=()):
        self.game, self.opponents = raw_env(), opponents
        # PettingZoo shows each player the board from its own side, so one policy can take either seat.
        self.observation_space = gym.spaces.flatten_space(self.game.observation_space("player_0")["observation"])
        self.action_space = self.game.action_space("player_0")

    def view(self, player):
        seen = self.game.observe(player)
        return seen["observation"].ravel(), seen["action_mask"].astype(bool)

    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game.reset()
        self.seat = self.game.agents[self.np_random.integers(2)]
        self.opponent = self.opponents[self.np_random.integers(len(self.opponents))] if self.opponents else None
        return self.after_the_opponent(), {}

    def step(self, action):
        self.game.step(action)
        board = self.after_the_opponent()
        return board, self.game.rewards[self.seat], self.game.terminations[self.seat], False, {}

    def after_the_opponent(self):
        if self.game.agent_selection != self.seat and not self.game.terminations[self.seat]:
            board, mask = self.view(self.game.agent_selection)
            if self.opponent:
                self.game.step(int(self.opponent.predict(board, action_masks=mask)[0]))
            else:
                self.game.step(self.np_random.choice(np.flatnonzero(mask)))
        board, self.mask = self.view(self.seat)
        return board


class KeepVersions(BaseCallback):
    """Adds frozen copies of the policy to the opponents. Against the latest alone, play can go round in circles."""

    def __init__(self, opponents, every=10_000):
        super().__init__()
        self.opponents, self.every = opponents, every

    def _on_rollout_start(self):
        if self.model.num_timesteps >= self.every * len(self.opponents):
            version = type(self.model.policy)(self.model.observation_space, self.model.action_space, lambda _: 0)
            version.load_state_dict(self.model.policy.state_dict())
            self.opponents.append(version)

    def _on_step(self):
        return True


def share_won(model, n_games):
    """Against a random player, with the likeliest moves."""
    env, won = OneSeat(), 0
    for game in range(n_games):
        (board, _), over = env.reset(seed=game), False
        while not over:
            action, _ = model.predict(board, action_masks=env.action_masks(), deterministic=True)
            board, reward, over, _, _ = env.step(int(action))
        won += reward > 0
    return won / n_games


def main(n_steps=100_000, n_games=1000):
    opponents = []
    model = REINFORCE("MaskableMlpPolicy", OneSeat(opponents), seed=0).learn(n_steps, KeepVersions(opponents))
    share = share_won(model, n_games)
    print(f"Won {share:.1%} of {n_games} games against a random player.")
    return share


if __name__ == "__main__":
    main()
