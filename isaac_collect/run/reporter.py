"""The callbacks that report on a run: metrics.jsonl, the console, curves.png, wandb and TensorBoard."""

import glob
import json
import logging
import math
import os
import shlex
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from isaac_collect.policy.actor_critic import complete_settings, networks_of
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.folder import RunFolder, write_atomically
from isaac_collect.run.provenance import describe_run
from isaac_collect.run.trainer import Callback, Metrics, Trainer
from isaac_collect.run.video import as_gif
from isaac_collect.utils.errors import DivergenceError
from isaac_collect.utils.imports import require
from isaac_collect.utils.tensors import dotted, flatten

_SECONDS_BETWEEN_TABLES = 10
_SHOWN = ("episode_length", "validation/episode_return", "validation/episode_length")  # beside the losses and the KL
_WANDB_IDENTITY = ("id", "project", "entity")  # what finds a run on wandb again
# Our metrics, and the names under which rsl_rl logs them
_RSL_RL_NAMES = {
    "episode_return": ["Train/mean_reward"],
    "episode_length": ["Train/mean_episode_length"],
    "value_loss": ["Loss/value", "Loss/value_function"],  # the second until rsl_rl 3
    "surrogate_loss": ["Loss/surrogate"],
    "entropy": ["Loss/entropy"],
    "symmetry_loss": ["Loss/symmetry"],
    "behavior_loss": ["Loss/behavior"],
    "critic_loss": ["Loss/critic"],
    "actor_loss": ["Loss/actor"],
    "alpha": ["Model/alpha"],
    "rnd/loss": ["Loss/rnd"],
    "rnd/weight": ["Rnd/weight"],
    "learning_rate": ["Loss/learning_rate"],
    "action_std": ["Policy/mean_std", "Policy/mean_noise_std"],  # the second until rsl_rl 4
    "steps_per_second": ["Perf/total_fps"],
    "seconds/update": ["Perf/learning_time"],
}

log = logging.getLogger("isaac_collect")


class Reporter(Callback):
    """Writes the run folder's texts, metrics.jsonl, the progress bar and curves.png. Only the first rank has one."""

    reads_metrics = False

    def __init__(self, trainer: Trainer, folder: RunFolder, resuming: bool) -> None:
        self._trainer = trainer
        self._folder = folder
        config = trainer.config
        resumed_at = trainer.iteration if resuming else None
        folder.rewind(trainer.iteration)
        if resuming:
            _log_changes(folder.read_config(), config.to_dict())
        folder.write_config(config.to_dict(), resumed_at)
        for name, text in describe_run(config, trainer.env).items():
            folder.write_text(name, text, resumed_at)
        _log_start(trainer, folder)
        layout = "{n_fmt}/{total_fmt} |{bar}| {desc}, {remaining} left"
        interval = 0.1 if sys.stderr.isatty() else 5.0
        self._bar = tqdm(
            total=config.iterations, initial=trainer.iteration, desc="starting", bar_format=layout, mininterval=interval
        )
        self._reward = "(no episode yet)"
        self._terms_shown_at = time.monotonic()
        self._terms: dict[str, float] = {}  # the rows of the next table on the console
        self._seconds: Counter[str] = Counter()  # since the last table

    def on_log(self, trainer: Trainer, metrics: Metrics) -> None:
        self._append_to_file(metrics)
        if metrics["episode_return"] is not None:
            self._reward = f"{metrics['episode_return']:.2f}"
        self._bar.set_description_str(
            f"reward {self._reward}, {metrics['steps_per_second']:,.0f} steps/s", refresh=False
        )
        self._bar.update(metrics["iteration"] - self._bar.n)
        self._terms |= {name: metrics[name] for name in _SHOWN if metrics.get(name) is not None}
        self._terms |= {name: x for name, x in metrics.items() if _is_loss_or_kl(name)}
        self._seconds.update({name: x for name, x in metrics.items() if name.startswith("seconds/")})
        self._terms |= {name.removeprefix("env/"): x for name, x in metrics.items() if name.startswith("env/")}
        if time.monotonic() > self._terms_shown_at + _SECONDS_BETWEEN_TABLES:
            self._show_terms()

    def on_end(self, trainer: Trainer, error: BaseException | None) -> None:
        self._bar.close()
        self._show_terms()

    def _append_to_file(self, metrics: Metrics) -> None:
        # Strict JSON has no NaN or infinity.
        strict = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in metrics.items()}
        try:
            with open(self._folder.metrics_path, "a") as file:
                file.write(json.dumps(strict) + "\n")
        except OSError as error:  # A full disk shows in a write, which does not know its file.
            error.filename = str(self._folder.metrics_path)
            raise

    def _show_terms(self) -> None:
        """Print a table with the latest value of each loss, and of the task's reward terms and other logs."""
        if self._terms:
            width = max(map(len, self._terms))
            lines = [f"  {name:<{width}} {value:10.4g}" for name, value in self._terms.items()]
            total = self._seconds.total() or 1
            shares = [f"{name.removeprefix('seconds/')} {x / total:.0%}" for name, x in self._seconds.items()]
            lines.append(f"  Time: {', '.join(shares)}")
            self._seconds.clear()
            tqdm.write("\n".join([f"Iteration {self._trainer.iteration}, reward {self._reward}", *lines]))
        self._terms = {}
        self._terms_shown_at = time.monotonic()

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        self._bar.close()
        try:
            save_curves(self._folder)
        except Exception as error:
            log.warning("The learning curve could not be drawn (%s).", error)
        done = self._trainer.iteration
        wanted = self._trainer.config.iterations
        path = self._folder.path
        if done >= wanted and error_type is None:
            log.info("Finished %d iterations. The run is in %s", done, path)
        elif self._folder.has_checkpoint() and error_type is not DivergenceError:
            log.info("Stopped at iteration %d. Go on with: isaac-collect train %s", done, shlex.quote(f"resume={path}"))


