"""Reads rsl_rl's algorithm objects: whether our learner can stand in for one, its settings, and its state."""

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
_MOMENTS = {"sgd": {}, "rmsprop": {"square_avg": "exp_avg_sq"}}  # by optimizer: torch's names -> ours
_ADAM_MOMENTS = {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}
# Options of a torch optimizer that may differ from their defaults
_HARMLESS_OPTIONS = ("lr", "params", "foreach", "fused", "capturable", "initial_lr", "param_names")
# The methods of an algorithm, beside `update`, that do not run when we learn
BYPASSED = ("act", "process_env_step", "compute_returns", "reduce_parameters", "broadcast_parameters")
# The known arguments of rsl_rl's constructors that are not plain settings of ours
_OTHER_ARGUMENTS = (
    *("actor", "critic", "policy", "storage", "device", "multi_gpu_cfg", "grad_reduce_bucket_mb"),
    *("student", "teacher", "rnd_cfg", "symmetry_cfg", "kwargs"),
)
_HOW_TO_PORT = (
    "Port it: derive a class from ic.PPO, override prepare(batch) or loss(minibatch), and name it with "
    "algorithm=module:Class. The manual's page your_own.md shows how."
)


def stock_class(cls: type) -> Any:
    """Returns the class of rsl_rl's that `cls` derives from, or None."""
    return next((base for base in cls.__mro__ if base.__module__.startswith("rsl_rl.")), None)


def check_class(cls: type, is_ported: bool = False) -> str:
    """Returns the name of an algorithm's stock class, and raises if the launcher would skip any of its changes.

    The launcher runs in place of its training methods. Its constructor, `save` and `load` may be overridden.
    `is_ported` says that `algorithm=` names the user's port of the class to our learner, so its changes are not lost.
    """
    stock = stock_class(cls)
    if stock is None or stock.__name__ not in _CONFIGS:
        raise UsageError(f"isaac_collect cannot stand in for the algorithm {cls.__name__}. {_HOW_TO_PORT}")
    if is_ported:
        return stock.__name__
    overridden = [name for name in (*BYPASSED, "update") if getattr(cls, name, None) is not getattr(stock, name, None)]
    if overridden:
        raise UsageError(f"{cls.__name__} has its own {' and '.join(overridden)}, which would not run. {_HOW_TO_PORT}")
    known = (*plain_names(_CONFIGS[stock.__name__]), *_OTHER_ARGUMENTS)
    added = [name for name in inspect.signature(stock).parameters if name not in known]
    if added:
        raise UsageError(
            f"The installed rsl_rl's {stock.__name__} takes {', '.join(added)}, so it is a fork or a newer version, "
            f"whose changes would not run. {_HOW_TO_PORT}"
        )
    return stock.__name__


def settings_of(algorithm: Any, stock: str) -> dict[str, Any]:
    """Returns an algorithm's settings, without the learning rate.

    They are read from the object, so that they include what a script has changed.
    """
    settings = {name: getattr(algorithm, name) for name in _shared_setting_names(stock) if hasattr(algorithm, name)}
    settings["optimizer"] = optimizer_kind(algorithm.optimizer)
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
def _shared_setting_names(stock: str) -> list[str]:
    """Returns the settings that both the stock class and our config take.

    An attribute that a subclass adds is no setting of ours, even if it has the name of one.
    """
    arguments = inspect.signature(getattr(sys.modules["rsl_rl.algorithms"], stock)).parameters
    return [name for name in plain_names(_CONFIGS[stock]) if name in arguments and name != "learning_rate"]


@cache
def _optimizer_defaults(kind: str) -> dict[str, Any]:
    return OPTIMIZERS[kind]([torch.zeros(1)]).defaults


def optimizer_kind(optimizer: Any, followed: tuple[str, ...] = (*_HARMLESS_OPTIONS, "weight_decay")) -> str:
    """Returns our name for a torch optimizer. Raises if an option outside `followed` differs from its default."""
    name = type(optimizer).__name__
    if type(optimizer) not in OPTIMIZERS.values():
        raise UsageError(f"isaac_collect lacks the optimizer {name}, and has only {', '.join(OPTIMIZERS)}.")
    defaults = _optimizer_defaults(name.lower())
    for group in optimizer.param_groups:
        changed = [key for key, x in defaults.items() if key not in followed and group.get(key, x) != x]
        if changed:
            raise UsageError(f"The {name} optimizer has its own {changed[0]}, which isaac_collect lacks.")
    return name.lower()


