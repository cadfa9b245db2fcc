"""What the commands that open a trained run share."""

from pathlib import Path

from isaac_collect.cli.layers import Given, Settings
from isaac_collect.cli.settings import for_existing_run
from isaac_collect.errors import UsageError
from isaac_collect.training.checkpoints import Checkpoint
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.run_folder import RunFolder

RUN_KEYS = "  run=<folder>\n  checkpoint=latest  # best, or an iteration\n"
OVERRIDES = "  and keys of train that replace the run's own, such as num_envs=, device= and env.<path>=\n"
# The run may be from another machine, and the code that only its training needed may be gone.
_WITHOUT_TRAINING = {
    "device": "auto",
    "execution": "auto",
    "compile": False,
    "step_graphs": False,
    "algorithm": "ppo",
    "reward_models": [],
    "postproc": None,
    "ppo": {"extra_loss": None, "symmetry_cfg": None},
    "sac": {"symmetry_cfg": None},
}


def open_run(given: Given) -> tuple[RunFolder, Checkpoint]:
    if not given.get("run"):
        raise UsageError("Which run? Add run=<the folder that train printed>.")
    folder = RunFolder(given.take("run"))
    return folder, folder.load(given.take("checkpoint", "latest"), given.get("imports") or ())


def config_of(folder: RunFolder, given: Given, defaults: Settings) -> TrainConfig:
    return for_existing_run(folder, given, _WITHOUT_TRAINING | defaults)


def take_path(given: Given, key: str, default: Path) -> Path:
    return Path(given.take(key) or default).expanduser()
