"""Files of every format version load whole and go on training. Run this module to add some of the current one."""

import io
import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.utils import LinearSchedule

from sb3_reinforce import REINFORCE, Episodes, GymnasiumVecEnv
from sb3_reinforce.baselines import BASELINES
from sb3_reinforce.compat.migrations import Unpickler
from sb3_reinforce.compat.saved_file import FORMAT_VERSION
from tests.envs import Masked, Noise, Picks, box
from tests.fixed_batches import train_on
from tests.helpers import slow
from tests.user_baselines import KeepsEpisodes

FIXTURES = Path(__file__).parent / "fixtures"
FILES = sorted(FIXTURES.glob("v*/*.zip"))
WITH_SB3S_POLICIES = [path for path in FILES if path.stem not in ("masked_lstm", "pointer")]
SMALL = {"net_arch": [4]}
MODELS = {
    "default": dict(
        policy="MlpPolicy",
        baseline_kwargs={"n_features": 4},
        policy_kwargs=SMALL,
        learning_rate=LinearSchedule(0.01, 0.005, 1),
    ),
    "adaptive": dict(policy="MlpPolicy", baseline_kwargs={"n_features": 4}, policy_kwargs=SMALL),
    "linear_policy": dict(
        policy="LinearPolicy", baseline="time", update="williams", estimator="discounted", n_episodes=3
    ),
    "masked": dict(policy="MaskableMlpPolicy", baseline="optimal", bootstrap_truncated=True, policy_kwargs=SMALL),
    "lstm": dict(
        policy="MlpLstmPolicy", baseline="value", update="natural", policy_kwargs={**SMALL, "lstm_hidden_size": 3}
    ),
    "masked_lstm": dict(policy="MaskableMlpLstmPolicy", policy_kwargs={**SMALL, "lstm_hidden_size": 3}),
    "pointer": dict(policy="PointerPolicy", baseline="value", policy_kwargs={"width": 4, "n_layers": 1}),
    "fine_tuned": dict(
        policy="MlpPolicy",
        policy_kwargs=SMALL,
        objective="best_of",
        objective_kwargs={"k": 2},
        reference_policy=REINFORCE(
            "MlpLstmPolicy", Noise(action_space=box(2)), policy_kwargs={**SMALL, "lstm_hidden_size": 3}
        ),
        kl_coef=0.1,
    ),
    "momentum": dict(policy="MlpPolicy", policy_kwargs=SMALL, update_kwargs={"momentum": 0.5}, action_std=0.3),
    # These pickle the package's own classes.
    **{f"{name}_class".lower(): dict(policy="LinearPolicy", baseline=cls) for name, cls in BASELINES.items()},
    **{f"{name}_instance".lower(): dict(policy="LinearPolicy", baseline=cls()) for name, cls in BASELINES.items()},
    "keeps_episodes": dict(policy="LinearPolicy", baseline=KeepsEpisodes),
}
pytestmark = pytest.mark.filterwarnings("ignore:This policy was trained with the masks")
OBSERVATIONS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)


def make_env(name):
    if name == "pointer":
        return Picks(5)
    return Masked(action_space=spaces.Discrete(5)) if name.startswith("masked") else Noise(action_space=box(2))


def observations_for(model):
    if not isinstance(model.observation_space, spaces.Dict):
        return OBSERVATIONS
    return {key: np.resize(OBSERVATIONS, (8, *part.shape)) for key, part in model.observation_space.items()}


def behaviour(model):
    """The actions, and the baseline's and the optimizer's effect on one more update from a fixed batch."""
    actions = model.predict(observations_for(model), deterministic=True)[0]
    discrete = model.actor.masked
    episodes = Episodes(
        observations_for(model),
        np.arange(8) % 5 if discrete else np.cos(np.arange(16.0)).reshape(8, 2),
        np.sin(np.arange(8.0)),
        np.array([5, 3]),
        model.gamma,
        model.estimator,
        groups=np.arange(2),
        statistics=[({"r": 1.0}, None)] * 2,
    )
    episodes.references = replace(episodes, rewards=np.cos(np.arange(8.0)))
    values = model.fitted_baseline.predict(episodes)
    train_on(model, episodes)
    layer = getattr(model.policy, "action_net", None) or model.policy.start_net
    found = {"actions": actions, "baseline": values, "next_bias": layer.bias.detach().cpu().numpy()}
    if model.reference_policy is not None:
        found["reference"] = model.reference_policy.predict(OBSERVATIONS, deterministic=True)[0]
        found["best"] = model.best_episode.actions
    return {"steps": model.num_timesteps, **{name: array.tolist() for name, array in found.items()}}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_saved_model_is_whole_and_trains(path):
    model = REINFORCE.load(path, make_env(path.stem))
    found, expected = behaviour(model), json.loads(path.with_suffix(".json").read_text())
    for name in expected:
        assert_allclose(found[name], expected[name], atol=1e-4, err_msg=name)
    before = model.policy.parameters_to_vector()
    assert (model.learn(20, reset_num_timesteps=False).policy.parameters_to_vector() != before).any()


@pytest.mark.parametrize(
    "path",
    [path if path.parent.name in ("v1", f"v{FORMAT_VERSION}") else slow(path) for path in FILES],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_loaded_model_can_be_saved_again(path):
    buffer = io.BytesIO()
    REINFORCE.load(path).save(buffer)
    assert_equal(*(behaviour(REINFORCE.load(source, make_env(path.stem))) for source in (path, buffer)))


@pytest.mark.parametrize("path", WITH_SB3S_POLICIES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_ppo_reads_the_file_with_no_migration(path):
    ppo = {"masked": MaskablePPO, "lstm": RecurrentPPO}.get(path.stem, PPO).load(path, device="cpu")
    expected = json.loads(path.with_suffix(".json").read_text())["actions"]
    assert_allclose(ppo.predict(OBSERVATIONS, deterministic=True)[0], expected, atol=1e-4)


def test_format_1_pickles_that_name_modules_which_have_moved():
    statistics = REINFORCE.load(FIXTURES / "v1/keeps_episodes.zip").fitted_baseline.last.statistics
    assert statistics and b"sb3_reinforce" not in pickle.dumps(statistics)
    assert Unpickler(b"csb3_reinforce.vec_env\nGymnasiumVecEnv\n.").load() is GymnasiumVecEnv
    # How cloudpickle notes a submodule that a pickled function seems to use.
    assert Unpickler(b"ccloudpickle.cloudpickle\nsubimport\n(Vsb3_reinforce.budget\ntR.").load() is None


def test_every_model_and_every_version_has_fixtures():
    assert {path.stem for path in FILES} >= set(MODELS)
    assert {path.parent.name for path in FILES} == {f"v{number + 1}" for number in range(FORMAT_VERSION)}


if __name__ == "__main__":
    folder = FIXTURES / f"v{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or MODELS:
        if (folder / f"{name}.zip").exists():  # fixtures are never rewritten
            continue
        model = REINFORCE(env=make_env(name), n_steps=10, seed=0, **MODELS[name]).learn(50)
        model.save(folder / name)
        (folder / f"{name}.json").write_text(json.dumps(behaviour(model)) + "\n")
