"""Each example at a small size."""

from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO

from examples import (
    cartpole,
    formulas,
    knapsack,
    linear_gaussian,
    linear_softmax,
    maze,
    memory,
    ppo_pipeline,
    routing,
    self_play,
    short_corridor,
    transformer,
)
from sb3_reinforce import REINFORCE


def test_cartpole(capsys):
    assert cartpole.main(total_timesteps=15_000) > 150
    assert "Evaluated return" in capsys.readouterr().out


@pytest.mark.slow
def test_short_corridor(tmp_path):
    chances = short_corridor.main(tmp_path / "figure.png", n_runs=2, n_episodes=500)
    assert chances["with baseline, 2^-9 and 2^-6"] == pytest.approx(2 - 2**0.5, abs=0.1)
    assert 0.05 < chances["step size 2^-14"] < 0.5
    assert (tmp_path / "figure.png").exists()


@pytest.mark.slow
def test_maze(tmp_path):
    assert maze.main(tmp_path / "figure.png", 60_000) == 16  # the shortest path


@pytest.mark.slow
def test_linear_softmax():
    assert linear_softmax.main(20_000) > 300


@pytest.mark.slow
def test_linear_gaussian():
    assert linear_gaussian.main(20_000) == pytest.approx((-1, -0.5), abs=0.1)


@pytest.mark.slow
def test_memory():
    scores = memory.main(20_000)
    assert scores["MlpLstmPolicy"] == 1 and scores["MlpPolicy"] < 0.6


@pytest.mark.filterwarnings("ignore:REINFORCE ignores")
@pytest.mark.slow
def test_ppo_pipeline():
    scores = ppo_pipeline.main(8000)
    assert min(scores[PPO], scores[REINFORCE]) > 50


@pytest.mark.slow
def test_routing(tmp_path):
    assert routing.main(tmp_path / "figure.png", n_steps=60_000) < 6  # a random tour averages 10.4
    assert (tmp_path / "figure.png").exists()


@pytest.mark.slow
def test_knapsack():
    learned, heuristic = knapsack.main(20_000, n_instances=50)
    assert learned > 0.95 * heuristic  # random packing gets three quarters of it


@pytest.mark.filterwarnings("ignore:A batch has about")
def test_formulas(capsys):
    best, x = formulas.main(100_000), np.linspace(-1, 1, 5)
    text = capsys.readouterr().out.removeprefix("y = ").partition(",")[0]
    assert best.total > 0.8
    assert formulas.evaluate(best.actions[None], x)[0] == pytest.approx(eval(text, vars(np) | {"x": x}))


def test_the_grammar_of_formulas_sees_their_tree():
    env, tokens = formulas.Formulas(1), np.array([[formulas.NAMES.index(name) for name in ["*", "sin", "+", "x", "x"]]])
    relatives = [env.observe(tokens[:, :n]).reshape(2, -1).argmax(1).tolist() for n in range(6)]
    assert relatives == [[9, 9], [2, 9], [4, 9], [0, 9], [0, 8], [2, 4]]
    assert [env.allowed(tokens[:, :n])[0, formulas.COS] for n in range(6)] == [1, 1, 0, 0, 0, 1]


@pytest.mark.slow
def test_self_play():
    assert self_play.main(6000, n_games=100) > 0.7  # a random player wins half


def test_self_play_ends_each_game_with_its_result_from_either_seat():
    env, seats = self_play.OneSeat(), set()
    for game in range(30):
        (board, _), over = env.reset(seed=game), False
        while not over:
            assert board[1::2].sum() - board[::2].sum() == (env.seat == "player_1")
            board, reward, over, _, _ = env.step(env.action_masks().argmax())
        moved_last = board[::2].sum() - board[1::2].sum() == (env.seat == "player_0")
        assert reward == (1 if moved_last else -1)
        seats.add((env.seat, reward))
    assert len(seats) >= 3


def test_transformer():
    assert transformer.main(20_000) == 1
    assert len(Path(transformer.__file__).read_text().splitlines()) < 60
