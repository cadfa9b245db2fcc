"""A task's registered rsl_rl agent config, as our settings."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

from isaac_collect.algorithms.ppo import PPOConfig
from isaac_collect.compat.rsl_rl_algorithm import check_class
from isaac_collect.errors import UsageError, unknown
from isaac_collect.policy.protocol import ROLES
from isaac_collect.policy.rsl_rl_config import find_class, qualified

_RUNNER = {
    "num_steps_per_env": "num_steps_per_env",
    "max_iterations": "iterations",
    "seed": "seed",
    "save_interval": "save_interval",
    "clip_actions": "clip_actions",
}
_NETWORK = {"hidden_dims": "hidden_dims", "activation": "activation", "obs_normalization": "normalize_obs"}
_RNN = {"rnn_type": "rnn", "rnn_hidden_dim": "rnn_hidden_dim", "rnn_num_layers": "rnn_num_layers"}
_OLD_NOISE = {"init_noise_std": "init_std", "noise_std_type": "std_type", "state_dependent_std": "state_dependent_std"}
_NOISE = {name: name for name in ("init_std", "std_type", "std_range")}
_RNN_CLASSES = ("RNNModel", "ActorCriticRecurrent")
_GAUSSIANS = ("GaussianDistribution", "HeteroscedasticGaussianDistribution")
_PARTS = ("algorithm", "policy", "actor", "critic", "obs_groups", "empirical_normalization")
_OPTIONS = ("init_at_random_ep_len", "torch_compile_mode")
# Where rsl_rl runs, logs and resumes. The launcher has keys of its own for that, and always checks for NaN.
_BOOKKEEPING = (
    *("device", "experiment_name", "run_name", "logger", "neptune_project", "wandb_project", "wandb_tags"),
    *("upload_model", "resume", "load_run", "load_checkpoint", "check_for_nan"),
)
_RUNNERS_FILES = ("save", "load", "export")  # how the names of methods begin that cannot change the training
DROPPABLE = {"symmetry_cfg": "symmetry", "rnd_cfg": "RND (random network distillation)"}
_MISSING = type(dataclasses.MISSING)  # Configs hold copies of MISSING, so `is` does not find it.


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if not isinstance(item, _MISSING)}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _renamed(source: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {ours: source[theirs] for theirs, ours in names.items() if source.get(theirs) not in (None, {})}


def _unsupported(what: str) -> UsageError:
    return UsageError(
        f"The task's agent config needs {what}, which isaac_collect lacks. Run your own script under "
        "`python -m isaac_collect.rsl_rl`, pick another config with agent=<name>, or use agent=none and set policy.* "
        "and ppo.* yourself."
    )


def _is_stock(config: dict[str, Any], *known: str) -> bool:
    module, _, name = qualified(config.get("class_name", known[0])).rpartition(":")
    return name in known and module.partition(".")[0] in ("", "rsl_rl")


def _check_class(config: dict[str, Any], *known: str) -> None:
    name = config.get("class_name", known[0])
    if not _is_stock(config, *known):
        raise _unsupported(f"distillation ({name})" if "Distillation" in str(name) else f"the custom class {name}")


def _check_fields(part: str, config: dict[str, Any], known: Collection[str]) -> None:
    """A field that is None, False or empty switches nothing on."""
    for name, value in config.items():
        if name not in (*known, "class_name") and value is not False and value not in (None, "", [], {}):
            raise _unsupported(f"the setting {part}{name}")


def our_key(key: str) -> str:
    """Our name for a field of an agent config, such as `agent.algorithm.gamma`."""
    path = key.removeprefix("agent.")
    names = _RUNNER | {
        "init_at_random_ep_len": "stagger",
        "device": "device",
        "logger": "logger",
        "run_name": "wandb.name",
        "experiment_name": "wandb.group",
        "wandb_project": "wandb.project",
        "empirical_normalization": "policy.normalize_obs",
        "algorithm.share_cnn_encoders": "policy.share_cnn",
        "obs_groups.policy": "policy.obs_groups.actor",
    }
    names |= {
        f"policy.{old}": f"policy.{ours}" for old, ours in (_OLD_NOISE | _RNN | {"activation": "activation"}).items()
    }
    names |= {f"actor.distribution_cfg.{name}": f"policy.{name}" for name in _NOISE}
    for role in ROLES:
        names |= {f"{role}.{theirs}": f"policy.{role}.{ours}" for theirs, ours in (_NETWORK | _RNN).items()}
        names |= {f"policy.{role}_{theirs}": f"policy.{role}.{ours}" for theirs, ours in _NETWORK.items()}
    groups = {"algorithm.": "ppo.", "obs_groups.": "policy.obs_groups."}
    groups |= {f"{role}.cnn_cfg.": f"policy.{role}.cnn." for role in ROLES}
    if path in names:
        return names[path]
    for theirs, ours in groups.items():
        if path.startswith(theirs):
            return ours + path.removeprefix(theirs)
    raise UsageError(f"{unknown('key', key, (f'agent.{name}' for name in names))} `train --help` lists our own keys.")


def check_runner(runner: type | None) -> None:
    """An mjlab task can bring a runner class, which we do not run."""
    for kind in getattr(runner, "__mro__", ())[:-1]:
        if kind.__module__.startswith(("mjlab.", "rsl_rl.runners.on_policy")):
            continue
        methods = [name for name, x in vars(kind).items() if callable(x)]
        is_on_policy = any(base.__name__ == "OnPolicyRunner" for base in kind.__mro__[1:])
        if not is_on_policy or any(not name.startswith(_RUNNERS_FILES) for name in methods):
            raise _unsupported(f"its own runner class {kind.__name__}")
        warnings.warn(f"The task's runner class {kind.__name__} is not used, nor its {methods}.", stacklevel=2)


def _rnn(model: dict[str, Any]) -> dict[str, Any]:
    kind = model.get("rnn_type") or ("lstm" if model.get("class_name") in _RNN_CLASSES else None)
    return _renamed(model, _RNN) | {"rnn": kind.lower()} if kind else {}


def _cnn(cnn: dict[str, Any]) -> dict[str, Any]:
    if all(isinstance(value, dict) for value in cnn.values()):
        if any(value != next(iter(cnn.values())) for value in cnn.values()):
            raise _unsupported("a different cnn_cfg for each image")
        cnn = next(iter(cnn.values()))
    if not cnn.get("flatten", True):
        raise _unsupported("a CNN whose output is not flattened")
    return {"stride": 1} | {name: value for name, value in cnn.items() if name != "flatten"}  # rsl_rl's default


def convert(agent_config: Any, user: dict[str, Any] | None = None) -> dict[str, Any]:
    """`user` are the user's own settings. An `algorithm` among them replaces the config's class."""
    user = user or {}
    agent = _plain(agent_config)
    algorithm = agent.get("algorithm", {})
    _check_class(agent, "OnPolicyRunner")
    class_name, is_ported = qualified(algorithm.get("class_name", "PPO")), ":" in str(user.get("algorithm"))
    if has_own_class := not _is_stock(algorithm, "PPO"):
        check_class(find_class(class_name, object), is_ported)
    _check_fields("", agent, (*_RUNNER, *_PARTS, *_OPTIONS, *_BOOKKEEPING))
    for name, what in DROPPABLE.items():
        if algorithm.get(name) is not None and user.get("ppo", {}).get(name, True) is not None:
            raise UsageError(
                f"The task's agent config uses {what} ({name}), which isaac_collect lacks. To train without it, "
                f"add ppo.{name}=null."
            )
    ppo = {name: value for name, value in algorithm.items() if name in PPOConfig.__dataclass_fields__}
    known = (*ppo, "share_cnn_encoders", "grad_reduce_bucket_mb", *DROPPABLE)
    if not has_own_class:
        _check_fields("algorithm.", algorithm, known)
    if ppo.get("desired_kl", 0) is None:
        ppo["schedule"] = "fixed"

    is_old, runs_constructor = agent.get("policy") and not agent.get("actor"), has_own_class and not is_ported
    policy = _from_old_layout(agent) if is_old else _from_new_layout(agent, runs_constructor)
    if runs_constructor:
        own = {name: value for name, value in algorithm.items() if name not in known}
        policy["rsl_rl_algorithm"] = own | {"class_name": class_name}
    groups = {"actor" if key == "policy" else key: names for key, names in (agent.get("obs_groups") or {}).items()}
    if groups := {role: groups[role] for role in ROLES if role in groups}:
        policy["obs_groups"] = groups
    if algorithm.get("share_cnn_encoders"):
        policy["share_cnn"], policy["critic"]["cnn"] = True, policy["actor"].get("cnn")
    return _renamed(agent, _RUNNER) | {
        "stagger": agent.get("init_at_random_ep_len", True),
        "compile": bool(agent.get("torch_compile_mode")),
        "policy": policy,
        "ppo": ppo,
    }


def _needs_its_class(model: dict[str, Any]) -> bool:
    is_gaussian = _is_stock(model.get("distribution_cfg") or {}, *_GAUSSIANS)
    return not (is_gaussian and _is_stock(model, "MLPModel", "RNNModel", "CNNModel")) or bool(model.get("network_cfg"))


def _for_its_class(model: dict[str, Any]) -> dict[str, Any]:
    """What is left of a model's config beside the fields that have become our own settings."""
    ours = (*_NETWORK, *_RNN, *_OLD_NOISE, "stochastic")
    own = {"class_name": "MLPModel"} | {name: x for name, x in model.items() if name not in ours and x is not None}
    return own | {"class_name": qualified(own["class_name"])}


