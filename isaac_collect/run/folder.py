"""A run on disk: config.yaml, metrics.jsonl and checkpoints/. Every write is atomic, or can be mended on resume."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import torch
import yaml
from filelock import FileLock, Timeout

from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.run import provenance
from isaac_collect.run.checkpoints import (
    FORMAT,
    Checkpoint,
    check_format,
    has_comparable_score,
    is_whole,
    policy_from,
    read_checkpoint,
    scored_settings,
)
from isaac_collect.run.config import trust
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.migrations import (
    add_missing_yardstick,
    migrated_config,
    redone_iterations_without_counter,
    with_learners_renamed,
)
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError

# The files that a run writes before its first iteration
_BEFORE_TRAINING = {"config.yaml", ".config.yaml.partial", ".lock", ".unsaved", "train.log", *provenance.FILES}

log = logging.getLogger("isaac_collect")


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """Put `path` into the OSError of a write. A full disk shows in a write, which does not know its file."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise
    except RuntimeError as error:  # torch.save hides the cause behind its failure to close the file.
        cause = error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Call `write(file)` on a temporary file, which then replaces `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with _errors_naming(path), open(partial, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def unused_path(folder: Path, stem: str, suffix: str) -> Path:
    """Return the first of `stem`, `stem_2`, `stem_3`, ... that is free in the folder."""
    path = folder / f"{stem}{suffix}"
    number = 1
    while path.exists():
        number += 1
        path = folder / f"{stem}_{number}{suffix}"
    return path


def _lines(path: Path) -> list[bytes]:
    if path.exists():
        return [line for line in path.read_bytes().splitlines() if line]
    return []


def _parsed(line: bytes) -> dict[str, Any] | None:
    """Return a line of metrics.jsonl as a dict, or None if it is garbled."""
    try:
        metrics = json.loads(line)
    except ValueError:
        return None
    if isinstance(metrics, dict) and isinstance(metrics.get("iteration"), int):
        return metrics
    return None


class RunFolder:
    """Reads and writes the files of one run: its config, its metrics and its checkpoints."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.config_path = self.path / "config.yaml"
        self.metrics_path = self.path / "metrics.jsonl"
        self.dropped_path = self.path / "metrics_dropped.jsonl"  # the lines that `rewind` has set aside
        self.checkpoint_dir = self.path / "checkpoints"
        self.best_path = self.checkpoint_dir / "best.pt"
        self.unsaved_path = self.path / ".unsaved"  # exists until the first checkpoint does
        self._redone_path = self.path / ".redone"  # holds the count for `redone_iterations`

    def read_config(self) -> dict[str, Any]:
        if not self.config_path.is_file():
            if self.path.match("model_*.pt") or any(self.path.glob("model_*.pt")):
                raise UsageError(
                    f"{self.path} is from rsl_rl, and is no run folder. Make one from its checkpoint first:\n"
                    "  isaac-collect train task=<its id> init_from=<model_N.pt> iterations=0 run_dir=<new folder>"
                )
            raise UsageError(
                f"{self.path} is not a run folder: it has no config.yaml. Name the folder that train printed."
            )
        try:
            config = yaml.safe_load(self.config_path.read_bytes())
        except yaml.YAMLError as error:
            raise UsageError(f"{self.config_path} is not valid YAML. Mend it: {error}") from error
        if not isinstance(config, dict) or "format" not in config:
            raise UsageError(f"{self.config_path} was not written by isaac-collect train. Name one of its run folders.")
        check_format(config.pop("format"), self.config_path)
        return migrated_config(config)

    def write_config(self, config: dict[str, Any], resumed_at: int | None = None) -> None:
        text = yaml.safe_dump({"format": FORMAT, **config}, sort_keys=False, allow_unicode=True)
        self.write_text(self.config_path.name, text, resumed_at)

    def write_text(self, name: str, text: str, resumed_at: int | None) -> None:
        """Write a text file of the run. On a resume, an earlier text that differs is kept in history/."""
        path = self.path / name
        history = self.path / "history"
        if resumed_at is not None and path.exists() and (old := path.read_bytes()) != text.encode():
            history.mkdir(exist_ok=True)
            kept = unused_path(history, f"{path.stem}_until_{resumed_at}", path.suffix)
            write_atomically(kept, lambda file: file.write(old))
        write_atomically(path, lambda file: file.write(text.encode()))

    def metrics(self) -> list[dict[str, Any]]:
        """Return every sound line of metrics.jsonl. A kill or a full disk can garble one."""
        return [metrics for line in _lines(self.metrics_path) if (metrics := _parsed(line))]

    def rewind(self, iteration: int) -> None:
        """Set aside what came after the checkpoint that a run resumes from, since those iterations run again."""
        if not self.metrics_path.exists() and not self.has_checkpoint():
            return
        redone = max([iteration, *(line["iteration"] for line in self.metrics())]) - iteration
        if redone:
            write_atomically(self._redone_path, lambda file: file.write(b"%d" % (self.redone_iterations() + redone)))
        kept: list[bytes] = []
        dropped = _lines(self.dropped_path)
        garbled = 0
        for line in _lines(self.metrics_path):
            metrics = _parsed(line)
            if metrics is None:
                garbled += 1
                dropped.append(line)
            elif metrics["iteration"] > iteration:
                dropped.append(line)
            else:
                kept.append(line)
        if garbled:
            log.warning("%d garbled lines of %s are moved to %s.", garbled, self.metrics_path, self.dropped_path.name)
        if dropped:
            write_atomically(self.dropped_path, lambda file: file.writelines(line + b"\n" for line in dropped))
        write_atomically(self.metrics_path, lambda file: file.writelines(line + b"\n" for line in kept))
        for number, path in self._numbered():
            if number > iteration:
                path.replace(unused_path(path.parent, path.stem, ".dropped" if is_whole(path) else ".damaged"))

    def redone_iterations(self) -> int:
        """Return how many iterations have run more than once."""
        if self._redone_path.exists():
            return int(self._redone_path.read_bytes())
        return redone_iterations_without_counter(_lines(self.dropped_path))

    def best_return(self, score: str, yardstick: Mapping[str, str]) -> float | None:
        """Return the score of best.pt, which may be from later than the checkpoint that a run goes back to.

        It is None if best.pt is missing or damaged, or has another score or yardstick (see `checkpoints.py`).
        """
        if not self.best_path.exists():
            return None
        best = read_checkpoint(self.best_path)
        if best and has_comparable_score(best, score, yardstick):
            return best["progress"]["best"]
        return None

    def set_best_aside(self, iteration: int) -> None:
        history = self.path / "history"
        if self.best_path.exists():
            history.mkdir(exist_ok=True)
            kept = self.best_path.replace(unused_path(history, f"best_until_{iteration}", ".pt"))
            log.info("Returns are no longer comparable, so best.pt starts anew. The old one is %s.", kept)

    def _numbered(self) -> list[tuple[int, Path]]:
        """Return the iteration and the path of each checkpoint but best.pt, with the oldest first."""
        numbers = {path: path.stem.removeprefix("iteration_") for path in self.checkpoint_dir.glob("iteration_*.pt")}
        return sorted((int(number), path) for path, number in numbers.items() if number.isdigit())

    def has_checkpoint(self) -> bool:
        return bool(self._numbered()) or self.best_path.exists()

    def _path_of(self, iteration: int) -> Path:
        return self.checkpoint_dir / f"iteration_{iteration:06d}.pt"

    def save(self, checkpoint: Checkpoint, keep: int | str, is_best: bool) -> Path:
        """Write a checkpoint, and delete those that are neither pinned nor among the newest `keep`."""
        self.checkpoint_dir.mkdir(exist_ok=True)
        path = self._path_of(checkpoint["iteration"])
        if is_best:
            self._write_checkpoint(checkpoint, self.best_path)
        self._write_checkpoint(checkpoint, path)
        if isinstance(keep, int):
            for _, old in self._numbered()[:-keep]:
                if not old.with_suffix(".keep").exists():
                    old.unlink()
        return path

    def _write_checkpoint(self, checkpoint: Checkpoint, path: Path) -> None:
        write_atomically(path, lambda file: torch.save({"format": FORMAT, **checkpoint}, file))
        self.unsaved_path.unlink(missing_ok=True)

    def pin(self, iteration: int) -> None:
        """Keep that iteration's checkpoint from being rotated out."""
        self._path_of(iteration).with_suffix(".keep").touch()

    def load_to_resume(self, which: str | int, imports: Sequence[str]) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None for a run that ended before its first one."""
        config = self.read_config()
        if self.has_checkpoint() or which != "latest":
            checkpoint = with_learners_renamed(self.load(which, imports), config)
            add_missing_yardstick(checkpoint, scored_settings(config))
            return checkpoint
        done = max((line["iteration"] for line in self.metrics()), default=0)
        should_have_saved = done > config["save_interval"] or done >= config["iterations"]
        if done and should_have_saved and not self.unsaved_path.exists():
            raise UsageError(
                f"{self.path} has trained {done} iterations, but its checkpoints are gone. Put them back in "
                f"{self.checkpoint_dir}, or start a new run."
            )
        log.warning("%s has no checkpoint yet, so it starts again.", self.path)
        return None

    def load(self, which: str | int = "latest", imports: Sequence[str] = ()) -> Checkpoint:
        """Return a checkpoint, once the code that its networks name is found trusted. `imports` are trusted."""
        _, checkpoint = self.find(which)
        if trust.modules_of(checkpoint["policy_settings"]):
            trust.check_networks(checkpoint, self.read_config(), self.path, list(imports))
        return checkpoint

    def find(self, which: str | int) -> tuple[Path, Checkpoint]:
        """Return a checkpoint with its path. `which` is "latest" (the newest undamaged), "best" or an iteration."""
        numbered = dict(self._numbered())
        best = [self.best_path] if self.best_path.exists() else []
        if which == "latest":
            candidates = [*reversed(numbered.values()), *best]
        elif which == "best":
            candidates = best
        else:
            candidates = [path for number, path in numbered.items() if number == which]
        if not candidates:
            self.read_config()  # raises if this is no run folder at all
            advice = "Train it first."
            if numbered:
                names = "latest, best" if best else "latest"
                advice = f"Choose from {names}, {list(numbered)}."
            raise UsageError(f"{self.path} has no checkpoint {which!r}. {advice}")
        for path in candidates:
            checkpoint = read_checkpoint(path)
            if checkpoint is None:
                log.warning("The checkpoint %s is damaged, and is skipped.", path)
                continue
            checkpoint["deployment"]["run"] = self.path.resolve().name
            return path, checkpoint
        raise UsageError(
            f"Every checkpoint in {self.checkpoint_dir} that could serve is damaged. Restore one from a backup."
        )


def load_policy(
    run_dir: str | os.PathLike, checkpoint: str | int = "latest", device: str | torch.device = "cpu"
) -> ActorCritic:
    """Rebuild a run's policy, in eval mode and without its simulator.

    `checkpoint` is "latest", "best" or an iteration.
    """
    return policy_from(RunFolder(run_dir).load(checkpoint), resolve_device(device))


def new_folder(task: str) -> Path:
    """Create and return a folder runs/<task>/<date and time> that no other run has."""
    parent = Path("runs", re.sub(r"[^\w-]", "_", task))
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count():
        path = parent / (f"{stamp}_{attempt}" if attempt else stamp)
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path


def _is_unused(folder: RunFolder) -> bool:
    """Return whether the folder holds nothing but what a run writes before its first iteration."""
    names = {path.name for path in folder.path.iterdir()}
    if "config.yaml" not in names:
        return names <= _BEFORE_TRAINING - {*provenance.FILES}
    return names <= _BEFORE_TRAINING and folder.config_path.read_bytes().startswith(b"format:")


@contextmanager
def claim(config: TrainConfig, resuming: bool) -> Iterator[RunFolder]:
    """Take a run folder for one process, without ever overwriting an old run.

    A new run that fails before its first iteration leaves no folder behind.
    """
    creates_folder = config.run_dir is None or not RunFolder(config.run_dir).path.exists()
    folder = RunFolder(config.run_dir or new_folder(config.task or "own_env"))
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot create the run folder {folder.path} ({error.strerror}). Pick another run_dir=."
        ) from error
    # A run that never saved has nothing to lose: its metrics are set aside, and its config goes to history/.
    starts_again = folder.unsaved_path.exists() and not folder.has_checkpoint()
    if not resuming and not starts_again and not _is_unused(folder):
        raise UsageError(
            f"{folder.path} is not empty. Continue its run with resume={folder.path}, or pick another run_dir=."
        )
    lock = FileLock(folder.path / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise UsageError(f"Another process is training in {folder.path}. Stop it, or pick another run_dir=.") from error
    try:
        if not resuming:
            folder.unsaved_path.touch()
            folder.write_config(config.to_dict(), resumed_at=0 if starts_again else None)
        yield folder
    except Exception:
        if creates_folder and not resuming and _is_unused(folder):
            shutil.rmtree(folder.path, ignore_errors=True)
            if config.run_dir is None and not any(folder.path.parent.iterdir()):
                folder.path.parent.rmdir()
        raise
    finally:
        lock.release()
