"""Python runs this at start-up under the prefix. It imports nothing heavy, and waits for rsl_rl's runners."""

import atexit
import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import PathFinder
from typing import Any


class _AfterTheRunners:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == "rsl_rl.runners" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                execute(module)
                importlib.import_module("isaac_collect.rsl_rl.runners").patch(module)

            spec.loader.exec_module = execute_and_install
        return spec


def _report_if_unused(about: dict[str, Any]) -> None:
    """Our `learn()` removes that file, in whichever process it runs."""
    if os.getpid() == about["pid"] and os.path.exists(about["unused"]):
        os.remove(about["unused"])
        print("isaac_collect trained nothing: no runner of rsl_rl's reached its learn().", file=sys.stderr)


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    spec: Any = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_about = os.environ.get("PYTHON_ISAAC_COLLECT")
if _about:
    sys.meta_path.insert(0, _AfterTheRunners())
    atexit.register(_report_if_unused, json.loads(_about))
_run_the_one_that_this_hides()
