"""Python runs this at start-up, since `isaac-collect run` (the prefix) puts this folder on PYTHONPATH.

It imports nothing heavy, and waits for the modules that it hooks.
"""

import atexit
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from typing import Any

_ENV_CLASSES = {
    "isaaclab.envs.manager_based_rl_env": "ManagerBasedRLEnv",
    "isaaclab.envs.direct_rl_env": "DirectRLEnv",
    "mjlab.envs.manager_based_rl_env": "ManagerBasedRlEnv",
}


def _prefix_module(name: str) -> Any:
    return importlib.import_module(f"isaac_collect.rsl_rl.{name}")


def _watch_envs(name: str, module: Any) -> None:
    _prefix_module("on_the_env").watch_envs(getattr(module, name))


def _watch_optimizers(module: Any) -> None:
    """Hooks the step of every optimizer, which shows that training has begun, whichever trainer runs."""

    # `stock.py` knows this hook by its name, and does not take it for the user's.
    def isaac_collect_watch(*arguments: Any) -> None:
        _prefix_module("on_the_env").on_optimizer_step()

    module.register_optimizer_step_pre_hook(isaac_collect_watch)


class _PostImportHooks:
    """An import finder that hooks rsl_rl, the simulators' envs and torch's optimizers as soon as each is imported."""

    def __init__(self, has_settings: bool) -> None:
        self._hooks: dict[str, Callable[[Any], None]] = {
            "rsl_rl.algorithms": lambda module: _prefix_module("runners").divert_updates(module),
            "rsl_rl.runners": lambda module: _prefix_module("runners").patch(module),
        }
        if has_settings:
            self._hooks |= {module: partial(_watch_envs, name) for module, name in _ENV_CLASSES.items()}
            self._hooks["torch.optim.optimizer"] = _watch_optimizers

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self._hooks:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                self._hooks[name](module)

            spec.loader.exec_module = execute_and_hook
        return spec


def _report_if_unused(launch: dict[str, Any]) -> None:
    """Reports at exit that the prefix had no effect, unless training, in any process, has removed the marker file."""
    if os.getpid() != launch["pid"] or not os.path.exists(launch["unused"]):
        return
    os.remove(launch["unused"])
    if not launch["settings"]:
        print("isaac_collect changed nothing: no runner of rsl_rl's reached its learn().", file=sys.stderr)
    elif not hasattr(sys, "last_value"):  # The script's own error says more.
        print(f"error: Nothing was trained with isaac_collect's {', '.join(launch['settings'])}.", file=sys.stderr)
        sys.stdout.flush()
        os._exit(2)  # An exit hook has no other way to set the status.


def _run_shadowed_sitecustomize() -> None:
    """Runs the `sitecustomize` that Python would have found without this one, if there is any."""
    here = os.path.dirname(__file__)
    spec: Any = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


# Written by `rsl_rl/__main__.py`: the settings, the first process's pid, and the path of the marker file `unused`.
_launch = json.loads(os.environ.get("PYTHON_ISAAC_COLLECT", "{}"))
if _launch:
    sys.meta_path.insert(0, _PostImportHooks(bool(_launch["settings"])))
    atexit.register(_report_if_unused, _launch)
_run_shadowed_sitecustomize()
