"""Our `learn()` in rsl_rl's own runners. rsl_rl still builds the models and the logger, and saves and loads."""

import importlib
from typing import Any

__all__ = ["DistillationRunner", "OnPolicyRunner", "install"]
DistillationRunner: Any
OnPolicyRunner: Any
install: Any

PREFIX = "PYTHON_ISAAC_COLLECT"  # mjlab's workers inherit only variables whose names start like this.


def __getattr__(name: str) -> Any:
    """The classes derive from rsl_rl's, which is imported only when they are asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    runners = importlib.import_module("isaac_collect.rsl_rl.runners")
    return runners.install if name == "install" else runners.runner_class(name)
