"""AMP with no task reward: an arm under gravity learns to trace a figure of eight, from a file of frames."""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box

import isaac_collect as ic
from benchmarks.measure import table

DT, PERIOD = 0.05, 40  # seconds for each step, and steps for each figure
SETTINGS = (
    *("num_envs=128", "policy.hidden_dims=[64,64]", "policy.normalize_obs=true", "policy.init_std=0.3"),
    *("ppo.normalize_value=true", "ppo.entropy_coef=0", "ppo.gamma=0.95", "device=cpu", "amp.obs_group=policy"),
    *("amp.hidden_dims=[64,64]", "amp.task_reward_scale=0", "amp.learning_rate=1e-3", "amp.num_learning_epochs=2"),
    *("amp.discriminator_batch_size=512", "amp.discriminator_gradient_penalty_scale=0.2"),
    "amp.replay_buffer_capacity=50000",
)


class Arm(ic.Task):
    """Two joints with gravity, friction and a spring between them. Its own reward asks it to hang still."""

    capturable = True

    def __init__(self, num_envs, device="cpu", seed=0):
        super().__init__(num_envs, Box(-1, 1, (2,)), 200, device, seed)
        self.state["angle"], self.state["speed"] = (torch.zeros(num_envs, 2, device=device) for _ in range(2))

    def reset(self, mask, inputs):
        for name, x in self.state.items():
            x.copy_(torch.where(mask[:, None], 0.0 if inputs is None else inputs[name], x))

    def step(self, action):
        angle, speed = self.state["angle"], self.state["speed"]
        speed += DT * (30 * action.clamp(-1, 1) - 5 * angle.sin() - 2 * speed + 2 * (angle.flip(1) - angle))
        angle += DT * speed
        return -angle.square().sum(1), angle.abs().amax(1) > 3

    def observe(self):
        return torch.cat([self.state["angle"], self.state["speed"]], 1)


def figure_of_eight(steps):
    phase = 2 * math.pi * steps / PERIOD
    return torch.stack([0.8 * phase.sin(), 0.4 * (2 * phase).sin()], -1)


@torch.no_grad()
def tracking_error(policy, start):
    """In radians, over one whole figure, from the best of its phases. The arm has had three figures' time to settle."""
    arm, angles = Arm(1), []
    arm.reset(torch.ones(1, dtype=torch.bool), start)
    for _ in range(4 * PERIOD):
        arm.step(policy.actor.step(arm.observe(), None)[0])
        angles.append(arm.state["angle"][0].clone())
    shifted = figure_of_eight(torch.arange(0, PERIOD, 0.1)[:, None] + torch.arange(PERIOD))
    return float((torch.stack(angles[-PERIOD:]) - shifted).square().mean((1, 2)).sqrt().min())


def train(seed, iterations, *words):
    steps = torch.arange(5.0 * PERIOD)
    angle = figure_of_eight(steps)
    frames = {"angle": angle, "speed": (angle - figure_of_eight(steps - 1)) / DT}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder) / "eight.npz", **frames)
        words = f"task={__spec__.name}:Arm", f"amp.motions={file}", f"resets.path={file}", *SETTINGS, *words
        policy = ic.load_policy(ic.train(*words, f"seed={seed}", f"iterations={iterations}", f"run_dir={folder}/run"))
    return [tracking_error(policy, start) for start in ({name: x[:1] for name, x in frames.items()}, None)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=400)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    runs = {f"AMP, seed {seed}": train(seed, args.iterations) for seed in args.seeds}
    runs["The task's reward alone"] = train(0, 30, "amp.task_reward_scale=1", "amp.style_reward_scale=0")
    rows = [[name, *(f"{x:.3f}" for x in errors)] for name, errors in runs.items()]
    print(table(["Error, rad", "From the clip's first frame", "From rest"], rows))
