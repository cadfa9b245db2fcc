"""A motion for mjlab's tracking task, which ships none."""

import mujoco
import numpy as np
from mjlab.asset_zoo.robots import get_g1_robot_cfg
from mjlab.entity import Entity


def write_clip(path, length=40):
    """G1 stands, and slowly bends its waist. The body poses come from MuJoCo's forward kinematics."""
    robot = Entity(get_g1_robot_cfg())
    model = robot.spec.compile()
    data = mujoco.MjData(model)
    frames = []
    for frame in range(length):
        data.qpos[:] = model.key_qpos[0]
        data.qpos[7 + robot.joint_names.index("waist_yaw_joint")] = 0.4 * frame / length
        mujoco.mj_forward(model, data)
        frames.append((data.qpos[7:].copy(), data.xpos[1:].copy(), data.xquat[1:].copy()))
    joints, positions, rotations = map(np.array, zip(*frames))
    still = {"joint_vel": 0 * joints, "body_lin_vel_w": 0 * positions, "body_ang_vel_w": 0 * positions}
    np.savez(path, joint_pos=joints, body_pos_w=positions, body_quat_w=rotations, **still)
    return path
