"""What code on a robot needs beside the weights. Training saves it, so that export needs no simulator."""

import importlib
from types import SimpleNamespace
from typing import Any

from isaac_collect.envs.base import Env
from isaac_collect.envs.sims.mjlab import MjlabEnv
from isaac_collect.envs.sims.motion import motion_command
from isaac_collect.tensors import Key

MOTION_OUTPUTS = ("joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w")


def describe_deployment(env: Env, read: list[Key]) -> dict[str, Any]:
    """mjlab's ONNX metadata, in its own spelling, and a tracking task's reference motion.

    `read` are the observations that the actor joins into its vector.
    """
    return {"clip_actions": env.clip_actions} | (_of_mjlab(env, read) if isinstance(env, MjlabEnv) else {})


def _of_mjlab(env: Env, read: list[Key]) -> dict[str, Any]:
    exporter = importlib.import_module("mjlab.rl.exporter_utils")
    try:
        metadata = _metadata(exporter, env.unwrapped, read)
    except (KeyError, AssertionError):  # mjlab defines it only for a `robot` with a `joint_pos` action.
        return {}
    deployment: dict[str, Any] = {"describes_the_actor": True}
    if (command := motion_command(env.unwrapped)) is not None:
        metadata |= {"anchor_body_name": command.cfg.anchor_body_name, "body_names": list(command.cfg.body_names)}
        deployment["motion"] = {name: getattr(command.motion, name).cpu() for name in MOTION_OUTPUTS}
    texts = {key: exporter.list_to_csv_str(v) if isinstance(v, list) else str(v) for key, v in metadata.items()}
    return deployment | {"metadata": texts}


def _metadata(exporter: Any, env: Any, read: list[Key]) -> dict[str, Any]:
    """mjlab describes the group called `actor`, so it is shown each group that is really read under that name."""
    manager = env.observation_manager

    def described(group: str, terms: list[str]) -> dict[str, Any]:
        view = SimpleNamespace(
            active_terms={"actor": list(terms)}, get_term_cfg=lambda _, term: manager.get_term_cfg(group, term)
        )
        return exporter.get_base_metadata(SimpleNamespace(**vars(env) | {"observation_manager": view}), "local")

    metadata = described("", [])
    for group, *term in read:
        for name, values in described(group, term or manager.active_terms[group]).items():
            if name.startswith("observation_"):
                metadata[name] += values
    return metadata
