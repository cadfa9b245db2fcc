"""Env steps a second on one core with `physics=c`, beside MuJoCo Warp's, and how far the two engines drift apart.

python -m benchmarks.c_physics    in mjlab's venv
"""

import time

import torch

import isaac_collect as ic
from benchmarks.measure import hardware, table

TASKS = [f"Mjlab-Velocity-{name}" for name in ("Flat-Unitree-Go1", "Rough-Unitree-Go1", "Flat-Unitree-G1")]
NUM_ENVS = 256
STEPS = 15
WARM_UP = 3


@torch.inference_mode()
def random_steps(task, physics):
    """The steps a second, the whole of `env.step` included, and the positions after each step."""
    terrain = {"scene": {"terrain": {"terrain_generator": {"seed": 0}}}} if "Rough" in task else {}
    with ic.launch(task, NUM_ENVS, "cpu", env=terrain, physics=physics) as env:
        sim = env.unwrapped
        sim.reset(seed=1)
        # Drawn ahead, since a reset in only one of the engines would shift all later draws.
        actions = 0.5 * torch.randn(STEPS, NUM_ENVS, *env.spec.action.shape)
        positions = []
        for step in range(STEPS):
            if step == WARM_UP:
                started = time.perf_counter()
            sim.step(actions[step])
            positions.append(sim.sim.data.qpos.clone())
        return NUM_ENVS * (STEPS - WARM_UP) / (time.perf_counter() - started), torch.stack(positions)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = []
    for task in TASKS:
        warp_speed, in_warp = random_steps(task, "auto")
        c_speed, in_c = random_steps(task, "c")
        drift = (in_warp - in_c).abs().amax((0, 2))  # of each robot
        drifts = [f"{x:.0e}" for x in drift.quantile(torch.tensor([0.5, 0.9, 1.0]))]
        rows.append([task, f"{warp_speed:,.0f}", f"{c_speed:,.0f}", f"{c_speed / warp_speed:.1f}", *drifts])
    header = ["Task", "Warp, steps/s", "C, steps/s", "Speed-up", "Drift: median", "90th percentile", "largest"]
    print(hardware(), table(header, rows), sep="\n\n")
