"""Reads a simulator's private names. One that is missing is an error, since a default would give wrong results."""

import importlib.metadata
import warnings
from typing import Any

import numpy as np
import torch

from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import class_names

_TESTED = {"isaaclab": ("3.0", "2.3"), "mjlab": ("1.6",)}
_SOURCE_INSTALLS = {("isaaclab", "0.54"): "2.3", ("isaaclab", "28.0"): "3.0"}  # version in a checkout -> release
_NO_LIMIT = 1e5  # Simulators write a huge number for a joint that has none.


def internal(owner: Any, name: str) -> Any:
    """Returns `getattr(owner, name)`, or raises an error that names the tested versions."""
    if not hasattr(owner, name):
        tested = "; ".join(f"{package} {' or '.join(versions)}" for package, versions in _TESTED.items())
        raise UsageError(
            f"{type(owner).__name__} has no {name}, which isaac_collect needs. This version of the simulator may have "
            f"renamed it. Use one that has been tested ({tested}), or upgrade isaac_collect."
        )
    return getattr(owner, name)


def release_series(package: str) -> tuple[str, str]:
    """Returns a package's version, and the first two numbers of the release that it belongs to."""
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        version = "of unknown version"
    series = ".".join(version.split(".")[:2])
    return version, _SOURCE_INSTALLS.get((package, series), series)


def warn_if_untested(package: str) -> None:
    version, series = release_series(package)
    if series not in _TESTED[package]:
        warnings.warn(
            f"{package} {version} is untested: isaac_collect knows the internals of {' and '.join(_TESTED[package])}. "
            "Final observations, reset inputs and saved curricula depend on them.",
            stacklevel=2,
        )


def actions_at_joint_limits(manager: Any) -> np.ndarray:
    """Returns how large each action of a manager-based task must be to take its joint to a limit.

    It is infinite for a term that sets neither joint positions nor efforts.
    """
    return torch.cat([_term_reach(manager.get_term(name)).cpu() for name in manager.active_terms]).numpy()


def _term_reach(term: Any) -> torch.Tensor:
    """Returns, for each action of the term, the size at which `offset + scale * action` meets the farther limit."""
    classes = class_names(term)
    is_mjlab = hasattr(term, "target_ids")
    if "JointPositionAction" in classes:
        limits = "soft_joint_pos_limits"
    elif "JointEffortAction" in classes and not is_mjlab:
        limits = "joint_effort_limits"
    else:
        return torch.full((term.action_dim,), torch.inf)
    if is_mjlab:
        robot, joints = term._entity, term.target_ids
    else:
        robot, joints = term._asset, term._joint_ids
    limit = getattr(robot.data, limits)
    limit = getattr(limit, "torch", limit)[:, joints]  # Isaac Lab 3.0's arrays have their tensor in `.torch`.
    # Position limits are [envs, joints, 2]. Effort limits are [envs, joints], and hold in both directions.
    ends = limit.movedim(-1, 0) if limit.dim() == 3 else torch.stack([-limit, limit])
    distance = (ends - term._offset).abs().amax(0)
    return (torch.where(distance < _NO_LIMIT, distance, torch.inf) / abs(term._scale)).amax(0)
