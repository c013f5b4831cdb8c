"""Two real ranks on loopback."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from sb3_reinforce import REINFORCE, Episodes
from tests import ranks
from tests.envs import Noise
from tests.fixed_batches import train_on
from tests.helpers import weights

ROOT = Path(__file__).parents[1]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launch(scenario, folder):
    """Without torchrun, whose agent would end a waiting rank for us."""
    env = {**os.environ, **LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.ranks", scenario, folder]
    processes = [subprocess.Popen(command, cwd=ROOT, env={**env, "RANK": str(rank)}) for rank in range(2)]
    try:
        return [process.wait(120) for process in processes]
    finally:
        for process in processes:
            process.kill()


def results_in(folder):
    return [pickle.loads((folder / f"results-{rank}.pkl").read_bytes()) for rank in range(2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    assert launch("train_together", folder) == [0, 0]
    return folder


def pooled(first, second):
    arrays = {
        name: np.concatenate([getattr(first, name), getattr(second, name)])
        for name in ("observations", "actions", "rewards", "lengths")
    }
    groups = None if first.groups is None else np.concatenate([first.groups, second.groups + first.groups.max() + 1])
    return Episodes(**arrays, gamma=first.gamma, groups=groups)


@pytest.mark.parametrize("name", ranks.POOLED)
def test_the_update_is_that_of_one_process_on_the_pooled_episodes(name, folder):
    (weights_0, batches_0, total, steps_0), (weights_1, batches_1, _, steps_1) = (
        result[name] for result in results_in(folder)
    )
    assert_array_equal(weights_0, weights_1)
    assert total == steps_0 + steps_1
    assert any(first.n_episodes != second.n_episodes for first, second in zip(batches_0, batches_1, strict=True))
    assert not set(batches_0[0].observations[:, 0]) & set(batches_1[0].observations[:, 0])

    alone = ranks.build(name, n_envs=4)
    start = weights(alone)
    for episodes in map(pooled, batches_0, batches_1, strict=True):
        assert episodes.n_episodes == (alone.n_episodes or episodes.n_episodes)
        train_on(alone, episodes)
    assert_allclose(weights_0, weights(alone), atol=2e-3 * np.abs(weights(alone) - start).max())


@pytest.mark.parametrize(
    "way", ["save and load", "save over an older file", "load on rank 0", "set_parameters", "a callback"]
)
def test_all_ranks_go_on_from_the_whole_state_of_rank_zero(way, folder):
    assert_equal(*(result[way] for result in results_in(folder)))


def test_the_best_episode_is_that_of_all_ranks(folder):
    (kept_0, met_0), (kept_1, met_1) = (result["best"] for result in results_in(folder))
    assert kept_0 == kept_1 == max(met_0, met_1)


def test_unseeded_ranks_share_weights_and_normalisation(folder):
    (weights_0, statistics, seen_0), (weights_1, statistics_1, seen_1) = (r["unseeded"] for r in results_in(folder))
    assert_array_equal(weights_0, weights_1)
    assert_equal(statistics, statistics_1)
    seen = np.concatenate(seen_0 + seen_1)
    assert statistics["count"] == pytest.approx(len(seen), abs=1e-3)
    assert_allclose(statistics["mean"], seen.mean(0), atol=1e-5)
    assert_allclose(statistics["var"], seen.var(0), atol=1e-5)


def test_rank_zero_logs_and_saves_for_a_single_process(folder):
    assert [path.name for path in folder.glob("saved-by-*")] == ["saved-by-0.zip"]
    assert len(list(folder.glob("logs/REINFORCE_1/*"))) == 1
    model = REINFORCE.load(folder / "saved-by-0", ranks.make_env())
    assert_array_equal(weights(model), results_in(folder)[0]["unseeded"][0])
    assert not model.learn(1).distributed


def test_a_stop_or_an_error_on_one_rank_ends_both(folder):
    first, second = results_in(folder)
    assert_equal(first["stopped"], second["stopped"])
    assert first["stopped"][1] < 400
    for name in ("error in a callback", "error in the update"):
        assert second[name] == "ZeroDivisionError" != first[name]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_a_killed_job_ends_and_resumes_under_torchrun(tmp_path):
    assert launch("get_killed", tmp_path) == [1, -signal.SIGKILL]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    command = [sys.executable, *torchrun.split(), "-m", "tests.ranks", "resume", tmp_path]
    subprocess.run(command, cwd=ROOT, env={**os.environ, **LOOPBACK}, check=True, timeout=120)
    for result in results_in(tmp_path):
        assert_equal(result["resumed"], result["unbroken"])
        assert result["resumed"][1] == 4


def test_without_torchrun():
    with pytest.raises(ValueError, match="needs torchrun"):
        REINFORCE("MlpPolicy", Noise(), distributed=True)