def check_parameters(optimizer: Any, *models: nn.Module) -> None:
    """Raises unless rsl_rl's optimizer holds exactly the trainable parameters of the first model.

    It may also hold those of the other models, which it does not train.
    """
    optimized = {id(p) for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
    trained, *others = ({id(p) for p in model.parameters() if p.requires_grad} for model in models)
    if not trained <= optimized <= trained.union(*others):
        raise UsageError(
            "rsl_rl's optimizer does not hold just the models' trainable parameters. "
            "Register each one in a model, and freeze those that should not train with requires_grad_(False)."
        )


def read_optimizer(optimizer: Any, parameters: Mapping[str, nn.Parameter]) -> dict[str, Any]:
    """Returns a torch optimizer's moments in our optimizer's form. `parameters` are its parameters, under our names."""
    kind = optimizer_kind(optimizer)
    states = {name: optimizer.state.get(p, {}) for name, p in parameters.items()}
    moments = {key: {name: torch.zeros_like(p) for name, p in parameters.items()} for key in _ADAM_MOMENTS}
    for torch_key, key in _MOMENTS.get(kind, _ADAM_MOMENTS).items():
        moments[key] |= {name: state[torch_key] for name, state in states.items() if torch_key in state}
    steps = [count for name, count in steps_of(optimizer, parameters).items() if parameters[name].requires_grad]
    return moments | {"kind": kind, "step": min(filter(None, steps), default=0.0)}


def steps_of(optimizer: Any, parameters: Mapping[str, nn.Parameter]) -> dict[str, float]:
    """Returns each parameter's step count.

    The counts differ where some were frozen, and where rsl_rl 5 has stepped a shared parameter twice.
    """
    return {name: float(optimizer.state.get(p, {}).get("step", 0)) for name, p in parameters.items()}


def options_of(optimizer: Any, parameters: Mapping[str, nn.Parameter], values: Sequence[float]) -> dict[str, float]:
    """Spreads a value for each of the optimizer's groups into one for each parameter, by name."""
    by_id = {id(p): value for group, value in zip(optimizer.param_groups, values) for p in group["params"]}
    return {name: by_id[id(p)] for name, p in parameters.items() if id(p) in by_id}


def write_optimizer(
    optimizer: Any, parameters: Mapping[str, Any], state: Mapping[str, Any], extra_steps: Mapping[str, float] = {}
) -> None:
    """Copies our optimizer's `state` into a torch optimizer. `extra_steps` adds to single parameters' step counts."""
    names = _MOMENTS.get(state["kind"], _ADAM_MOMENTS)
    step = float(state["step"])
    if names:
        for name in state["exp_avg"]:
            moments = {torch_key: state[key][name].clone() for torch_key, key in names.items()}
            optimizer.state[parameters[name]] = {"step": torch.tensor(step + extra_steps.get(name, 0)), **moments}


def extensions_of(algorithm: Any) -> dict[str, Any]:
    """Returns the settings of a PPO's symmetry and RND, with None for one that is off."""
    settings: dict[str, Any] = {"symmetry_cfg": None, "rnd_cfg": None}
    symmetry = algorithm.symmetry
    rnd = algorithm.rnd
    if rnd:
        _check_rnd(rnd, optimizer_of_rnd(algorithm))
        settings["rnd_cfg"] = _rnd_cfg(rnd)
    if symmetry:
        settings["symmetry_cfg"] = _symmetry_cfg(symmetry)
    return settings


def _check_rnd(rnd: Any, optimizer: Any) -> None:
    is_frozen = not all(p.requires_grad for p in rnd.predictor.parameters())
    is_frozen |= rnd.training and not (rnd.state_normalizer.training and rnd.reward_normalizer.training)
    if is_frozen or optimizer_kind(optimizer, _HARMLESS_OPTIONS) != "adam" or len(optimizer.param_groups) > 1:
        raise UsageError("RND has frozen parts or an optimizer of its own, which isaac_collect lacks.")


def _symmetry_cfg(symmetry: Any) -> dict[str, Any]:
    is_version_3 = isinstance(symmetry, dict)
    fields = symmetry | {"env": symmetry["_env"]} if is_version_3 else vars(symmetry)
    return {name: fields[name] for name in SymmetryConfig.__dataclass_fields__ if name in fields}


def _rnd_cfg(rnd: Any) -> dict[str, Any]:
    names = {cls: name for name, cls in ACTIVATIONS.items()} | {nn.ELU: "elu"}
    dims = {
        f"{name}_hidden_dims": [x.out_features for x in getattr(rnd, name) if isinstance(x, nn.Linear)][:-1]
        for name in ("predictor", "target")
    }
    return dims | {
        "weight": rnd.initial_weight,
        "weight_schedule": dict(rnd.weight_scheduler_params) if rnd.weight_scheduler else None,
        "step_dt": 1.0,  # rsl_rl has already multiplied the weight by the env's step_dt.
        "activation": names[type(rnd.predictor[1])],
        **{name: getattr(rnd, name) for name in ("num_outputs", "state_normalization", "reward_normalization")},
    }


def optimizer_of_rnd(algorithm: Any) -> Any:
    return getattr(algorithm, "rnd_optimizer", None) or algorithm.rnd.optimizer


@torch.no_grad()
def read_rnd(model: Any, rsl_rnd: Any) -> None:
    """Copies the weights, the step count and the normalisers of rsl_rl's RND into `model`."""
    for name in ("predictor", "target"):
        getattr(model, name).load_state_dict(getattr(rsl_rnd, name).state_dict())
    model.steps.fill_(rsl_rnd.update_counter)
    if rsl_rnd.state_normalization:
        read_normalizer(model.normalizer, rsl_rnd.state_normalizer)
    if rsl_rnd.reward_normalization:
        state = {name: x.double().sum() for name, x in rsl_rnd.reward_normalizer.emp_norm.state_dict().items()}
        mean = state["_mean"]  # rsl_rl keeps a mean and a variance. We keep the count, the sum and the sum of squares.
        count = state["count"]
        model.return_moments.copy_(torch.stack([count, count * mean, count * (state["_var"] + mean.square())]))


@torch.inference_mode()
def write_rnd(model: Any, rsl_rnd: Any) -> None:
    """Copies the weights, the step count and the normalisers of `model` into rsl_rl's RND."""
    for name in ("predictor", "target"):
        getattr(rsl_rnd, name).load_state_dict(getattr(model, name).state_dict())
    rsl_rnd.update_counter = int(model.steps)
    if rsl_rnd.state_normalization:
        write_normalizer(model.normalizer, rsl_rnd.state_normalizer)
    count, total, squares = model.return_moments.view(3, 1)
    if rsl_rnd.reward_normalization and count:
        mean = total / count
        var = (squares / count - (total / count).square()).clamp(min=0)
        state = {"_mean": mean, "_var": var, "_std": var.sqrt(), "count": count[0]}
        rsl_rnd.reward_normalizer.emp_norm.load_state_dict(state)
