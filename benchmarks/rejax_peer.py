"""rejax's PPO, which JAX compiles together with gymnax's envs (benchmarks/requirements.txt)."""

import os
import time

import numpy as np

# The settings of rejax's configs/gymnax, where they are not its defaults.
CONFIGS = {
    "CartPole-v1": dict(
        agent_kwargs={"activation": "tanh"},
        num_envs=5,
        num_steps=100,
        num_epochs=5,
        num_minibatches=5,
        learning_rate=0.00075,
        max_grad_norm=0.5,
    ),
    "Pendulum-v1": dict(
        num_envs=100,
        num_steps=100,
        num_epochs=10,
        num_minibatches=10,
        learning_rate=0.001,
        max_grad_norm=10,
        gamma=0.995,
        ent_coef=0.0,
        normalize_observations=True,
    ),
}
MAX_STEPS = 1_000_000


def compiled(env_id, **config):
    """The algorithm, and a function that takes a training state through a number of iterations."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # XLA would use every core
    import jax
    from rejax import PPO

    algorithm = PPO.create(env=env_id, **config)
    iterate = jax.jit(lambda state, n: jax.lax.fori_loop(0, n, lambda _, each: algorithm.train_iteration(each), state))
    first = algorithm.init_state(jax.random.PRNGKey(0))

    def start(seed):
        """Each call of init_state makes a new class, for which JAX would compile again."""
        leaves = jax.tree.leaves(algorithm.init_state(jax.random.PRNGKey(seed)))
        return jax.tree.unflatten(jax.tree.structure(first), leaves)

    return algorithm, start, lambda state, n: jax.block_until_ready(iterate(state, n))


def one_epoch(n_envs, n_minibatches):
    """Work for ``rates``: PPO with a single pass over each rollout."""
    config = dict(num_envs=n_envs, num_steps=128, num_epochs=1, num_minibatches=n_minibatches)
    algorithm, start, iterate = compiled("CartPole-v1", agent_kwargs={"activation": "tanh"}, **config)
    states = [iterate(start(0), 1)]

    def work():
        states[0] = iterate(states[0], 1)
        return algorithm.iteration_size

    return work


def seconds_to_solve(env_id, threshold, seeds):
    """For each seed, the seconds of training and the steps until its last 20 episodes average the threshold."""
    algorithm, start, iterate = compiled(env_id, **CONFIGS[env_id])
    import jax

    rollout = jax.jit(lambda state: algorithm.collect_trajectories(state)[1])  # the very one that it trains on next
    iterate(iterate(start(0), 1), 1)  # the first call changes the state's types, so it is compiled twice

    def run(state):
        running, returns, seconds = np.zeros(algorithm.num_envs), [], 0.0
        for number in range(1, MAX_STEPS // algorithm.iteration_size + 1):
            steps = rollout(state)
            for rewards, dones in zip(np.array(steps.reward), np.array(steps.done), strict=True):
                running += rewards
                returns += running[dones].tolist()
                running[dones] = 0
            began, state = time.perf_counter(), iterate(state, 1)
            seconds += time.perf_counter() - began
            if len(returns) >= 20 and np.mean(returns[-20:]) >= threshold:
                return {"solved": True, "seconds": seconds, "steps": number * algorithm.iteration_size}
        return {"solved": False}

    return [run(start(seed)) for seed in seeds]


def start_up(env_id):
    _, start, iterate = compiled(env_id, **CONFIGS[env_id])
    iterate(start(0), 1)
