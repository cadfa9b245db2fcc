"""What code on a robot needs beside the weights. Training saves it, so that export needs no simulator."""

import importlib
from typing import Any

from isaac_collect.envs.base import Env
from isaac_collect.envs.mjlab import MjlabEnv
from isaac_collect.envs.motion import motion_command

MOTION_OUTPUTS = ("joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w")


def describe_deployment(env: Env) -> dict[str, Any]:
    """mjlab's ONNX metadata, in its own spelling, and a tracking task's reference motion."""
    if not isinstance(env, MjlabEnv):
        return {}
    exporter = importlib.import_module("mjlab.rl.exporter_utils")
    try:
        metadata = exporter.get_base_metadata(env.unwrapped, "local")
    except (KeyError, AssertionError):  # mjlab defines it only for a `robot` with a `joint_pos` action.
        return {}
    deployment = {}
    if (command := motion_command(env.unwrapped)) is not None:
        metadata |= {"anchor_body_name": command.cfg.anchor_body_name, "body_names": list(command.cfg.body_names)}
        deployment["motion"] = {name: getattr(command.motion, name).cpu() for name in MOTION_OUTPUTS}
    texts = {key: exporter.list_to_csv_str(v) if isinstance(v, list) else str(v) for key, v in metadata.items()}
    return deployment | {"metadata": texts}
