"""``save``, ``load`` and ``set_parameters``: which of a model's attributes go where in the file, and back."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info, set_random_seed

from sb3_reinforce import checkpoint, keywords
from sb3_reinforce import requirements as require
from sb3_reinforce.assembly import AssembledAlgorithm
from sb3_reinforce.checkpoint import Checkpoint, Location
from sb3_reinforce.options import OPTIONS, parameters_of

Self = TypeVar("Self", bound="SavableAlgorithm")

# Plain numbers that, with the optimizer and the baseline, let a run go on exactly where it was.
RUN_STATE = ("n_batches", "typical_length")
PARTS = ("actor", "fitted_baseline", "_critic", "_update_rule", "_collector", "_ranks", "_sources", "_new_optimizer")
OF_THIS_PROCESS = ("distributed", "_auto_device", "_use_masking", "_entropy", "lr_schedule")
OF_THE_LAST_STEP = ("_last_obs", "_last_original_obs", "_last_episode_starts")
# Unused here, and PPO should keep its own.
UNUSED = ("gae_lambda", "vf_coef", "sde_sample_freq", "rollout_buffer_class", "rollout_buffer_kwargs")


class SavableAlgorithm(AssembledAlgorithm):
    """The part of ``REINFORCE`` that reads and writes files."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *PARTS, *OF_THIS_PROCESS, *OF_THE_LAST_STEP, *UNUSED]

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model as an SB3 zip. If anything fails, a file that was at the path is left as it was.

        In distributed training only rank 0 writes.

        :param path: A path, to which ``.zip`` is added if it has no suffix, or an open binary file.
        :param exclude: Attributes to leave out.
        :param include: Attributes to save that are left out by default.
        """
        if self.rank > 0:
            return
        self._refresh_parts()
        modules, variables = self._get_torch_save_params()
        left_out = {*self._excluded_save_params(), *(exclude or ())} - set(include or ())
        left_out |= {name.split(".")[0] for name in modules + variables}
        data = {name: _plain(value) for name, value in vars(self).items() if name not in left_out}
        options = {name: data.pop(name) for name in OPTIONS if name in data}
        parameters = self.get_parameters()
        state = {
            **{name: data.pop(name) for name in RUN_STATE if name in data},
            "optimizer": parameters["policy.optimizer"],
            "baseline": self.fitted_baseline.state_dict(),
            "critic": self._critic and self._critic.state_dict(),
        }
        # Moments at the scale of our gradients would stall another algorithm, so SB3's place gets a new optimizer.
        parameters["policy.optimizer"] = self._new_optimizer
        values = {name: recursive_getattr(self, name) for name in variables}
        checkpoint.write(path, Checkpoint(data, parameters, values, options, state))

    @classmethod
    def load(
        cls: type[Self],
        path: Location,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model saved by REINFORCE, or the network of one saved by PPO, A2C or their relatives.

        The file contains pickles: load only files that you trust.

        :param path: A path or an open binary file.
        :param env: The env to go on training in, with any number of copies. Not needed for ``predict``.
        :param device: Where the policy runs.
        :param custom_objects: Values to use in place of saved ones, by name.
        :param print_system_info: Print the versions that saved the file and those that load it.
        :param force_reset: Has no effect, since training always starts with new episodes.
        :param kwargs: Options to change, as the constructor takes them.
        """
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
        saved = checkpoint.read(path, custom_objects, print_system_info)
        if saved.options is None and not any(name.startswith("value_net.") for name in saved.parameters["policy"]):
            raise ValueError(f"{path} holds no actor-critic policy. REINFORCE loads its own files, PPO's and A2C's.")
        replaced = {name: value for name, value in (custom_objects or {}).items() if name in OPTIONS}
        settings = {**saved.data, **(saved.options or replaced)}
        if env is not None:
            env = cls._wrap_env(env, settings.get("verbose", 0))
            check_for_correct_spaces(env, settings["observation_space"], settings["action_space"])
            settings["n_envs"] = env.num_envs

        model = cls(policy=settings["policy_class"], env=env, device=device, _init_setup_model=False)  # type: ignore[call-arg, arg-type]
        vars(model).update(settings)
        model._override(kwargs)
        model._weights_follow = True
        model._setup_model()
        del model._weights_follow
        model._restore(
            saved,
            same_baseline=all(vars(model)[name] == settings.get(name) for name in ("baseline", "baseline_kwargs")),
        )
        if model.seed is not None:
            # Envs that draw from the global generators must not replay the first run either.
            set_random_seed((model.seed + model.rank + model.num_timesteps) % 2**32)
        return model

    def _override(self, changes: dict[str, Any]) -> None:
        known = {*parameters_of(type(self)), *vars(self), *keywords.BORROWED}
        require.known_keywords("load()", changes, sorted(name for name in known if not name.startswith("_")))
        for name in ("policy_kwargs", "use_sde"):
            if (changes.get(name, vars(self)[name]) or None) != (vars(self)[name] or None):
                raise ValueError(
                    f"{name}={changes[name]} would not fit the saved network, whose {name} is {vars(self)[name]}."
                )
        for name in ("baseline", "update"):
            if changes.get(name, vars(self)[name]) != vars(self)[name]:
                vars(self)[f"{name}_kwargs"] = None
        if "n_steps" in changes:
            vars(self)["n_episodes"] = None
        if changes.get("update", "gradient") != "gradient":
            self.policy_kwargs = {key: value for key, value in self.policy_kwargs.items() if "optimizer" not in key}
        borrowed = {name: changes.pop(name) for name in keywords.BORROWED if name in changes}
        changes.pop("policy_kwargs", None)
        if "stats_window_size" in changes:
            self._stats_window_size, self.ep_info_buffer = changes.pop("stats_window_size"), None
        vars(self).update(changes)
        keywords.adopt(vars(self), borrowed)

    def _restore(self, saved: Checkpoint, same_baseline: bool) -> None:
        self._load_weights(saved, exact_match=True)
        for name, value in saved.variables.items():
            if value is not None:
                recursive_setattr(self, f"{name}.data", value.data.to(self.device))
        if saved.state is None:
            return
        vars(self).update({name: saved.state[name] for name in RUN_STATE if name in saved.state})
        if same_baseline:
            self.fitted_baseline.load_state_dict(saved.state["baseline"])
        if self._critic and saved.state["critic"]:
            self._critic.load_state_dict(saved.state["critic"])

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take the weights from a file, or from the result of ``get_parameters``.

        The optimizer's state comes along unless it belongs to another algorithm or another kind of optimizer.
        """
        if isinstance(load_path_or_dict, dict):
            optimizer = deepcopy(load_path_or_dict.get("policy.optimizer"))  # torch would share its tensors
            # Only their epsilon tells PPO's Adam from ours.
            ours = optimizer and optimizer["param_groups"][0].get("eps") == self.policy.optimizer.param_groups[0].get(
                "eps"
            )
            saved = Checkpoint({}, load_path_or_dict, {}, {}, {"optimizer": optimizer} if ours else None)
        else:
            saved = checkpoint.read(load_path_or_dict, None, False, weights_only=True)
        self._load_weights(saved, exact_match)

    def _load_weights(self, saved: Checkpoint, exact_match: bool) -> None:
        parameters = dict(saved.parameters)
        if "policy.optimizer" in parameters:
            own, theirs = self.policy.optimizer.state_dict(), saved.state and saved.state["optimizer"]
            # Optimizers of one kind have the same settings, give or take those that new torch versions add.
            settings = {"betas", "alpha", "momentum", "nesterov", "rho", "lr_decay"}
            same_kind = theirs and settings & set(theirs["param_groups"][0]) == settings & set(own["param_groups"][0])
            parameters["policy.optimizer"] = theirs if same_kind else {**own, "state": {}}
        super().set_parameters(parameters, exact_match)


def _plain(value: Any) -> Any:
    """NumPy's scalars as Python's, so that they are saved as JSON and not pickled."""
    return value.item() if isinstance(value, np.generic) else value
