"""From textbook REINFORCE to the preset, one option at a time."""

from benchmarks.common import preset, publish, score
from benchmarks.control import SEEDS, train_seeds

ENVS = ["HalfCheetah-v5", "InvertedPendulum-v5"]
TEXTBOOK = {"policy": "MlpPolicy", "estimator": "discounted", "baseline": None, "n_episodes": 1, "learning_rate": 0.001}
# Each stage takes these keys from the preset, or drops them if it has none.
STAGES = {
    "textbook: discounted estimator, one episode, no baseline, Adam": [],
    "rewards to go": ["estimator"],
    "the preset's baseline": ["baseline", "baseline_kwargs"],
    "the preset's batch": ["n_episodes", "n_envs", "n_steps", "learning_rate"],
    "the preset's discount": ["gamma"],
    "normalised observations": ["normalize"],
    "the preset's initial sigma (the plain-gradient score)": ["policy_kwargs"],
    "natural steps (the preset)": ["update", "update_kwargs"],
}


def scores(env_id):
    final = preset("reinforce", env_id)
    entry, known = {**TEXTBOOK, "n_timesteps": final["n_timesteps"]}, {}
    for keys in STAGES.values():
        entry = {key: value for key, value in entry.items() if key not in keys} | {
            key: final[key] for key in keys if key in final
        }
        entry = final if entry == final else entry  # in the same order, so that --resume finds the control suite's runs
        if repr(entry) not in known:
            known[repr(entry)] = ", ".join(f"{score(run):,.0f}" for run in train_seeds(env_id, entry, SEEDS[:2]))
        yield known[repr(entry)]
    assert entry == final, "a key of the preset belongs to no stage"


def main():
    publish("ablation", ["adding", *ENVS], zip(STAGES, *map(scores, ENVS), strict=True))
