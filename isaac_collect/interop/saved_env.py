"""Checks an rsl_rl checkpoint against the `params/env.yaml` that Isaac Lab and mjlab save beside it.

Weights fit any env of the same shapes. In one with another action scale or control rate they do something else, and so
would the robot that gets their export.
"""

import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from isaac_collect.envs.base import Env
from isaac_collect.interop.agent_file import plain, read_yaml
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, dotted

# The settings that say what an action does. A star stands for any name, and a bar separates alternatives.
_OF_ACTIONS = (
    "decimation|action_scale",
    "sim.dt",
    "sim.mujoco.timestep",
    "actions.*.scale|offset|clip|use_default_offset|joint_names|actuator_names|preserve_order",
    "scene.*.init_state.joint_pos",
    "scene.*.actuators.*.stiffness|damping",
    "scene.entities.*.init_state.joint_pos",
    "scene.entities.*.articulation.actuators.*.stiffness|damping",
)
_OF_A_GROUP = ("history_length|history_order", "*.scale|clip|history_length", "terms.*.scale|clip|history_length")


def check_saved_env(checkpoint: str | Path, env: Env, groups: Collection[str], typed: Collection[Key]) -> None:
    """Refuses an env in which the actions, or the observation `groups`, mean something else than in training.

    `typed` are the keys below `env.` that the user has set, and so has chosen on purpose.
    """
    file = Path(checkpoint).parent / "params" / "env.yaml"
    if not env.is_simulator or not file.is_file():
        return
    saved = read_yaml(file, str(file))
    patterns = [*_OF_ACTIONS, *(f"observations.{group}.{rest}" for group in groups for rest in _OF_A_GROUP)]
    changed = {
        key: (then, now)
        for pattern in patterns
        for key, then, now in _in_both(saved, env.unwrapped.cfg, pattern.split("."), ())
        if not _is_the_same(then, now) and not any(key[: len(x)] == x[: len(key)] for x in typed)
    }
    if changed:
        lines = [f"  env.{dotted(key)} was {_text(then)}, and is {_text(now)}" for key, (then, now) in changed.items()]
        raise UsageError(
            f"{checkpoint} was trained in another env, as {file} shows:\n" + "\n".join(lines) + "\n"
            "Type each of these as env.<key>=<value>, with the old value or the one that you want, or name the task "
            "that it was trained on. To skip this check, rename that file."
        )


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=str)


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, list | tuple):
        return {str(number): item for number, item in enumerate(node)}
    return node if isinstance(node, dict) else getattr(node, "__dict__", {})


def _in_both(saved: Any, live: Any, pattern: list[str], key: Key) -> Iterator[tuple[Key, Any, Any]]:
    """Yields each setting that matches, with both values. Another version of the simulator may lack some."""
    if not pattern:
        yield key, saved, plain(live.tolist() if hasattr(live, "tolist") else live)
        return
    saved, live = _children(saved), _children(live)
    for name in saved if pattern[0] == "*" else pattern[0].split("|"):
        if name in saved and name in live:
            yield from _in_both(saved[name], live[name], pattern[1:], (*key, str(name)))


def _is_the_same(then: Any, now: Any) -> bool:
    if isinstance(then, str) and then.startswith("<object"):  # The file has a Python object, which is not read.
        return True
    if isinstance(then, int | float) and isinstance(now, int | float):
        return math.isclose(then, now, rel_tol=1e-6)
    if isinstance(then, dict | list) and isinstance(now, type(then)):
        before, after = _children(then), _children(now)
        return before.keys() == after.keys() and all(_is_the_same(x, after[name]) for name, x in before.items())
    return then == now
