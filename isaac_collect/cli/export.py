"""Write policy.onnx and policy.pt, or a checkpoint for rsl_rl. Needs no simulator."""

from pathlib import Path

import torch

from isaac_collect.cli.settings import RUN_HELP, open_run, take_path
from isaac_collect.interop.rsl_rl_checkpoint import for_rsl_rl
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.run.checkpoints import Checkpoint, env_state, named_optimizer_state, policy_from
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.trust import remove_from_sys_path
from isaac_collect.run.export import export_policy
from isaac_collect.run.folder import write_atomically
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import check_choice

KEYS = f"""{RUN_HELP}\
  out=<run>
  format=onnx  # with TorchScript. rsl_rl writes model_<iteration>.pt, which rsl_rl can play and resume
  imports=[module]  # allow the run to import it
"""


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
        report_lines = export_policy(policy, out, checkpoint["deployment"])
        print("\n".join(report_lines))
    else:
        _export_for_rsl_rl(policy, checkpoint, out)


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
