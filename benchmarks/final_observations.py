"""What exact final observations buy, on a task whose value function is known."""

import numpy as np
import torch
from gymnasium.spaces import Box

import isaac_collect as ic
from benchmarks.measure import hardware, table

GAMMA, DECAY, LIMIT, SEEDS = 0.9, 0.7, 4, 5


class Decay(ic.Task):
    """x shrinks by DECAY on each step and pays x, whatever the action. So V(x) = x / (1 - GAMMA * DECAY)."""

    def __init__(self, num_envs, seed):
        super().__init__(num_envs, Box(-1, 1, (1,)), LIMIT, seed=seed)
        self.state["x"] = torch.zeros(num_envs, 1)

    def reset(self, mask, inputs):
        self.state["x"][mask] = (2 * torch.rand(self.num_envs, 1, generator=self.generator) - 1)[mask]

    def step(self, action):
        reward = self.state["x"][:, 0].clone()
        self.state["x"].mul_(DECAY)
        return reward, torch.zeros(self.num_envs, dtype=torch.bool)

    def observe(self):
        return self.state["x"]


def critic_error(final_obs, seed):
    torch.manual_seed(seed)
    task = Decay(64, seed)
    policy = ic.ActorCritic(task, hidden_dims=(32, 32))
    collector = ic.Collector(task, policy, 16, final_obs=final_obs, seed=seed)
    ppo = ic.PPO(policy, collector.fake_tensordict(), seed=seed, gamma=GAMMA, schedule="fixed")
    for _ in range(30):
        ppo.update(collector.collect())
    steps = collector.collect()["steps"]
    truth = steps["obs", "policy"][..., 0] / (1 - GAMMA * DECAY)
    return float((steps["value"] - truth).norm() / truth.norm())


if __name__ == "__main__":
    errors = {mode: [100 * critic_error(mode, seed) for seed in range(SEEDS)] for mode in ("bootstrap", "off")}
    rows = [[mode, f"{np.mean(x):.1f} ± {np.std(x, ddof=1):.1f}"] for mode, x in errors.items()]
    print(hardware(), table(["final_obs", "The critic's RMS error, % of the true value"], rows), sep="\n\n")
