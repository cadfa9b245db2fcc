"""Reset inputs for motion tracking, where the command term owns the start state."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.sims.rehearsal import class_names
from isaac_collect.errors import UsageError


def command_terms(env: Any) -> dict[str, Any]:
    manager = getattr(env, "command_manager", None)  # A direct env has none.
    return {name: manager.get_term(name) for name in manager.active_terms} if manager else {}


def is_mjlabs_motion(term: Any) -> bool:
    """Projects on Isaac Lab have a MotionCommand of their own."""
    return any(cls.__name__ == "MotionCommand" and cls.__module__.startswith("mjlab.") for cls in type(term).__mro__)


def motion_command(env: Any) -> Any:
    return next((term for term in command_terms(env).values() if "MotionCommand" in class_names(term)), None)


def count_late_failures(env: Any) -> None:
    """Add the failures of a reset that came after the step's command update to mjlab's adaptive sampler.

    That update averages them in, and the next reset would overwrite those that it has missed.
    """
    command = motion_command(env)
    if is_mjlabs_motion(command) and command.cfg.sampling_mode == "adaptive":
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
