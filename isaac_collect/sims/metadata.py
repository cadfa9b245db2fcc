"""The texts that policy.onnx carries, in the spelling of mjlab's exports. They repeat a task's `description`."""

import math
from typing import Any

from isaac_collect.utils.tensors import Key


def _text(value: Any, separator: str = ",") -> str:
    if isinstance(value, list):
        return separator.join(_text(x, ";") for x in value)
    return "nan" if value is None else str(value)


def onnx_metadata(description: dict, actor_keys: list[Key], configs: dict[tuple[str, str], Any]) -> dict[str, str]:
    """Returns the metadata for the observations that the actor reads. `configs` has each term's, by (group, name)."""
    groups = description["groups"]
    keys = [(group, name) for group, *term in actor_keys if group in groups for name in term or groups[group]["terms"]]
    terms = [groups[group]["terms"][name] for group, name in keys]
    actions = description["actions"].values()
    joints = description["joints"]
    values = {
        "run_path": "local",
        "joint_names": joints.get("joint_names", []),
        "joint_stiffness": joints.get("stiffness", []),
        "joint_damping": joints.get("damping", []),
        "default_joint_pos": joints.get("default_joint_pos", []),
        "command_names": list(description["commands"]),
        "observation_names": [name for _, name in keys],
        "observation_terms_scale": [x["scale"] if len(set(x["scale"])) > 1 else x["scale"][0] for x in terms],
        "observation_terms_flatten_history_dim": [float(configs[key].flatten_history_dim) for key in keys],
        "observation_terms_history_length": [configs[key].history_length for key in keys],  # 0 for none
        "observation_terms_clip": [x["clip"] or [-math.inf, math.inf] for x in terms],
        "action_scale": [x for term in actions for x in term["scale"] or [None] * term["width"]],
    }
    return {name: _text(value) for name, value in values.items()}
