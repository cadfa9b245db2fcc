"""Reads a robot's nominal joint values from a simulator: its gains, limits and default pose.

A nominal value is the one before domain randomisation. It is taken from the simulator where all envs agree, and from
the robot's config where an event may have changed it. One that neither tells is None.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from isaac_collect.envs.attributes import is_library
from isaac_collect.utils.imports import class_names

Values = list[Any]  # one for each joint. None stands for a value that is not known.
_NO_LIMIT = 1e5  # Simulators write a huge number for a joint that has none.
_LEARNED = {"ActuatorNetLSTM", "ActuatorNetMLP", "LearnedMlpActuator"}
_MJLAB_PD = {"BuiltinPositionActuator", "BuiltinPdActuator", "IdealPdActuator"}
_ISAAC_LAB_PD = {"ImplicitActuatorCfg", "IdealPDActuatorCfg"}
_PER_ACTUATOR = ("actuators", "stiffness", "damping", "effort_limits", "armature")


def as_tensor(value: Any) -> Tensor:
    return getattr(value, "torch", value)  # Isaac Lab 3.0's arrays have their tensor in `.torch`.


def short(value: Any) -> Any:
    """Returns a tensor's numbers as a list, in the fewest digits that give the same float32."""
    if isinstance(value, Tensor):
        value = value.detach().float().cpu().numpy()
    if getattr(value, "ndim", 0):
        return [short(x) for x in value]
    return float(str(value))


def shared_by_all_envs(rows: Any) -> Values:
    """Returns, for a tensor [envs, joints, ...], each joint's value if all envs have the same."""
    rows = as_tensor(rows)
    is_shared = (rows == rows[:1]).all(0).reshape(rows.shape[1], -1).all(1).tolist()
    return [value if agrees else None for value, agrees in zip(short(rows[0]), is_shared)]


def by_name(setting: Any, names: list[str], default: float | None = None) -> Values:
    """Returns a config's value for each joint. The setting is one number, or has one for each regular expression."""
    if not isinstance(setting, dict):
        return [default if setting is None else float(setting)] * len(names)
    matches = ([float(x) for pattern, x in setting.items() if re.fullmatch(pattern, name)] for name in names)
    return [found[0] if found else default for found in matches]


def first_known(*choices: Values) -> Values:
    return [next((x for x in values if x is not None), None) for values in zip(*choices)]


def default_state(robot: Any, quantity: str) -> Values:
    """Returns the nominal `joint_pos` or `joint_vel`."""
    setting = getattr(robot.cfg.init_state, quantity)
    configured = by_name(setting, list(robot.joint_names), None if setting is None else 0.0)
    return first_known(shared_by_all_envs(getattr(robot.data, f"default_{quantity}")), configured)


def describe_joints(env: Any, robot: Any) -> tuple[dict[str, Values], list[str]]:
    """Returns the lists of deploy.yaml that follow `joint_names`, and a sentence for each thing that they lack."""
    names = list(robot.joint_names)
    # A joint without an actuator has no gains and takes no effort.
    joints: dict[str, dict[str, Any]] = {name: dict(zip(_PER_ACTUATOR, (None, 0.0, 0.0, 0.0, None))) for name in names}
    groups = _isaac_lab_actuators(robot) if hasattr(robot.cfg, "actuators") else _mjlab_actuators(env, robot)
    notes = []
    for class_name, group, values in groups:
        for i, name in enumerate(group):
            joints[name] |= {"actuators": class_name} | {key: column[i] for key, column in values.items()}
        if None in (*values["stiffness"], *values["damping"]):
            notes.append(f"The gains of {', '.join(group)} are not known, since they are driven by a {class_name}.")
    lists = {key: [joints[name][key] for name in names] for key in _PER_ACTUATOR}
    limits = shared_by_all_envs(robot.data.joint_pos_limits)
    return {
        "joint_names": names,
        "stiffness": lists.pop("stiffness"),
        "damping": lists.pop("damping"),
        "default_joint_pos": default_state(robot, "joint_pos"),
        "default_joint_vel": default_state(robot, "joint_vel"),
        "joint_pos_limits": [ends and list(map(_as_limit, ends)) for ends in limits],
        "effort_limits": [limit and _as_limit(limit) for limit in lists.pop("effort_limits")],
        **lists,
    }, notes


