"""usage: python -m isaac_collect.rsl_rl [key=value ...] <script.py, command, or -m module> [its arguments]

Runs it with isaac_collect's learn() in rsl_rl's runners, also in the Python processes that it starts.
Our own settings go first, as in: resets.path=starts.csv final_obs=early scripts/train.py --task My-Robot
"""

import importlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from isaac_collect.errors import UsageError
from isaac_collect.rsl_rl import PREFIX


def _settings() -> ModuleType:
    """It loads torch, which costs seconds, so only a command with settings pays for it."""
    return importlib.import_module("isaac_collect.rsl_rl.runners")


def _command(words: list[str]) -> list[str]:
    first, *rest = words
    if first == "-m" or (first.endswith(".py") and Path(first).is_file()):
        return [sys.executable, *words]
    # Beside this interpreter first, since its venv need not be active.
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    program = shutil.which(first, path=folders)
    if program is None:
        raise UsageError(f"{first} is neither a Python file nor a command. Name your training script, or its command.")
    return [program, *rest]


def main(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(f"{__doc__}They are {', '.join(_settings().KEYS)}.")
        return 0 if words else 2
    own = []
    while words and re.match(r"[\w.+]+=", words[0]) and not Path(words[0]).is_file():
        own.append(words.pop(0))
    try:
        if not words:
            raise UsageError("Name your training script, or its command, after the settings.")
        command = _command(words)
        settings = _settings().read_settings(own) if own else {}
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    # A new process, so that the script starts just as it would without us: Isaac Sim minds the order of imports.
    with tempfile.NamedTemporaryFile(prefix="isaac_collect_", delete=False) as unused:
        about = {"settings": settings, "pid": os.getpid(), "unused": unused.name}
    path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.execve(command[0], command, os.environ | {"PYTHONPATH": os.pathsep.join(path), PREFIX: json.dumps(about)})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
