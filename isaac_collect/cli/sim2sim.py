"""Run the exported files against the task, and compare them with the policy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from isaac_collect.cli.settings import OVERRIDES_HELP, RUN_HELP, config_of, open_run, take_path
from isaac_collect.deploy.bundle import Plain, is_our_controller, read_config, weights_digest
from isaac_collect.deploy.sim2sim import TOLERANCE, Result, compare_with_the_task, config_differences
from isaac_collect.run.assembly import open_task
from isaac_collect.run.checkpoints import Checkpoint, env_state, policy_from
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.sections import ResetsConfig, ValidationConfig
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError, check_count
from isaac_collect.utils.imports import import_callable, require
from isaac_collect.utils.ranks import join_ranks

KEYS = f"""{RUN_HELP}\
  export=<run>  # the folder that export wrote to
  steps=200
  controller=<module:Class>  # your own subclass of the exported Controller
{OVERRIDES_HELP}"""
_NUM_ENVS = 4
_MAX_DIFFERENCES = 8  # of deploy.yaml's, that are listed


def run(overrides: Overrides) -> None:
    folder, checkpoint = open_run(overrides)
    exported = take_path(overrides, "export", folder.path)
    steps = overrides.take("steps", 200)
    check_count("steps", steps)
    controller_name = overrides.take("controller")
    defaults = {"num_envs": _NUM_ENVS, "tf32": False}  # onnxruntime computes in float32.
    config = config_of("sim2sim", folder, overrides, defaults)
    config = replace(config, resets=ResetsConfig(), validation=ValidationConfig())
    deploy = _current_export(exported, checkpoint)
    controller_class = import_callable("controller", controller_name or "isaac_collect.deploy.controller:Controller")
    script = exported / "controller.py"
    if not controller_name and script.exists() and not is_our_controller(script, deploy):
        raise UsageError(f"{script} has been changed. To run it, name it with controller=<module:Class>.")
    with join_ranks(config.env_device) as ranks, open_task(config, ranks) as (env, _):
        env.load_curriculum(env_state(checkpoint))
        policy = policy_from(checkpoint, env.device)
        causes = config_differences(deploy, policy, env)[:_MAX_DIFFERENCES]
        try:
            result = compare_with_the_task(env, policy, controller_class, exported, steps)
        except (KeyError, ValueError, TypeError, NotImplementedError) as error:
            if not causes and not deploy["undescribed"]:
                raise
            raise UsageError("\n  ".join([f"The controller cannot run: {error}", *causes])) from error
    _report(result, causes, steps, deploy)


def _current_export(folder: Path, checkpoint: Checkpoint) -> Plain:
    """Returns deploy.yaml, unless it or policy.onnx is from other weights than the checkpoint's."""
    deploy = read_config(folder)
    if deploy is None or not (folder / "policy.onnx").exists():
        raise UsageError(f"{folder} lacks deploy.yaml or policy.onnx. Run isaac-collect export first.")
    onnx: Any = require("onnxruntime", "export")
    metadata = onnx.InferenceSession(str(folder / "policy.onnx")).get_modelmeta().custom_metadata_map
    weights = weights_digest(policy_from(checkpoint, resolve_device("cpu")).actor)
    for name, origin in (("deploy.yaml", deploy), ("policy.onnx", metadata)):
        if str(origin.get("weights")) != weights:
            raise UsageError(
                f"The export is stale: {name} is from iteration {origin.get('iteration')} of the run "
                f"{origin.get('run')}, and this checkpoint is iteration {checkpoint['iteration']} with other weights. "
                "Export again, or name the exported checkpoint with checkpoint=."
            )
    return deploy


def _report(result: Result, causes: list[str], steps: int, deploy: Plain) -> None:
    largest = result.largest
    print(f"Over {steps} steps with {result.resets} resets, the largest difference is {largest.size:.1e}.")
    for note in deploy["undescribed"]:
        print(f"Not in deploy.yaml: {note}")
    if result.unchecked:
        print(f"The targets of {', '.join(result.unchecked)} could not be checked.")
    if result.first:
        size, step, what = result.first
        causes = [f"The first to differ is {what}, by {size:.1e} on step {step}.", *causes]
    if causes:
        raise UsageError("\n  ".join(["The export does not act as the policy does in this task.", *causes]))
    print(f"The export agrees with the policy to {TOLERANCE:.0e}.")
