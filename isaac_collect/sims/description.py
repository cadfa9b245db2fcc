"""Describes a task of Isaac Lab or mjlab for a robot's controller: its actions, observations, joints and commands.

The result is plain data, from which `deploy/bundle.py` makes deploy.yaml. It guesses nothing. What it cannot describe
gets a sentence under `undescribed`.
"""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from isaac_collect.envs.attributes import is_library
from isaac_collect.sims.internals import internal
from isaac_collect.sims.joints import (
    as_tensor,
    by_name,
    default_state,
    describe_joints,
    first_known,
    shared_by_all_envs,
    short,
)
from isaac_collect.sims.scene_state import command_terms

Plain = dict[str, Any]
# What the simulators' stock action classes set
_KINDS = {
    "JointPositionAction": "position",
    "RelativeJointPositionAction": "relative_position",
    "JointVelocityAction": "velocity",
    "JointEffortAction": "effort",
}
_DEFAULT_OFFSETS = {"position": "joint_pos", "velocity": "joint_vel"}
_STOCK_PROCESSING = ("BaseAction", "JointAction")


def describe_task(env: Any, action_width: int) -> Plain:
    """Returns the description of a manager-based or direct env."""
    if hasattr(env, "action_manager"):
        terms = action_terms(env)
        actions = {name: describe_action(name, term) for name, term in terms.items()}
        robots = list({id(asset_of(term)): asset_of(term) for term in terms.values()}.values())
    else:
        note = f"The actions are applied by {type(env).__name__}'s own code."
        actions = {"action": _undescribed_action(action_width, note)}
        robots = list(env.scene.articulations.values())
    robots = [robot for robot in robots if getattr(robot, "joint_names", None)]
    joints, notes = describe_joints(env, robots[0]) if robots else ({}, [])
    if len(robots) > 1:
        notes.append(f"The task drives {len(robots)} robots, and `joint_names` and the gains are the first one's.")
    groups = getattr(getattr(env, "observation_manager", None), "active_terms", ())
    return {
        "step_dt": float(env.step_dt),
        "joints": joints,
        "commands": {name: {"ranges": _ranges(term.cfg)} for name, term in command_terms(env).items()},
        "actions": actions,
        "groups": {group: _describe_group(env, group) for group in groups},
        "undescribed": notes,
    }


def _ranges(config: Any) -> Plain:
    ranges = getattr(getattr(config, "ranges", None), "__dict__", {})
    return {name: list(map(float, ends)) for name, ends in ranges.items() if isinstance(ends, tuple | list)}


# Actions


def action_terms(env: Any) -> dict[str, Any]:
    return {name: env.action_manager.get_term(name) for name in env.action_manager.active_terms}


def asset_of(term: Any) -> Any:
    return getattr(term, "_entity", None) or getattr(term, "_asset", None)  # mjlab's name, and Isaac Lab's


def joint_names_of(term: Any) -> list[str]:
    return list(getattr(term, "target_names", None) or internal(term, "_joint_names"))


def _stock_class(term: Any, method: str) -> str | None:
    """Returns the name of the simulator's class whose method this is, or None if the user has written or wrapped it."""
    function = inspect.unwrap(getattr(type(term), method))
    if method in vars(term) or not is_library(function.__module__):
        return None
    return function.__qualname__.partition(".")[0]


def _undescribed_action(width: int, note: str) -> Plain:
    nothing = dict.fromkeys(("joint_names", "joint_ids", "scale", "offset", "clip"))
    return {"kind": "undescribed", "width": width, **nothing, "undescribed": note}


def describe_action(name: str, term: Any) -> Plain:
    kind = _KINDS.get(_stock_class(term, "apply_actions") or "")
    width = int(term.action_dim)
    if kind is None or _stock_class(term, "process_actions") not in _STOCK_PROCESSING:
        return _undescribed_action(width, f"The action term {name} is a {type(term).__name__}, whose code is its own.")
    robot = asset_of(term)
    names = joint_names_of(term)
    ids = [list(robot.joint_names).index(joint) for joint in names]
    scale = _per_action(internal(term, "_scale"), width)
    offset = _per_action(internal(term, "_offset"), width)
    if kind in _DEFAULT_OFFSETS and term.cfg.use_default_offset:  # An event may have randomised the default.
        defaults = default_state(robot, _DEFAULT_OFFSETS[kind])
        offset = first_known(offset, [defaults[i] for i in ids])
    clip = None if term.cfg.clip is None else shared_by_all_envs(internal(term, "_clip"))
    if None in (*scale, *offset, *(clip or ())):
        return _undescribed_action(width, f"The action term {name} has another scale, offset or clip in each env.")
    joints = {"joint_names": names, "joint_ids": ids}
    return {"kind": kind, "width": width, **joints, "scale": scale, "offset": offset, "clip": clip}


