"""The ``evaluate`` command: the mean return of a trained agent, with its confidence interval."""

import argparse
import importlib
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import yaml  # type: ignore[import-untyped]
from huggingface_sb3 import EnvironmentName
from rl_zoo3 import utils
from scipy import stats
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce import argument_checks as check
from sb3_reinforce.reinforce import REINFORCE


def evaluate() -> None:
    args = _parser().parse_args()
    check.count("--episodes", args.episodes, least=2)
    check.count("--seed", args.seed, least=0)
    for package in args.gym_packages:
        importlib.import_module(package)
    _, model_path, folder = utils.get_model_path(
        args.exp_id, args.folder, args.algo, args.env, args.load_best, args.load_checkpoint, args.load_last_checkpoint
    )
    model = utils.ALGOS[args.algo].load(model_path, device=args.device)
    with closing(_env_as_trained(args, Path(folder, args.env))) as env:
        print(f"{model_path}, over {args.episodes} episodes of {args.env.gym_id}:")
        for kind in args.kinds or ["sampled", "deterministic"]:
            returns = _returns(model, env, args.episodes, args.seed, kind == "deterministic")
            mean, margin = np.mean(returns), stats.t.ppf(0.975, len(returns) - 1) * stats.sem(returns)
            interval = f"95% interval {mean - margin:,.6g} to {mean + margin:,.6g}"
            print(f"{kind} actions: mean return {mean:,.6g} ({interval})")


def _parser() -> argparse.ArgumentParser:
    """The options have the names of the Zoo's ``enjoy``."""
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--env", type=EnvironmentName, default="CartPole-v1", help="the env's id")
    add("--episodes", type=int, default=100, help="how many to play (default: 100)")
    add("--stochastic", dest="kinds", action="append_const", const="sampled", help="only with sampled actions")
    add("--deterministic", dest="kinds", action="append_const", const="deterministic", help="only with the likeliest")
    add("--seed", type=int, default=0, help="selects the episodes")
    add("--algo", choices=utils.ALGOS, help="the algorithm that was trained")
    add("-f", "--folder", help="the folder of the logs (default: logs)")
    add("--exp-id", type=int, default=0, help="the run's number (default: the latest)")
    add("--load-best", action="store_true", help="the model with the best evaluation, and not the final one")
    add("--load-checkpoint", type=int, metavar="STEPS", help="the checkpoint after this many steps")
    add("--load-last-checkpoint", action="store_true", help="the latest checkpoint")
    add("--env-kwargs", nargs="+", action=utils.StoreDict, help="name:value, to change the env's arguments")
    add("--gym-packages", nargs="+", default=[], help="modules that register envs")
    add("--device", default="auto", help="where the policy runs")
    return parser


def _env_as_trained(args: argparse.Namespace, folder: Path) -> VecEnv:
    """With the run's wrappers, normalisation and arguments, which ``folder`` holds."""
    settings, statistics = utils.get_saved_hyperparams(str(folder), test_mode=True)
    command: dict[str, Any] = {}
    if (folder / "args.yml").exists():  # the Zoo writes Python objects into it, as into config.yml
        command = yaml.load((folder / "args.yml").read_bytes(), yaml.UnsafeLoader)
    env_kwargs = (command.get("env_kwargs") or settings.get("env_kwargs") or {}) | (args.env_kwargs or {})
    options = {"stats_path": statistics, "hyperparams": settings, "env_kwargs": env_kwargs}
    return utils.create_test_env(args.env.gym_id, seed=args.seed, should_render=False, **options)  # type: ignore[arg-type]


def _returns(model: BaseAlgorithm, env: VecEnv, n_episodes: int, seed: int, deterministic: bool) -> list[float]:
    """The Monitor's, so that wrappers which alter the rewards or end an episode at each life do not count."""
    if not isinstance(model, REINFORCE):
        model.set_random_seed(seed)
        env.seed(seed)
        return evaluate_policy(model, env, n_episodes, deterministic, return_episode_rewards=True)[0]  # type: ignore[return-value]
    returns: list[float] = []
    while len(returns) < n_episodes:  # a few at a time, so that their observations fit in memory
        episodes = model.run_episodes(min(10, n_episodes - len(returns)), env, seed + len(returns), deterministic)
        returns += [summary["r"] for summary, _ in episodes.statistics if summary]
    return returns
