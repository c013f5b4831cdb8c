"""Saving never loses a model, and loading gives back all of it or says why not."""

import io
import json
import signal
import subprocess
import sys
import threading
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_array_equal
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_reinforce import REINFORCE, Episodes, LinearPolicy
from sb3_reinforce.baselines import BASELINES
from sb3_reinforce.compat import migrations
from tests.envs import Noise, box
from tests.helpers import Hooks, weights
from tests.test_fixtures import FIXTURES, make_env
from tests.user_baselines import KeepsEpisodes, Median


def trained(**options):
    return REINFORCE(options.pop("policy", "MlpPolicy"), Noise(), n_steps=10, seed=0, **options).learn(30)


@pytest.fixture
def good(tmp_path):
    """A saved model; afterwards, the file must still be that model, with nothing beside it."""
    model, path = trained(), tmp_path / "model.zip"
    model.save(path)
    before = weights(model)
    yield model.learn(10), path
    assert_array_equal(weights(REINFORCE.load(path)), before)


def test_an_unpicklable_attribute(good):
    model, path = good
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        model.save(path)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failing_write(good, failure, monkeypatch):
    def fail(_):
        raise failure

    model, path = good
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(type(failure)):
        model.save(path)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_sigkill_halfway_through_the_write(good):
    _, path = good
    # The limit on file size stops the write halfway, and the kernel's signal for that becomes a SIGKILL.
    script = """
import os, resource, signal, sys
from sb3_reinforce import REINFORCE, Baseline
model = REINFORCE("MlpPolicy", "CartPole-v1")
signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
model.save(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-B", "-c", script, path]).returncode == -signal.SIGKILL
    assert [file.stat().st_size for file in path.parent.glob(".*.tmp")] == [20_000]


def test_paths_and_open_files(tmp_path):
    model, buffer = trained(), io.BytesIO()
    (tmp_path / "new" / "model").mkdir(parents=True)
    model.save(buffer)
    model.save(str(tmp_path / "new" / "model"))
    model.save(tmp_path / "deeper" / "model.v2")
    for location in (
        buffer,
        tmp_path / "new" / "model",
        tmp_path / "new" / "model.zip",
        tmp_path / "deeper" / "model.v2",
    ):
        assert_array_equal(weights(REINFORCE.load(location)), weights(model))


def rewrite(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member] = change(members[member])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_damaged_and_newer_files(tmp_path):
    path = tmp_path / "model.zip"
    trained().save(path)
    content = path.read_bytes()
    middle = len(content) // 2
    for damaged in (content[:middle], content[:middle] + b"flip" + content[middle + 4 :], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            REINFORCE.load(path)
    path.write_bytes(content)
    rewrite(path, "reinforce.json", lambda text: json.dumps({**json.loads(text), "format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        REINFORCE.load(path)


def test_damage_anywhere_in_the_zips_directory_is_named_or_harmless():
    model, buffer = trained(policy="LinearPolicy", baseline=None), io.BytesIO()
    model.save(buffer)
    content, n_refused = buffer.getvalue(), 0
    for place in range(zipfile.ZipFile(buffer).start_dir, len(content)):
        damaged = content[:place] + bytes([content[place] ^ 0xFF]) + content[place + 1 :]
        try:
            loaded = REINFORCE.load(io.BytesIO(damaged))
        except ValueError as error:
            assert "damaged" in str(error)
            n_refused += 1
        else:
            assert_array_equal(weights(loaded), weights(model))
            assert loaded.baseline is None
    assert n_refused > 100


def test_annotations_that_only_a_type_checker_can_resolve():
    class Annotated(REINFORCE):
        def __init__(self, policy, env: Unimported, **options):  # noqa: F821
            super().__init__(policy, env, **options)

    class Shifted(Median):
        def __init__(self, start: Unimported = 0.0):  # noqa: F821
            self.value = start

    assert REINFORCE("MlpPolicy", Noise(), baseline=Shifted, baseline_kwargs={"start": 2}).fitted_baseline.value == 2
    assert type(Annotated.load(FIXTURES / "v1/default.zip")) is Annotated


def test_a_class_that_no_longer_imports(tmp_path, monkeypatch):
    module = types.ModuleType("my_layers")
    module.Rectifier = type("Rectifier", (th.nn.ReLU,), {"__module__": "my_layers"})
    monkeypatch.setitem(sys.modules, "my_layers", module)
    trained(policy_kwargs={"activation_fn": module.Rectifier}).save(tmp_path / "model")
    del module.Rectifier
    with pytest.raises(ValueError, match=r"policy_kwargs cannot be restored.*Rectifier"):
        REINFORCE.load(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model", custom_objects={"policy_kwargs": {"activation_fn": th.nn.ReLU}})
    assert loaded.policy.activation_fn is th.nn.ReLU


@pytest.mark.parametrize("form", ["class", "instance"])
@pytest.mark.parametrize("baseline", [*BASELINES.values(), KeepsEpisodes])
def test_a_pickled_class_is_found_after_its_module_has_moved(baseline, form, monkeypatch):
    model = trained(policy="LinearPolicy", baseline=baseline if form == "class" else baseline())
    buffer, moved = io.BytesIO(), {}
    with monkeypatch.context() as patch:  # save as a release would whose modules had other names
        for cls in {LinearPolicy, Episodes, baseline} - {KeepsEpisodes}:
            former = f"sb3_reinforce.former_{cls.__name__}"
            moved[former] = cls.__module__
            patch.setitem(sys.modules, former, sys.modules[cls.__module__])
            patch.delattr(cls, "__firstlineno__")  # Python drops it with the module, and this way it comes back
            patch.setattr(cls, "__module__", former)
        model.save(buffer)
    with pytest.raises(ValueError, match="former_"):
        REINFORCE.load(buffer)
    monkeypatch.setattr(migrations, "MOVED_MODULES", moved)
    assert_array_equal(weights(REINFORCE.load(buffer, Noise()).learn(30)), weights(model.learn(30)))


def test_sb3s_part_of_the_file_holds_nothing_of_ours_and_all_of_the_users():
    model, buffer = REINFORCE("MlpPolicy", Noise(), n_steps=10, seed=0).learn(30, Hooks()), io.BytesIO()
    own = {name: {"mine": 1} for name in ("t", "w", "options")}
    vars(model).update(own)
    model.save(buffer)
    with zipfile.ZipFile(buffer) as archive, zipfile.ZipFile(FIXTURES / "v1/default.zip") as released:
        assert json.loads(archive.read("data")).keys() == json.loads(released.read("data")).keys() | own.keys()
    assert {name: getattr(REINFORCE.load(buffer), name) for name in own} == own


class RandomProjection(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.matrix = th.randn(3, 4)  # which is not in the state_dict

    def forward(self, observations):
        return observations @ self.matrix


def test_random_constants_of_a_seeded_network_come_back():
    model, buffer = trained(policy_kwargs={"features_extractor_class": RandomProjection}, device="cpu"), io.BytesIO()
    model.save(buffer)
    assert REINFORCE.load(buffer).policy.features_extractor.matrix.equal(model.policy.features_extractor.matrix)


def test_loading_with_other_optimizer_settings():
    buffer = io.BytesIO()
    trained().save(buffer)
    loaded = REINFORCE.load(buffer, policy_kwargs={"optimizer_kwargs": {"weight_decay": 0.1, "eps": 1e-3}})
    assert [loaded.policy.optimizer.param_groups[0][name] for name in ("weight_decay", "eps")] == [0.1, 1e-3]


def test_a_plain_optimizer_state_of_ours_is_taken():
    source, target = trained(), REINFORCE("MlpPolicy", Noise())
    state = source.policy.optimizer.state_dict()
    target.set_parameters({"policy": source.policy.state_dict(), "policy.optimizer": state})
    th.testing.assert_close(target.policy.optimizer.state_dict()["state"], state["state"], check_device=False)


@pytest.mark.parametrize("name", ["mean_class", "masked", "lstm"])
def test_a_replaced_baseline_does_not_get_the_saved_ones_state(name):
    model = REINFORCE.load(FIXTURES / f"v1/{name}.zip", make_env(name), custom_objects={"baseline": "linear"})
    assert not model.fitted_baseline.varied
    assert model.learn(30).fitted_baseline.fitted


def test_loading_with_other_options_and_envs(tmp_path):
    model = trained(
        baseline="leave_one_out", baseline_kwargs={"group_size": 2}, gamma=0.5, ent_coef=lambda progress: progress
    )
    model.note = "mine"
    model.save(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model", make_vec_env(Noise, 3), baseline="value", n_steps=4).learn(1)
    assert (loaded.n_envs, loaded.gamma, loaded.n_steps, loaded.ent_coef(0.3), loaded.note) == (3, 0.5, 4, 0.3, "mine")
    assert loaded._n_updates == model._n_updates + 1
    with pytest.raises(ValueError, match="would not fit the saved network"):
        REINFORCE.load(tmp_path / "model", policy_kwargs={"activation_fn": th.nn.ReLU})
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        REINFORCE.load(tmp_path / "model", Noise(box(9)))


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_weights_come_from_ppo_and_a2c(algorithm, tmp_path):
    other = algorithm("MlpPolicy", Noise(), n_steps=64, policy_kwargs={"activation_fn": th.nn.ReLU}, seed=1).learn(64)
    other.save(tmp_path / "other")
    fresh = REINFORCE("MlpPolicy", Noise(), policy_kwargs={"activation_fn": th.nn.ReLU})
    fresh.set_parameters(tmp_path / "other")
    loaded = REINFORCE.load(tmp_path / "other", Noise())
    for name in ("learning_rate", "n_steps", "normalize_advantage", "max_grad_norm", "gae_lambda", "baseline"):
        assert getattr(loaded, name) == getattr(fresh, name)
    for model in (loaded, fresh):
        assert model.policy.activation_fn is th.nn.ReLU
        assert_array_equal(weights(model), weights(other))
        assert 1e-4 < np.abs(weights(model.learn(1)) - weights(other)).max() < 0.3


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_weights_go_to_ppo_and_a2c(algorithm, tmp_path):
    model = trained(baseline="value", n_episodes=2, ent_coef=lambda _: 0.1)
    model.save(tmp_path / "ours")
    fresh = algorithm("MlpPolicy", Noise(), n_steps=64, policy_kwargs={"optimizer_class": th.optim.Adam})
    fresh.set_parameters(tmp_path / "ours.zip")
    for other in (fresh, algorithm.load(tmp_path / "ours", Noise(), n_steps=64)):
        assert_array_equal(weights(other), weights(model))
        assert 1e-4 < np.abs(weights(other.learn(64)) - weights(model)).max() < 0.1


def test_an_off_policy_file_is_refused(tmp_path):
    DQN("MlpPolicy", Noise(), buffer_size=1).save(tmp_path / "dqn")
    with pytest.raises(ValueError, match="actor-critic"):
        REINFORCE.load(tmp_path / "dqn")


def test_models_in_threads_share_nothing():
    baseline, policy_kwargs = Median(), {"net_arch": [16]}

    def train(seed):
        options = {"baseline": baseline} if seed % 2 else {"baseline": "value", "update": "natural"}
        return weights(
            REINFORCE("MlpPolicy", Noise(), n_steps=30, policy_kwargs=policy_kwargs, seed=seed, **options).learn(200)
        )

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(train, range(4)))
    assert_array_equal(together, list(map(train, range(4))))
    assert baseline.value == 0
