"""A task's registered rsl_rl agent config, as our settings."""

import warnings
from typing import Any

from isaac_collect.algorithms.distillation import DistillationConfig
from isaac_collect.algorithms.ppo_config import PPOConfig
from isaac_collect.compat.agent_fields import check_fields, check_stock, is_stock, plain, renamed, unsupported
from isaac_collect.compat.agent_networks import NETWORK, NOISE, OLD_NOISE, RNN, actor_of, policy_of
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
_PARTS = ("algorithm", "policy", "actor", "critic", "student", "teacher", "obs_groups", "empirical_normalization")
_OPTIONS = ("init_at_random_ep_len", "torch_compile_mode")
# Where rsl_rl runs, logs and resumes. The launcher has keys of its own for that, and always checks for NaN.
_BOOKKEEPING = (
    *("device", "experiment_name", "run_name", "logger", "neptune_project", "wandb_project", "wandb_tags"),
    *("upload_model", "resume", "load_run", "load_checkpoint", "check_for_nan", "multi_gpu"),
)
_RUNNERS_FILES = ("save", "load", "export")  # how the names of methods begin that cannot change the training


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
    algorithm, is_ported = agent.get("algorithm", {}), ":" in str((user or {}).get("algorithm"))
    check_stock(agent, "OnPolicyRunner", "DistillationRunner")
    check_fields("", agent, (*_RUNNER, *_PARTS, *_OPTIONS, *_BOOKKEEPING))
    family = algorithm.get("class_name", "PPO")
    if has_own_class := not is_stock(algorithm, "PPO", "Distillation"):
        family = check_class(find_class(qualified(family), object), is_ported)
    is_distillation = qualified(family).endswith("Distillation")
    settings = _for_distillation(agent) if is_distillation else _for_ppo(agent, has_own_class, is_ported)
    sets = {"actor" if key in ("policy", "student") else key: x for key, x in (agent.get("obs_groups") or {}).items()}
    roles = ("actor", "teacher") if is_distillation else (*ROLES, *["rnd_state"] * bool(algorithm.get("rnd_cfg")))
    if groups := {role: sets[role] for role in roles if role in sets}:
        settings["policy"]["obs_groups"] = groups
    options = {"stagger": agent.get("init_at_random_ep_len", True), "compile": bool(agent.get("torch_compile_mode"))}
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
    if groups := {role: names for role, names in groups.items() if names}:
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
    ppo = {name: value for name, value in algorithm.items() if name in PPOConfig.__dataclass_fields__}
    known = (*ppo, "share_cnn_encoders", "grad_reduce_bucket_mb", "symmetry_cfg", "rnd_cfg")
    if not has_own_class:
        check_fields("algorithm.", algorithm, known)
    if ppo.get("desired_kl", 0) is None:
        ppo["schedule"] = "fixed"
    if symmetry := algorithm.get("symmetry_cfg"):
        given = {name: x for name, x in symmetry.items() if name not in ("env", "_env")}  # which the runner adds
        ppo["symmetry_cfg"] = {name: qualified(x) if callable(x) else x for name, x in given.items()}
    if algorithm.get("rnd_cfg"):
        ppo["rnd_cfg"] = _rnd(algorithm["rnd_cfg"])

    runs_constructor = has_own_class and not is_ported
    policy = policy_of(agent, as_classes=runs_constructor)
    if runs_constructor:
        own = {name: value for name, value in algorithm.items() if name not in known}
        policy["rsl_rl_algorithm"] = own | {"class_name": qualified(algorithm["class_name"])}
    if algorithm.get("share_cnn_encoders"):
        policy["share_cnn"], policy["critic"]["cnn"] = True, policy["actor"].get("cnn")
    return {"policy": policy, "ppo": ppo}


def _for_distillation(agent: dict[str, Any]) -> dict[str, Any]:
    algorithm, teacher = agent["algorithm"], actor_of(agent, "teacher")
    own = {name: value for name, value in algorithm.items() if name in DistillationConfig.__dataclass_fields__}
    check_fields("algorithm.", algorithm, (*own, "grad_reduce_bucket_mb"))
    teacher.pop("init_std", None)  # It is never used, and is often zero.
    return {
        "algorithm": "distillation",
        "distillation": {"gradient_length": 15} | own | {"max_grad_norm": own.get("max_grad_norm") or None},
        "policy": actor_of(agent, "student"),
        "teacher_policy": teacher,
    }
