"""A recurrent policy that also estimates the velocities that it cannot see, and acts on that estimate.

From this folder:

    isaac-collect train task=velocity_estimator:BlindCartpole policy=gru policy.rnn_hidden_dim=64 num_envs=512 \\
        policy.actor.head=velocity_estimator:Head ppo.extra_loss=velocity_estimator:velocity_loss \\
        ppo.gamma=0.97 stagger=true iterations=80 execution=emulated run_dir=runs/estimator
    isaac-collect export run=runs/estimator
"""

import torch
from torch import nn

import isaac_collect as ic


class Head(nn.Module):
    """Takes the MLP's place, after the GRU."""

    def __init__(self, features, outputs, width=64):
        super().__init__()
        self.estimate = nn.Linear(features, 2)
        self.act = nn.Sequential(nn.Linear(features + 2, width), nn.ELU(), nn.Linear(width, outputs))

    def forward(self, features):
        velocity = self.estimate(features)
        return self.act(torch.cat([features, velocity.detach()], -1)), {"velocity": velocity}


def velocity_loss(policy, minibatch):
    error = (minibatch["extras", "actor", "velocity"] - minibatch["obs", "velocity"]).square().mean(-1)
    return {"velocity": (error * minibatch["valid"]).sum() / minibatch["valid"].sum().clamp(min=1)}


class BlindCartpole(ic.Task):
    """The actor sees positions. The critic sees everything, and the loss the true velocities."""

    capturable = True

    def __init__(self, num_envs, device="cpu", seed=0):
        self.cartpole = ic.make("cartpole", num_envs, device, seed).unwrapped
        super().__init__(num_envs, self.cartpole.single_action_space, 200, device, seed)
        self.state, self.generator = self.cartpole.state, self.cartpole.generator  # so that checkpoints hold them

    def reset(self, mask, inputs):
        self.cartpole.reset(mask, inputs)

    def step(self, action):
        return self.cartpole.step(action)

    def observe(self):
        everything = self.cartpole.observe()
        return {"policy": everything[:, ::2], "velocity": everything[:, 1::2], "critic": everything}
