# Presets for the RL Zoo. Whatever an entry leaves out has REINFORCE's default.
# An env has an entry only if that learns it sooner or better than the defaults do.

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

# Classic control. The first three are tuned to reach their threshold soonest, and their steps shrink so that they stay.

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_envs: 2
  n_steps: 72
  learning_rate: lin_0.012
  baseline: linear
  baseline_kwargs: {n_features: 16}
  policy_kwargs: {net_arch: [32, 32]}

Acrobot-v1:
  policy: LinearPolicy
  n_timesteps: 120_000
  n_steps: 500
  gamma: 0.99
  update_kwargs: {target_kl: lin_0.08}

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 150_000
  n_envs: 8
  n_steps: 200
  gamma: 0.92
  baseline: linear
  baseline_kwargs: {n_features: 128}
  policy_kwargs: {net_arch: [32, 32], log_std_init: 0.75}
  update: natural
  update_kwargs: {target_kl: lin_0.025, damping: 0.01, cg_iterations: 9, fisher_steps: 512}

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 60_000
  # Single random pushes never reach the flag; held ones do.
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip: {skip: 6}
  normalize: {norm_obs: true, norm_reward: false}
  n_steps: 300
  update: natural
  update_kwargs: {target_kl: lin_0.02}

MountainCarContinuous-v0:
  policy: LinearPolicy
  n_timesteps: 600_000
  normalize: {norm_obs: true, norm_reward: false}
  # The first batch must reach the flag, or the policy learns to save fuel instead.
  n_envs: 8
  n_steps: 2997
  gamma: 0.999
  policy_kwargs: dict(log_std_init=0.5)
  update: natural
  update_kwargs: {target_kl: 0.02}

# MuJoCo. Each env has its own discount and its own sigma. Swimmer and Ant need a little more.

Hopper-v5: &locomotion
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 2
  n_steps: 2000
  baseline: value
  baseline_kwargs: {learning_rate: 0.002, n_epochs: 3}
  update_kwargs: &step {target_kl: 0.015, momentum: 0.5, damping: 1, cg_iterations: 20, fisher_steps: 2048}
  gamma: 0.995
  # A learned sigma shrinks before the robot has left its habit of diving forward. As this one falls, so do the steps.
  action_std: lin_0.9

Walker2d-v5:
  <<: *locomotion
  gamma: 0.992
  action_std: lin_0.7

Swimmer-v5:
  <<: *locomotion
  gamma: 0.999 # a stroke pays off only hundreds of steps later
  action_std: lin_2
  # Early noise can teach the swimmer to turn round, fold up and hold that pose. These all make that rarer.
  n_steps: 4000
  policy_kwargs: &deep {net_arch: {pi: [64, 64, 64, 64], vf: [64, 64]}}
  baseline: linear
  baseline_kwargs: {n_features: 384, penalty: 0.0001}
  update_kwargs: {<<: *step, target_kl: 0.05, damping: 2}

HalfCheetah-v5:
  <<: *locomotion
  gamma: 0.967
  action_std: lin_0.45

Ant-v5:
  <<: *locomotion
  gamma: 0.978
  action_std: lin_0.16 # more noise throws the ant onto its back, where its episode goes on
  policy_kwargs: *deep
  update_kwargs: {<<: *step, target_kl: 0.025}
  # The other 78 inputs are contact forces, which add more noise than they tell. Ant-v4 leaves them out too.
  env_wrapper:
    - sb3_reinforce.zoo.wrappers.FirstInputs: {n: 27}
