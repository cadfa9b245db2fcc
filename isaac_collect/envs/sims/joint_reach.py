"""How large an action must be to take its joint to a limit."""

from typing import Any

import numpy as np
import torch

from isaac_collect.envs.sims.rehearsal import class_names

_NO_LIMIT = 1e5  # Simulators write a huge number for a joint that has none.


def reach_of(env: Any) -> np.ndarray | None:
    """For each action of a manager-based task. Infinite for a term that sets neither joint positions nor efforts."""
    manager = getattr(getattr(env, "unwrapped", env), "action_manager", None)
    if manager is None:
        return None
    return torch.cat([_of_term(manager.get_term(name)).cpu() for name in manager.active_terms]).numpy()


def _of_term(term: Any) -> torch.Tensor:
    kinds, is_mjlab = class_names(term), hasattr(term, "target_ids")
    if "JointPositionAction" in kinds:
        limits = "soft_joint_pos_limits"
    elif "JointEffortAction" in kinds and not is_mjlab:
        limits = "joint_effort_limits"
    else:
        return torch.full((term.action_dim,), torch.inf)
    robot, joints = (term._entity, term.target_ids) if is_mjlab else (term._asset, term._joint_ids)
    limit = getattr(robot.data, limits)
    limit = getattr(limit, "torch", limit)[:, joints]
    ends = limit.movedim(-1, 0) if limit.dim() == 3 else torch.stack([-limit, limit])
    distance = (ends - term._offset).abs().amax(0)
    return (torch.where(distance < _NO_LIMIT, distance, torch.inf) / abs(term._scale)).amax(0)
