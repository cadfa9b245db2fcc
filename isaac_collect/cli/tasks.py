"""List the tasks that can be trained here."""

from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.tasks.registry import INSTALL, available_tasks
from isaac_collect.utils.errors import check_choice

KEYS = "  imports=[your_package]\n"  # shown by --help


def run(overrides: Overrides) -> None:
    for key in overrides.merged():
        check_choice("key", key, ("imports",))
    for simulator, names in available_tasks(overrides.get("imports") or ()).items():
        if names is None:
            print(f"{simulator}: not installed. To install it: {INSTALL[simulator]}.")
        else:
            print(f"{simulator}:", *names, sep="\n  ")
