"""Reset inputs for motion tracking, where the command term owns the start state."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.rehearsal import class_names
from isaac_collect.errors import UsageError


def motion_command(env: Any) -> Any:
    terms = getattr(getattr(env, "command_manager", None), "_terms", {})
    return next((term for term in terms.values() if "MotionCommand" in class_names(term)), None)


def count_late_failures(env: Any) -> None:
    """Add the failures of a reset that came after the step's command update to mjlab's adaptive sampler.

    That update averages them in, and the next reset would overwrite those that it has missed.
    """
    command = motion_command(env)
    if hasattr(command, "reset_to_frame") and command.cfg.sampling_mode == "adaptive":
        command.bin_failed_count += command.cfg.adaptive_alpha * command._current_bin_failed
        command._current_bin_failed.zero_()


def apply_motion_frame(env: Any, env_ids: Tensor, inputs: TensorDict) -> None:
    """An `apply` for mjlab's tracking tasks: start the robot and the command at the clip's frame `inputs["frame"]`."""
    motion_command(env).reset_to_frame(env_ids, inputs["frame"].reshape(-1).long())


def check_frames(env: Any, rows: TensorDict) -> None:
    command = motion_command(env)
    if not hasattr(command, "reset_to_frame"):
        raise UsageError("apply_motion_frame needs a task with mjlab's MotionCommand. Drop apply=, or write your own.")
    frames = rows.get("frame", None)
    if not isinstance(frames, Tensor) or frames.is_floating_point() or frames[0].numel() != 1:
        raise UsageError("apply_motion_frame needs the field 'frame', with one whole number in each row.")
    # The command looks one frame ahead, and past the clip's end it would pick a start state of its own.
    last = command.motion.time_step_total - 2
    if (bad := ((frames < 0) | (frames > last)).reshape(-1).nonzero()).numel():
        row = int(bad[0])
        raise UsageError(f"The field 'frame' in row {row} is {int(frames[row])}. Use frames from 0 to {last}.")