def _log_start(trainer: Trainer, folder: RunFolder) -> None:
    config = trainer.config
    mode = trainer.collector.executor.mode
    if config.physics != "auto":
        mode += f", physics={config.physics}"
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


def _log_changes(stored: dict[str, Any], now: dict[str, Any]) -> None:
    """Log each setting that a resume changes."""
    defaults = flatten(TrainConfig().to_dict() | {"policy": complete_settings(stored["policy"])})
    before = flatten(stored)
    after = flatten(now)
    for key in before | after:
        old = before.get(key, defaults.get(key))
        new = after.get(key)
        if old != new and key != ("run_dir",):
            log.info("This resume changes %s from %r to %r. The old config is kept in history/.", dotted(key), old, new)


def save_curves(folder: RunFolder) -> None:
    """Draw curves.png from metrics.jsonl: the returns, the lengths, each loss, and where the time went."""
    from matplotlib.figure import Figure  # slow to import, and needed once

    lines = folder.metrics()
    if not lines:
        return
    names = list(dict.fromkeys(name for line in lines for name in line))
    panels = {
        "Episode return": ["episode_return", "validation/episode_return"],
        "Episode length": ["episode_length", "validation/episode_length"],
        **{name: [name] for name in names if _is_loss_or_kl(name)},
    }
    rows = math.ceil((len(panels) + 1) / 3)
    figure = Figure(figsize=(12, 3.2 * rows))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.16 / rows, top=1 - 0.1 / rows, wspace=0.3, hspace=0.45)
    for place, (title, shown) in enumerate(panels.items(), start=1):
        _draw_curves(figure.add_subplot(rows, 3, place), title, lines, [name for name in shown if name in names])
    timers = sorted(name for name in names if name.startswith("seconds/"))
    split = figure.add_subplot(rows, 3, len(panels) + 1)
    totals = [sum(line.get(name, 0.0) for line in lines) for name in timers]
    split.barh([name.removeprefix("seconds/") for name in timers], totals)
    split.set(xlabel="seconds", title="Where the time went")
    write_atomically(folder.path / "curves.png", lambda file: figure.savefig(file, format="png", dpi=90))


def _is_loss_or_kl(name: str) -> bool:
    return name == "kl" or ("loss" in name and not name.startswith("env/"))


def _draw_curves(axes: Any, title: str, lines: list[Metrics], names: list[str]) -> None:
    axes.set(xlabel="env steps", title=title)
    for name in names:
        known = [line for line in lines if line.get(name) is not None]
        label = "validation" if name.startswith("validation/") else "training"
        axes.plot([line["steps"] for line in known], [line[name] for line in known], label=label)
    if len(names) > 1:
        axes.legend()
    if not any(line.get(name) is not None for line in lines for name in names):
        axes.set(xticks=[], yticks=[], title=f"{title}: none yet")


