"""Run your own training script, with our learner where rsl_rl is stock, and with step graphs or start states."""

import importlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from isaac_collect.rsl_rl.environment import PREFIX
from isaac_collect.utils.errors import UsageError

_USAGE = """usage: isaac-collect run [key=value ...] <script.py, command, or -m module> [its arguments]

{summary}
It reaches the Python processes that the script starts, too. Our own settings go first, as in:
  isaac-collect run step_graphs=true resets.path=starts.csv scripts/train.py --task My-Robot
They are {keys}.
learn=auto takes our learner where rsl_rl is stock. learn=ours insists on it, and learn=theirs leaves it out."""


def _settings_module() -> ModuleType:
    """Imports `settings.py` on demand. It loads torch, which costs seconds, so only a command with settings pays."""
    return importlib.import_module("isaac_collect.rsl_rl.settings")


def _command(words: list[str]) -> list[str]:
    """Returns the command line that starts the user's script, module or program."""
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
    """Replaces this process with the user's command, with `startup/` first on its PYTHONPATH."""
    if not words or words[0] in ("-h", "--help"):
        print(_USAGE.format(summary=__doc__, keys=", ".join(_settings_module().KEYS)))
        return 0 if words else 2
    setting_words = []
    while words and re.match(r"[\w.+]+=", words[0]) and not Path(words[0]).is_file():
        setting_words.append(words.pop(0))
    try:
        if not words:
            raise UsageError("Name your training script, or its command, after the settings.")
        command = _command(words)
        settings = _settings_module().read_settings(setting_words) if setting_words else {}
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    # Training deletes this file. If it is still there at exit, `sitecustomize.py` reports that nothing was trained.
    with tempfile.NamedTemporaryFile(prefix="isaac_collect_", delete=False) as unused:
        launch = {"settings": settings, "pid": os.getpid(), "unused": unused.name}
    path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    # A new process, so that the script starts just as it would without us: Isaac Sim minds the order of imports.
    os.execve(command[0], command, os.environ | {"PYTHONPATH": os.pathsep.join(path), PREFIX: json.dumps(launch)})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
