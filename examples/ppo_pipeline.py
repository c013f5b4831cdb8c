"""An ordinary PPO pipeline, run twice. Only the class differs."""

from pathlib import Path
from tempfile import TemporaryDirectory

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_reinforce import REINFORCE


def pipeline(algorithm, folder, n_steps):
    env = VecNormalize(make_vec_env("CartPole-v1", n_envs=4, seed=0))
    eval_env = VecNormalize(make_vec_env("CartPole-v1", seed=100), training=False)
    model = algorithm(
        "MlpPolicy", env, learning_rate=1e-3, n_steps=256, batch_size=256, n_epochs=4, gae_lambda=0.9, seed=0
    )
    callbacks = [
        EvalCallback(eval_env, eval_freq=n_steps // 20, best_model_save_path=folder, verbose=0),
        CheckpointCallback(n_steps // 8, folder, save_vecnormalize=True),
    ]
    model.learn(n_steps, callbacks)
    return evaluate_policy(algorithm.load(folder / "best_model"), eval_env)[0]


def main(n_steps=60_000):
    scores = {}
    for algorithm in (PPO, REINFORCE):
        with TemporaryDirectory() as folder:
            scores[algorithm] = pipeline(algorithm, Path(folder), n_steps)
        print(f"{algorithm.__name__}: {scores[algorithm]:.0f}")
    return scores


if __name__ == "__main__":
    main()
