"""A run on disk: config.yaml, metrics.jsonl and checkpoints/. Every write is atomic, or can be mended on resume."""

import json
import logging
import math
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
import yaml

from isaac_collect.devices import resolve_device
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.errors import UsageError
from isaac_collect.policy.actor_critic import ActorCritic

FORMAT = 1  # of the folder, its config and its checkpoints

log = logging.getLogger("isaac_collect")


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _check_format(found: Any, path: Path) -> None:
    if not isinstance(found, int) or found > FORMAT:
        raise UsageError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade isaac_collect.")


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.config_path, self.metrics_path = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.checkpoint_dir = self.path / "checkpoints"
        self.best_path = self.checkpoint_dir / "best.pt"

    def read_config(self) -> dict[str, Any]:
        if not self.config_path.is_file():
            raise UsageError(
                f"{self.path} is not a run folder: it has no config.yaml. Name the folder that train printed."
            )
        try:
            config = yaml.safe_load(self.config_path.read_bytes())
        except yaml.YAMLError as error:
            raise UsageError(f"{self.config_path} is not valid YAML. Mend it: {error}") from error
        if not isinstance(config, dict) or "format" not in config:
            raise UsageError(f"{self.config_path} was not written by isaac-collect train. Name one of its run folders.")
        _check_format(config.pop("format"), self.config_path)
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        text = yaml.safe_dump({"format": FORMAT, **config}, sort_keys=False, allow_unicode=True)
        write_atomically(self.config_path, lambda file: file.write(text.encode()))

    def metrics(self) -> list[dict[str, Any]]:
        """Every whole line. A kill can leave half of the last one."""
        lines = self.metrics_path.read_bytes().split(b"\n")[:-1] if self.metrics_path.exists() else []
        return [json.loads(line) for line in lines if line.startswith(b"{") and line.rstrip().endswith(b"}")]

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        strict = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        with open(self.metrics_path, "a") as file:
            file.write(json.dumps(strict) + "\n")

    def rewind(self, iteration: int) -> None:
        """Drop what was logged after the checkpoint that a run resumes from, since those iterations run again."""
        kept = "".join(json.dumps(line) + "\n" for line in self.metrics() if line["iteration"] <= iteration)
        write_atomically(self.metrics_path, lambda file: file.write(kept.encode()))
        for number, path in self._numbered():
            if number > iteration:
                path.replace(path.with_suffix(".damaged"))

    def _numbered(self) -> list[tuple[int, Path]]:
        paths = (path for path in self.checkpoint_dir.glob("iteration_*.pt") if path.stem[10:].isdigit())
        return sorted((int(path.stem[10:]), path) for path in paths)

    def has_checkpoint(self) -> bool:
        return bool(self._numbered()) or self.best_path.exists()

    def save(self, checkpoint: dict[str, Any], keep: int, is_best: bool) -> Path:
        self.checkpoint_dir.mkdir(exist_ok=True)
        path = self.checkpoint_dir / f"iteration_{checkpoint['iteration']:06d}.pt"
        for target in [self.best_path] * is_best + [path]:
            write_atomically(target, lambda file: torch.save({"format": FORMAT, **checkpoint}, file))
        for _, old in self._numbered()[:-keep]:
            old.unlink()
        return path

    def load(self, which: str | int = "latest") -> dict[str, Any]:
        """`which` is "latest" (the newest that is not damaged), "best", or an iteration."""
        numbered = dict(self._numbered())
        best = [self.best_path] if self.best_path.exists() else []
        if which == "latest":
            candidates = [*reversed(numbered.values()), *best]
        else:
            candidates = best if which == "best" else [path for n, path in numbered.items() if n == which]
        if not candidates:
            self.read_config()
            has = f"Choose from latest, {'best, ' * len(best)}{list(numbered)}." if numbered else "Train it first."
            raise UsageError(f"{self.path} has no checkpoint {which!r}. {has}")
        for path in candidates:
            try:
                with zipfile.ZipFile(path) as archive:  # torch.load does not check the checksums.
                    if archive.testzip() is not None:
                        raise ValueError("wrong checksum")
                checkpoint = torch.load(path, map_location="cpu", weights_only=True)
                found = checkpoint["format"]
            except Exception as error:  # Damage takes many forms.
                log.warning("The checkpoint %s is damaged (%s), and is skipped.", path, type(error).__name__)
                continue
            _check_format(found, path)
            return checkpoint
        raise UsageError(
            f"Every checkpoint in {self.checkpoint_dir} that could serve is damaged. Restore one from a backup."
        )


def policy_from(checkpoint: dict[str, Any], device: torch.device) -> ActorCritic:
    with torch.random.fork_rng(devices=[]):
        policy = ActorCritic(EnvSpec.from_plain(checkpoint["spec"], device), **checkpoint["policy_settings"])
    load_weights(policy, checkpoint)
    return policy


def load_weights(policy: ActorCritic, checkpoint: dict[str, Any]) -> None:
    before, now = checkpoint["spec"], policy.spec.to_plain()
    try:
        policy.load_state_dict(checkpoint["policy"])
    except RuntimeError as error:
        for part in ("obs", "action"):
            if before[part] != now[part]:
                raise UsageError(
                    f"The run's policy does not fit this env: its {part} was {before[part]}, and is now "
                    f"{now[part]}. Drop the env.* change, or start a new run."
                ) from error
        raise UsageError(
            "The run's weights do not fit the policy's network as it is written now. "
            f"Restore the network's code, or start a new run.\n{error}"
        ) from error


def load_policy(
    run_dir: str | os.PathLike, checkpoint: str | int = "latest", device: str | torch.device = "cpu"
) -> ActorCritic:
    """Rebuild a run's policy, without its simulator. `checkpoint` is "latest", "best" or an iteration."""
    return policy_from(RunFolder(run_dir).load(checkpoint), resolve_device(device))