def _per_action(value: Any, width: int) -> list:
    if isinstance(value, Tensor):
        return shared_by_all_envs(value.expand(*value.shape[:-1] or (1,), width))
    return by_name(value, [""] * width)


# Observations


def observation_terms(env: Any, group: str) -> dict[str, Any]:
    """Returns the config of each term in a group, by name."""
    manager = env.observation_manager
    return dict(zip(manager.active_terms[group], internal(manager, "_group_obs_term_cfgs")[group]))


def _describe_group(env: Any, group: str) -> Plain:
    manager = env.observation_manager
    configs = observation_terms(env, group)
    shapes = [tuple(map(int, shape)) for shape in manager.group_obs_term_dim[group]]
    terms = {name: _describe_term(env, name, x, shape) for (name, x), shape in zip(configs.items(), shapes)}
    return {"layout": _layout(manager, group, shapes, list(terms.values())), "terms": terms}


def _layout(manager: Any, group: str, shapes: list[tuple[int, ...]], terms: list[Plain]) -> str:
    """Returns how a group's terms follow each other once it is flattened.

    It is "by_term" if each term's whole history comes in turn, and "by_step" if all terms of one step do.
    """
    if not manager.group_obs_concatenate[group] or len(shapes) == 1:
        return "by_term"
    if getattr(manager, "_group_obs_time_major", {}).get(group):
        return "by_step"
    dim = internal(manager, "_group_obs_concatenate_dim")[group] % (len(shapes[0]) + 1)  # It counts the envs' too.
    if dim == 1:
        return "by_term"
    if all(shape == (term["history_length"], term["width"]) for shape, term in zip(shapes, terms)):
        return "by_step"
    return "undescribed"


def _describe_term(env: Any, name: str, config: Any, shape: tuple[int, ...]) -> Plain:
    history = max(int(config.history_length), 1)
    width = math.prod(shape) // history
    function = inspect.unwrap(config.func if inspect.isroutine(config.func) else type(config.func))
    term: Plain = {
        "width": width,
        "scale": _scale(config, shape, width),
        "clip": list(map(float, config.clip)) if config.clip else None,
        "history_length": history,
        "source": f"{function.__module__}.{function.__qualname__}",
        "params": {key: x for key, x in config.params.items() if type(x) in (str, bool, int, float)},
    }
    if is_library(function.__module__):
        term |= _meaning(env, function.__name__, config.params, width)
    if getattr(config, "delay_max_lag", 0):  # It stands for the robot's own latency, so a controller adds none.
        term["trained_with_delay"] = [int(config.delay_min_lag), int(config.delay_max_lag)]
    if getattr(config, "modifiers", None):
        filters = ", ".join(getattr(x.func, "__name__", type(x.func).__name__) for x in config.modifiers)
        term["undescribed"] = f"The observation term {name} passes through {filters}. Apply that to its raw value."
    if None in term["scale"]:
        raise ValueError(f"the observation term {name} has another scale in each env")
    return term


def _scale(config: Any, shape: tuple[int, ...], width: int) -> list:
    """Returns a term's scale: one number for each of its own, or one for all of an image's."""
    scale = torch.as_tensor(1.0 if config.scale is None else config.scale)
    one_step = shape[1:] if config.history_length and not config.flatten_history_dim else shape
    if scale.numel() == 1:
        return short(scale.reshape(1)) * (width if len(one_step) == 1 else 1)
    if len(one_step) > 1:
        return short(scale.expand(one_step).reshape(-1))
    return shared_by_all_envs(scale.reshape(-1, width))


def _meaning(env: Any, function: str, params: dict[str, Any], width: int) -> Plain:
    """Returns which joints or actions the numbers of a stock term stand for."""
    if function == "last_action":
        return {"last_action_of": [params["action_name"]] if params.get("action_name") else list(action_terms(env))}
    if not function.startswith("joint_"):
        return {}
    selection = params.get("asset_cfg")
    names = list(env.scene[getattr(selection, "name", "robot")].joint_names)
    ids = torch.arange(len(names))[_on_the_host(getattr(selection, "joint_ids", slice(None)))]
    return {"joint_names": [names[i] for i in ids.tolist()]} if len(ids) == width else {}


def _on_the_host(ids: Any) -> Any:
    ids = as_tensor(ids)
    return ids.cpu().long() if isinstance(ids, Tensor) else ids
