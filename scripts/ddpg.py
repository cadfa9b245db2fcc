"""An off-policy algorithm from outside the package, with its own settings and its own defaults for a run.

From this folder: isaac-collect train task=Pendulum-v1 algorithm=ddpg:DDPG ddpg.tau=0.02
"""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import isaac_collect as ic


def check_share(name, value):
    if not 0 < value <= 1:
        raise ic.UsageError(f"{name}={value} is not valid. Set it above 0, and to at most 1.")


class DDPG:
    @dataclass
    class Config:
        gamma: float = ic.setting(0.98, "The discount.", check=check_share)
        tau: float = ic.setting(0.01, "How fast the target critic follows.", check=check_share)
        learning_rate: float = 1e-3
        batch_size: int = 256
        num_updates: int = 32  # for each rollout
        capacity: int = 100_000

    needs = ic.Needs(critic=False, next_obs=True)
    defaults = {
        "num_envs": 16,
        "num_steps_per_env": 8,
        "iterations": 250,
        "policy": {"hidden_dims": [64, 64], "activation": "relu", "distribution": "squashed", "init_std": 0.3},
    }

    def __init__(self, policy, fake_batch, execution, compile, seed, **settings):
        if "next_obs" not in fake_batch["steps"]:
            raise ic.UsageError("DDPG needs each step's next observation. Set final_obs=all.")
        self.config = self.Config(**settings)
        self.policy = policy
        steps = self.transitions(fake_batch)
        self.replay = steps[:0].clone()
        width = steps["obs", "policy"].shape[1] + steps["action"].shape[1]
        layers = nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
        self.critic = nn.Sequential(*layers).to(fake_batch.device)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(policy.parameters(), self.config.learning_rate)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), self.config.learning_rate)

    def transitions(self, batch):
        return batch["steps"].select("obs", "action", "reward", "next_obs", "terminated", "valid").reshape(-1)

    def value(self, critic, obs, action=None):
        if action is None:
            action, _ = self.policy.actor.step(obs, None)
        return critic(torch.cat([obs["policy"], action], -1)).squeeze(-1)

    def update(self, batch):
        new = self.transitions(batch)
        self.replay = torch.cat([self.replay, new[new["valid"]]])[-self.config.capacity :]
        for _ in range(self.config.num_updates):
            drawn = self.replay[torch.randint(len(self.replay), (self.config.batch_size,))]
            with torch.no_grad():
                after = self.value(self.target, drawn["next_obs"]).masked_fill(drawn["terminated"], 0.0)
            error = self.value(self.critic, drawn["obs"], drawn["action"]) - drawn["reward"] - self.config.gamma * after
            critic_loss = error.square().mean()
            descend(self.critic_optimizer, critic_loss)
            descend(self.actor_optimizer, -self.value(self.critic, drawn["obs"]).mean())
            for target, source in zip(self.target.parameters(), self.critic.parameters()):
                target.lerp_(source.detach(), self.config.tau)
        return {"critic_loss": critic_loss.item()}

    def parts(self):
        return {name: getattr(self, name) for name in ("critic", "target", "actor_optimizer", "critic_optimizer")}

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts().items()}

    def load_state_dict(self, state):
        for name, part in self.parts().items():
            part.load_state_dict(state[name])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