def _from_new_layout(agent: dict[str, Any], as_classes: bool) -> dict[str, Any]:
    policy: dict[str, Any] = {}
    shares_cnn = agent.get("algorithm", {}).get("share_cnn_encoders")
    as_classes |= bool(shares_cnn) and any(_needs_its_class(agent.get(role, {})) for role in ROLES)
    for role in ROLES:
        model = agent.get(role, {})
        policy[role] = _renamed(model, _NETWORK) | _rnn(model)
        if as_classes or _needs_its_class(model):
            policy[role]["model"], policy["image_channels"] = _for_its_class(model), "first"
            continue
        _check_fields(f"{role}.", model, (*_NETWORK, *_RNN, *_OLD_NOISE, "cnn_cfg", "distribution_cfg", "stochastic"))
        if model.get("cnn_cfg"):
            policy[role]["cnn"], policy["image_channels"] = _cnn(model["cnn_cfg"]), "first"
    noise = agent.get("actor", {}).get("distribution_cfg")
    if not noise:
        return policy | _renamed(agent.get("actor", {}), _OLD_NOISE)
    if "model" in policy["actor"]:
        return policy
    _check_fields("actor.distribution_cfg.", noise, (*_NOISE, "learn_std"))
    if noise.get("learn_std") is False:
        raise _unsupported("a fixed standard deviation (learn_std=False)")
    return policy | _renamed(noise, _NOISE) | {"state_dependent_std": "Hetero" in noise.get("class_name", "")}


def _from_old_layout(agent: dict[str, Any]) -> dict[str, Any]:
    old = agent["policy"]
    _check_class(old, "ActorCritic", "ActorCriticRecurrent")
    per_role = [f"{role}_{name}" for role in ROLES for name in ("hidden_dims", "obs_normalization")]
    _check_fields("policy.", old, (*_OLD_NOISE, *_RNN, *per_role, "activation", "rnn_hidden_size"))
    old = _renamed(old, {"rnn_hidden_size": "rnn_hidden_dim"}) | old  # its name before rsl_rl 2.3
    policy = _renamed(old, _OLD_NOISE)
    for role in ROLES:
        names = {
            f"{role}_hidden_dims": "hidden_dims",
            "activation": "activation",
            f"{role}_obs_normalization": "normalize_obs",
        }
        policy[role] = _renamed(agent, {"empirical_normalization": "normalize_obs"}) | _renamed(old, names) | _rnn(old)
    return policy
