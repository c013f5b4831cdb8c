"""A batch of images is held once, and refused early if it cannot be."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import REINFORCE
from tests.envs import Bandit
from tests.helpers import Hooks


def test_images_are_held_once():
    frame = spaces.Box(0, 255, (1, 100, 100), np.uint8)
    model = REINFORCE("LinearPolicy", make_vec_env(lambda: Slides(frame, 150), 4), n_steps=1, baseline=None)
    peaks = []
    tracemalloc.start()
    try:
        model.learn(1, Hooks(rollout_end=lambda _: peaks.append(tracemalloc.get_traced_memory()[1])))
    finally:
        tracemalloc.stop()
    episodes = model.rollout_buffer.episodes
    assert peaks[0] < 1.4 * episodes.observations.nbytes
    assert (episodes.observations == episodes.times[:, None, None, None]).all()


class Slides(Bandit):
    def __init__(self, space, length):
        super().__init__(float)
        self.observation_space, self.length = space, length

    def reset(self, **_):
        self.time = 0
        return np.zeros(self.observation_space.shape, np.uint8), {}

    def step(self, action):
        self.time += 1
        return (
            np.full(self.observation_space.shape, self.time % 256, np.uint8),
            0.0,
            self.time == self.length,
            False,
            {},
        )


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
@pytest.mark.slow
def test_a_batch_beyond_the_memory_is_refused_early():
    result = subprocess.run([sys.executable, "-m", __name__], cwd=Path(__file__).parents[2], capture_output=True)
    by_plan, by_growth = result.stdout.decode().splitlines()
    assert by_plan.startswith("0 steps") and int(by_growth.split()[0]) < 64 * 2000 / 4
    assert all("64 envs" in line and "lower the number of envs, n_steps" in line for line in (by_plan, by_growth))


def run_out_of_memory():
    import resource

    env = make_vec_env(lambda: Slides(spaces.Box(0, 255, (4, 84, 84), np.uint8), 2000), 64)  # 3.6 GB a batch
    models = [REINFORCE("LinearPolicy", env, n_steps=n_steps, baseline=None) for n_steps in (2000, 1)]
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 400 * 2**20, resource.getrlimit(resource.RLIMIT_AS)[1]))
    for model in models:
        try:
            model.learn(1)
        except MemoryError as error:
            print(model.num_timesteps, "steps:", error)


if __name__ == "__main__":
    run_out_of_memory()
