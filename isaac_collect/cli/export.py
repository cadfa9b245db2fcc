"""Write policy.onnx, deploy.yaml and a controller for a robot, or a checkpoint for rsl_rl. Needs no simulator."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from isaac_collect.cli.settings import RUN_HELP, config_of, open_run, take_path
from isaac_collect.deploy.export import export_policy
from isaac_collect.interop.rsl_rl_checkpoint import for_rsl_rl
from isaac_collect.policy.actor_critic import ActorCritic, check_inputs
from isaac_collect.run.assembly import open_task
from isaac_collect.run.checkpoints import (
    FORMAT,
    Checkpoint,
    check_format,
    env_state,
    named_optimizer_state,
    policy_from,
)
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.sections import ResetsConfig, ValidationConfig
from isaac_collect.run.config.trust import remove_from_sys_path
from isaac_collect.run.folder import RunFolder, write_atomically
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.ranks import join_ranks

KEYS = f"""{RUN_HELP}\
  out=<run>
  format=onnx  # with TorchScript. rsl_rl writes model_<iteration>.pt, which rsl_rl can play and resume
  imports=[module]  # allow the run to import it
"""
_NUM_ENVS = 4  # More than one, so that a randomised value shows as such.


def run(overrides: Overrides) -> None:
    folder, checkpoint = open_run(overrides)
    out = take_path(overrides, "out", folder.path)
    file_format = overrides.take("format", "onnx")
    check_choice("format", file_format, ("onnx", "rsl_rl"))
    for key in overrides.merged():  # The known keys have been taken, so any that is left is refused.
        check_choice("key", key, ("run", "checkpoint", "out", "format", "imports"))
    remove_from_sys_path(folder.path)  # so that no file in the run's folder is imported in place of a package
    policy = policy_from(checkpoint, resolve_device("cpu"))
    if file_format == "onnx":
        report_lines = export_policy(policy, out, _with_a_description(policy, folder, checkpoint, overrides))
        print("\n".join(report_lines))
    else:
        _export_for_rsl_rl(policy, checkpoint, out)


def _with_a_description(policy: ActorCritic, folder: RunFolder, checkpoint: Checkpoint, overrides: Overrides) -> dict:
    """Returns the policy's `deployment`. An older run has no description of its task, so its env is built once."""
    if "action_bounds" in policy.deployment:
        return policy.deployment
    stored = folder.path / "deployment.pt"
    if not stored.exists():
        try:
            deployment = _read_from_the_env(policy, folder, checkpoint, overrides)
        except UsageError as error:
            return policy.deployment | {"not_described": f"this older run's env must be built once, but: {error}"}
        if not os.access(folder.path, os.W_OK):
            return policy.deployment | deployment
        write_atomically(stored, lambda file: torch.save({"format": FORMAT, "deployment": deployment}, file))
    saved = torch.load(stored, weights_only=True)
    check_format(saved["format"], stored)
    return policy.deployment | saved["deployment"]


def _read_from_the_env(policy: ActorCritic, folder: RunFolder, checkpoint: Checkpoint, overrides: Overrides) -> dict:
    config = config_of("sim2sim", folder, overrides, {"num_envs": _NUM_ENVS})
    config = replace(config, resets=ResetsConfig(), validation=ValidationConfig())
    with join_ranks(config.env_device) as ranks, open_task(config, ranks) as (env, _):
        check_inputs(policy.actor.inputs, env.spec, "policy")
        env.load_curriculum(env_state(checkpoint))
        with env.holding_curriculum():
            env.reset()  # sets the commands' ranges
            return env.deployment(policy.actor.vector_keys)


def _export_for_rsl_rl(policy: ActorCritic, checkpoint: Checkpoint, out: Path) -> None:
    """Writes `model_<iteration>.pt` into the folder `out`."""
    # `infos` is the free-form entry of an rsl_rl checkpoint. mjlab's runner restores its curriculum from it.
    counters = env_state(checkpoint).get("env")
    infos = counters
    if counters:
        infos = {"env_state": {"common_step_counter": counters["common_step_counter"]}}
    saved = for_rsl_rl(policy, named_optimizer_state(checkpoint, policy), checkpoint["iteration"], infos)
    out.mkdir(parents=True, exist_ok=True)
    path = out / f"model_{checkpoint['iteration']}.pt"
    write_atomically(path, lambda file: torch.save(saved, file))
    print(f"Wrote {path}. rsl_rl's agent config must describe these networks:")
    print(f"Actor: {policy.actor.describe()}\nCritic: {policy.critic.describe()}")
