"""What only the first rank does: metrics.jsonl, the loggers, the progress bar and the picture."""

import logging
import shlex
import sys
from typing import Any

from tqdm import tqdm

from isaac_collect.errors import DivergenceError
from isaac_collect.policy.actor_critic import ROLES
from isaac_collect.training.curves import save_curves
from isaac_collect.training.loggers import Loggers
from isaac_collect.training.run_folder import RunFolder
from isaac_collect.training.trainer import Trainer

log = logging.getLogger("isaac_collect")


class Reporter:
    def __init__(self, trainer: Trainer, folder: RunFolder, resuming: bool) -> None:
        self._trainer, self._folder, config = trainer, folder, trainer.config
        if resuming:
            folder.rewind(trainer.iteration)
        folder.write_config(config.to_dict())
        mode = trainer.collector._executor.mode
        log.info(
            "Training %s: %d envs on %s (%s, final_obs=%s), in %s",
            config.task,
            config.num_envs,
            trainer.env.device,
            mode,
            config.final_obs,
            folder.path,
        )
        for role in ROLES:
            log.info("%s: %s", role.capitalize(), getattr(trainer.policy, role).describe())
        self.loggers = Loggers(config, folder, trainer.iteration)
        layout = "{n_fmt}/{total_fmt} |{bar}| {desc}, {remaining} left"
        interval = 0.1 if sys.stderr.isatty() else 5.0
        self._bar = tqdm(
            total=config.iterations, initial=trainer.iteration, desc="starting", bar_format=layout, mininterval=interval
        )
        self._reward = "-"

    def write(self, metrics: dict[str, Any]) -> None:
        self._folder.append_metrics(metrics)
        self.loggers.write(metrics)
        if metrics["episode_return"] is not None:
            self._reward = f"{metrics['episode_return']:.2f}"
        self._bar.set_description_str(
            f"reward {self._reward}, {metrics['steps_per_second']:,.0f} steps/s", refresh=False
        )
        self._bar.update()

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        self._bar.close()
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
