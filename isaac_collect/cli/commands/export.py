"""Write policy.onnx and policy.pt. Needs no simulator."""

from isaac_collect.cli.commands.of_a_run import RUN_KEYS, open_run, take_path
from isaac_collect.cli.layers import Given
from isaac_collect.devices import resolve_device
from isaac_collect.errors import check_choice
from isaac_collect.policy.export import export_policy
from isaac_collect.training.checkpoints import policy_from
from isaac_collect.training.trust import keep_off_the_path

KEYS = f"{RUN_KEYS}  out=<run>\n  imports=[module]  # allow the run to import it\n"


def run(given: Given) -> None:
    folder, checkpoint = open_run(given)
    out = take_path(given, "out", folder.path)
    for key in given.merged():
        check_choice("key", key, ("run", "checkpoint", "out", "imports"))
    keep_off_the_path(folder.path)
    print("\n".join(export_policy(policy_from(checkpoint, resolve_device("cpu")), out, checkpoint["deployment"])))
