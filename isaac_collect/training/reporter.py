"""What only the first rank does: metrics.jsonl, the loggers, the progress bar and the picture."""

import logging
import shlex
import sys
import time
from typing import Any

from tqdm import tqdm

from isaac_collect.errors import DivergenceError
from isaac_collect.policy.actor_critic import complete_settings
from isaac_collect.policy.protocol import networks_of
from isaac_collect.tensors import dotted, flatten
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.curves import save_curves
from isaac_collect.training.loggers import Loggers
from isaac_collect.training.provenance import describe_run
from isaac_collect.training.run_folder import RunFolder
from isaac_collect.training.trainer import Trainer

_SECONDS_BETWEEN_TABLES = 10

log = logging.getLogger("isaac_collect")


class Reporter:
    def __init__(self, trainer: Trainer, folder: RunFolder, resuming: bool) -> None:
        self._trainer, self._folder, config = trainer, folder, trainer.config
        resumed_at = trainer.iteration if resuming else None
        folder.rewind(trainer.iteration)
        if resuming:
            _log_changes(folder.read_config(), config.to_dict())
        folder.write_config(config.to_dict(), resumed_at)
        for name, text in describe_run(config, trainer.env).items():
            folder.write_text(name, text, resumed_at)
        mode = trainer.collector.executor.mode
        log.info(
            "Training %s: %d envs on %s (%s, final_obs=%s), in %s",
            config.task or type(trainer.env.unwrapped).__name__,
            config.num_envs,
            trainer.env.device,
            mode,
            trainer.collector.final_obs,
            folder.path,
        )
        for role, network in networks_of(trainer.policy).items():
            log.info("%s: %s", role.capitalize(), network.describe())
        self.loggers = Loggers(config, folder, trainer.iteration)
        layout = "{n_fmt}/{total_fmt} |{bar}| {desc}, {remaining} left"
        interval = 0.1 if sys.stderr.isatty() else 5.0
        self._bar = tqdm(
            total=config.iterations, initial=trainer.iteration, desc="starting", bar_format=layout, mininterval=interval
        )
        self._reward, self._terms_shown_at = "(no episode yet)", time.monotonic()
        self._terms: dict[str, float] = {}

    def write(self, metrics: dict[str, Any]) -> None:
        self._folder.append_metrics(metrics)
        self.loggers.write(metrics)
        if metrics["episode_return"] is not None:
            self._reward = f"{metrics['episode_return']:.2f}"
        self._bar.set_description_str(
            f"reward {self._reward}, {metrics['steps_per_second']:,.0f} steps/s", refresh=False
        )
        self._bar.update(metrics["iteration"] - self._bar.n)
        self._terms |= {name: x for name, x in metrics.items() if "loss" in name and not name.startswith("env/")}
        self._terms |= {name.removeprefix("env/"): x for name, x in metrics.items() if name.startswith("env/")}
        if time.monotonic() > self._terms_shown_at + _SECONDS_BETWEEN_TABLES:
            self._show_terms()

    def _show_terms(self) -> None:
        """The latest value of each loss, and of the task's reward terms and other logs."""
        if self._terms:
            width = max(map(len, self._terms))
            lines = [f"  {name:<{width}} {value:10.4g}" for name, value in self._terms.items()]
            tqdm.write("\n".join([f"Iteration {self._trainer.iteration}, reward {self._reward}", *lines]))
        self._terms, self._terms_shown_at = {}, time.monotonic()

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        self._bar.close()
        self._show_terms()
        self.loggers.close(exit_code=int(error_type is not None))
        try:
            save_curves(self._folder)
        except Exception as error:
            log.warning("The learning curve could not be drawn (%s).", error)
        done, wanted, path = self._trainer.iteration, self._trainer.config.iterations, self._folder.path
        if done >= wanted and error_type is None:
            log.info("Finished %d iterations. The run is in %s", done, path)
        elif self._folder.has_checkpoint() and error_type is not DivergenceError:
            log.info("Stopped at iteration %d. Go on with: isaac-collect train %s", done, shlex.quote(f"resume={path}"))


def _log_changes(stored: dict[str, Any], now: dict[str, Any]) -> None:
    defaults = flatten(TrainConfig().to_dict() | {"policy": complete_settings(stored["policy"])})
    before, after = flatten(stored), flatten(now)
    for key in before | after:
        old, new = before.get(key, defaults.get(key)), after.get(key)
        if old != new and key != ("run_dir",):
            log.info("This resume changes %s from %r to %r. The old config is kept in history/.", dotted(key), old, new)
