"""`isaac-collect <command> key=value ...`"""

import errno
import sys

from gymnasium.error import DependencyNotInstalled

from isaac_collect.cli.launcher import COMMANDS, launch
from isaac_collect.cli.sweep import JobFailed
from isaac_collect.envs.sims.shutdown import close_simulators
from isaac_collect.errors import LESS_MEMORY, CaptureError, NonFiniteError, UsageError, check_choice, is_out_of_memory
from isaac_collect.version import __version__


def main(arguments: list[str] | None = None) -> int:
    status = _run_and_report(list(sys.argv[1:] if arguments is None else arguments))
    close_simulators(status)
    return status


def _run_and_report(words: list[str]) -> int:
    try:
        return _run(words)
    except (UsageError, CaptureError, NonFiniteError, DependencyNotInstalled, JobFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, NonFiniteError | JobFailed) else 2
    except (OSError, RuntimeError, MemoryError) as error:
        if (message := _about_the_machine(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _about_the_machine(error: Exception) -> str | None:
    if is_out_of_memory(error):
        advice = getattr(error, "__notes__", [LESS_MEMORY])[0]
        return f"Out of memory. {advice}\n{str(error).partition(chr(10))[0]}"
    if not isinstance(error, OSError):
        return None
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.filename or 'A write failed'}: {error.strerror}. Free some room; what was saved is whole."
    return error.filename and f"{error.filename}: {error.strerror}. Check the path, its permissions and the disk."


def _run(words: list[str]) -> int:
    if "--version" in words:
        print(f"isaac-collect {__version__}")
        return 0
    if not words or words[0] in ("-h", "--help"):
        lines = "".join(f"  {name:<10}{module.__doc__}\n" for name, module in COMMANDS.items())
        print(
            f"usage: isaac-collect <command> key=value ...\n\n{lines}\n`isaac-collect <command> --help` lists its keys."
        )
        return 0 if words else 2
    command, *words = words
    check_choice("command", command, COMMANDS)
    if "-h" in words or "--help" in words:
        print(
            f"usage: isaac-collect {command} key=value ...\n\n{COMMANDS[command].__doc__}\n\n{COMMANDS[command].KEYS}"
        )
    else:
        launch(command, words)
    return 0
