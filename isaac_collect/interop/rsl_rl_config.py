"""Converts an rsl_rl agent config to our settings. Start at `convert`."""

import warnings
from typing import Any

from isaac_collect.algorithms.distillation import DistillationConfig
from isaac_collect.algorithms.ppo.config import PPOConfig
from isaac_collect.interop.agent_file import check_fields, check_stock, names_stock_class, plain, renamed, unsupported
from isaac_collect.interop.rsl_rl_algorithm import check_class
from isaac_collect.interop.rsl_rl_opaque import find_class
from isaac_collect.policy.actor_critic import ROLES
from isaac_collect.utils.errors import UsageError, unknown
from isaac_collect.utils.imports import qualified
from isaac_collect.utils.settings import plain_names

_RUNNER = {  # a field of the runner's config -> our setting
    "num_steps_per_env": "num_steps_per_env",
    "max_iterations": "iterations",
    "seed": "seed",
    "save_interval": "save_interval",
    "clip_actions": "clip_actions",
}
# The other top-level fields that are converted: those that describe the algorithm and networks, and two switches
_PARTS = ("algorithm", "policy", "actor", "critic", "student", "teacher", "obs_groups", "empirical_normalization")
_OPTIONS = ("init_at_random_ep_len", "torch_compile_mode")
# Where rsl_rl runs, logs and resumes. The launcher has keys of its own for that, and always checks for NaN.
_BOOKKEEPING = (
    *("device", "experiment_name", "run_name", "logger", "neptune_project", "wandb_project", "wandb_tags"),
    *("upload_model", "resume", "load_run", "load_checkpoint", "check_for_nan", "multi_gpu"),
)
_KNOWN_TO_PPO = (*plain_names(PPOConfig), "share_cnn_encoders", "grad_reduce_bucket_mb", "symmetry_cfg", "rnd_cfg")
_FILE_METHOD_PREFIXES = ("save", "load", "export")  # A runner's methods that start so cannot change training.
# rsl_rl's field -> our setting. NOISE is for `distribution_cfg`, and OLD_NOISE for configs from before it existed.
NETWORK = {"hidden_dims": "hidden_dims", "activation": "activation", "obs_normalization": "normalize_obs"}
RNN = {"rnn_type": "rnn", "rnn_hidden_dim": "rnn_hidden_dim", "rnn_num_layers": "rnn_num_layers"}
OLD_NOISE = {"init_noise_std": "init_std", "noise_std_type": "std_type", "state_dependent_std": "state_dependent_std"}
NOISE = {name: name for name in ("init_std", "std_type", "std_range", "learn_std", "action_range")}
_RNN_CLASSES = ("RNNModel", "ActorCriticRecurrent")
_DISTRIBUTIONS = ("GaussianDistribution", "HeteroscedasticGaussianDistribution", "BetaDistribution")


def translate_agent_key(key: str) -> str:
    """Returns our name for a field of an agent config, such as `agent.algorithm.gamma`."""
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
        "obs_groups.student": "policy.obs_groups.actor",
        "algorithm.gradient_length": "distillation.gradient_length",
        "algorithm.loss_type": "distillation.loss_type",
    }
    names |= {f"policy.{old}": f"policy.{new}" for old, new in (OLD_NOISE | RNN | {"activation": "activation"}).items()}
    names |= {f"actor.distribution_cfg.{name}": f"policy.{name}" for name in NOISE}
    for role in ROLES:
        names |= {f"{role}.{old}": f"policy.{role}.{new}" for old, new in (NETWORK | RNN).items()}
        names |= {f"policy.{role}_{old}": f"policy.{role}.{new}" for old, new in NETWORK.items()}
    for model, group in {"student": "policy", "teacher": "teacher_policy"}.items():
        names |= {f"{model}.{old}": f"{group}.actor.{new}" for old, new in (NETWORK | RNN).items()}
    prefixes = {"algorithm.": "ppo.", "obs_groups.": "policy.obs_groups."}
    prefixes |= {f"{role}.cnn_cfg.": f"policy.{role}.cnn." for role in ROLES}
    if path in names:
        return names[path]
    for old, new in prefixes.items():
        if path.startswith(old):
            return new + path.removeprefix(old)
    raise UsageError(f"{unknown('key', key, (f'agent.{name}' for name in names))} `train --help` lists our own keys.")


