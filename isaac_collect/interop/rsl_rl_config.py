"""A task's registered rsl_rl agent config, as our settings."""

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

_RUNNER = {
    "num_steps_per_env": "num_steps_per_env",
    "max_iterations": "iterations",
    "seed": "seed",
    "save_interval": "save_interval",
    "clip_actions": "clip_actions",
}
_PARTS = ("algorithm", "policy", "actor", "critic", "student", "teacher", "obs_groups", "empirical_normalization")
_OPTIONS = ("init_at_random_ep_len", "torch_compile_mode")
# Where rsl_rl runs, logs and resumes. The launcher has keys of its own for that, and always checks for NaN.
_BOOKKEEPING = (
    *("device", "experiment_name", "run_name", "logger", "neptune_project", "wandb_project", "wandb_tags"),
    *("upload_model", "resume", "load_run", "load_checkpoint", "check_for_nan", "multi_gpu"),
)
_KNOWN_TO_PPO = (*plain_names(PPOConfig), "share_cnn_encoders", "grad_reduce_bucket_mb", "symmetry_cfg", "rnd_cfg")
_RUNNERS_FILES = ("save", "load", "export")  # how the names of methods begin that cannot change the training
NETWORK = {"hidden_dims": "hidden_dims", "activation": "activation", "obs_normalization": "normalize_obs"}
RNN = {"rnn_type": "rnn", "rnn_hidden_dim": "rnn_hidden_dim", "rnn_num_layers": "rnn_num_layers"}
OLD_NOISE = {"init_noise_std": "init_std", "noise_std_type": "std_type", "state_dependent_std": "state_dependent_std"}
NOISE = {name: name for name in ("init_std", "std_type", "std_range", "learn_std", "action_range")}
_RNN_CLASSES = ("RNNModel", "ActorCriticRecurrent")
_DISTRIBUTIONS = ("GaussianDistribution", "HeteroscedasticGaussianDistribution", "BetaDistribution")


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
        "obs_groups.student": "policy.obs_groups.actor",
        "algorithm.gradient_length": "distillation.gradient_length",
        "algorithm.loss_type": "distillation.loss_type",
    }
    names |= {
        f"policy.{old}": f"policy.{ours}" for old, ours in (OLD_NOISE | RNN | {"activation": "activation"}).items()
    }
    names |= {f"actor.distribution_cfg.{name}": f"policy.{name}" for name in NOISE}
    for role in ROLES:
        names |= {f"{role}.{theirs}": f"policy.{role}.{ours}" for theirs, ours in (NETWORK | RNN).items()}
        names |= {f"policy.{role}_{theirs}": f"policy.{role}.{ours}" for theirs, ours in NETWORK.items()}
    for model, group in {"student": "policy", "teacher": "teacher_policy"}.items():
        names |= {f"{model}.{theirs}": f"{group}.actor.{ours}" for theirs, ours in (NETWORK | RNN).items()}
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
            raise unsupported(f"its own runner class {kind.__name__}")
        warnings.warn(f"The task's runner class {kind.__name__} is not used, nor its {methods}.", stacklevel=2)


