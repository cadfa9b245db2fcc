"""Checkpoints of rsl_rl, in its old and its current layout."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isaac_collect.errors import UsageError
from isaac_collect.policy.actor_critic import ROLES, ActorCritic

# their name -> ours.
_OLD = [
    (r"^(actor|critic)\.(\d+)\.", r"\1.mlp.\2."),
    (r"^memory_a\.", "actor.rnn."),
    (r"^memory_c\.", "critic.rnn."),
    (r"^(actor|critic)_obs_normalizer\.", r"\1.obs_normalizer."),
    (r"^(log_std|std)$", r"actor.distribution.\1_param"),
]
_CURRENT = [
    (r"\.rnn\.rnn\.", ".rnn."),
    (r"\.obs_normalizer\._?", ".normalizer."),
    (r"^actor\.(std|log_std)$", r"actor.distribution.\1_param"),
]


def _read(path: str) -> dict[str, Tensor]:
    """Both networks' tensors, under our names."""
    if not Path(path).is_file():
        raise UsageError(f"init_from={path} is not a file. Name one of rsl_rl's model_<iteration>.pt files.")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UsageError(
            f"{path} is damaged, or holds more than tensors and plain values. Use rsl_rl's model_<iteration>.pt."
        ) from error
    if isinstance(saved, dict) and "model_state_dict" in saved:
        state, renames = dict(saved["model_state_dict"]), _OLD + _CURRENT[:2]
        separate = {
            "actor": ["obs_norm_state_dict"],
            "critic": ["critic_obs_norm_state_dict", "privileged_obs_norm_state_dict"],
        }
        for role, names in separate.items():  # before rsl_rl 3
            state |= {f"{role}.obs_normalizer.{k}": v for name in names for k, v in saved.get(name, {}).items()}
    elif isinstance(saved, dict) and all(f"{role}_state_dict" in saved for role in ROLES):
        state = {f"{role}.{k}": v for role in ROLES for k, v in saved[f"{role}_state_dict"].items()}
        renames = _CURRENT
    else:
        raise UsageError(f"{path} is not a checkpoint of rsl_rl's PPO. To continue a run of ours, use resume=.")
    for pattern, ours in renames:
        state = {re.sub(pattern, ours, name): value for name, value in state.items()}
    for role in ROLES:
        groups = dict.fromkeys(name.split(".")[2] for name in state if name.startswith(f"{role}.cnns."))
        for index, group in enumerate(groups):
            state = {name.replace(f"{role}.cnns.{group}.", f"{role}.cnns.{index}."): v for name, v in state.items()}
    return {name: value for name, value in state.items() if not name.endswith("normalizer.std")}


def infer_settings(path: str) -> dict[str, Any]:
    """The policy settings that the weights reveal. The activation is not among them."""
    state, settings = _read(path), dict[str, Any]()
    for role in ROLES:
        widths = [len(v) for name, v in state.items() if re.fullmatch(rf"{role}\.mlp\.\d+\.weight", name)]
        settings[role] = {"hidden_dims": widths[:-1], "normalize_obs": f"{role}.normalizer.mean" in state, "rnn": None}
        if layers := [v for name, v in state.items() if name.startswith(f"{role}.rnn.weight_hh")]:
            gates, hidden = layers[0].shape
            settings[role] |= {
                "rnn": "lstm" if gates == 4 * hidden else "gru",
                "rnn_hidden_dim": hidden,
                "rnn_num_layers": len(layers),
            }
    kinds = [
        kind for kind, name in (("scalar", "std"), ("log", "log_std")) if f"actor.distribution.{name}_param" in state
    ]
    return settings | {"state_dependent_std": not kinds} | ({"std_type": kinds[0]} if kinds else {})


def load_rsl_rl_weights(policy: ActorCritic, path: str) -> None:
    state, ours = _read(path), policy.state_dict()
    if getattr(policy.actor.distribution, "log", False) and "actor.distribution.log_std_param" in state:
        state["actor.distribution.std_param"] = state.pop("actor.distribution.log_std_param")
    state = {name: v.squeeze(0) if ".normalizer." in name and v.dim() == 2 else v for name, v in state.items()}
    for name in sorted((ours.keys() | state.keys()) - {"version"}):
        here, there = (list(side[name].shape) if name in side else "absent" for side in (ours, state))
        if here != there:
            raise UsageError(
                f"{path} does not fit this policy: {name} is {there} there, and {here} here. "
                "Use the task, observation groups and policy settings that it was trained with."
            )
    policy.load_state_dict(state | {"version": ours["version"]})
