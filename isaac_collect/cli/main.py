"""`isaac-collect <command> key=value ...`"""

import errno
import logging
import os
import subprocess
import sys
import warnings
from pathlib import Path

from gymnasium.error import DependencyNotInstalled
from tqdm import tqdm

from isaac_collect.cli import commands, overrides
from isaac_collect.cli.settings import CONFIGS
from isaac_collect.envs.sims.shutdown import close_simulators
from isaac_collect.errors import LESS_MEMORY, CaptureError, NonFiniteError, UsageError, check_choice, is_out_of_memory
from isaac_collect.training.claim import new_folder
from isaac_collect.training.interruptions import stop_signals
from isaac_collect.version import __version__

_OF_A_RUN = "  run=<folder>\n  checkpoint=latest  # best, or an iteration\n"
_TRUSTED = "  imports=[module]  # allow the run to import it\n"
_OVERRIDES = "  and keys of train that replace the run's own, such as num_envs=, device= and env.<path>=\n"
_OF_TRAINING = (
    "  resume=<folder>  # continue that run\n"
    "  checkpoint=latest  # to resume from: best, or an iteration\n"
    "  config=<file.yaml>  # your own settings; of several, the later ones win\n"
    "  --multirun  # one run for each of seed=0,1,2\n"
)
COMMANDS = {
    "train": ("Train a policy, or resume a run.", _OF_TRAINING),
    "warmup": (
        "Compile, capture and check the graphs of a training config, without stepping a simulator.",
        _OF_TRAINING,
    ),
    "play": (
        "Run deterministic episodes, and print their statistics.",
        _OF_A_RUN + "  episodes=32  # 1 with a video or a viewer\n  video=<file.mp4>\n  viewer=false\n" + _OVERRIDES,
    ),
    "evaluate": (
        "Run each row of a dataset once.",
        _OF_A_RUN + "  resets.path=<file>  # by default the run's own\n  out=<run>/evaluation.csv\n" + _OVERRIDES,
    ),
    "collect": (
        "Write rollouts to disk as memory-mapped TensorDicts.",
        _OF_A_RUN + "  iterations=10  # windows\n  out=<run>/data\n" + _OVERRIDES,
    ),
    "export": ("Write policy.onnx and policy.pt. Needs no simulator.", _OF_A_RUN + "  out=<run>\n" + _TRUSTED),
    "tasks": ("List the tasks that can be trained here.", "  imports=[your_package]\n"),
}


def main(arguments: list[str] | None = None) -> int:
    status = _run_and_report(list(sys.argv[1:] if arguments is None else arguments))
    close_simulators(status)
    return status


def _run_and_report(words: list[str]) -> int:
    try:
        return _run(words)
    except (UsageError, CaptureError, NonFiniteError, DependencyNotInstalled) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, NonFiniteError) else 2
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if error.filename is None and not is_full:
            raise
        fix = "Free some room; what was saved is whole." if is_full else "Check the path, its permissions and the disk."
        print(f"error: {error.filename or 'A write failed'}: {error.strerror}. {fix}", file=sys.stderr)
        return 1
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        print(f"error: Out of memory. {LESS_MEMORY}\n{str(error).partition(chr(10))[0]}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _run(words: list[str]) -> int:
    if "--version" in words:
        print(f"isaac-collect {__version__}")
        return 0
    if not words or words[0] in ("-h", "--help"):
        lines = "".join(f"  {name:<10}{purpose}\n" for name, (purpose, _) in COMMANDS.items())
        print(
            f"usage: isaac-collect <command> key=value ...\n\n{lines}\n`isaac-collect <command> --help` lists its keys."
        )
        return 0 if words else 2
    command, *words = words
    check_choice("command", command, COMMANDS)
    if "-h" in words or "--help" in words:
        purpose, keys = COMMANDS[command]
        print(f"usage: isaac-collect {command} key=value ...\n\n{purpose}\n\n{keys}")
        if keys is _OF_TRAINING:
            print((CONFIGS / "train.yaml").read_text())
        return 0
    if "-m" in words or "--multirun" in words:
        return _multirun(command, [word for word in words if word not in ("-m", "--multirun")])
    _show_messages()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for task=module:factory
    getattr(commands, command)(overrides.parse(words))
    return 0


def _multirun(command: str, words: list[str]) -> int:
    """Each job is a process of its own, since a simulator may start only once in one."""
    jobs = overrides.sweep(words)
    settings = [overrides.parse(job) for job in jobs]
    if command == "train" and not settings[0].get("resume"):
        if "WORLD_SIZE" in os.environ:
            raise UsageError("--multirun does not work under torchrun. Start torchrun once for each run.")
        parent = Path(settings[0].get("run_dir") or new_folder("multirun"))
        jobs = [[*job, f"run_dir={parent / str(number)}"] for number, job in enumerate(jobs)]
    failed = 0
    with stop_signals() as stop:
        for number, job in enumerate(jobs, start=1):
            print(f"Job {number} of {len(jobs)}: {' '.join(job)}", flush=True)
            with subprocess.Popen([sys.executable, "-m", "isaac_collect", command, *job]) as process:
                while process.poll() is None and not stop.wait(0.1):
                    pass
                process.terminate()  # If it still runs, it saves and exits.
            failed += process.returncode != 0
            if stop.is_set():
                break
    if failed:
        print(f"error: {failed} of {len(jobs)} jobs failed; their messages are above.", file=sys.stderr)
    return 1 if failed else 0


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr if prefix else sys.stdout)


def _show_messages() -> None:
    log = logging.getLogger("isaac_collect")
    if any(isinstance(handler, _AboveTheBar) for handler in log.handlers):
        return
    log.addHandler(_AboveTheBar())
    log.setLevel(logging.INFO)
    log.propagate = False  # Simulators add handlers to the root logger.
    others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, *rest: object) -> None:
        if Path(filename).is_relative_to(Path(__file__).parents[1]):
            log.warning("%s", message)
        else:
            others(message, category, filename, *rest)  # type: ignore[arg-type]

    warnings.showwarning = show  # type: ignore[assignment]
