"""From what the user has given to a config. From the weakest: our defaults, the task's, `init_from`'s, the user's."""

from pathlib import Path

from isaac_collect.learn.algorithm import Settings
from isaac_collect.run.checkpoints import Checkpoint
from isaac_collect.run.config.layers import check_keys, for_existing_run
from isaac_collect.run.config.overrides import Overrides, add_layer
from isaac_collect.run.config.schema import (
    SETTINGS,
    TrainConfig,
    commands_that_read,
    keys_where,
)
from isaac_collect.run.folder import RunFolder
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import COLLECTING, LEARNING
from isaac_collect.utils.tensors import dotted, flatten, nest

RUN_KEYS = "  run=<folder>\n  checkpoint=latest  # best, or an iteration\n"
OVERRIDES = "  and keys of train that replace the run's own, such as num_envs=, device= and env.<path>=\n"


def check_read_by(command: str, given: Overrides) -> None:
    """Refuses typed settings that the command would ignore. A config file may serve several commands."""
    for key in flatten(given.typed):
        is_a_setting = key[0] in SETTINGS or command not in LEARNING  # Others may be for a learner, or be variables.
        if is_a_setting and key[0] not in given.variables() and command not in commands_that_read(key):
            raise UsageError(f"{dotted(key)} has no effect on {command}. Drop it.")


def open_run(given: Overrides) -> tuple[RunFolder, Checkpoint]:
    if not given.get("run"):
        raise UsageError("Which run? Add run=<the folder that train printed>.")
    folder = RunFolder(given.take("run"))
    return folder, folder.load(given.take("checkpoint", "latest"), given.get("imports") or ())


def config_of(command: str, folder: RunFolder, given: Overrides, defaults: Settings) -> TrainConfig:
    """The run may be from another machine, and the code that only its training needed may be gone."""
    keys = keys_where(lambda about: about.training_only)
    without_training = nest({tuple(key.split(".")): SETTINGS[key].default for key in keys})
    check_keys(given, TrainConfig().to_dict())  # first, since it suggests a key for a typo
    check_read_by(command, given)
    config = for_existing_run(folder, given, add_layer(without_training, defaults))
    if command not in COLLECTING and not config.step_graphs:
        for key, idle in {"execution": ("auto", "eager"), "compile": (False,)}.items():
            if given.typed.get(key, idle[0]) not in idle:
                raise UsageError(f"{command} has no graphs but those of step_graphs=true. Add that, or drop {key}.")
    return config


def take_path(given: Overrides, key: str, default: Path) -> Path:
    return Path(given.take(key) or default).expanduser()
