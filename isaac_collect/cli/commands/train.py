"""Train a policy, or resume a run."""

from pathlib import Path

from isaac_collect.cli.layers import Given
from isaac_collect.cli.settings import for_existing_run, for_new_run
from isaac_collect.envs.base import Env
from isaac_collect.errors import UsageError
from isaac_collect.training import loop
from isaac_collect.training.config import TrainConfig, help_lines
from isaac_collect.training.run_folder import RunFolder

KEYS = """\
  resume=<folder>  # continue that run. auto continues run_dir if it holds a run, and otherwise starts it
  checkpoint=latest  # of resume or init_from: best, or an iteration
  config=<file.yaml>  # your own settings; of several, the later ones win
  --config-dir, --config-name, +experiment=, ~key  # as in Hydra
  --cfg job  # print the settings, with the task's defaults, and stop
  --multirun  # one run for each of seed=0,1,2

The defaults, which a task's own replace:
""" + "\n".join(help_lines())


def training_config(given: Given, env: Env | None = None) -> tuple[TrainConfig, loop.Resume | None]:
    path, checkpoint = given.take("resume"), given.take("checkpoint")
    if path == "auto" and (given.get("run_dir") or not RunFolder(path).config_path.exists()):
        if not given.get("run_dir"):
            raise UsageError("resume=auto needs a folder that is the same at every start. Add run_dir=<folder>.")
        if (folder := RunFolder(given.get("run_dir"))).config_path.exists():
            # The same command line as at the first start: only what differs from the run's config is a change.
            given.take("init_from")
            given.take("teacher")
            return for_existing_run(folder, given, env=env), loop.Resume("latest", {})
        path = None
    if not path:
        return for_new_run(given, checkpoint, env), None
    config = for_existing_run(RunFolder(path), given, env=env)
    return config, loop.Resume("latest" if checkpoint is None else checkpoint, given.merged())


def configure(given: Given) -> TrainConfig:
    return training_config(given)[0]


def run(given: Given, env: Env | None = None) -> Path:
    return loop.train(*training_config(given, env), env)
