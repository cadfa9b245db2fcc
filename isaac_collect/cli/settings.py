"""What the commands share: opening `run=`, building its config, and refusing settings that they would ignore."""

from pathlib import Path

from isaac_collect.learn.algorithm import Settings
from isaac_collect.run.checkpoints import Checkpoint
from isaac_collect.run.config.layers import check_keys, for_existing_run
from isaac_collect.run.config.merging import add_layer
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import SETTINGS, TrainConfig, keys_where
from isaac_collect.run.folder import RunFolder
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import COLLECTING, LEARNING
from isaac_collect.utils.tensors import Key, dotted, flatten, nest

RUN_HELP = "  run=<folder>\n  checkpoint=latest  # best, or an iteration\n"
OVERRIDES_HELP = "  and keys of train that replace the run's own, such as num_envs=, device= and env.<path>=\n"


def check_read_by(command: str, overrides: Overrides) -> None:
    """Refuses command-line settings that the command would ignore. Those in a file pass: it may serve others too."""
    for key in flatten(overrides.typed):
        # A key outside `SETTINGS` may be for a learner, and a variable is a key that a `${...}` refers to.
        is_a_setting = key[0] in SETTINGS or command not in LEARNING
        if is_a_setting and key[0] not in overrides.variables() and command not in _commands_that_read(key):
            raise UsageError(f"{dotted(key)} has no effect on {command}. Drop it.")


def _commands_that_read(key: Key) -> tuple[str, ...]:
    """Returns the commands that use a setting: its `read_by`, or else that of the nearest section that has one."""
    for length in range(len(key), 0, -1):
        spec = SETTINGS.get(".".join(key[:length]))
        if spec and spec.read_by:
            return spec.read_by
    return LEARNING


def open_run(overrides: Overrides) -> tuple[RunFolder, Checkpoint]:
    """Takes `run=` and `checkpoint=` from the overrides, and returns that folder and that checkpoint."""
    if not overrides.get("run"):
        raise UsageError("Which run? Add run=<the folder that train printed>.")
    folder = RunFolder(overrides.take("run"))
    return folder, folder.load(overrides.take("checkpoint", "latest"), overrides.get("imports") or ())


def config_of(command: str, folder: RunFolder, overrides: Overrides, defaults: Settings) -> TrainConfig:
    """Returns a run's config for a command that does not train, with that command's `defaults`.

    Settings that only training reads are reset: the run may be from another machine, and their code may be gone.
    """
    keys = keys_where(lambda spec: spec.training_only)
    without_training = nest({tuple(key.split(".")): SETTINGS[key].default for key in keys})
    check_keys(overrides, TrainConfig().to_dict())  # first, since it suggests a key for a typo
    check_read_by(command, overrides)
    config = for_existing_run(folder, overrides, add_layer(without_training, defaults))
    if command not in COLLECTING and not config.step_graphs:
        for key, harmless in {"execution": ("auto", "eager"), "compile": (False,)}.items():
            if overrides.typed.get(key, harmless[0]) not in harmless:
                raise UsageError(f"{command} has no graphs but those of step_graphs=true. Add that, or drop {key}.")
    return config


def take_path(overrides: Overrides, key: str, default: Path) -> Path:
    """Removes `key` from the overrides, and returns its value as a path, or else `default`."""
    return Path(overrides.take(key) or default).expanduser()
