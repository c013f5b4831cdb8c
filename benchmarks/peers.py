"""Tianshou's Reinforce and SBX's PPO, when they are installed (benchmarks/requirements.txt)."""

import gymnasium as gym
import torch as th


def tianshou(env_id, n_envs, n_steps):
    """A function that collects one batch, updates once and returns the number of steps."""
    from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy, Reinforce
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.continuous import ContinuousActorProbabilistic
    from tianshou.utils.net.discrete import DiscreteActor
    from tianshou.utils.torch_utils import policy_within_training_step

    env = gym.make(env_id)
    space = env.action_space
    net = Net(state_shape=env.observation_space.shape, hidden_sizes=[64, 64], activation=th.nn.Tanh)
    if isinstance(space, gym.spaces.Discrete):
        actor = DiscreteActor(preprocess_net=net, action_shape=space.n, softmax_output=False)
        policy = DiscreteActorPolicy(actor=actor, action_space=space)
    else:
        actor = ContinuousActorProbabilistic(preprocess_net=net, action_shape=space.shape, unbounded=True)
        policy = ProbabilisticActorPolicy(
            actor=actor,
            dist_fn=lambda out: th.distributions.Independent(th.distributions.Normal(*out), 1),
            action_space=space,
        )
    algorithm = Reinforce(policy=policy, optim=AdamOptimizerFactory(lr=1e-3))
    size = n_envs * n_steps
    collector = Collector(
        algorithm, DummyVectorEnv([lambda: gym.make(env_id)] * n_envs), VectorReplayBuffer(size, n_envs)
    )
    collector.reset()

    def batch():
        with policy_within_training_step(policy):
            collector.collect(n_step=size)
            algorithm.update(collector.buffer, batch_size=size, repeat=1)
        collector.reset_buffer(keep_statistics=True)
        return size

    return batch


def sbx(env, **options):
    from sbx import PPO

    return PPO("MlpPolicy", env, **options)