def check_runner(runner: type | None) -> None:
    """Checks the runner class that an mjlab task brings, which we do not run.

    It warns if the class only saves, loads or exports differently, and raises if it could change the training.
    """
    for cls in getattr(runner, "__mro__", ())[:-1]:
        if cls.__module__.startswith(("mjlab.", "rsl_rl.runners.on_policy")):
            continue
        methods = [name for name, x in vars(cls).items() if callable(x)]
        is_on_policy = any(base.__name__ == "OnPolicyRunner" for base in cls.__mro__[1:])
        if not is_on_policy or any(not name.startswith(_FILE_METHOD_PREFIXES) for name in methods):
            raise unsupported(f"its own runner class {cls.__name__}")
        warnings.warn(f"The task's runner class {cls.__name__} is not used, nor its {methods}.", stacklevel=2)


def convert(agent_config: Any, user: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns our settings for an rsl_rl agent config.

    user: the user's settings. An `algorithm` among them replaces the config's class. If that is the user's
        `module:Class`, it is a port of that class to our learners, and `port` holds the name of its section of the
        settings and the names of the settings that it adds.
    """
    agent = plain(agent_config)
    user = user or {}
    is_ported = ":" in str(user.get("algorithm"))
    section, names = user.get("port", (None, ()))
    algorithm = agent["algorithm"] = dict(agent.get("algorithm", {}))
    port_settings = {name: algorithm.pop(name) for name in names if name in algorithm}
    if user.get("algorithm") == "sac":  # SAC ignores the fields that a fork of rsl_rl has added to PPO.
        algorithm = agent["algorithm"] = {name: x for name, x in algorithm.items() if name in _KNOWN_TO_PPO}
    check_stock(agent, "OnPolicyRunner", "DistillationRunner")
    check_fields("", agent, (*_RUNNER, *_PARTS, *_OPTIONS, *_BOOKKEEPING))
    family = algorithm.get("class_name", "PPO")
    has_custom_class = not names_stock_class(algorithm, "PPO", "Distillation")
    if has_custom_class:
        family = check_class(find_class(qualified(family), object), is_ported)
    is_distillation = qualified(family).endswith("Distillation")
    roles: list[str]
    if is_distillation:
        settings = _for_distillation(agent)
        roles = ["actor", "teacher"]
    else:
        settings = _for_ppo(agent, has_custom_class, is_ported)
        roles = list(ROLES)
        if algorithm.get("rnd_cfg"):
            roles.append("rnd_state")
    sets = {"actor" if key in ("policy", "student") else key: x for key, x in (agent.get("obs_groups") or {}).items()}
    groups = {role: sets[role] for role in roles if role in sets}
    if groups:
        settings["policy"]["obs_groups"] = groups
    options = {"stagger": agent.get("init_at_random_ep_len", True), "compile": bool(agent.get("torch_compile_mode"))}
    if port_settings:
        settings[section] = settings.get(section, {}) | port_settings
    return renamed(agent, _RUNNER) | options | settings


def network_settings_of_run(agent: dict[str, Any], is_teacher: bool) -> dict[str, Any]:
    """Returns the settings by which the networks of an rsl_rl run act, whichever algorithm has trained them."""
    old = agent.get("policy") or {}
    is_distillation = bool(agent.get("student")) or "student_hidden_dims" in old
    if is_distillation:
        name = "teacher" if is_teacher else "student"
        policy = actor_of(agent, name)
        del policy["critic"]
    else:
        name = "actor"
        policy = policy_of(agent)
    if is_teacher:
        policy.pop("init_std", None)  # It is never used, and is often zero.
    sets = agent.get("obs_groups") or {}
    groups = {"actor": sets.get(name) or sets.get("policy")}
    if not is_distillation:
        groups["critic"] = sets.get("critic")
    groups = {role: names for role, names in groups.items() if names}
    if groups:
        policy["obs_groups"] = groups
    if agent["algorithm"].get("share_cnn_encoders") and not is_teacher:
        policy["share_cnn"] = True
        policy["critic"]["cnn"] = policy["actor"].get("cnn")
    settings = {"policy": policy}
    if "clip_actions" in agent:
        settings["clip_actions"] = agent["clip_actions"]
    return settings


def _rnd(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns RND's settings.

    A config that was saved after the runner's start has its sizes added, and its weight multiplied by step_dt.
    For such a config, step_dt=1 keeps the weight from being scaled twice.
    """
    if "num_states" not in saved:
        return saved
    return {name: x for name, x in saved.items() if name not in ("num_states", "obs_groups")} | {"step_dt": 1.0}


def _for_ppo(agent: dict[str, Any], has_custom_class: bool, is_ported: bool) -> dict[str, Any]:
    algorithm = agent.get("algorithm", {})
    ppo = {name: value for name, value in algorithm.items() if name in plain_names(PPOConfig)}
    if not has_custom_class:
        check_fields("algorithm.", algorithm, _KNOWN_TO_PPO)
    if ppo.get("desired_kl", 0) is None:
        ppo["schedule"] = "fixed"
    symmetry = algorithm.get("symmetry_cfg")
    if symmetry:
        fields = {name: x for name, x in symmetry.items() if name not in ("env", "_env")}  # which the runner adds
        ppo["symmetry_cfg"] = {name: qualified(x) if callable(x) else x for name, x in fields.items()}
    if algorithm.get("rnd_cfg"):
        ppo["rnd_cfg"] = _rnd(algorithm["rnd_cfg"])

    # A PPO subclass's constructor may change the models, so it is run, on rsl_rl's own model classes.
    runs_constructor = has_custom_class and not is_ported
    policy = policy_of(agent, as_classes=runs_constructor)
    if runs_constructor:
        arguments = {name: value for name, value in algorithm.items() if name not in _KNOWN_TO_PPO}
        policy["rsl_rl_algorithm"] = arguments | {"class_name": qualified(algorithm["class_name"])}
    if algorithm.get("share_cnn_encoders"):
        policy["share_cnn"] = True
        policy["critic"]["cnn"] = policy["actor"].get("cnn")
    return {"policy": policy, "ppo": ppo}


def _for_distillation(agent: dict[str, Any]) -> dict[str, Any]:
    algorithm = agent["algorithm"]
    teacher = actor_of(agent, "teacher")
    fields = {name: value for name, value in algorithm.items() if name in plain_names(DistillationConfig)}
    check_fields("algorithm.", algorithm, (*fields, "grad_reduce_bucket_mb"))
    teacher.pop("init_std", None)  # It is never used, and is often zero.
    return {
        "algorithm": "distillation",
        "distillation": {"gradient_length": 15} | fields | {"max_grad_norm": fields.get("max_grad_norm") or None},
        "policy": actor_of(agent, "student"),
        "teacher_policy": teacher,
    }


def policy_of(agent: dict[str, Any], as_classes: bool = False) -> dict[str, Any]:
    """Returns the policy's settings. With `as_classes`, even stock models are built from rsl_rl's classes."""
    if _has_old_layout(agent, "actor"):
        return _from_old_layout(agent)
    return _from_new_layout(agent, as_classes)


def actor_of(agent: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the settings of a policy without a critic, for the "student" or the "teacher"."""
    if not _has_old_layout(agent, name):
        return policy_of({"actor": agent.get(name, {})}) | {"critic": False}
    old = agent["policy"]
    other = "teacher" if name == "student" else "student"
    check_stock(old, "StudentTeacher", "StudentTeacherRecurrent")
    has_memory = "Recurrent" in old["class_name"] and (name == "student" or old.get("teacher_recurrent"))
    dropped: tuple[str, ...] = (other, "teacher_recurrent")
    if not has_memory:
        dropped += ("rnn_",)
    fields = {key.replace(name, "actor"): x for key, x in old.items() if not key.startswith(dropped)}
    fields["class_name"] = "ActorCriticRecurrent" if has_memory else "ActorCritic"
    return policy_of({"policy": fields}) | {"critic": False}


def _has_old_layout(agent: dict[str, Any], name: str) -> bool:
    """Whether one `policy` section describes both networks, as it does until rsl_rl 4."""
    return bool(agent.get("policy") and not agent.get(name))


def _rnn(model: dict[str, Any]) -> dict[str, Any]:
    rnn_type = model.get("rnn_type")
    if not rnn_type and model.get("class_name") in _RNN_CLASSES:
        rnn_type = "lstm"
    if not rnn_type:
        return {}
    return renamed(model, RNN) | {"rnn": rnn_type.lower()}


def _cnn(cnn: dict[str, Any]) -> dict[str, Any]:
    """Returns our `cnn` settings from a `cnn_cfg`, which is one config, or one for each image group."""
    if all(isinstance(value, dict) for value in cnn.values()):
        if any(value != next(iter(cnn.values())) for value in cnn.values()):
            raise unsupported("a different cnn_cfg for each image")
        cnn = next(iter(cnn.values()))
    if not cnn.get("flatten", True):
        raise unsupported("a CNN whose output is not flattened")
    return {"stride": 1} | {name: value for name, value in cnn.items() if name != "flatten"}  # rsl_rl's default


def _needs_model_class(model: dict[str, Any]) -> bool:
    """Whether a model's config asks for more than our networks have, so that its class must run as it is."""
    is_known = names_stock_class(model.get("distribution_cfg") or {}, *_DISTRIBUTIONS)
    is_known &= names_stock_class(model, "MLPModel", "RNNModel", "CNNModel")
    return not is_known or bool(model.get("network_cfg"))


def _model_class_config(model: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's config without the fields that have become our settings."""
    converted = (*NETWORK, *RNN, *OLD_NOISE, "stochastic")
    fields = {"class_name": "MLPModel"} | {
        name: x for name, x in model.items() if name not in converted and x is not None
    }
    return fields | {"class_name": qualified(fields["class_name"])}


def _from_new_layout(agent: dict[str, Any], as_classes: bool) -> dict[str, Any]:
    """Returns the policy's settings from the sections `actor` and `critic`."""
    policy: dict[str, Any] = {}
    shares_cnn = agent.get("algorithm", {}).get("share_cnn_encoders")
    as_classes |= bool(shares_cnn) and any(_needs_model_class(agent.get(role, {})) for role in ROLES)
    for role in ROLES:
        model = agent.get(role, {})
        policy[role] = renamed(model, NETWORK) | _rnn(model)
        if as_classes or _needs_model_class(model):
            policy[role]["model"] = _model_class_config(model)
            policy["image_channels"] = "first"
            continue
        check_fields(f"{role}.", model, (*NETWORK, *RNN, *OLD_NOISE, "cnn_cfg", "distribution_cfg", "stochastic"))
        if model.get("cnn_cfg"):
            policy[role]["cnn"] = _cnn(model["cnn_cfg"])
            policy["image_channels"] = "first"
    noise = agent.get("actor", {}).get("distribution_cfg")
    if not noise:
        old = renamed(agent.get("actor", {}), OLD_NOISE)
        return policy | {name: x for name, x in old.items() if x is not False}
    if "model" in policy["actor"]:
        return policy
    check_fields("actor.distribution_cfg.", noise, NOISE)
    if "Beta" in noise.get("class_name", ""):
        return policy | renamed(noise, NOISE) | {"distribution": "beta"}
    return policy | renamed(noise, NOISE) | {"state_dependent_std": "Hetero" in noise.get("class_name", "")}


def _from_old_layout(agent: dict[str, Any]) -> dict[str, Any]:
    """Returns the policy's settings from the one section `policy`."""
    old = agent["policy"]
    check_stock(old, "ActorCritic", "ActorCriticRecurrent")
    per_role = [f"{role}_{name}" for role in ROLES for name in ("hidden_dims", "obs_normalization")]
    check_fields("policy.", old, (*OLD_NOISE, *RNN, *per_role, "activation", "rnn_hidden_size"))
    old = renamed(old, {"rnn_hidden_size": "rnn_hidden_dim"}) | old  # its name before rsl_rl 2.3
    policy = renamed(old, OLD_NOISE)
    for role in ROLES:
        names = {
            f"{role}_hidden_dims": "hidden_dims",
            "activation": "activation",
            f"{role}_obs_normalization": "normalize_obs",
        }
        policy[role] = renamed(agent, {"empirical_normalization": "normalize_obs"}) | renamed(old, names) | _rnn(old)
    return policy
