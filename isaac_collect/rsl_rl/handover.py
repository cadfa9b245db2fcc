"""Handing the training back to rsl_rl's own `learn()`, on all ranks at once."""

from typing import Any

from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.ranks import Ranks


class HandOver(BaseException):
    """rsl_rl's own `learn` has to go on from here. The message says why. No wrapper should catch it."""


def ranks_of(runner: Any) -> Ranks:
    return Ranks(runner.gpu_global_rank, runner.gpu_world_size, resolve_device(runner.device))


def cannot_follow(error: Exception) -> str:
    """An error of our learner's, as the reason to leave learning to rsl_rl."""
    return f"our learner says: {error}".removesuffix(".")


def of_any_rank(objection: str | None, ranks: Ranks) -> str | None:
    """All ranks must run the same learner."""
    if ranks.any(objection is not None):
        return objection or "another rank has changed rsl_rl"
    return None


OUR_UPDATE = "_isaac_collect_update"  # an attribute of rsl_rl's algorithm, while it stands in for the stock one
