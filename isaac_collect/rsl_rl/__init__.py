"""Our `learn()` in rsl_rl's own runners. rsl_rl still builds the models and the logger, and saves and loads."""

from typing import Any

from isaac_collect.rsl_rl import runners
from isaac_collect.rsl_rl.runners import install

__all__ = ["DistillationRunner", "OnPolicyRunner", "install"]
DistillationRunner: Any
OnPolicyRunner: Any


def __getattr__(name: str) -> Any:
    """The classes derive from rsl_rl's, which is imported only when they are asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return runners.runner_class(name)
