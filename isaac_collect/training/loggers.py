"""wandb and TensorBoard. A logger that fails is dropped with a warning, and the run goes on."""

import glob
import logging
import os
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from isaac_collect.compat.rsl_rl_metrics import under_rsl_rls_names
from isaac_collect.errors import require
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.run_folder import RunFolder

_NAMES = ("id", "project", "entity")  # that find a run on wandb again

log = logging.getLogger("isaac_collect")


class _Wandb:
    def __init__(self, config: TrainConfig, folder: RunFolder, iteration: int) -> None:
        wandb = require("wandb", "wandb")
        known = {name: path.read_text().strip() for name in _NAMES if (path := folder.path / f"wandb_{name}").exists()}
        options: dict[str, Any] = {
            "resume": "allow",
            "dir": str(folder.path),
            **asdict(config.wandb),
            "id": os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12],
            **{name: text for name, text in known.items() if text},
        }
        options |= {
            "name": config.wandb.name or folder.path.name,
            "config": config.to_dict(),
            "allow_val_change": True,
        }
        try:
            self._run = wandb.init(**options)
        except wandb.errors.Error as error:
            log.warning(
                "wandb is not reachable or has no login (%s). Logging offline; upload with `wandb sync`.", error
            )
            wandb.teardown()  # Otherwise its service keeps the mode of the first try.
            self._run = wandb.init(**options | {"mode": "offline"})
        for name in _NAMES if "WANDB_SWEEP_ID" in os.environ else ["id"]:  # A sweep's agent overrules all three.
            text = chosen if isinstance(chosen := getattr(self._run, name), str) else options[name]
            folder.write_text(f"wandb_{name}", text or "", resumed_at=None)
        # wandb drops a step that it has seen. So its step also counts the iterations that a resume does again.
        self._folder, self._redone = folder, folder.redone_iterations()
        self._run.define_metric("*", step_metric="iteration")
        self.attach(folder.config_path)

    def write(self, iteration: int, values: dict[str, float]) -> None:
        self._run.log(values | under_rsl_rls_names(values), step=iteration + self._redone)

    def attach(self, path: Path) -> None:
        # wandb keeps a config.yaml of its own, so ours goes below the run folder's name.
        self._run.save(
            glob.escape(str(path.resolve())), base_path=str(self._folder.path.resolve().parent), policy="now"
        )

    def close(self, exit_code: int) -> None:
        self._run.finish(exit_code=exit_code)


class _TensorBoard:
    def __init__(self, config: TrainConfig, folder: RunFolder, iteration: int) -> None:
        writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self._writer = writer(str(folder.path / "tensorboard"), purge_step=iteration + 1 if iteration else None)

    def write(self, iteration: int, values: dict[str, float]) -> None:
        for name, value in (values | under_rsl_rls_names(values)).items():
            self._writer.add_scalar(name, value, iteration)

    def attach(self, path: Path) -> None:
        self._writer.flush()

    def close(self, exit_code: int) -> None:
        self._writer.close()


_KINDS = {"wandb": _Wandb, "tensorboard": _TensorBoard}


def check_installed(config: TrainConfig) -> None:
    for name in config.logger:
        require(name, name)


class Loggers:
    def __init__(self, config: TrainConfig, folder: RunFolder, iteration: int) -> None:
        self._open: dict[str, Any] = dict.fromkeys(config.logger)
        self._each(lambda name: self._open.update({name: _KINDS[name](config, folder, iteration)}))

    def _each(self, action: Callable[[str], None]) -> None:
        for name in list(self._open):
            try:
                action(name)
            except Exception as error:
                del self._open[name]
                log.warning("The %s logger failed (%s). Training goes on; metrics.jsonl has everything.", name, error)

    def write(self, metrics: dict[str, Any]) -> None:
        values = {name: value for name, value in metrics.items() if value is not None}
        self._each(lambda name: self._open[name].write(metrics["iteration"], values))

    def attach(self, path: Path) -> None:
        self._each(lambda name: self._open[name].attach(path))

    def close(self, exit_code: int) -> None:
        self._each(lambda name: self._open[name].close(exit_code))
