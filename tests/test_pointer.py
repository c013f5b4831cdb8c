import io
from itertools import permutations

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.tours import Tours, cities, lengths, optimal_length
from examples.routing import Tour, play
from sb3_reinforce import REINFORCE, Episodes, PointerPolicy
from sb3_reinforce.baselines import BASELINES
from sb3_reinforce.diagnostics import gradient_statistics
from tests.envs import Noise, Picks, box
from tests.helpers import Hooks, flat, shake

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
GROUPS = {"baseline": "leave_one_out", "baseline_kwargs": {"group_size": 4}}


def probabilities(model, episodes):
    (chunk,) = model.actor.chunks(episodes)
    return chunk.unpadded(model.actor.distribution(chunk).distribution.probs).detach().numpy()


@pytest.mark.parametrize("seed", range(3))
def test_permuting_the_candidates_permutes_the_choices(seed):
    model = shake(REINFORCE("PointerPolicy", Tour(7), n_episodes=1, seed=seed), 0.2)
    order = np.random.default_rng(seed).permutation(7)
    plain = play(model, Tour(7), seed)

    class Shuffled(Tour):
        def reset(self, **kwargs):
            super().reset(**kwargs)
            self.cities = self.cities[order]
            return {"candidates": self.cities}, {}

    assert_array_equal(order[play(model, Shuffled(7), seed).tour], plain.tour)

    model = shake(REINFORCE("PointerPolicy", Picks(7), n_episodes=1, seed=seed), 0.2).learn(1)
    episodes = model.rollout_buffer.episodes
    observations = {key: array if key == "context" else array[:, order] for key, array in episodes.observations.items()}
    actions = np.argsort(order)[episodes.actions]
    shuffled = Episodes(observations, actions, episodes.rewards, episodes.lengths, masks=episodes.masks[:, order])
    assert_allclose(probabilities(model, shuffled), probabilities(model, episodes)[:, order], atol=1e-5)


@pytest.mark.parametrize("n_envs", [1, 5, 24])
@pytest.mark.parametrize(("options", "n_instances"), [({}, 24), (GROUPS, 6)])
def test_the_encoder_runs_once_per_instance_to_play_and_once_to_learn(n_envs, options, n_instances):
    model = REINFORCE("PointerPolicy", make_vec_env(lambda: Picks(6), n_envs), n_episodes=24, **options).learn(1)
    model.policy.episodes_per_pass, encoded, while_playing = lambda _: 6, [], []
    model.policy.encoder.register_forward_hook(lambda _, inputs, output: encoded.append(len(output)))
    model.learn(1, Hooks(rollout_end=lambda _: while_playing.append(sum(encoded))))
    assert (while_playing, sum(encoded)) == ([n_instances], 2 * n_instances)


@pytest.mark.parametrize(
    "options",
    [
        *({"baseline": name} for name in BASELINES),
        *({"update": name} for name in ("adaptive", "natural", "williams")),
        {"update": "natural", **GROUPS},
        {"bootstrap_truncated": True, "ent_coef": 0.1},
    ],
    ids=str,
)
def test_every_baseline_and_rule(options):
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(Picks(5), 3), 2)
    model = REINFORCE("PointerPolicy", env, n_steps=20, seed=0, **options).learn(1)
    before = flat(model.actor.parameters)
    assert 0 < np.abs(flat(model.learn(1).actor.parameters) - before).max() < np.inf


def mean_length(model, n_cities):
    return np.mean([play(model, Tour(n_cities), seed).length() for seed in range(20)])


@pytest.mark.slow
def test_it_learns_with_no_options_and_its_weights_suit_more_candidates():
    small = REINFORCE("PointerPolicy", make_vec_env(lambda: Tour(8), 16), seed=0).learn(15_000)
    small.save(file := io.BytesIO())
    loaded, given = REINFORCE.load(file, Tour(15)), REINFORCE("PointerPolicy", Tour(15))
    assert mean_length(given, 15) > 7
    given.set_parameters(small.get_parameters())
    assert mean_length(small, 15) == mean_length(loaded, 15) == mean_length(given, 15) < 4.5
    assert mean_length(loaded.learn(1000), 15) < 4.5