def convert(agent_config: Any, user: dict[str, Any] | None = None) -> dict[str, Any]:
    """`user` are the user's own settings. An `algorithm` among them replaces the config's class."""
    agent = plain(agent_config)
    user = user or {}
    is_ported = ":" in str(user.get("algorithm"))
    section, names = user.get("port", (None, ()))
    algorithm = agent["algorithm"] = dict(agent.get("algorithm", {}))
    of_the_port = {name: algorithm.pop(name) for name in names if name in algorithm}
    if user.get("algorithm") == "sac":  # It has no use for a fork's additions to PPO.
        algorithm = agent["algorithm"] = {name: x for name, x in algorithm.items() if name in _KNOWN_TO_PPO}
    check_stock(agent, "OnPolicyRunner", "DistillationRunner")
    check_fields("", agent, (*_RUNNER, *_PARTS, *_OPTIONS, *_BOOKKEEPING))
    family = algorithm.get("class_name", "PPO")
    has_own_class = not names_stock_class(algorithm, "PPO", "Distillation")
    if has_own_class:
        family = check_class(find_class(qualified(family), object), is_ported)
    is_distillation = qualified(family).endswith("Distillation")
    settings = _for_distillation(agent) if is_distillation else _for_ppo(agent, has_own_class, is_ported)
    sets = {"actor" if key in ("policy", "student") else key: x for key, x in (agent.get("obs_groups") or {}).items()}
    roles = ("actor", "teacher") if is_distillation else (*ROLES, *["rnd_state"] * bool(algorithm.get("rnd_cfg")))
    groups = {role: sets[role] for role in roles if role in sets}
    if groups:
        settings["policy"]["obs_groups"] = groups
    options = {"stagger": agent.get("init_at_random_ep_len", True), "compile": bool(agent.get("torch_compile_mode"))}
    if of_the_port:
        settings[section] = settings.get(section, {}) | of_the_port
    return renamed(agent, _RUNNER) | options | settings


def networks_of_a_run(agent: dict[str, Any], is_teacher: bool) -> dict[str, Any]:
    """How the networks in an rsl_rl run's checkpoints act, whichever algorithm has trained them."""
    old = agent.get("policy") or {}
    is_distillation = bool(agent.get("student")) or "student_hidden_dims" in old
    name = "actor" if not is_distillation else "teacher" if is_teacher else "student"
    policy = actor_of(agent, name) if is_distillation else policy_of(agent)
    if is_distillation:
        del policy["critic"]
    if is_teacher:
        policy.pop("init_std", None)  # It is never used, and is often zero.
    sets = agent.get("obs_groups") or {}
    groups = {"actor": sets.get(name) or sets.get("policy"), "critic": not is_distillation and sets.get("critic")}
    groups = {role: names for role, names in groups.items() if names}
    if groups:
        policy["obs_groups"] = groups
    if agent["algorithm"].get("share_cnn_encoders") and not is_teacher:
        policy["share_cnn"] = True
        policy["critic"]["cnn"] = policy["actor"].get("cnn")
    return {"policy": policy} | ({"clip_actions": agent["clip_actions"]} if "clip_actions" in agent else {})


def _rnd(saved: dict[str, Any]) -> dict[str, Any]:
    """A config that was saved after the runner's start has its sizes added, and its weight multiplied by step_dt."""
    if "num_states" not in saved:
        return saved
    return {name: x for name, x in saved.items() if name not in ("num_states", "obs_groups")} | {"step_dt": 1.0}


def _for_ppo(agent: dict[str, Any], has_own_class: bool, is_ported: bool) -> dict[str, Any]:
    algorithm = agent.get("algorithm", {})
    ppo = {name: value for name, value in algorithm.items() if name in plain_names(PPOConfig)}
    if not has_own_class:
        check_fields("algorithm.", algorithm, _KNOWN_TO_PPO)
    if ppo.get("desired_kl", 0) is None:
        ppo["schedule"] = "fixed"
    symmetry = algorithm.get("symmetry_cfg")
    if symmetry:
        given = {name: x for name, x in symmetry.items() if name not in ("env", "_env")}  # which the runner adds
        ppo["symmetry_cfg"] = {name: qualified(x) if callable(x) else x for name, x in given.items()}
    if algorithm.get("rnd_cfg"):
        ppo["rnd_cfg"] = _rnd(algorithm["rnd_cfg"])

    runs_constructor = has_own_class and not is_ported
    policy = policy_of(agent, as_classes=runs_constructor)
    if runs_constructor:
        own = {name: value for name, value in algorithm.items() if name not in _KNOWN_TO_PPO}
        policy["rsl_rl_algorithm"] = own | {"class_name": qualified(algorithm["class_name"])}
    if algorithm.get("share_cnn_encoders"):
        policy["share_cnn"] = True
        policy["critic"]["cnn"] = policy["actor"].get("cnn")
    return {"policy": policy, "ppo": ppo}


