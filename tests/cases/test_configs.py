"""Zoo configs and command lines as people type them: read as meant, or refused with the entry's name."""

import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_reinforce import REINFORCE
from sb3_reinforce.zoo import cli
from tests.envs import Bandit

rl_zoo3 = pytest.importorskip("rl_zoo3")

ENV = "ConfigProbe-v0"
made_with = []


def make_probe(**kwargs):
    made_with.append(kwargs)
    return Bandit(float, observation=3.0)


gym.register(ENV, make_probe, disable_env_checker=True)


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command):
        made_with.clear()
        monkeypatch.setattr(sys, "argv", ["sb3-reinforce", *shlex.split(command), "--env", ENV])
        cli.main()

    return run


@pytest.fixture
def train(zoo):
    def run(settings="", arguments="", file="conf.yml", text=None):
        Path(file).write_text(text or f"{ENV}: {{n_steps: 4, {settings}}}")
        zoo(f"train -n 4 --seed 0 --eval-freq -1 -conf {file} {arguments}")
        return REINFORCE.load(folder().with_suffix(".zip"))

    return run


@pytest.fixture
def round_trip(zoo, train):
    """Train, enjoy, continue and enjoy again. Returns the continued model."""

    def run(settings="", arguments="", **config):
        first = train(settings, arguments, **config)
        zoo("enjoy --no-render -n 1")
        continued = train(settings, f"{arguments} -i {folder()}.zip", **config)
        zoo("enjoy --no-render -n 1")
        assert continued._n_updates == 2 * first._n_updates > 0
        return continued

    return run


def folder():
    return max(Path("logs").glob("*/*")) / ENV


def saved_config():
    return rl_zoo3.get_saved_hyperparams(str(folder()))[0]


def test_classes_are_named_in_a_mapping(round_trip):
    extractor = "stable_baselines3.common.torch_layers.FlattenExtractor"
    classes = f"activation_fn: nn.ReLU, optimizer_class: th.optim.Adamax, features_extractor_class: {extractor}"
    policy = round_trip(f"policy_kwargs: {{{classes}, optimizer_kwargs: {{betas: [5e-1, 0.9]}}}}").policy
    assert type(policy.mlp_extractor.policy_net[1]) is th.nn.ReLU
    assert (type(policy.optimizer), type(policy.features_extractor)) == (th.optim.Adamax, FlattenExtractor)
    assert list(policy.optimizer.defaults["betas"]) == [0.5, 0.9]
    assert saved_config()["policy_kwargs"]["activation_fn"] == "nn.ReLU"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("policy_kwargs: {net_arch: 64}", r"net_arch must be a list .* \[64, 64\], not 64"),
        ("policy_kwargs: {net_arch: '64, 64'}", "net_arch must be a list"),
        ("policy_kwargs: {net_arch: {pi: 64, vf: 64}}", "net_arch must be a list"),
        ("policy_kwargs: dict(net_arch=64)", "net_arch must be a list"),
        ("policy_kwargs: {activation_fn: relu}", "activation_fn must name a class, as nn.ReLU"),
        ("policy_kwargs: {activation_fn: nn.ReLU()}", "activation_fn must name a class"),
        ("policy_kwargs: {optimizer_class: th.optim}", "optimizer_class must be the name of a class"),
        ("update: natural, target_kl: lin0.02", "target_kl must be a number, or a linear schedule"),
    ],
)
def test_an_unclear_value_is_named(train, settings, message):
    with pytest.raises(ValueError, match=message):
        train(settings)


def test_a_target_kl_schedule_at_the_top_level(round_trip):
    assert round_trip("update: natural, target_kl: lin_0.02").update_kwargs["target_kl"](0.5) == 0.01
    assert saved_config()["target_kl"] == "lin_0.02"


def test_a_target_kl_at_the_top_level_yields_to_the_command_line(train):
    model = train("update: natural, target_kl: 0.02", "-params update_kwargs:dict(target_kl=0.05)")
    assert model.update_kwargs == {"target_kl": 0.05}


def test_a_target_kl_at_the_top_level_yields_to_a_study(zoo):
    optuna = pytest.importorskip("optuna")
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    study = optuna.create_study(study_name="study", storage=storage, direction="maximize")
    study.enqueue_trial({"update": "natural", "target_kl": 0.05, "n_steps": 128, "baseline": "linear"})
    Path("conf.yml").write_text("default: {update: natural, target_kl: 0.02}")
    search = "-optimize --n-trials 1 --n-evaluations 1 --no-optim-plots --optimization-log-path trials"
    zoo(f"train -n 4 --seed 0 -conf conf.yml --storage study.log --study-name study {search}")
    assert REINFORCE.load("trials/trial_0/best_model.zip").update_kwargs["target_kl"] == 0.05