def _as_limit(value: float) -> float:
    return value if abs(value) < _NO_LIMIT else math.copysign(math.inf, value)


def _mjlab_actuators(env: Any, robot: Any) -> Iterator[tuple[str, list[str], dict[str, Values]]]:
    """Yields each actuator's class, joints and values. `mj_model` is the model before any randomisation."""
    model = env.sim.mj_model
    for actuator in robot.actuators:
        if actuator.transmission_type.name != "JOINT":
            continue
        names = list(actuator.target_names)
        classes = class_names(actuator)
        config = actuator.cfg
        gains: tuple[Any, Any] = None, None
        effort_limits = by_name(getattr(config, "effort_limit", None) or math.inf, names)
        if not is_library(type(actuator).compute.__module__) or classes & _LEARNED:
            pass
        elif classes & _MJLAB_PD:
            gains = config.stiffness, config.damping
        elif classes & {"BuiltinVelocityActuator", "BuiltinMotorActuator"}:
            gains = 0.0, getattr(config, "damping", 0.0)
        stiffness, damping = (by_name(gain, names) for gain in gains)
        if "XmlActuator" in classes:
            compiled = [model.actuator(i) for i in actuator.global_ctrl_ids.tolist()]
            stiffness, damping = (
                [0.0 - float(x.biasprm[i]) if _is_a_servo(x) else None for x in compiled] for i in (1, 2)
            )
            effort_limits = [float(x.forcerange[1]) if x.forcelimited else math.inf for x in compiled]
        dofs = robot.indexing.joint_v_adr[actuator.target_ids].tolist()
        values = {"stiffness": stiffness, "damping": damping, "effort_limits": effort_limits}
        yield type(actuator).__name__, names, values | {"armature": model.dof_armature[dofs].tolist()}


def _is_a_servo(actuator: Any) -> bool:
    """True for a MuJoCo actuator whose force is `gain * ctrl + bias`, with no gear and no dynamics."""
    return actuator.dyntype == 0 and actuator.gaintype == 0 and actuator.biastype <= 1 and actuator.gear[0] == 1


def _isaac_lab_actuators(robot: Any) -> Iterator[tuple[str, list[str], dict[str, Values]]]:
    """Yields each actuator's class, joints and values. What its config leaves open comes from the robot's USD file."""
    for config in robot.cfg.actuators.values():
        ids, names = robot.find_joints(config.joint_names_expr)
        classes = class_names(config)
        class_name = type(config).__name__.removesuffix("Cfg")
        is_implicit = "ImplicitActuatorCfg" in classes
        is_a_pd = classes & _ISAAC_LAB_PD and is_library(type(config).__module__) and class_name not in _LEARNED
        limit_names = ("actuator_effort_limit", "effort_limit", "joint_effort_limit", "effort_limit_sim")
        limits = [by_name(getattr(config, name, None), names) for name in limit_names]
        values = {
            "effort_limits": first_known(*limits, _simulated(robot, "joint_effort_limits", ids, is_implicit)),
            "armature": first_known(by_name(config.armature, names), _simulated(robot, "joint_armature", ids, True)),
        }
        for gain in ("stiffness", "damping"):
            configured = by_name(getattr(config, gain) if is_a_pd else None, names)
            values[gain] = first_known(configured, _simulated(robot, f"joint_{gain}", ids, is_implicit))
        yield class_name, list(names), values


def _simulated(robot: Any, name: str, ids: list[int], applies: bool) -> Values:
    """Returns the physics engine's values for these joints. They say nothing of an actuator that runs beside it."""
    if not applies:
        return [None] * len(ids)
    return shared_by_all_envs(as_tensor(getattr(robot.data, name))[:, ids])