def test_the_units_of_its_inputs_do_not_matter():
    def rescaled():
        env = Picks(5)
        space = spaces.Dict({key: box(*part.shape, bound=np.inf) for key, part in env.observation_space.items()})
        return gym.wrappers.TransformObservation(env, lambda x: {key: 1e4 * x[key] + 5e4 for key in x}, space)

    models = [
        REINFORCE("PointerPolicy", env, n_episodes=16, seed=0, **GROUPS).learn(200) for env in (Picks(5), rescaled())
    ]
    plain, other = (model.rollout_buffer.log_probs for model in models)
    assert_allclose(plain, other, atol=1e-2)


def test_the_policy_alone_can_be_saved(tmp_path):
    policy = shake(REINFORCE("PointerPolicy", Tour(5), policy_kwargs={"width": 8})).policy
    policy.save(tmp_path / "policy")
    assert play(PointerPolicy.load(tmp_path / "policy", "cpu"), Tour(5), 0).tour == play(policy, Tour(5), 0).tour


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Noise(), {}, 'Dict observation with "candidates" of shape .3, features'),
        (Noise(spaces.Dict(candidates=box(4, 2))), {}, '"candidates" of shape .3, features'),
        (Noise(spaces.Dict(candidates=box(3, 2), fuel=box(1))), {}, "fuel"),
        (Noise(spaces.Dict(candidates=box(3, 2)), box(1)), {}, "Discrete"),
        (Tour(), {"policy_kwargs": {"width": 30}}, "multiple of n_heads"),
        (Tour(), {"policy_kwargs": {"net_arch": [64]}}, "net_arch"),
    ],
)
def test_what_does_not_fit_is_refused(env, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        REINFORCE("PointerPolicy", env, **options)


def test_candidates_that_change_get_a_warning():
    with pytest.warns(UserWarning, match="candidate_state"):
        REINFORCE("PointerPolicy", Noise(spaces.Dict(candidates=box(3, 2)))).learn(1)


class OneSeed(Tours):
    metadata = {"autoreset_mode": "SameStep"}

    def reset(self, *, seed=None, options=None):
        gym.vector.VectorEnv.reset(self, seed=seed)
        return super().reset()


@pytest.mark.parametrize(
    ("env_class", "n_envs", "n_episodes", "played", "n_rounds"),
    [(Tours, 24, 24, 24, 1), (Tours, 8, 24, 24, 3), (OneSeed, 6, 24, 24, 4), (OneSeed, 5, 24, 40, 8)],
)
def test_shared_starts_on_a_batched_env_discard_nothing(env_class, n_envs, n_episodes, played, n_rounds):
    model, hooks = REINFORCE("PointerPolicy", env_class(n_envs, 5), n_episodes=n_episodes, **GROUPS), Hooks()
    episodes = model.learn(1, hooks).rollout_buffer.episodes
    assert (episodes.n_episodes, model.num_timesteps, hooks.n_calls) == (played, 5 * played, 5 * n_rounds)
    starts = episodes.observations["candidates"][episodes.first_steps]
    assert_array_equal(starts, starts[::4].repeat(4, 0))
    assert len(np.unique(starts, axis=0)) == played / 4
    assert gradient_statistics(model, n_episodes=28).variance.value > 0


def test_a_batch_that_one_seed_makes_far_larger_gets_a_warning():
    with pytest.warns(UserWarning, match="64 episodes in place of 8"):
        REINFORCE("PointerPolicy", OneSeed(16, 5), n_episodes=8, **GROUPS).learn(1)


def test_inputs_may_be_flags_or_integers():
    flags, numbers = spaces.Box(0, 1, (3, 1), bool), spaces.Box(0, 9, (3, 2), np.int64)
    env = Noise(spaces.Dict(candidates=numbers, candidate_state=flags), lengths=[1])
    assert REINFORCE("PointerPolicy", env, n_steps=9).learn(20).predict(env.reset()[0])[0] in env.action_space


def test_the_benchmarks_optima_against_brute_force():
    tours = np.array([(0, *rest) for rest in permutations(range(1, 8))])
    for seed in range(5):
        points = cities(8, seed)
        assert optimal_length(points) == pytest.approx(lengths(points[None].repeat(len(tours), 0), tours).min())
