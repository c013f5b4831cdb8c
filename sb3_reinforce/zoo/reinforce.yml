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
