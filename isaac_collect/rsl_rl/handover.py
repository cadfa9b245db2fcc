"""Hands the training back to rsl_rl's `learn()`, on all ranks at once.

An objection is a reason why our learner cannot stand in for rsl_rl's, worded to follow "since" in a message.
"""

from typing import Any

from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.ranks import Ranks

# While rsl_rl's algorithm has an attribute of this name, the hook on its `update` calls that instead.
UPDATE_OVERRIDE = "_isaac_collect_update"


class HandOver(BaseException):
    """Raised when rsl_rl's `learn` has to take over the training. The message says why.

    It is a BaseException, so that no wrapper in the script catches it.
    """


def ranks_of(runner: Any) -> Ranks:
    """Returns the rank, the world size and the device of an rsl_rl runner."""
    return Ranks(runner.gpu_global_rank, runner.gpu_world_size, resolve_device(runner.device))


def objection_from_error(error: Exception) -> str:
    """Words an error of our learner as the reason to leave learning to rsl_rl."""
    return f"our learner says: {error}".removesuffix(".")


def objection_on_any_rank(objection: str | None, ranks: Ranks) -> str | None:
    """Returns an objection on every rank if any rank has one, since all ranks must run the same learner."""
    if ranks.any(objection is not None):
        return objection or "another rank has changed rsl_rl"
    return None
