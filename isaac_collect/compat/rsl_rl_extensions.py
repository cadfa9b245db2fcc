"""The symmetry and RND objects of rsl_rl's PPO: their settings, and RND's state."""

from typing import Any

import torch
from torch import nn

from isaac_collect.compat.rsl_rl_models import read_normalizer, write_normalizer
from isaac_collect.errors import UsageError
from isaac_collect.learn.mirror import SymmetryConfig
from isaac_collect.policy.layers import ACTIVATIONS
from isaac_collect.policy.rsl_rl_model import overrides


def extensions_of(algorithm: Any) -> dict[str, Any]:
    symmetry, rnd = algorithm.symmetry, algorithm.rnd
    for part in (x for x in (symmetry, rnd) if x and not isinstance(x, dict)):
        if own := overrides(part, "augment_batch", "compute_loss", "get_intrinsic_reward", "get_rnd_state"):
            raise UsageError(f"{type(part).__name__} has its own {own[0]}, which would not run. Port it to ic.PPO.")
    return {"symmetry_cfg": _symmetry_cfg(symmetry) if symmetry else None, "rnd_cfg": _rnd_cfg(rnd) if rnd else None}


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
        mean, count = state["_mean"], state["count"]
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
        mean, var = total / count, (squares / count - (total / count).square()).clamp(min=0)
        state = {"_mean": mean, "_var": var, "_std": var.sqrt(), "count": count[0]}
        theirs.reward_normalizer.emp_norm.load_state_dict(state)
