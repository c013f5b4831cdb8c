"""Training on a batch that a test supplies."""

from dataclasses import replace

import numpy as np

from sb3_reinforce.collecting.history import Report


def train_on(model, episodes):
    """One update from these episodes, in place of a batch that the model collects."""
    model._setup_learn(1, reset_num_timesteps=False)
    plan = model._plan_batch(model._collector_for(model.env), np.random.default_rng(0))
    counted_in_advance = model.n_episodes or model.fitted_baseline.compares_episodes
    model._plan = replace(plan, expected_episodes=None) if counted_in_advance else plan
    model._fill(model.rollout_buffer, episodes)
    model.train()
    model._history = model._history.after([Report(0, [(episodes.n_steps, episodes.n_episodes)] * model.n_envs, [])])
