"""A training run that shows a progress bar and ends with a summary, in place of a table for each update."""

import time
from typing import Any

import numpy as np
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback


class BriefManager(ExperimentManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.verbose, self.show_progress = 0, not self.optimize_hyperparameters

    def create_callbacks(self) -> None:
        super().create_callbacks()
        for callback in self.evaluations:
            callback.verbose = 0

    @property
    def evaluations(self) -> list[EvalCallback]:
        return [callback for callback in self.callbacks if isinstance(callback, EvalCallback)]

    def learn(self, model: BaseAlgorithm) -> None:
        start = time.perf_counter()
        super().learn(model)
        print(f"Trained for {model.num_timesteps:,} steps in {time.perf_counter() - start:.1f} seconds.")
        if returns := [episode["r"] for episode in model.ep_info_buffer or ()]:
            print(f"Mean return of the last {len(returns)} training episodes: {np.mean(returns):,.6g}")
        if self.evaluations and (best := self.evaluations[-1].best_mean_reward) > -np.inf:
            print(f"Best evaluation, over {self.n_eval_episodes} episodes: {best:,.6g} (kept as best_model.zip)")
