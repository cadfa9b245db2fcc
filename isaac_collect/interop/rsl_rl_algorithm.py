"""rsl_rl's algorithm objects: whether ours can stand in for one, its settings, and its optimizer's state."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from isaac_collect.algorithms.distillation import DistillationConfig
from isaac_collect.algorithms.ppo.config import PPOConfig
from isaac_collect.algorithms.symmetry import SymmetryConfig
from isaac_collect.interop.rsl_rl_models import read_normalizer, write_normalizer
from isaac_collect.policy.layers import ACTIVATIONS
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import plain_names

OPTIMIZERS: dict[str, Any] = {name.lower(): getattr(torch.optim, name) for name in ("Adam", "AdamW", "SGD", "RMSprop")}
_CONFIGS: dict[str, Any] = {"PPO": PPOConfig, "Distillation": DistillationConfig}
_MOMENTS = {"sgd": {}, "rmsprop": {"square_avg": "exp_avg_sq"}}  # torch's names -> ours
_ADAMS_MOMENTS = {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}
_ONLY_SPEED = ("lr", "params", "foreach", "fused", "capturable", "initial_lr", "param_names")
# The methods of an algorithm, beside `update`, that do not run when we learn
BYPASSED = ("act", "process_env_step", "compute_returns", "reduce_parameters", "broadcast_parameters")
_OTHER_ARGUMENTS = (
    *("actor", "critic", "policy", "storage", "device", "multi_gpu_cfg", "grad_reduce_bucket_mb"),
    *("student", "teacher", "rnd_cfg", "symmetry_cfg", "kwargs"),
)
_HOW_TO_PORT = (
    "Port it: derive a class from ic.PPO, override prepare(batch) or loss(minibatch), and name it with "
    "algorithm=module:Class. The manual's page your_own.md shows how."
)


def stock_class(kind: type) -> Any:
    """rsl_rl's class that it derives from, or None."""
    return next((base for base in kind.__mro__ if base.__module__.startswith("rsl_rl.")), None)


def check_class(kind: type, is_ported: bool = False) -> str:
    """For the launcher, which runs in place of its training methods. Returns the name of its stock class.

    Its constructor, `save` and `load` are its own business.
    """
    stock = stock_class(kind)
    if stock is None or stock.__name__ not in _CONFIGS:
        raise UsageError(f"isaac_collect cannot stand in for the algorithm {kind.__name__}. {_HOW_TO_PORT}")
    if is_ported:
        return stock.__name__
    own = [name for name in (*BYPASSED, "update") if getattr(kind, name, None) is not getattr(stock, name, None)]
    if own:
        raise UsageError(f"{kind.__name__} has its own {' and '.join(own)}, which would not run. {_HOW_TO_PORT}")
    known = (*plain_names(_CONFIGS[stock.__name__]), *_OTHER_ARGUMENTS)
    added = [name for name in inspect.signature(stock).parameters if name not in known]
    if added:
        raise UsageError(
            f"The installed rsl_rl's {stock.__name__} takes {', '.join(added)}, so it is a fork or a newer version, "
            f"whose changes would not run. {_HOW_TO_PORT}"
        )
    return stock.__name__


def settings_of(algorithm: Any, stock: str) -> dict[str, Any]:
    """Read from the object, so that they include what a script has changed. The learning rate is left out."""
    settings = {name: getattr(algorithm, name) for name in _names_in_both(stock) if hasattr(algorithm, name)}
    settings["optimizer"] = kind_of(algorithm.optimizer)
    if stock == "Distillation":
        if algorithm.loss_fn not in (nn.functional.mse_loss, nn.functional.huber_loss):
            raise UsageError("The algorithm's loss_fn has been replaced, and would not run. Use mse or huber.")
        loss_type = algorithm.loss_fn.__name__.removesuffix("_loss")
        return settings | {"loss_type": loss_type, "max_grad_norm": settings["max_grad_norm"] or None}
    if settings["desired_kl"] is None:
        settings["schedule"] = "fixed"
    # rsl_rl 3 has one module for both networks, and clips its gradient as a whole.
    return settings | {"joint_grad_norm": hasattr(algorithm, "policy")} | extensions_of(algorithm)


@cache
def _names_in_both(stock: str) -> list[str]:
    """A lab's own attribute is no setting of ours, even if it has the name of one."""
    theirs = inspect.signature(getattr(sys.modules["rsl_rl.algorithms"], stock)).parameters
    return [name for name in plain_names(_CONFIGS[stock]) if name in theirs and name != "learning_rate"]


@cache
def _defaults(kind: str) -> dict[str, Any]:
    return OPTIMIZERS[kind]([torch.zeros(1)]).defaults


def kind_of(optimizer: Any, followed: tuple[str, ...] = (*_ONLY_SPEED, "weight_decay")) -> str:
    name = type(optimizer).__name__
    if type(optimizer) not in OPTIMIZERS.values():
        raise UsageError(f"isaac_collect lacks the optimizer {name}, and has only {', '.join(OPTIMIZERS)}.")
    defaults = _defaults(name.lower())
    for group in optimizer.param_groups:
        changed = [key for key, x in defaults.items() if key not in followed and group.get(key, x) != x]
        if changed:
            raise UsageError(f"The {name} optimizer has its own {changed[0]}, which isaac_collect lacks.")
    return name.lower()


