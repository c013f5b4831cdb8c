# Presets for the RL Zoo. Whatever an entry leaves out has REINFORCE's default.

default:
  policy: MlpPolicy
  n_timesteps: 1_000_000

atari:
  policy: CnnPolicy
  n_timesteps: 10_000_000
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_envs: 4
  n_steps: 1024
  learning_rate: 0.0005
  baseline: value
  baseline_kwargs: {n_epochs: 1}
  ent_coef: 0.003

# Classic control. The first three are tuned to reach their threshold soonest.

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_steps: 200
  learning_rate: 0.005

Acrobot-v1:
  policy: LinearPolicy
  n_timesteps: 300_000
  n_steps: 400
  update: natural
  update_kwargs: {target_kl: 0.05}

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 200_000
  normalize: {norm_obs: true, norm_reward: false}
  n_envs: 16
  n_steps: 200
  gamma: 0.95
  update: natural
  update_kwargs: {target_kl: 0.05}
