"""rejax's PPO, which JAX compiles together with gymnax's envs (benchmarks/requirements.txt)."""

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
    states = [start(0)]

    def work():
        states[0] = iterate(states[0], 1)
        return algorithm.iteration_size

    return work


def iterations_to_solve(env_id, threshold, seeds):
    """For each seed, the iterations until its last 20 training episodes average the threshold, or None."""
    import jax

    algorithm, start, iterate = compiled(env_id, **CONFIGS[env_id])
    rollout = jax.jit(lambda state: algorithm.collect_trajectories(state)[1])  # the very one that it trains on next

    def count(state):
        running, returns = np.zeros(algorithm.num_envs), []
        for number in range(MAX_STEPS // algorithm.iteration_size):
            steps = rollout(state)
            for rewards, dones in zip(np.array(steps.reward), np.array(steps.done), strict=True):
                running += rewards
                returns += running[dones].tolist()
                running[dones] = 0
            if len(returns) >= 20 and np.mean(returns[-20:]) >= threshold:
                return number + 1
            state = iterate(state, 1)
        return None

    return [count(start(seed)) for seed in seeds]
