"""Reads and writes start states in a simulator: a scene's assets, or a frame of a tracked motion."""

import logging
from abc import ABC, abstractmethod
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.resets.fields import normalize_name
from isaac_collect.utils.errors import UsageError, unknown
from isaac_collect.utils.imports import class_names
from isaac_collect.utils.tensors import Key, Leaves, dotted, flatten

QUANTITIES = ("root_pose", "root_velocity", "joint_position", "joint_velocity")  # in the order they are written
_BY_JOINT = (("joint_position",), ("joint_velocity",))
_KINDS = ("articulation", "rigid_object")  # the optional first part of a field's name
_FIELDS_HINT = "Pick or join columns with fields, as in resets.fields={joint_position:[a,b]}"
_APPLY_HINT = "or write rows yourself with apply"

log = logging.getLogger("isaac_collect")


class SceneState(ABC):
    """Maps the fields of reset inputs to a scene's assets. Root positions are relative to each env's origin.

    Reset inputs are a table with one start state in each row, and a field is one of its named entries.
    A field is `[<kind>.]<asset>.<quantity>`; the asset can be left out if it is the only one, or is `robot`.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def widths(self) -> dict[str, dict[str, int]]:
        """Returns the quantities that each asset has, with their widths."""

    @abstractmethod
    def read(self, asset: str, quantity: str) -> Tensor: ...

    @abstractmethod
    def write(self, asset: str, quantity: str, value: Tensor, env_ids: Tensor) -> None: ...

    def _targets(self, inputs: TensorDict, has_other_fields: bool = False) -> list[tuple[Key, str, Tensor]]:
        """Returns (field, asset, value [rows, width]) for each field of scene state, in the order of writing.

        With `has_other_fields`, a field that is no scene state belongs to the user's `apply`, and is no error.
        """
        widths = self.widths()
        targets = []
        for key, value in self._with_joints_joined(inputs).items():
            path = _asset_and_quantity(key, widths)
            if len(path) != 2 or path[1] not in widths.get(path[0], {}):
                if has_other_fields:
                    continue
                known = [f"{asset}.{quantity}" for asset, quantities in widths.items() for quantity in quantities]
                raise UsageError(f"{unknown('reset field', dotted(key), known)} {_FIELDS_HINT}, {_APPLY_HINT}.")
            width = widths[path[0]][path[1]]
            if value[0].numel() != width:
                message = f"The field {dotted(key)!r} has width {value[0].numel()} from row 0 on. "
                message += f"The scene needs {width}"
                if "joint" in path[1]:
                    message += f", for the joints {self.env.scene[path[0]].joint_names}"
                message += "."
                if has_other_fields:
                    message += " If the field is only for your apply function, give it another name."
                raise UsageError(message)
            targets.append((key, path[0], value.reshape(len(value), width).float()))
        if not targets and not has_other_fields:
            raise UsageError(f"The reset inputs have no numeric field. Give some of {QUANTITIES}, {_APPLY_HINT}.")
        return sorted(targets, key=lambda target: QUANTITIES.index(target[0][-1]))

    def _with_joints_joined(self, inputs: TensorDict) -> Leaves:
        """Returns the numeric fields. Those like `joint_position.<joint>` become one, in the scene's order."""
        widths = self.widths()
        fields = {key: x for key, x in flatten(inputs).items() if isinstance(x, Tensor)}  # Text only describes a row.
        for parent in dict.fromkeys(key[:-1] for key in fields if key[-2:-1] in _BY_JOINT):
            asset, *quantity = _asset_and_quantity(parent, widths)
            if len(quantity) != 1 or asset not in widths:
                continue
            given = {normalize_name(key[-1]): fields.pop(key) for key in list(fields) if key[:-1] == parent}
            joints = list(self.env.scene[asset].joint_names)
            missing = [joint for joint in joints if normalize_name(joint) not in given]
            if missing:
                raise UsageError(
                    f"The field {dotted(parent)!r} has no column for the joints {missing}. It has {list(given)}. "
                    "Name each column after its joint, or list the columns in the scene's order in resets.fields."
                )
            fields[parent] = torch.cat([given[normalize_name(joint)].reshape(len(inputs), -1) for joint in joints], 1)
        return fields

    def check(self, example: TensorDict, has_other_fields: bool) -> None:
        """Raises unless the fields of `example` fit the scene, and logs the order in which joints are expected."""
        targets = self._targets(example, has_other_fields)
        for asset in dict.fromkeys(
            asset for key, asset, _ in targets if "joint" in key[-1] and key in flatten(example)
        ):
            log.info("Reset rows give the joints of %s in this order: %s", asset, self.env.scene[asset].joint_names)

    def write_rows(self, env_ids: Tensor, inputs: TensorDict, has_other_fields: bool) -> None:
        for key, asset, value in self._targets(inputs, has_other_fields):
            if key[-1] == "root_pose":
                rotation = torch.nn.functional.normalize(value[:, 3:], dim=1)
                value = torch.cat([value[:, :3] + self.env.scene.env_origins[env_ids], rotation], 1)
            self.write(asset, key[-1], value, env_ids)

    def read_all(self) -> Leaves:
        state: Leaves = {}
        for asset, quantities in self.widths().items():
            for quantity, width in quantities.items():
                if width:
                    state[asset, quantity] = self.read(asset, quantity)
        origins = torch.nn.functional.pad(self.env.scene.env_origins, (0, 4))  # zeros for a pose's quaternion
        return {key: x - origins if key[-1] == "root_pose" else x for key, x in state.items()}

    def check_inputs_kept(self, inputs: TensorDict) -> None:
        """Raises if the task has put something else in the rows' place, after a reset of all envs."""
        for key, asset, value in self._targets(inputs):
            held = self.read(asset, key[-1])
            if key[-1] == "root_pose":
                # q and -q are the same rotation.
                same_sign = (held[:, 3:] * value[:, 3:]).sum(1, keepdim=True).sign()
                held = torch.cat([held[:, :3] - self.env.scene.env_origins, held[:, 3:] * same_sign], 1)
            if not torch.allclose(held, value, rtol=1e-2, atol=1e-2):
                raise UsageError(
                    f"The task overwrote the reset field {dotted(key)!r} before the first observation (by up to "
                    f"{float((held - value).abs().max()):.3g}). Give the row to the term that owns it, with apply=."
                )


