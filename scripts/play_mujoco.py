"""Walks an exported Go1 in plain MuJoCo, with no torch and no mjlab. Copy it as the start of a robot's control loop.

python scripts/play_mujoco.py runs/go1 --command 0.5 0 0 --viewer

It runs the controller.py in that folder, so name only a folder that you trust.
"""

import argparse
import importlib.util
import runpy
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import mujoco
import mujoco.viewer
import numpy as np

PHYSICS_DT = 0.005
START_HEIGHT = 0.3
FALLEN = 0.5  # The robot has fallen once less than this much of gravity points down in its own frame.


def mjlabs_go1() -> Path | None:
    """Finds the XML among mjlab's files, without importing mjlab."""
    package = importlib.util.find_spec("mjlab")
    return package and Path(str(package.origin)).parent / "asset_zoo/robots/unitree_go1/xmls/go1.xml"


def build_model(xml: Path, config: dict) -> Any:
    """Adds a floor, and to each joint the motor that deploy.yaml describes. A real robot comes with both."""
    spec = mujoco.MjSpec.from_file(str(xml))
    spec.option.timestep = PHYSICS_DT
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    for i, name in enumerate(config["joint_names"]):
        spec.joint(name).armature = config["armature"][i]
        motor = spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        motor.set_to_position(kp=config["stiffness"][i], kv=config["damping"][i])
        motor.forcerange = -config["effort_limits"][i], config["effort_limits"][i]
    return spec.compile()


class Robot:
    """What a robot's SDK gives you: its sensors, and a way to send joint targets. Joints go by name, never by order."""

    def __init__(self, model: Any, config: dict) -> None:
        self.model = model
        self.data = mujoco.MjData(model)
        self.config = config
        self.default_pose = dict(zip(config["joint_names"], config["default_joint_pos"]))
        self.data.qpos[2] = START_HEIGHT
        for name, position in self.default_pose.items():
            self.data.joint(name).qpos = self.data.actuator(name).ctrl = position
        mujoco.mj_forward(model, self.data)

    def in_its_own_frame(self, vector: Any) -> np.ndarray:
        return self.data.body("trunk").xmat.reshape(3, 3).T @ vector

    def read_terms(self, command: list[float]) -> dict[str, Any]:
        """Returns the raw value of each observation term. The controller adds the last action."""
        data = self.data
        observations = self.config["observations"]
        return {
            "base_lin_vel": data.sensor("imu_lin_vel").data,
            "base_ang_vel": data.sensor("imu_ang_vel").data,
            "projected_gravity": self.in_its_own_frame([0, 0, -1]),
            "joint_pos": [data.joint(x).qpos - self.default_pose[x] for x in observations["joint_pos"]["joint_names"]],
            "joint_vel": [data.joint(x).qvel for x in observations["joint_vel"]["joint_names"]],
            "command": command,
        }

    def send(self, targets: dict[str, np.ndarray]) -> None:
        """Sets the joints' targets, and lets one control period pass."""
        for term, values in targets.items():
            for name, value in zip(self.config["actions"][term]["joint_names"], values):
                self.data.actuator(name).ctrl = value
        mujoco.mj_step(self.model, self.data, nstep=round(self.config["step_dt"] / PHYSICS_DT))
        mujoco.mj_forward(self.model, self.data)  # The sensors must show the state after the step.


def walk(robot: Robot, controller: Any, command: list[float], seconds: float, viewer: Any) -> np.ndarray:
    """Runs the control loop. Returns the mean velocity: forwards, sideways and turning."""
    step_dt = controller.config["step_dt"]
    velocities = []
    for step in range(round(seconds / step_dt)):
        started = time.perf_counter()
        terms = robot.read_terms(command)
        if -terms["projected_gravity"][2] < FALLEN:
            raise SystemExit(f"The robot fell after {step * step_dt:.1f} s.")
        robot.send(controller.step(terms))
        forwards, sideways, _ = robot.in_its_own_frame(robot.data.qvel[:3])
        velocities.append([forwards, sideways, terms["base_ang_vel"][2]])
        if viewer:
            viewer.sync()
            time.sleep(max(0.0, step_dt - (time.perf_counter() - started)))
    return np.mean(velocities, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where isaac-collect export has written")
    parser.add_argument("--xml", type=Path, default=mjlabs_go1(), help="go1.xml, by default the one in mjlab")
    parser.add_argument("--command", type=float, nargs=3, default=[0.5, 0, 0], help="forwards, sideways, turning")
    parser.add_argument("--seconds", type=float, default=20.0)
    parser.add_argument("--viewer", action="store_true")
    args = parser.parse_args()
    if args.xml is None:
        parser.error("mjlab is not installed, so name its go1.xml with --xml.")
    if not (args.folder / "deploy.yaml").exists():
        parser.error(f"{args.folder} has no deploy.yaml. Run isaac-collect export first.")
    controller = runpy.run_path(str(args.folder / "controller.py"))["Controller"](args.folder)
    config = controller.config
    if config["undescribed"] or any(term["kind"] != "position" for term in config["actions"].values()):
        parser.error("This script needs joint position actions, and nothing under `undescribed` in deploy.yaml.")
    robot = Robot(build_model(args.xml, config), config)
    with mujoco.viewer.launch_passive(robot.model, robot.data) if args.viewer else nullcontext() as viewer:
        velocity = walk(robot, controller, args.command, args.seconds, viewer)
    print(f"It stayed up for {args.seconds:g} s. Told {args.command}, it went {velocity.round(2).tolist()} on average.")


if __name__ == "__main__":
    main()
