"""What each command does with its settings."""

from itertools import chain, count
from pathlib import Path
from typing import Any

from isaac_collect.cli.settings import Settings, for_existing_run, for_new_run
from isaac_collect.devices import resolve_device
from isaac_collect.errors import UsageError, check_choice, check_flag
from isaac_collect.policy.export import export_policy
from isaac_collect.tasks.registry import INSTALL, available_tasks
from isaac_collect.training import loop, playback, recording
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.run_folder import RunFolder, policy_from
from isaac_collect.training.trust import keep_off_the_path
from isaac_collect.training.warmup import warm_up

_ON_ANY_MACHINE = {"device": "auto", "execution": "auto", "compile": False}


def _training_config(settings: Settings) -> tuple[TrainConfig, loop.Resume | None]:
    if not (path := settings.pop("resume", None)):
        if "checkpoint" in settings:
            raise UsageError("checkpoint= picks one of a run's checkpoints. Add resume=<folder>, or use init_from=.")
        return for_new_run(settings), None
    resume = loop.Resume(settings.pop("checkpoint", "latest"), settings)
    return for_existing_run(RunFolder(path), settings), resume


def _open_run(settings: Settings) -> tuple[RunFolder, dict[str, Any]]:
    if not settings.get("run"):
        raise UsageError("Which run? Add run=<the folder that train printed>.")
    folder = RunFolder(settings.pop("run"))
    return folder, folder.load(settings.pop("checkpoint", "latest"), settings.get("imports", ()))


def _path(settings: Settings, key: str, default: Path) -> Path:
    return Path(settings.pop(key, None) or default).expanduser()


def train(settings: Settings) -> None:
    loop.train(*_training_config(settings))


def warmup(settings: Settings) -> None:
    warm_up(_training_config(settings)[0])


def play(settings: Settings) -> None:
    folder, checkpoint = _open_run(settings)
    video, viewer = settings.pop("video", None), settings.pop("viewer", False)
    check_flag("viewer", viewer)
    if str(video).lower() == "true":
        video = folder.path / "play.mp4"
    elif str(video).lower() == "false":
        video = None
    elif video:
        video = Path(video).expanduser()
    watched = bool(video or viewer)
    episodes = settings.pop("episodes", 1 if watched else 32)
    config = for_existing_run(folder, settings, _ON_ANY_MACHINE | {"num_envs": 1 if watched else 32})
    playback.play(config, checkpoint, episodes, video, viewer)


def evaluate(settings: Settings) -> None:
    folder, checkpoint = _open_run(settings)
    names = chain(["evaluation.csv"], (f"evaluation_{number}.csv" for number in count(2)))
    out = _path(settings, "out", next(folder.path / name for name in names if not (folder.path / name).exists()))
    defaults: Settings = (
        _ON_ANY_MACHINE | {"resets": {"order": "shuffle", "weights": None, "success": None}}
        if "path" in settings.get("resets", {})
        else _ON_ANY_MACHINE
    )
    playback.evaluate_run(for_existing_run(folder, settings, defaults), checkpoint, out)


def collect(settings: Settings) -> None:
    folder, checkpoint = _open_run(settings)
    out = _path(settings, "out", folder.path / "data")
    recording.record(for_existing_run(folder, settings, _ON_ANY_MACHINE | {"iterations": 10}), checkpoint, out)


def export(settings: Settings) -> None:
    folder, checkpoint = _open_run(settings)
    out = _path(settings, "out", folder.path)
    for key in settings:
        check_choice("key", key, ("run", "checkpoint", "out", "imports"))
    keep_off_the_path(folder.path)
    print("\n".join(export_policy(policy_from(checkpoint, resolve_device("cpu")), out, checkpoint["deployment"])))


def tasks(settings: Settings) -> None:
    for key in settings:
        check_choice("key", key, ("imports",))
    for simulator, names in available_tasks(settings.get("imports", ())).items():
        if names is None:
            print(f"{simulator}: not installed. To install it: {INSTALL[simulator]}.")
        else:
            print(f"{simulator}:", *names, sep="\n  ")
