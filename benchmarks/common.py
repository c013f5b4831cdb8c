"""Running cases, building Zoo presets, and writing results into the docs."""

import contextlib
import hashlib
import io
import multiprocessing
import pickle
import re
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import rl_zoo3
import torch._dynamo  # noqa: F401 - the first optimizer would import it inside a measurement
import yaml
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.callbacks import BaseCallback

from sb3_reinforce import REINFORCE, zoo

ROOT = Path(__file__).parents[1]
PEERS = ["trpo", "ppo"]
RUNNER = {"jobs": 1, "resume": False}
zoo.register()


def run_all(function, cases):
    """function(*case) for each case, each in a process of its own."""
    folder = ROOT / "build/benchmarks"
    folder.mkdir(parents=True, exist_ok=True)
    paths, running = [], []

    def run(case, path):
        path.write_bytes(pickle.dumps(function(*case)))

    for case in cases:
        path = folder / f"{function.__name__}-{hashlib.sha1(repr(case).encode()).hexdigest()}.pkl"
        paths.append(path)
        if RUNNER["resume"] and path.exists():
            continue
        path.unlink(missing_ok=True)
        while len(running := [process for process in running if process.is_alive()]) >= RUNNER["jobs"]:
            wait([process.sentinel for process in running])
        running.append(multiprocessing.get_context("fork").Process(target=run, args=(case, path)))
        running[-1].start()
    for process in running:
        process.join()
    return [pickle.loads(path.read_bytes()) for path in paths]


def preset(algo, env_id):
    """The Zoo's entry for this env or, failing that, for an earlier version of it, or the default one."""
    path = zoo.PRESETS if algo == "reinforce" else Path(rl_zoo3.__file__).parent / "hyperparams" / f"{algo}.yml"
    entries = yaml.safe_load(path.read_text())
    earlier = (entry for name, entry in entries.items() if name.startswith(env_id.rstrip("0123456789")))
    return entries.get(env_id) or next(earlier, None) or entries["default"]


def wrapped_preset(algo, env_id):
    """The algorithm's preset, with any wrapper that ours has, which might help a peer as much."""
    wrapper = preset("reinforce", env_id).get("env_wrapper")
    return preset(algo, env_id) | ({"env_wrapper": wrapper} if wrapper else {})


def zoo_model(algo, env_id, entry, seed):
    """The model and step budget that the Zoo's train script makes of this entry."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = Path(folder, "config.yml")
        config.write_text(yaml.safe_dump({env_id: entry}))
        manager = ExperimentManager(None, algo, env_id, folder, config=str(config), seed=seed, verbose=0)
        options = manager._preprocess_hyperparams(manager.read_hyperparameters()[0])
        manager.env_wrapper = options[1]
        env = manager.create_envs(manager.n_envs, no_log=True)
    return rl_zoo3.ALGOS[algo](env=env, seed=seed, device="cpu", **options[0]), manager.n_timesteps


class Progress(BaseCallback):
    """Lists training episodes as (seconds, steps, return), and stops at a time limit or a mean of the last 20."""

    def __init__(self, clock=time.process_time, seconds=np.inf, threshold=np.inf):
        super().__init__()
        self.clock, self.limit, self.threshold = clock, seconds, threshold
        self.episodes, self.solved = [], False

    def _on_training_start(self):
        self.start = self.clock()
        self.ours = isinstance(self.model, REINFORCE)

    def _add(self, summaries):
        for summary in filter(None, summaries):
            self.episodes.append((self.clock() - self.start, self.num_timesteps, float(summary["r"])))
        if len(self.episodes) >= 20 and np.mean([row[2] for row in self.episodes[-20:]]) >= self.threshold:
            self.solved = True

    def _on_step(self):
        if not self.ours and self.locals["dones"].any():
            self._add(info.get("episode") for info in self.locals["infos"])
        return not self.solved and (self.n_calls % 64 or self.clock() - self.start < self.limit)

    def _on_rollout_end(self):
        if self.ours:  # only episodes that are learned from count
            episodes = self.model.rollout_buffer.episodes
            self._add(summary for summary, _ in episodes.statistics)


def train(algo, env_id, entry, seed, seconds=np.inf, threshold=np.inf, clock=time.process_time):
    model, n_steps = zoo_model(algo, env_id, entry, seed)
    progress = Progress(clock, seconds, threshold)
    model.learn(n_steps, progress)
    return {
        "seconds": clock() - progress.start,
        "steps": model.num_timesteps,
        "episodes": np.array(progress.episodes),
        "solved": progress.solved,
    }


def score(run, window=100):
    return run["episodes"][-window:, 2].mean()


def curve(run, column=0, window=20):
    """Returns averaged over the last episodes, against seconds (column 0) or steps (column 1)."""
    episodes = run["episodes"]
    sums, counts = (
        np.convolve(values, np.ones(window))[: len(episodes)] for values in (episodes[:, 2], np.ones(len(episodes)))
    )
    return episodes[:, column], sums / counts


def publish(name, header, rows):
    """Print a table, and put it between its markers in the docs."""
    lines = [header, ["---"] * len(header), *rows]
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    print(f"\n{name}\n{table}", flush=True)
    for page in (ROOT / "docs").glob("*.md"):
        text, count = re.subn(
            rf"(?s)(<!-- {name} -->).*?(<!-- end -->)", lambda m: f"{m[1]}\n\n{table}\n\n{m[2]}", page.read_text()
        )
        if count:
            page.write_text(text)


def save_figure(figure, name):
    (ROOT / "docs/figures").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs/figures" / f"{name}.png", dpi=90)
