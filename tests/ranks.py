"""What each rank runs in test_distributed.py: python -m tests.ranks SCENARIO FOLDER."""

import os
import pickle
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from sb3_reinforce import REINFORCE, Baseline
from tests.envs import Noise, box
from tests.helpers import Hooks, flat, weights

SGD = {"learning_rate": 0.01, "policy_kwargs": {"optimizer_class": th.optim.SGD, "net_arch": [8]}}
NATURAL = {"update": "natural", "update_kwargs": {"fisher_steps": 20, "cg_iterations": 4}}
POOLED = {
    **{
        str(baseline): {"baseline": baseline, "n_episodes": 7, **SGD}
        for baseline in (None, "mean", "time", "optimal", "leave_one_out")
    },
    "linear": {"n_steps": 200, **SGD},
    "value": {"baseline": "value", "baseline_kwargs": {"batch_size": 8}, "n_steps": 10, **SGD},
    "groups": {"baseline": "leave_one_out", "baseline_kwargs": {"group_size": 2}, "n_episodes": 6, **SGD},
    "normalised": {
        "normalize_advantage": True,
        "average_over": "steps",
        "max_grad_norm": 0.1,
        "ent_coef": 0.1,
        "n_steps": 9,
        **SGD,
    },
    "natural": {"n_steps": 10, **NATURAL},
    "lstm": {"policy": "MlpLstmPolicy", "n_episodes": 9, "policy_kwargs": {"lstm_hidden_size": 4}, **NATURAL},
    "top": {"objective": "top", "objective_kwargs": {"fraction": 0.2}, "n_episodes": 7, "ent_coef": 0.1, **SGD},
    "williams": {"update": "williams", "n_episodes": 5},
}


def make_env(n_envs=2):
    return make_vec_env(lambda: Noise(action_space=box(2)), n_envs)


def build(name, n_envs=2, **more):
    return REINFORCE(
        env=make_env(n_envs), **{"policy": "MlpPolicy", "seed": 0, "device": "cpu", **POOLED[name], **more}
    )


class Spy(VecEnvWrapper):
    def __init__(self, env, seen):
        super().__init__(env)
        self.seen = seen

    def reset(self):
        self.seen.append(self.venv.reset())
        return self.seen[-1]

    def step_wait(self):
        result = self.venv.step_wait()
        self.seen.append(result[0])
        return result


def train_together(folder, results):
    for name in POOLED:
        model, hooks = build(name, distributed=True), Hooks()
        for _ in range(3):
            model.learn(1, hooks, reset_num_timesteps=False)
        results[name] = (
            weights(model),
            [replace(batch) for batch in hooks.batches],
            model.num_timesteps,
            sum(batch.n_steps for batch in hooks.batches),
        )
    results["best"] = model.best_episode.total, max(batch.totals.max() for batch in hooks.batches)

    hand_over(folder, results)

    seen = []
    env = VecNormalize(Spy(make_env(), seen))
    model = REINFORCE("MlpPolicy", env, n_steps=10, distributed=True, tensorboard_log=str(folder / "logs"))
    model.learn(200)
    model.save(folder / f"saved-by-{model.rank}")
    results["unseeded"] = weights(model), vars(env.obs_rms.copy()), seen.copy()

    model.learn(10**9, Hooks(lambda hooks: model.rank == 0 or hooks.n_calls < 50))
    results["stopped"] = weights(model), model.num_timesteps

    class FailsOnRankOne(Baseline):
        def predict(self, episodes):
            return 0 * episodes.returns

        def fit(self, episodes):
            1 / (model.rank - 1)

    for name, options, callback in [
        ("error in a callback", {}, Hooks(lambda _: 1 / (model.rank - 1))),
        ("error in the update", {"baseline": FailsOnRankOne}, None),
    ]:
        try:
            build("natural", distributed=True, **options).learn(10**9, callback)
        except Exception as error:
            results[name] = type(error).__name__
        # Both processes live on, so it was not an exit that ended the other's wait.
        th.distributed.barrier()


def hand_over(folder, results):
    """Ways in which rank 0 alone comes to have the model that all are to train."""

    def state(model):
        moments = [flat([item["exp_avg"]]) for item in model.policy.optimizer.state.values()]
        return weights(model), moments, model.learning_rate, model.num_timesteps

    def adam(seed):
        return REINFORCE("MlpPolicy", make_env(), n_steps=10, seed=seed, device="cpu", distributed=seed == 0)

    model = adam(0)
    for case in ("save and load", "save over an older file"):
        model.learn(50, reset_num_timesteps=False)
        if model.rank == 0:
            time.sleep(0.3)  # a slow disk
        model.save(folder / "model")
        loaded = REINFORCE.load(folder / "model", make_env(), distributed=True)
        results[case] = state(loaded.learn(100, reset_num_timesteps=False))

    model = REINFORCE.load(folder / "model", make_env(), distributed=True) if model.rank == 0 else adam(0)
    results["load on rank 0"] = state(model.learn(100, reset_num_timesteps=False))

    model, other = adam(0), adam(1).learn(50)
    if model.rank == 0:
        model.set_parameters(other.get_parameters())
        model.learning_rate = 0.01
    results["set_parameters"] = state(model.learn(100))

    def restore(hooks):
        if model.n_batches == 1:
            model.set_parameters(other.get_parameters())

    def slow_down(_):
        model.learning_rate /= 2

    model = adam(0)
    model.learn(200, Hooks(rollout_start=restore, rollout_end=slow_down) if model.rank == 0 else None)
    results["a callback"] = state(model)


def get_killed(folder, _):
    model = build("natural", distributed=True)

    def kill(hooks):
        if model.rank == 1 and model._n_updates == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    model.learn(10**9, Hooks(rollout_start=lambda _: model.save(folder / "checkpoint"), step=kill))


def resume(folder, results):
    model = REINFORCE.load(folder / "checkpoint", make_env(), distributed=True)
    results["resumed"] = weights(model.learn(1, reset_num_timesteps=False)), model._n_updates
    unbroken = build("natural", distributed=True)
    while unbroken._n_updates < model._n_updates:
        unbroken.learn(1, reset_num_timesteps=False)
    results["unbroken"] = weights(unbroken), unbroken._n_updates


if __name__ == "__main__":
    folder, results = Path(sys.argv[2]), {}
    globals()[sys.argv[1]](folder, results)
    (folder / f"results-{os.environ['RANK']}.pkl").write_bytes(pickle.dumps(results))
