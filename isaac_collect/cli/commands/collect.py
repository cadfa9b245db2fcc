"""Write rollouts to disk as memory-mapped TensorDicts."""

from pathlib import Path

from isaac_collect.cli.commands.of_a_run import OVERRIDES, RUN_KEYS, config_of, open_run, take_path
from isaac_collect.cli.layers import Given
from isaac_collect.training.recording import record

KEYS = f"""{RUN_KEYS}\
  iterations=10  # rollouts
  out=<run>/data
  states=<file.npz>  # also write the scene's states, as a file for resets.path=
{OVERRIDES}"""


def run(given: Given) -> None:
    folder, checkpoint = open_run(given)
    out, states = take_path(given, "out", folder.path / "data"), given.take("states")
    record(config_of(folder, given, {"iterations": 10}), checkpoint, out, states and Path(states).expanduser())
