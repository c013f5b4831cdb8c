"""Symbolic regression: an LSTM writes formulas under a grammar, and learns from the best of each batch."""

import numpy as np

from sb3_reinforce import REINFORCE, SequenceEnv

OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
OPERATORS |= {"sin": np.sin, "cos": np.cos, "exp": np.exp, "log": np.log}
NAMES = [*OPERATORS, "x"]
SIN, COS, EXP, LOG, X, NOTHING = range(4, 10)
ARITY = np.array([2, 2, 2, 2, 1, 1, 1, 1, 0])
MIN_LENGTH, MAX_LENGTH = 4, 30


def n_missing(tokens):
    """The number of operands that each formula still lacks. Formulas are in prefix order, as in "+ x sin x"."""
    return 1 + (ARITY[tokens] - 1).sum(1)


def is_unfinished(tokens):
    """For each token, whether it is an operator that the next token will be inside of."""
    missing = np.cumsum(ARITY[tokens] - 1, axis=1)
    return np.minimum.accumulate(missing[:, ::-1], axis=1)[:, ::-1] > missing - ARITY[tokens]


class Formulas(SequenceEnv):
    """As in deep symbolic regression, no sine or cosine is inside another, and no exp and log undo each other."""

    def __init__(self, n_envs=500):
        super().__init__(len(NAMES), MAX_LENGTH, n_envs=n_envs)

    def is_complete(self, tokens):
        return n_missing(tokens) == 0

    def allowed(self, tokens):
        shortest = (tokens.shape[1] + n_missing(tokens))[:, None] + ARITY  # that the formula can be after each token
        allowed = shortest <= MAX_LENGTH
        if tokens.shape[1] + 1 < MIN_LENGTH:
            allowed[:, X] = n_missing(tokens) > 1
        if tokens.shape[1]:
            allowed[:, SIN : COS + 1] &= ~(is_unfinished(tokens) & (tokens >= SIN) & (tokens <= COS)).any(1)[:, None]
            allowed[:, EXP] &= tokens[:, -1] != LOG
            allowed[:, LOG] &= tokens[:, -1] != EXP
        return allowed

    def observe(self, tokens):
        """The next token's parent and its elder sibling in the formula's tree, one-hot."""
        padded = np.column_stack([tokens, np.full((len(tokens), 2), NOTHING)])
        parents = np.where(is_unfinished(tokens), np.arange(tokens.shape[1]), -2).max(1, initial=-2)
        relatives = np.take_along_axis(padded, parents[:, None] + [0, 1], axis=1)
        return np.eye(NOTHING + 1, dtype=np.float32)[relatives].reshape(len(tokens), -1)


@np.errstate(all="ignore")
def evaluate(tokens, x):
    """The values at x of many formulas, padded with -1. Each is read from its end, with a stack of operands."""
    stacks, heights = np.zeros((len(tokens), MAX_LENGTH, len(x))), np.zeros(len(tokens), int)
    for column in tokens.T[::-1]:
        for token, operator in enumerate([*OPERATORS.values(), lambda: x]):
            if len(rows := np.flatnonzero(column == token)):
                height, arity = heights[rows], ARITY[token]
                stacks[rows, height - arity] = operator(*(stacks[rows, height - 1 - n] for n in range(arity)))
                heights[rows] = height - arity + 1
    return stacks[:, 0]


@np.errstate(all="ignore")
def fit(tokens, x, y):
    """1 for a formula that gives y exactly, and less the further it is off."""
    errors = np.sqrt(np.mean((evaluate(tokens, x) - y) ** 2, axis=1)) / y.std()
    return np.nan_to_num(1 / (1 + errors))


def as_text(tokens):
    stack = []
    for token in reversed(tokens):
        name, operands = NAMES[token], [stack.pop() for _ in range(ARITY[token])]
        stack.append(
            f"({f' {name} '.join(operands)})" if len(operands) == 2 else f"{name}({operands[0]})" if operands else name
        )
    return stack.pop()


def main(n_steps=2_000_000):
    x = np.random.default_rng(0).uniform(-1, 1, 20)
    y = np.sin(x) + np.sin(x + x**2)
    model = REINFORCE(
        "MaskableMlpLstmPolicy",
        Formulas(),
        learning_rate=0.01,
        reward_fn=lambda episodes: fit(episodes.padded_actions(), x, y),
        objective="top",
        objective_kwargs={"fraction": 0.02},
        ent_coef=0.01,
        policy_kwargs={"lstm_hidden_size": 32, "net_arch": []},
        seed=0,
    )
    best = model.learn(n_steps).best_episode
    print(f"y = {as_text(best.actions)}, with a fit of {best.total:.6f}")
    return best


if __name__ == "__main__":
    main()
