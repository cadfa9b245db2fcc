"""Reads the weights in rsl_rl's checkpoints, and writes a policy as such a checkpoint."""

import importlib.metadata
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.interop.rsl_rl_algorithm import OPTIMIZERS, write_optimizer
from isaac_collect.interop.saved_env import check_saved_env
from isaac_collect.policy.actor_critic import ROLES, ActorCritic, networks_of
from isaac_collect.policy.bounded import Beta, StretchedGaussian
from isaac_collect.policy.distributions import Gaussian
from isaac_collect.utils.devices import is_system_error, reading
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key

# (pattern in rsl_rl's name for a weight, replacement), applied in this order
_RENAMES = [
    (r"_orig_mod\.", ""),
    (r"^student(?=[._])", "actor"),
    (r"^(actor|critic)\.(\d+)\.", r"\1.mlp.\2."),
    (r"^memory_[as]\.", "actor.rnn."),
    (r"^memory_c\.", "critic.rnn."),
    (r"^(actor|critic)_(obs_normalizer|cnns)\.", r"\1.\2."),
    (r"^(?:actor\.)?(log_std|std)$", r"actor.distribution.\1_param"),
    (r"\.rnn\.rnn\.", ".rnn."),
    (r"\.obs_normalizer\._?", ".normalizer."),
]
# The names, after renaming, for which our built-in networks have a place
_KNOWN_WEIGHT = (
    r"(actor|critic)\.(mlp\.\d+\.\w+|rnn\.\w+|cnns\..+|normalizer\.(mean|var|count)|distribution\.(log_)?std_param)"
)
_STD = "actor.distribution.std_param"
_LOG_STD = "actor.distribution.log_std_param"
_SEPARATE_NORMALIZERS = {  # before rsl_rl 3
    "obs_norm_state_dict": "actor",
    "critic_obs_norm_state_dict": "critic",
    "privileged_obs_norm_state_dict": "critic",
}
_SETTLED_COUNT = 10**8  # for a normaliser that saved no count: one batch must not replace its statistics
# What unpickling a numpy scalar needs: the function that rebuilds it, under numpy 1's and 2's name, and the dtypes
_NUMPY_SCALAR = np.float32(0).__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [(_NUMPY_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
_NUMPY_NUMBERS += [np.dtype, *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64"))]
_VERSION_3_PREFIXES = {  # the first part of a weight's name from rsl_rl 4 on -> its prefix in rsl_rl 3
    "distribution": "",
    "rnn": "memory_{role[0]}.",
    "mlp": "{role}.",
    "obs_normalizer": "{role}_obs_normalizer.",
    "cnns": "{role}_cnns.",
}


def _load(path: str) -> dict[str, Any]:
    """Loads a checkpoint without running code. Beside tensors and plain values, it allows numpy's numbers."""
    try:
        with reading(path), torch.serialization.safe_globals(_NUMPY_NUMBERS):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if is_system_error(error):
            raise
        raise UsageError(
            f"{path} is damaged, is an export, or holds more than tensors and plain values. "
            "Use rsl_rl's model_<iteration>.pt."
        ) from error
    return saved if isinstance(saved, dict) else {}


def _saved_tensors(saved: dict[str, Any], path: str) -> dict[str, Tensor]:
    """Returns the weights of all models in a checkpoint of any version of rsl_rl, as one state dict."""
    if "log_alpha" in saved:
        raise UsageError(f"{path} is a checkpoint of rsl_rl's SAC. init_from takes those of PPO and distillation.")
    if {"model", "epoch"} <= saved.keys() or {"policy", "optimizer"} <= saved.keys():
        raise UsageError(
            f"{path} is a checkpoint of {'rl_games' if 'epoch' in saved else 'skrl'}, whose weights we do not read. "
            "Name one of ours or rsl_rl's, or train anew from its config with agent=<file.yaml>."
        )
    if "model_state_dict" in saved:
        separate = {
            f"{role}.obs_normalizer.{name}": x
            for key, role in _SEPARATE_NORMALIZERS.items()
            for name, x in saved.get(key, {}).items()
        }
        return {**saved["model_state_dict"], **separate}
    for models in (ROLES, ("student", "teacher"), ("student",)):
        if all(f"{model}_state_dict" in saved for model in models):
            return {f"{model}.{name}": x for model in models for name, x in saved[f"{model}_state_dict"].items()}
    raise UsageError(f"{path} is not a checkpoint of ours, nor of rsl_rl's PPO. Name one of those.")


def _rename_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns rsl_rl's weights under the names, and in the shapes, of our policy's state dict."""
    for pattern, replacement in _RENAMES:
        state = {re.sub(pattern, replacement, name): x for name, x in state.items()}
    for role in ROLES:
        groups = dict.fromkeys(name.split(".")[2] for name in state if name.startswith(f"{role}.cnns."))
        for index, group in enumerate(groups):
            state = {name.replace(f"{role}.cnns.{group}.", f"{role}.cnns.{index}."): x for name, x in state.items()}
        if f"{role}.normalizer.mean" in state:
            state.setdefault(f"{role}.normalizer.count", torch.tensor(_SETTLED_COUNT))
    return {
        name: x.squeeze(0) if ".normalizer." in name else x
        for name, x in state.items()
        if not name.endswith("normalizer.std")
    }


# Settings that rsl_rl lacks, at the values that match its networks. A task's rl_games config may have set others.
_NOT_IN_RSL_RL: dict[str, Any] = {"normalizer": "rsl_rl", "clip_obs": None} | dict.fromkeys(
    ("rnn_layer_norm", "rnn_after_mlp", "share_trunk", "auxiliary_value"), False
)


def _teacher_as_actor(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the teacher's weights in a distillation checkpoint, under the names of an actor."""
    kept = {name: x for name, x in tensors.items() if not name.startswith(("student", "memory_s", "actor."))}
    # Before rsl_rl 3 the normalisers lie apart, and the privileged one is the teacher's.
    renamed = {re.sub("^(teacher|critic)", "actor", name): x for name, x in kept.items()}
    return {re.sub("^memory_t", "memory_a", name): x for name, x in renamed.items()}


class RslRlCheckpoint:
    """A checkpoint of rsl_rl's PPO or distillation, with its weights under our names.

    A distillation checkpoint gives only an actor: its student for `init_from`, and its teacher for `teacher`.
    """

    def __init__(self, path: str, chosen: Mapping[str, Any], key: str = "init_from") -> None:
        """Reads the file that the setting `key`, "init_from" or "teacher", names.

        chosen: the policy's settings. Where they name a model class of rsl_rl's, its weights keep their names.
        """
        saved = _load(path)
        tensors = _saved_tensors(saved, path)
        self.path = path
        self.is_student = any(name.startswith("student") for name in tensors)
        self._is_teacher = key == "teacher"
        if self._is_teacher and self.is_student:
            tensors = _teacher_as_actor(tensors)
            self.is_student = False
        self.roles = ("actor",) if self.is_student or self._is_teacher else ROLES
        self._policy_settings = chosen
        self.has_critic = not self.is_student
        self.normalizes_value = False
        # The roles that run a model class of rsl_rl's as it is, in place of our own network
        self._opaque_roles = tuple(role for role in self.roles if (chosen.get(role) or {}).get("model"))
        self.weights = self._weights_from(tensors)
        self._trainable_names: set[str] = set()
        self._refuse_other_networks()
        optimizer = {} if self.is_student else saved.get("optimizer_state_dict") or {}
        rates = [group["lr"] for group in optimizer.get("param_groups", ())]
        self.learning_rate = float(rates[0]) if rates else None
        self._optimizer_state = optimizer.get("state", {})
        infos = saved.get("infos")  # mjlab's runner keeps the env's step counter there.
        self._step_counter = None
        if isinstance(infos, dict):
            self._step_counter = infos.get("env_state", {}).get("common_step_counter")

    def _weights_from(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the saved weights of `roles`, under the names of our policy's state dict."""
        if "critic" not in self.roles:
            unused = ("teacher", "memory_t", "critic", "memory_c")
            tensors = {name: x for name, x in tensors.items() if not name.startswith(unused)}
        weights: dict[str, Tensor] = {}
        for role in self.roles:
            if role in self._opaque_roles:
                prefix = "student." if self.is_student else f"{role}."
                model = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
                weights |= _prefixed(f"{role}.model", model)
            else:
                others = tuple(other for other in self.roles if other != role)
                weights |= {name: x for name, x in _rename_weights(tensors).items() if not name.startswith(others)}
        return weights

    def _refuse_other_networks(self) -> None:
        foreign = [
            name
            for name, x in self.weights.items()
            if not name.startswith(self._opaque_roles)
            and (
                not re.fullmatch(_KNOWN_WEIGHT, name) or (re.fullmatch(r"\w+\.mlp\.\d+\.weight", name) and x.dim() != 2)
            )
        ]
        if foreign:
            what = "a squashed Gaussian" if any("range_scale" in name for name in foreign) else "a network of its own"
            raise UsageError(
                f"{self.path} has {what} ({', '.join(foreign[:4])}), which isaac_collect lacks. "
                "Name its class through the agent config, with agent=<the run's agent.yaml>."
            )

    def policy_settings(self) -> dict[str, Any]:
        """Returns the policy's settings that the weights reveal. They do not reveal activations or a CNN's strides."""
        settings: dict[str, Any] = _NOT_IN_RSL_RL | {
            role: self._network_settings(role) for role in self.roles if role not in self._opaque_roles
        }
        if self._policy_settings.get("distribution") == "stretched":
            settings |= {"distribution": None, "action_range": None}
        if "actor" in self._opaque_roles:
            return settings
        if _STD in self.weights or _LOG_STD in self.weights:
            return settings | {"state_dependent_std": False, "std_type": "scalar" if _STD in self.weights else "log"}
        if self._policy_settings.get("distribution") == "beta":
            return settings
        if "std_type" not in self._policy_settings:
            raise UsageError(
                f"{self.path} has no deviation of its own, so its actor outputs one. The file does not say whether as "
                "a log, so set policy.std_type to scalar or log, as it was trained. For a Beta distribution, set "
                "policy.distribution=beta."
            )
        return settings | {"state_dependent_std": True}

    def _layers(self, role: str, part: str) -> list[Tensor]:
        """Returns one tensor, such as "weight", of each layer of the role's MLP."""
        return [x for name, x in self.weights.items() if re.fullmatch(rf"{role}\.mlp\.\d+\.{part}", name)]

    def _network_settings(self, role: str) -> dict[str, Any]:
        settings = {
            "hidden_dims": [len(x) for x in self._layers(role, "weight")[:-1]],
            "normalize_obs": f"{role}.normalizer.mean" in self.weights,
            "rnn": None,
        }
        layers = [x for name, x in self.weights.items() if name.startswith(f"{role}.rnn.weight_hh")]
        if layers:
            gates, hidden = layers[0].shape
            rnn_type = "lstm" if gates == 4 * hidden else "gru"
            return settings | {"rnn": rnn_type, "rnn_hidden_dim": hidden, "rnn_num_layers": len(layers)}
        return settings

    def load_into(self, policy: ActorCritic) -> None:
        """Loads the weights into the policy, and raises if any name or shape differs."""
        current = policy.state_dict()
        self._trainable_names = {name for name, p in policy.named_parameters(remove_duplicate=False) if p.requires_grad}
        kept = {name: x for name, x in current.items() if not name.startswith(self.roles)}  # what the file lacks
        state = self._weights_with_std_for(policy.actor.distribution) | kept
        for name in sorted(current.keys() | state.keys()):
            here, there = (list(side[name].shape) if name in side else "absent" for side in (current, state))
            if here != there:
                what = self.path
                if self.is_student:
                    what = f"The student of the distillation checkpoint {self.path}"
                raise UsageError(
                    f"{what} does not fit this policy: {name} is {there} there, and {here} here. "
                    "Use the task, observation groups and policy settings that it was trained with."
                )
        # The kept ones first, since a CNN may be shared.
        policy.load_state_dict(kept | {name: x for name, x in state.items() if name not in kept})
        if self.is_student:
            warnings.warn(
                f"{self.path} is from distillation. Its student becomes the actor, and the critic is untrained.",
                stacklevel=2,
            )

    def check_env(self, env: Env, groups: Collection[str], typed: Collection[Key]) -> None:
        check_saved_env(self.path, env, groups, typed)

    def load_into_env(self, env: Env) -> None:
        """Restores the env's step counter, which curricula follow, if the file has it."""
        env.load_step_counter(self._step_counter)

    def _weights_with_std_for(self, gaussian: Any) -> dict[str, Tensor]:
        """Returns the weights, with the deviation as that distribution stores it: as it is, or as its log."""
        state = dict(self.weights)
        if not isinstance(gaussian, Gaussian) or not state.keys() & {_STD, _LOG_STD}:
            return state
        if (_LOG_STD in state) == gaussian.log:
            raw = state.pop(_LOG_STD if gaussian.log else _STD)
        elif gaussian.log:
            raw = state.pop(_STD).clamp(min=1e-30).log()
        else:
            raw = state.pop(_LOG_STD).exp()
        if not self._is_teacher and not torch.equal(raw, raw.clamp(*gaussian.bounds)):
            warnings.warn(
                f"The deviation in {self.path} lies outside policy.std_range, and is clamped to it.", stacklevel=3
            )
        return state | {_STD: raw}

    def optimizer_state(self) -> dict[str, Any]:
        """Returns Adam's state in our optimizer's form, or {} unless the file has it for just these parameters.

        Call `load_into` first, which finds out which parameters are trained.
        """
        policy_names = {name: name for name in self.weights} | {_LOG_STD: _STD}
        names = [name for name in self.weights if policy_names[name] in self._trainable_names]
        entries = [self._optimizer_state[index] for index in sorted(self._optimizer_state)]
        saved_shapes = [getattr(entry.get("exp_avg"), "shape", None) for entry in entries]
        if saved_shapes != [self.weights[name].shape for name in names]:
            return {}
        named = {policy_names[name]: entry for name, entry in zip(names, entries)}
        moments = {
            moment: {name: entry[moment] for name, entry in named.items()} for moment in ("exp_avg", "exp_avg_sq")
        }
        return moments | {"kind": "adam", "step": entries[0]["step"]}


def installed_version() -> tuple[int, ...] | None:
    """Returns the major and minor version of the installed rsl_rl, or None."""
    try:
        return tuple(map(int, importlib.metadata.version("rsl-rl-lib").split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        return None


def _rsl_rl_tensors(role: str, network: Any) -> dict[str, Tensor]:
    """Returns a network's tensors under rsl_rl's names and in its order, by which its optimizer knows them."""
    if hasattr(network, "model"):
        return network.model.state_dict(keep_vars=True)
    _check_is_stock(role, network)
    tensors: dict[str, Tensor] = {}
    if network.normalizer is not None:
        tensors |= _prefixed("obs_normalizer", network.normalizer.as_rsl_rl_state())
    if getattr(network.distribution, "std_param", None) is not None:
        std_name = "log_std_param" if network.distribution.log else "std_param"
        tensors[f"distribution.{std_name}"] = network.distribution.std_param
    modules = {"mlp": network.mlp, "rnn.rnn": network.rnn}
    modules |= {f"cnns.{key[0]}": cnn for key, cnn in zip(network.image_keys, network.cnns)}
    for name, module in modules.items():
        if module is not None:
            tensors |= _prefixed(name, module.state_dict(keep_vars=True))
    return tensors


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": x for name, x in tensors.items()}


def _check_is_stock(role: str, network: Any) -> None:
    """Raises if a network has anything that rsl_rl's stock models lack."""
    images = network.input_spec.images
    extra_settings = network.config.builtin_only_settings() if hasattr(network, "config") else []
    obstacles = {
        "the actor's trunk": getattr(network, "trunk_owner", None) is not None,
        "an estimator": hasattr(network, "estimator"),
        "a value for each reward group": network.distribution is None and network.output_dim > 1,
        "normalised values": network.value_normalizer is not None,
        f"the setting {', '.join(extra_settings)}": extra_settings,
        "modules of your own": network.has_user_code,
        "a distribution that is neither Gaussian nor Beta": not isinstance(
            network.distribution, Gaussian | Beta | None
        ),
        "stretched actions": isinstance(network.distribution, StretchedGaussian),
        "residual blocks": getattr(getattr(network, "config", None), "residual", False),
        "one-hot observations": network.input_spec.one_hot,
        "both images and memory": images and network.recurrent,
        "an image that is not [C, H, W] in floats": any(
            image.planes != image.stored or not network.inputs[key].dtype.is_floating_point
            for key, image in images.items()
        ),
    }
    for what, is_present in obstacles.items():
        if is_present:
            raise UsageError(f"The {role} has {what}, for which rsl_rl has no model. Drop format=rsl_rl, and use ONNX.")


def _for_version_3(models: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    """Joins the models' tensors into the one state dict of rsl_rl 3's policy."""
    renamed = {}
    for role, tensors in models.items():
        for part, prefix in _VERSION_3_PREFIXES.items():
            for name, x in tensors.items():
                if name.startswith(f"{part}."):
                    rest = name.partition(".")[2].removesuffix("_param")
                    renamed[prefix.format(role=role) + rest] = x
    return renamed


def for_rsl_rl(policy: ActorCritic, optimizer_state: Mapping[str, Any], iteration: int, infos: Any) -> dict[str, Any]:
    """Returns a checkpoint in the layout of the installed rsl_rl, or of rsl_rl 5 if none is installed."""
    if policy.critic is None:
        raise UsageError("rsl_rl's PPO needs a critic. Add one first: train init_from=<this run> iterations=0.")
    major = (installed_version() or (5,))[0]
    models = {role: _rsl_rl_tensors(role, network) for role, network in networks_of(policy).items()}
    if major < 4:
        models = {"model": _for_version_3(models)}
    names = {id(p): name for name, p in policy.named_parameters()}
    parameters = [x for tensors in models.values() for x in tensors.values() if id(x) in names]
    optimizer: Any = OPTIMIZERS[optimizer_state["kind"]](
        list(dict.fromkeys(parameters)), float(optimizer_state["learning_rate"])
    )
    if major == 5:  # rsl_rl 5 lists a parameter that the actor and the critic share twice.
        optimizer.param_groups[0]["params"] = parameters
    write_optimizer(optimizer, dict(policy.named_parameters()), optimizer_state)
    saved = {f"{role}_state_dict": {name: x.detach() for name, x in state.items()} for role, state in models.items()}
    return saved | {"optimizer_state_dict": optimizer.state_dict(), "iter": iteration, "infos": infos}