def check_parameters(optimizer: Any, *models: nn.Module) -> None:
    """After the trained model come those that rsl_rl's optimizer may hold without training them."""
    theirs = {id(p) for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
    trained, *others = ({id(p) for p in model.parameters() if p.requires_grad} for model in models)
    if not trained <= theirs <= trained.union(*others):
        raise UsageError(
            "rsl_rl's optimizer does not hold just the models' trainable parameters. "
            "Register each one in a model, and freeze those that should not train with requires_grad_(False)."
        )


def read_optimizer(optimizer: Any, parameters: Mapping[str, nn.Parameter]) -> dict[str, Any]:
    """Its moments in our optimizer's form. `parameters` are its own, under our names."""
    kind = kind_of(optimizer)
    states = {name: optimizer.state.get(p, {}) for name, p in parameters.items()}
    moments = {ours: {name: torch.zeros_like(p) for name, p in parameters.items()} for ours in _ADAMS_MOMENTS}
    for theirs, ours in _MOMENTS.get(kind, _ADAMS_MOMENTS).items():
        moments[ours] |= {name: state[theirs] for name, state in states.items() if theirs in state}
    steps = [count for name, count in steps_of(optimizer, parameters).items() if parameters[name].requires_grad]
    return moments | {"kind": kind, "step": min(filter(None, steps), default=0.0)}


def steps_of(optimizer: Any, parameters: Mapping[str, nn.Parameter]) -> dict[str, float]:
    """They differ where some were frozen, and where rsl_rl 5 has stepped a shared one twice."""
    return {name: float(optimizer.state.get(p, {}).get("step", 0)) for name, p in parameters.items()}


def options_of(optimizer: Any, parameters: Mapping[str, nn.Parameter], values: Sequence[float]) -> dict[str, float]:
    """From a value for each of its groups, one for each parameter."""
    by_id = {id(p): value for group, value in zip(optimizer.param_groups, values) for p in group["params"]}
    return {name: by_id[id(p)] for name, p in parameters.items() if id(p) in by_id}


def write_optimizer(
    optimizer: Any, parameters: Mapping[str, Any], state: Mapping[str, Any], extra_steps: Mapping[str, float] = {}
) -> None:
    names = _MOMENTS.get(state["kind"], _ADAMS_MOMENTS)
    step = float(state["step"])
    if names:
        for name in state["exp_avg"]:
            moments = {theirs: state[ours][name].clone() for theirs, ours in names.items()}
            optimizer.state[parameters[name]] = {"step": torch.tensor(step + extra_steps.get(name, 0)), **moments}


def extensions_of(algorithm: Any) -> dict[str, Any]:
    symmetry = algorithm.symmetry
    rnd = algorithm.rnd
    if rnd:
        _check_rnd(rnd, optimizer_of_rnd(algorithm))
    return {"symmetry_cfg": _symmetry_cfg(symmetry) if symmetry else None, "rnd_cfg": _rnd_cfg(rnd) if rnd else None}


def _check_rnd(rnd: Any, optimizer: Any) -> None:
    is_frozen = not all(p.requires_grad for p in rnd.predictor.parameters())
    is_frozen |= rnd.training and not (rnd.state_normalizer.training and rnd.reward_normalizer.training)
    if is_frozen or kind_of(optimizer, _ONLY_SPEED) != "adam" or len(optimizer.param_groups) > 1:
        raise UsageError("RND has frozen parts or an optimizer of its own, which isaac_collect lacks.")


def _symmetry_cfg(symmetry: Any) -> dict[str, Any]:
    fields = symmetry | {"env": symmetry["_env"]} if isinstance(symmetry, dict) else vars(symmetry)  # a dict in 3
    return {name: fields[name] for name in SymmetryConfig.__dataclass_fields__ if name in fields}


def _rnd_cfg(rnd: Any) -> dict[str, Any]:
    names = {kind: name for name, kind in ACTIVATIONS.items()} | {nn.ELU: "elu"}
    dims = {
        f"{name}_hidden_dims": [x.out_features for x in getattr(rnd, name) if isinstance(x, nn.Linear)][:-1]
        for name in ("predictor", "target")
    }
    return dims | {
        "weight": rnd.initial_weight,
        "weight_schedule": dict(rnd.weight_scheduler_params) if rnd.weight_scheduler else None,
        "step_dt": 1.0,  # rsl_rl has applied it.
        "activation": names[type(rnd.predictor[1])],
        **{name: getattr(rnd, name) for name in ("num_outputs", "state_normalization", "reward_normalization")},
    }


def optimizer_of_rnd(algorithm: Any) -> Any:
    return getattr(algorithm, "rnd_optimizer", None) or algorithm.rnd.optimizer


@torch.no_grad()
def read_rnd(ours: Any, theirs: Any) -> None:
    for name in ("predictor", "target"):
        getattr(ours, name).load_state_dict(getattr(theirs, name).state_dict())
    ours.steps.fill_(theirs.update_counter)
    if theirs.state_normalization:
        read_normalizer(ours.normalizer, theirs.state_normalizer)
    if theirs.reward_normalization:
        state = {name: x.double().sum() for name, x in theirs.reward_normalizer.emp_norm.state_dict().items()}
        mean = state["_mean"]
        count = state["count"]
        ours.return_moments.copy_(torch.stack([count, count * mean, count * (state["_var"] + mean.square())]))


@torch.inference_mode()
def write_rnd(ours: Any, theirs: Any) -> None:
    for name in ("predictor", "target"):
        getattr(theirs, name).load_state_dict(getattr(ours, name).state_dict())
    theirs.update_counter = int(ours.steps)
    if theirs.state_normalization:
        write_normalizer(ours.normalizer, theirs.state_normalizer)
    count, total, squares = ours.return_moments.view(3, 1)
    if theirs.reward_normalization and count:
        mean = total / count
        var = (squares / count - (total / count).square()).clamp(min=0)
        state = {"_mean": mean, "_var": var, "_std": var.sqrt(), "count": count[0]}
        theirs.reward_normalizer.emp_norm.load_state_dict(state)