class _Wandb:
    """Logs to wandb. A resume goes on in the same wandb run, whose identity is kept in the run folder."""

    def __init__(self, config: TrainConfig, folder: RunFolder, iteration: int) -> None:
        wandb = require("wandb", "wandb")
        paths = {name: folder.path / f"wandb_{name}" for name in _WANDB_IDENTITY}
        known = {name: path.read_text().strip() for name, path in paths.items() if path.exists()}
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
        is_sweep = "WANDB_SWEEP_ID" in os.environ  # A sweep's agent overrules all three names.
        names_to_keep = _WANDB_IDENTITY if is_sweep else ("id",)
        for name in names_to_keep:
            text = getattr(self._run, name)
            if not isinstance(text, str):
                text = options[name]
            folder.write_text(f"wandb_{name}", text or "", resumed_at=None)
        self._folder = folder
        # wandb drops a step that it has seen. So its step also counts the iterations that a resume does again.
        self._redone = folder.redone_iterations()
        self._run.define_metric("*", step_metric="iteration")
        self.attach(folder.config_path)

    def write(self, iteration: int, values: dict[str, float]) -> None:
        self._run.log(values | rsl_rl_metrics(values), step=iteration + self._redone)

    def attach(self, path: Path) -> None:
        # wandb keeps a config.yaml of its own, so ours goes below the run folder's name.
        self._run.save(
            glob.escape(str(path.resolve())), base_path=str(self._folder.path.resolve().parent), policy="now"
        )

    def show_video(self, path: Path, iteration: int) -> None:
        self._run.log(
            {"video": require("wandb", "wandb").Video(str(path), format="mp4")}, step=iteration + self._redone
        )

    def close(self, exit_code: int) -> None:
        self._run.finish(exit_code=exit_code)


class _TensorBoard:
    """Logs to TensorBoard. A resume purges the events that came after its checkpoint."""

    def __init__(self, config: TrainConfig, folder: RunFolder, iteration: int) -> None:
        writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self._writer = writer(str(folder.path / "tensorboard"), purge_step=iteration + 1 if iteration else None)

    def write(self, iteration: int, values: dict[str, float]) -> None:
        for name, value in (values | rsl_rl_metrics(values)).items():
            self._writer.add_scalar(name, value, iteration)

    def attach(self, path: Path) -> None:
        self._writer.flush()

    def show_video(self, path: Path, iteration: int) -> None:
        summary = require("tensorboard.compat.proto.summary_pb2", "tensorboard").Summary
        gif, (width, height) = as_gif(path)
        image = summary.Image(width=width, height=height, colorspace=3, encoded_image_string=gif)
        self._writer.file_writer.add_summary(summary(value=[summary.Value(tag="video", image=image)]), iteration)

    def close(self, exit_code: int) -> None:
        self._writer.close()


_LOGGER_CLASSES = {"wandb": _Wandb, "tensorboard": _TensorBoard}


def check_installed(config: TrainConfig) -> None:
    for name in config.logger:
        require(name, name)


class Loggers(Callback):
    """Sends the metrics to wandb and TensorBoard. One that fails is dropped with a warning, and the run goes on."""

    reads_metrics = False

    def __init__(self, config: TrainConfig, folder: RunFolder, iteration: int) -> None:
        self._open: dict[str, Any] = dict.fromkeys(config.logger)
        self._each(lambda name: self._open.update({name: _LOGGER_CLASSES[name](config, folder, iteration)}))

    def _each(self, action: Callable[[str], None]) -> None:
        for name in list(self._open):
            try:
                action(name)
            except Exception as error:
                del self._open[name]
                log.warning("The %s logger failed (%s). Training goes on; metrics.jsonl has everything.", name, error)

    def on_log(self, trainer: Trainer, metrics: Metrics) -> None:
        values = {name: value for name, value in metrics.items() if value is not None}
        self._each(lambda name: self._open[name].write(metrics["iteration"], values))

    def attach(self, path: Path) -> None:
        """Upload a file of the run, such as a checkpoint, to wandb. TensorBoard only flushes its events."""
        self._each(lambda name: self._open[name].attach(path))

    def show_video(self, path: Path, iteration: int) -> None:
        self._each(lambda name: self._open[name].show_video(path, iteration))

    def __enter__(self) -> "Loggers":
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        exit_code = int(error_type is not None)
        self._each(lambda name: self._open[name].close(exit_code))


def rsl_rl_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the metrics under rsl_rl's names, so that charts of both libraries overlay."""
    renamed = {alias: metrics[name] for name, aliases in _RSL_RL_NAMES.items() if name in metrics for alias in aliases}
    for name, value in metrics.items():
        term = name.removeprefix("env/")
        if term != name:
            renamed[term if "/" in term else f"Episode/{term}"] = value
    collecting = [x for name, x in metrics.items() if name.startswith("seconds/") and name != "seconds/update"]
    return renamed | {"Perf/collection_time": sum(collecting)}