def _for_distillation(agent: dict[str, Any]) -> dict[str, Any]:
    algorithm = agent["algorithm"]
    teacher = actor_of(agent, "teacher")
    own = {name: value for name, value in algorithm.items() if name in plain_names(DistillationConfig)}
    check_fields("algorithm.", algorithm, (*own, "grad_reduce_bucket_mb"))
    teacher.pop("init_std", None)  # It is never used, and is often zero.
    return {
        "algorithm": "distillation",
        "distillation": {"gradient_length": 15} | own | {"max_grad_norm": own.get("max_grad_norm") or None},
        "policy": actor_of(agent, "student"),
        "teacher_policy": teacher,
    }


def policy_of(agent: dict[str, Any], as_classes: bool = False) -> dict[str, Any]:
    if _is_old(agent, "actor"):
        return _from_old_layout(agent)
    return _from_new_layout(agent, as_classes)


def actor_of(agent: dict[str, Any], name: str) -> dict[str, Any]:
    """`name` is student or teacher."""
    if not _is_old(agent, name):
        return policy_of({"actor": agent.get(name, {})}) | {"critic": False}
    old = agent["policy"]
    other = "teacher" if name == "student" else "student"
    check_stock(old, "StudentTeacher", "StudentTeacherRecurrent")
    has_memory = "Recurrent" in old["class_name"] and (name == "student" or old.get("teacher_recurrent"))
    dropped = (other, "teacher_recurrent", *["rnn_"] * (not has_memory))
    own = {key.replace(name, "actor"): x for key, x in old.items() if not key.startswith(dropped)}
    own["class_name"] = "ActorCriticRecurrent" if has_memory else "ActorCritic"
    return policy_of({"policy": own}) | {"critic": False}


def _is_old(agent: dict[str, Any], name: str) -> bool:
    """Until rsl_rl 4, one config describes both networks."""
    return bool(agent.get("policy") and not agent.get(name))


def _rnn(model: dict[str, Any]) -> dict[str, Any]:
    kind = model.get("rnn_type") or ("lstm" if model.get("class_name") in _RNN_CLASSES else None)
    return renamed(model, RNN) | {"rnn": kind.lower()} if kind else {}


def _cnn(cnn: dict[str, Any]) -> dict[str, Any]:
    if all(isinstance(value, dict) for value in cnn.values()):
        if any(value != next(iter(cnn.values())) for value in cnn.values()):
            raise unsupported("a different cnn_cfg for each image")
        cnn = next(iter(cnn.values()))
    if not cnn.get("flatten", True):
        raise unsupported("a CNN whose output is not flattened")
    return {"stride": 1} | {name: value for name, value in cnn.items() if name != "flatten"}  # rsl_rl's default


def _needs_its_class(model: dict[str, Any]) -> bool:
    is_known = names_stock_class(model.get("distribution_cfg") or {}, *_DISTRIBUTIONS)
    is_known &= names_stock_class(model, "MLPModel", "RNNModel", "CNNModel")
    return not is_known or bool(model.get("network_cfg"))


def _for_its_class(model: dict[str, Any]) -> dict[str, Any]:
    """What is left of a model's config beside the fields that have become our own settings."""
    ours = (*NETWORK, *RNN, *OLD_NOISE, "stochastic")
    own = {"class_name": "MLPModel"} | {name: x for name, x in model.items() if name not in ours and x is not None}
    return own | {"class_name": qualified(own["class_name"])}


def _from_new_layout(agent: dict[str, Any], as_classes: bool) -> dict[str, Any]:
    policy: dict[str, Any] = {}
    shares_cnn = agent.get("algorithm", {}).get("share_cnn_encoders")
    as_classes |= bool(shares_cnn) and any(_needs_its_class(agent.get(role, {})) for role in ROLES)
    for role in ROLES:
        model = agent.get(role, {})
        policy[role] = renamed(model, NETWORK) | _rnn(model)
        if as_classes or _needs_its_class(model):
            policy[role]["model"] = _for_its_class(model)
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