def _asset_and_quantity(key: Key, widths: dict[str, dict[str, int]]) -> Key:
    """Returns a field's name without its kind, and with the asset where that may be left out."""
    path = key[1:] if len(key) == 3 and key[0] in _KINDS else key
    if len(path) == 1 and (len(widths) == 1 or "robot" in widths):
        return ("robot" if "robot" in widths else next(iter(widths)), *path)
    return path


def command_terms(env: Any) -> dict[str, Any]:
    manager = getattr(env, "command_manager", None)  # A direct env has none.
    if manager:
        return {name: manager.get_term(name) for name in manager.active_terms}
    return {}


def motion_command(env: Any) -> Any:
    """Returns the command term that plays a tracking task's reference clip, or None for other tasks."""
    return next((term for term in command_terms(env).values() if "MotionCommand" in class_names(term)), None)


def apply_motion_frame(env: Any, env_ids: Tensor, inputs: TensorDict) -> None:
    """An `apply` for mjlab's tracking tasks: start the robot and the command at the clip's frame `inputs["frame"]`."""
    motion_command(env).reset_to_frame(env_ids, inputs["frame"].reshape(-1).long())


def check_frames(env: Any, rows: TensorDict) -> None:
    """Raises unless the task and the rows suit `apply_motion_frame`."""
    command = motion_command(env)
    if not hasattr(command, "reset_to_frame"):
        raise UsageError("apply_motion_frame needs a task with mjlab's MotionCommand. Drop apply=, or write your own.")
    frames = rows.get("frame", None)
    if not isinstance(frames, Tensor) or frames.is_floating_point() or frames[0].numel() != 1:
        raise UsageError("apply_motion_frame needs the field 'frame', with one whole number in each row.")
    # The command looks one frame ahead, and past the clip's end it would pick a start state of its own.
    last = command.motion.time_step_total - 2
    bad = ((frames < 0) | (frames > last)).reshape(-1).nonzero()
    if bad.numel():
        row = int(bad[0])
        raise UsageError(f"The field 'frame' in row {row} is {int(frames[row])}. Use frames from 0 to {last}.")
