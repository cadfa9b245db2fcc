"""Write policy.onnx and policy.pt, or a checkpoint for rsl_rl. Needs no simulator."""

import torch

from isaac_collect.cli.settings import RUN_KEYS, open_run, take_path
from isaac_collect.interop.rsl_rl_checkpoint import for_rsl_rl
from isaac_collect.run.checkpoints import env_state, named_optimizer_state, policy_from
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.trust import keep_off_the_path
from isaac_collect.run.export import export_policy
from isaac_collect.run.folder import write_atomically
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import check_choice

KEYS = f"""{RUN_KEYS}\
  out=<run>
  format=onnx  # with TorchScript. rsl_rl writes model_<iteration>.pt, which rsl_rl can play and resume
  imports=[module]  # allow the run to import it
"""


def run(given: Overrides) -> None:
    folder, checkpoint = open_run(given)
    out = take_path(given, "out", folder.path)
    kind = given.take("format", "onnx")
    check_choice("format", kind, ("onnx", "rsl_rl"))
    for key in given.merged():
        check_choice("key", key, ("run", "checkpoint", "out", "format", "imports"))
    keep_off_the_path(folder.path)
    policy = policy_from(checkpoint, resolve_device("cpu"))
    if kind == "onnx":
        print("\n".join(export_policy(policy, out, checkpoint["deployment"])))
        return
    counters = env_state(checkpoint).get("env")  # mjlab's runner restores its curriculum from this.
    infos = counters and {"env_state": {"common_step_counter": counters["common_step_counter"]}}
    saved = for_rsl_rl(policy, named_optimizer_state(checkpoint, policy), checkpoint["iteration"], infos)
    out.mkdir(parents=True, exist_ok=True)
    path = out / f"model_{checkpoint['iteration']}.pt"
    write_atomically(path, lambda file: torch.save(saved, file))
    print(f"Wrote {path}. rsl_rl's agent config must describe these networks:")
    print(f"Actor: {policy.actor.describe()}\nCritic: {policy.critic.describe()}")
