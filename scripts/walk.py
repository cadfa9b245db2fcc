"""Trains mjlab's Go1 to walk on a CPU, scores it and films it. `make walk` runs this.

python scripts/walk.py [key=value ...]    with any key of `isaac-collect train`
"""

import subprocess
import sys
from pathlib import Path

import torch
import yaml

import isaac_collect as ic

CONFIG = Path(__file__).resolve().parents[1] / "configs" / "walk.yaml"
SCORED_ROBOTS = 256
VIDEO = [
    "env.episode_length_s=4",
    "env.viewer.enable_shadows=false",  # Without a GPU, these two take most of a frame's time.
    "env.viewer.enable_reflections=false",
    "env.commands.twist.ranges.lin_vel_x=[-1,1]",  # as in training. The play config asks for up to 2 m/s.
    "env.commands.twist.rel_standing_envs=0",
]


@torch.inference_mode()
def score(run: Path, physics: str, num_envs: int = SCORED_ROBOTS) -> str:
    """Each robot plays one episode of the task, with its pushes and sensor noise. The policy adds no noise."""
    config = yaml.safe_load((run / "config.yaml").read_text())
    actor = ic.load_policy(run).actor
    with ic.launch(config["task"], num_envs, "cpu", config["seed"] + 1, env=config["env"], physics=physics) as env:
        sim = env.unwrapped
        robot = sim.scene["robot"].data
        obs, _ = sim.reset()
        memory = actor.initial_memory(num_envs)
        is_playing = torch.ones(num_envs, dtype=torch.bool)
        falls = 0
        commands = []
        velocities = []
        while is_playing.any():
            commands.append(sim.command_manager.get_command("twist")[is_playing, :2])
            velocities.append(robot.root_link_lin_vel_b[is_playing, :2])
            action, memory = actor.step(obs, memory)
            obs, _, terminated, truncated, _ = sim.step(action)
            falls += int((terminated & is_playing).sum())
            is_playing &= ~(terminated | truncated)
    command = torch.cat(commands)
    error = (torch.cat(velocities) - command).norm(dim=1).mean()
    return (
        f"Tracking error: {error:.3f} m/s, on commands that average {command.norm(dim=1).mean():.2f} m/s. "
        f"{falls} of {num_envs} robots fell."
    )


def film(run: Path) -> None:
    """In a process of its own, since OpenGL can crash where there is nothing to render with."""
    command = [sys.executable, "-m", "isaac_collect", "play", f"run={run}", "video=true", *VIDEO]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0:
        print(f"The video is in {run / 'play.mp4'}")
        return
    reason = done.stderr.strip().rpartition("\n")[2]
    print(f"No video was written. {reason}\nOn Linux, rendering needs EGL: apt install libegl1 libgl1-mesa-dri")


if __name__ == "__main__":
    run = ic.train(f"config={CONFIG}", *sys.argv[1:])
    result = score(run, "c")
    print(f"{result}\nFilming ...", flush=True)
    film(run)
