"""Takes a run folder for one process, without ever overwriting an old run."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from isaac_collect.errors import UsageError
from isaac_collect.training import provenance
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.run_folder import RunFolder

_BEFORE_TRAINING = {"config.yaml", ".config.yaml.partial", ".lock", ".unsaved", "train.log", *provenance.FILES}


def new_folder(task: str) -> Path:
    parent, stamp = Path("runs", re.sub(r"[^\w-]", "_", task)), datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count():
        path = parent / (f"{stamp}_{attempt}" if attempt else stamp)
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path


def _is_unused(folder: RunFolder) -> bool:
    names = {path.name for path in folder.path.iterdir()}
    if "config.yaml" not in names:
        return names <= _BEFORE_TRAINING - {*provenance.FILES}
    return names <= _BEFORE_TRAINING and folder.config_path.read_bytes().startswith(b"format:")


@contextmanager
def claim(config: TrainConfig, resuming: bool) -> Iterator[RunFolder]:
    """A new run that fails before its first iteration leaves no folder behind."""
    is_ours = config.run_dir is None or not RunFolder(config.run_dir).path.exists()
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
        if is_ours and not resuming and _is_unused(folder):
            shutil.rmtree(folder.path, ignore_errors=True)
            if config.run_dir is None and not any(folder.path.parent.iterdir()):
                folder.path.parent.rmdir()
        raise
    finally:
        lock.release()