def test_a_suffix_in_capitals(train):
    assert train("gamma: 0.5", file="conf.YML").gamma == 0.5


@pytest.mark.parametrize(
    "text",
    [
        "gamma: 0.5",
        f"{ENV}:\ngamma: 0.5",
        f"{ENV}:\n  n_steps: 4\ngamma: 0.5",
        "default:\n  n_steps: 4\n  gamma: 0.9\ngamma: 0.5",
    ],
)
def test_unindented_settings_are_named(train, text):
    with pytest.raises(ValueError, match=r"indented below it\. These are not: gamma"):
        train(text=text)


def test_anchors_may_stand_at_the_top_level(train):
    text = "gamma: &gamma 0.5\nshared: &shared {n_steps: 4}\ndefault: {<<: *shared, gamma: *gamma}"
    model = train(text=text)
    assert (model.gamma, model.n_steps) == (0.5, 4)


def test_a_python_config_with_a_lambda(round_trip):
    text = "START = 0.5\nhyperparams = {'default': dict(n_steps=4, ent_coef=lambda left: START * left)}"
    assert round_trip(file="conf.py", text=text).ent_coef(0.5) == 0.25


def test_a_wrapper_on_the_command_line(round_trip):
    wrapper = "gymnasium.wrappers.FlattenObservation"
    settings = "env_wrapper: gymnasium.wrappers.TimeAwareObservation"
    assert round_trip(settings, f"-params env_wrapper:{wrapper}").observation_space.shape == (1,)
    assert saved_config()["env_wrapper"] == wrapper


def test_the_command_line_takes_yaml(train):
    stack = "[gymnasium.wrappers.FrameStackObservation: {stack_size: 3}, gymnasium.wrappers.FlattenObservation]"
    model = train("", f"-params 'env_wrapper:{stack}' 'policy_kwargs:{{net_arch: [5], activation_fn: nn.ELU}}'")
    assert model.observation_space.shape == (3,)
    assert model.policy_kwargs == {"net_arch": [5], "activation_fn": th.nn.ELU}


def test_the_command_line_still_takes_the_zoos_python(train):
    values = "env_wrapper:gym.wrappers.FlattenObservation policy_kwargs:dict(activation_fn=nn.ELU) gamma:1/2"
    model = train("", f"-params {values} 'ent_coef:lambda left: left / 4'")
    assert (model.policy.activation_fn, model.gamma, model.ent_coef(1)) == (th.nn.ELU, 0.5, 0.25)


def test_a_space_after_the_colon_is_named(train):
    with pytest.raises(ValueError, match="no space after the colon, not 'gamma:'"):
        train("", "-params gamma: 0.5")


def test_none_switches_a_zoo_setting_off(round_trip):
    model = round_trip("frame_stack: 2, vec_env_wrapper: null, env_kwargs: null", "-params frame_stack:None")
    assert model.observation_space.shape == (1,)


def test_a_continued_run_saves_the_statistics_that_it_trained_on(zoo, train):
    train("normalize: true")
    with pytest.warns(UserWarning, match="normalize stays on"):
        train("normalize: false", f"-i {folder()}.zip")
    env = rl_zoo3.create_test_env(ENV, stats_path=str(folder()), should_render=False, hyperparams=saved_config())
    assert env.obs_rms.count > 8 and env.obs_rms.mean == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "arguments", "in_training", "in_evaluation"),
    [
        ("env_kwargs: {a: 1e-3}", "", {"a": "1e-3"}, {}),
        ("env_kwargs: {a: 1}", "-params env_kwargs:dict(b=2)", {"b": 2}, {}),
        ("env_kwargs: {a: 1}", "--env-kwargs c:3", {"c": 3}, {"c": 3}),
        ("env_kwargs: {a: 1}", "-params env_kwargs:dict(b=2) --env-kwargs c:3", {"c": 3}, {"c": 3}),
        ("", "-params env_kwargs:dict(b=2) --env-kwargs c:3 --eval-env-kwargs d:4", {"c": 3}, {"d": 4}),
    ],
)
@pytest.mark.parametrize("algo", ["reinforce", "a2c"])
def test_env_kwargs_combine_as_for_the_zoos_own_algorithms(zoo, algo, settings, arguments, in_training, in_evaluation):
    Path("conf.yml").write_text(f"default: {{policy: MlpPolicy, n_timesteps: 4, n_steps: 4, {settings}}}")
    zoo(f"train --algo {algo} -conf conf.yml {arguments}")
    assert made_with == [in_evaluation, in_training]
    zoo(f"enjoy --algo {algo} --no-render -n 1")
    assert made_with == [in_training]
