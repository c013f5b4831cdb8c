"""The real Zoo, through our command."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import rl_zoo3
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_reinforce import REINFORCE
from sb3_reinforce.zoo import PRESETS, register
from sb3_reinforce.zoo.wrappers import FirstInputs
from tests.envs import IMAGE, OBSERVATION_SPACES, box

pytestmark = pytest.mark.filterwarnings("ignore:REINFORCE ignores", "ignore:.*non-interactive", "ignore:.*out of date")


def saved(env="CartPole-v1", run=1):
    return REINFORCE.load(f"logs/reinforce/{env}_{run}/{env}.zip")


def test_train_continue_enjoy_record_and_plot(zoo, capsys):
    train = "train --env Pendulum-v1 -n 3000 --eval-freq 1000 --eval-episodes 2 --seed 0 -params n_envs:2 n_steps:200"
    zoo(f"{train} baseline:value update:gradient learning_rate:lin_1e-3")
    first = saved("Pendulum-v1")
    assert (first.baseline, first.lr_schedule(0.5), first.n_envs) == ("value", 5e-4, 2)
    zoo(f"{train} -i logs/reinforce/Pendulum-v1_1/Pendulum-v1.zip")
    assert saved("Pendulum-v1", 2)._n_updates == 2 * first._n_updates
    zoo("enjoy --env Pendulum-v1 --no-render -n 200 --load-best")
    assert "Episode Length 200" in capsys.readouterr().out
    zoo("record_video --env Pendulum-v1 -n 3 --no-render")
    assert next(Path("logs").glob("**/*.mp4")).stat().st_size > 0
    zoo("all_plots -e Pendulum -o results --no-display")
    zoo("plot_from_file -i results.pkl -o curves.png --format png")
    assert Path("curves.png").stat().st_size > 0


def test_a_continued_run_keeps_its_normalisation(zoo):
    zoo("train -n 1 --eval-freq -1 -params normalize:True")
    zoo("train -n 1 --eval-freq -1 -i logs/reinforce/CartPole-v1_1/CartPole-v1.zip")
    folder = "logs/reinforce/CartPole-v1_2/CartPole-v1"
    assert rl_zoo3.get_saved_hyperparams(folder)[0]["normalize"] and Path(folder, "vecnormalize.pkl").exists()


def test_a_linear_policy_drops_the_presets_layers(zoo):
    zoo("train --env Pendulum-v1 -n 1 --eval-freq -1 -params policy:LinearPolicy n_envs:1")
    assert saved("Pendulum-v1").policy_kwargs == {"log_std_init": 0.75}


def test_a_study_and_training_from_its_trials(zoo):
    study = "--storage study.log --study-name study --seed 0 -n 600"
    zoo(f"train {study} -optimize --n-trials 2 --n-jobs 2 --n-evaluations 1 --no-optim-plots")
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    trials = optuna.load_study(study_name="study", storage=storage).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 2
    for trial in trials:
        zoo(f"train {study} --trial-id {trial.number}")
        model = saved(run=len(list(Path("logs/reinforce").glob("CartPole-v1_*"))))
        assert (model.gamma, model.update) == (1 - trial.params["one_minus_gamma"], trial.params["update"])


@pytest.mark.slow
def test_the_module_runs_with_subprocess_envs(tmp_path):
    command = "-m sb3_reinforce.zoo train -n 200 --vec-env subproc --eval-freq -1 -params n_envs:2"
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path, check=True, capture_output=True)
    assert REINFORCE.load(tmp_path / "logs/reinforce/CartPole-v1_1/CartPole-v1.zip").n_envs == 2


@pytest.mark.slow
def test_importing_the_package_leaves_the_zoo_alone():
    script = "import sys, sb3_reinforce, sb3_reinforce.zoo; sys.exit('rl_zoo3' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_algorithms_still_work(zoo, capsys):
    zoo("train --algo a2c -n 100")
    zoo("enjoy --algo a2c --no-render -n 500")
    assert "Mean reward" in capsys.readouterr().out


def test_a_missing_model_is_not_fetched(zoo, monkeypatch):
    monkeypatch.setattr("rl_zoo3.enjoy.download_from_hub", lambda **_: pytest.fail("asked the Hub"))
    with pytest.raises(AssertionError, match="folder was not found"):
        zoo("enjoy")


@pytest.mark.parametrize(
    ("env", "params"),
    [
        ("test/Masked-v0", "policy:MaskableMlpPolicy normalize:True"),
        ("test/MasksInInfo-v0", "policy:MaskableMlpLstmPolicy policy_kwargs:dict(lstm_hidden_size=4)"),
        ("test/Picks-v0", "policy:PointerPolicy"),
    ],
)
def test_evaluation_and_enjoy_are_masked(env, params, zoo, capsys, monkeypatch):
    """The env fails on a masked action."""
    options = f"--env {env} -n 200 --eval-episodes 2 -params {params}"
    zoo(f"train --eval-freq 50 {options}")
    zoo(f"enjoy --env {env} --no-render -n 100")
    monkeypatch.setattr("sb3_reinforce.zoo.search_space.BATCH_STEPS", (16, 32))
    zoo(f"train -optimize --n-trials 1 --n-evaluations 1 --no-optim-plots --seed 0 {options}")
    output = capsys.readouterr().out
    assert "Best evaluation" in output and "Mean reward" in output and "Best trial" in output


def test_a_config_as_people_type_it(zoo):
    lines = [
        "\ufeffCartPole-v1:",
        "  n_timesteps: 1e2",
        "  learning_rate: 1e-3",
        "  n_steps: 5e1",
        "  ent_coef: lin_1e-2",
        "  max_grad_norm: None",
        "  n_episodes: null",
        "  normalize_advantage: 'false'",
        "  baseline: leave_one_out",
        "  baseline_kwargs: dict(group_size=2)",
        "  update: natural",
        "  update_kwargs: {target_kl: 2e-2}",
    ]
    Path("mine.yml").write_bytes("\r\n".join(lines).encode())
    zoo("train -conf mine.yml")
    model = saved()
    assert (model.lr_schedule(1), model.n_steps, model.ent_coef(0.5), model.max_grad_norm) == (1e-3, 50, 5e-3, None)
    assert model.normalize_advantage is False
    assert (model.baseline_kwargs, model.update_kwargs) == ({"group_size": 2}, {"target_kl": 0.02})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must map CartPole-v1"),
        ("CartPole-v1:\nn_steps: 5", "indented below it"),
        ("default: {learning_rate: '0,001'}", "learning_rate must be a number"),
        ("default: {policy: }", "policy must be"),
        ("default: {n_timesteps: '10,000'}", "n_timesteps must be"),
        ("default: {baseline_kwargs: 'print(1)'}", "baseline_kwargs must be a mapping"),
    ],
)
def test_an_unclear_config_names_the_cause(zoo, text, message):
    Path("mine.yml").write_text(text)
    with pytest.raises(ValueError, match=message):
        zoo("train -conf mine.yml")


@pytest.mark.parametrize("env", [name for name in yaml.safe_load(PRESETS.read_text()) if name != "default"])
def test_every_preset_trains(zoo, env):
    env = "PongNoFrameskip-v4" if env == "atari" else env
    short = "max_episode_steps:40" if "Pong" in env else "max_episode_steps:20"
    zoo(f"train --env {env} -n 1 --eval-freq -1 --env-kwargs {short} -params n_steps:10")
    assert saved(env)._n_updates == 1


def test_the_ant_preset_sees_what_ant_shows_without_contact_forces():
    wrapped, plain = FirstInputs(gym.make("Ant-v5"), 27), gym.make("Ant-v5", include_cfrc_ext_in_observation=False)
    assert wrapped.observation_space == plain.observation_space
    assert np.array_equal(wrapped.reset(seed=0)[0], plain.reset(seed=0)[0])
    with pytest.raises(ValueError, match="flat Box"):
        FirstInputs(gym.make("FrozenLake-v1"), 2)


def zoo_entries():
    for algo in ("ppo", "a2c"):
        entries = yaml.safe_load((Path(rl_zoo3.__file__).parent / "hyperparams" / f"{algo}.yml").read_text())
        yield from (pytest.param(entry, id=f"{algo}-{name}") for name, entry in entries.items())


@pytest.mark.parametrize("entry", list(zoo_entries()))
def test_the_keywords_of_every_ppo_and_a2c_entry_make_an_update(entry):
    register()
    manager = ExperimentManager(None, "reinforce", "CartPole-v1", "logs", verbose=0)
    entry = {name: value for name, value in entry.items() if not name.endswith(("wrapper", "callback"))}
    keywords = manager._preprocess_hyperparams(entry)[0]
    space = {"MlpPolicy": box(3), "CnnPolicy": IMAGE, "MultiInputPolicy": OBSERVATION_SPACES["dict"]}[
        keywords["policy"]
    ]
    # The budget is kept as given, and met by a few long episodes of an env that costs nothing.
    model = REINFORCE(env=Still(space, min(keywords.get("n_steps", 512), 512)), **keywords)
    before = model.policy.action_net.bias.clone()
    assert not model.learn(1).policy.action_net.bias.equal(before)


class Still(gym.Env):
    action_space = box(1)

    def __init__(self, observation_space, length):
        self.observation_space, self.length, self.observation = observation_space, length, observation_space.sample()

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observation, {}

    def step(self, action):
        self.time += 1
        return self.observation, float(action[0]), self.time == self.length, False, {}
