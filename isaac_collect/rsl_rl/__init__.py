"""The prefix: isaac_collect's `learn()` in rsl_rl's runners. rsl_rl builds the models and the logger, saves and loads.

Start at `runners.py`, which hooks the runners and chooses whose `learn()` runs, by what `stock.py` finds.
`training.py` runs our trainer, with `shared_state.py` and `logs.py` as its links to rsl_rl's objects. `on_the_env.py`
serves any other trainer. `__main__.py` and `startup/` install the hooks for `isaac-collect run`.
"""

import importlib
from typing import Any

__all__ = ["DistillationRunner", "OnPolicyRunner", "install"]
DistillationRunner: Any
OnPolicyRunner: Any
install: Any


def __getattr__(name: str) -> Any:
    """Imports the exported names on first use, since the runner classes derive from rsl_rl's."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    runners = importlib.import_module("isaac_collect.rsl_rl.runners")
    if name == "install":
        return runners.install
    return runners.runner_class(name)
