"""Symbolic regression on Nguyen's problems 1 to 8 under each objective, and its speed beside plain torch loops."""

from functools import partial

import numpy as np
import torch as th

from benchmarks.common import publish, run_all
from benchmarks.timing import rates
from examples.formulas import MAX_LENGTH, NAMES, Formulas, X, evaluate, fit
from sb3_reinforce import REINFORCE

# Each is fitted to 20 random points of its interval, as in the benchmarks of dso-org/deep-symbolic-optimization.
PROBLEMS = {
    1: (lambda x: x**3 + x**2 + x, -1, 1),
    2: (lambda x: x**4 + x**3 + x**2 + x, -1, 1),
    3: (lambda x: x**5 + x**4 + x**3 + x**2 + x, -1, 1),
    4: (lambda x: x**6 + x**5 + x**4 + x**3 + x**2 + x, -1, 1),
    5: (lambda x: np.sin(x**2) * np.cos(x) - 1, -1, 1),
    6: (lambda x: np.sin(x) + np.sin(x + x**2), -1, 1),
    7: (lambda x: np.log(x + 1) + np.log(x**2 + 1), 0, 2),
    8: (np.sqrt, 0, 4),
}
SEEDS = range(1000, 1005)
BATCH, WIDTH, FRACTION, ENT_COEF = 500, 32, 0.02, 0.01
# A run is a series of searches, each from a new policy. Short formulas need a cost per token, and long ones none.
SEARCH_LENGTH, COSTS_PER_TOKEN = 100_000, [0, 0.003, 0, 0.003, 0.003]
LEAF_BIAS = np.log(4)  # at first, x is as likely as the four unary operators together, or the four binary ones
SETTINGS = {
    "top": {"objective_kwargs": {"fraction": FRACTION}},
    "best_of": {"objective_kwargs": {"k": 64}},
    "mean": {"baseline": "leave_one_out", "gamma": 1},
}


def scorer(problem, seed):
    function, low, high = PROBLEMS[problem]
    x = np.random.default_rng(seed).uniform(low, high, 20)
    return lambda tokens: fit(tokens, x, function(x))


def is_exact(problem, tokens):
    """Whether the formula equals the target up to rounding, on other points of an interval that is twice as wide."""
    function, low, high = PROBLEMS[problem]
    x = np.random.default_rng(0).uniform(2 * low, 2 * high, 1000)
    return np.allclose(evaluate(tokens[None], x)[0], function(x), rtol=1e-9, atol=1e-9)


def model_for(score, objective, seed, learning_rate=0.01):
    model = REINFORCE(
        "MaskableMlpLstmPolicy",
        Formulas(BATCH),
        learning_rate,
        n_episodes=BATCH,
        reward_fn=lambda episodes: score(episodes.padded_actions()),
        objective=objective,
        ent_coef=ENT_COEF,
        policy_kwargs={"lstm_hidden_size": WIDTH, "net_arch": []},
        seed=seed,
        **SETTINGS[objective],
    )
    model.policy.action_net.bias.data[X] = LEAF_BIAS
    return model


def search(problem, objective, seed):
    """The number of formulas that were scored until the target turned up, or None if it did not."""
    fits, exact, n_formulas = scorer(problem, seed), [], 0

    def score(tokens, cost):
        scores = fits(tokens)
        exact.extend(formula for formula in tokens[scores > 1 - 1e-9] if is_exact(problem, formula))
        return scores - cost * (tokens >= 0).sum(1)

    for number, cost in enumerate(COSTS_PER_TOKEN):
        model = model_for(partial(score, cost=cost), objective, seed * len(COSTS_PER_TOKEN) + number)
        for _ in range(SEARCH_LENGTH // BATCH):
            model.learn(1, reset_num_timesteps=False, log_interval=None)
            n_formulas += BATCH
            if exact:
                return n_formulas
    return None


def plain_loop(score, replays_the_best):
    """One update of "top" as one would write it by hand, with the same network, grammar and scorer."""
    th.manual_seed(0)
    grammar, n_best = Formulas(1), round(FRACTION * BATCH)
    lstm, head = th.nn.LSTMCell(grammar.observation_space.shape[0], WIDTH), th.nn.Linear(WIDTH, len(NAMES))
    head.weight.data *= 0.01
    head.bias.data = LEAF_BIAS * (th.arange(len(NAMES)) == X).float()
    optimizer = th.optim.Adam([*lstm.parameters(), *head.parameters()], 0.0)

    def write(n_formulas, given=None):
        tokens, rows, state = np.full((n_formulas, MAX_LENGTH), -1), np.arange(n_formulas), None
        log_probs, entropies = th.zeros(n_formulas), th.zeros(n_formulas)
        for step in range(MAX_LENGTH):
            state = lstm(th.from_numpy(grammar.observe(tokens[rows, :step])), state)
            logits = th.where(th.from_numpy(grammar.allowed(tokens[rows, :step])), head(state[0]), -1e8)
            distribution = th.distributions.Categorical(logits=logits)
            actions = distribution.sample() if given is None else th.from_numpy(given[rows, step])
            tokens[rows, step] = actions.numpy()
            if th.is_grad_enabled():
                log_probs[rows] += distribution.log_prob(actions)
                entropies[rows] += distribution.entropy()
            going_on = ~grammar.is_complete(tokens[rows, : step + 1])
            rows, state = rows[going_on], (state[0][going_on], state[1][going_on])
            if not len(rows):
                break
        return tokens, log_probs, entropies

    def update():
        with th.set_grad_enabled(not replays_the_best):
            tokens, log_probs, entropies = write(BATCH)
        rewards = th.tensor(score(tokens), dtype=th.float32).topk(n_best + 1)
        best, advantages = rewards.indices[:-1], rewards.values[:-1] - rewards.values[-1]
        log_probs, entropies = (
            write(n_best, tokens[best])[1:] if replays_the_best else (log_probs[best], entropies[best])
        )
        optimizer.zero_grad()
        (-(advantages * log_probs + ENT_COEF * entropies).mean()).backward()
        optimizer.step()
        return BATCH

    return update


def speed():
    """All take steps of size 0, so that their formulas stay equally long."""
    score = scorer(4, 0)
    model = model_for(score, "top", 0, learning_rate=0.0)
    contestants = {
        "REINFORCE": lambda: model.learn(1, reset_num_timesteps=False) and BATCH,
        "a plain loop, which keeps the graph of its sampling": plain_loop(score, False),
        "a plain loop that samples without a graph and replays the best": plain_loop(score, True),
    }
    found = rates(contestants, seconds=2, turns=5)
    rows = [[name, f"{rate:,.0f}", f"{found['REINFORCE'] / rate:.2f}x"] for name, rate in found.items()]
    publish("nguyen-speed", ["", "formulas a second", "REINFORCE is faster by"], rows)


def main():
    speed()
    rows = []
    for objective in SETTINGS:
        counts = run_all(search, [(problem, objective, seed) for problem in PROBLEMS for seed in SEEDS])
        found = np.array(counts, float).reshape(len(PROBLEMS), -1)
        recovered = ~np.isnan(found)
        rows.append([f'"{objective}"', *recovered.sum(1), f"{recovered.mean():.0%}", f"{np.nanmedian(found):,.0f}"])
    publish("nguyen", ["objective", *PROBLEMS, "recovered", "median formulas until then"], rows)
