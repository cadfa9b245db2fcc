"""What `ppo.normalize_value` gains on EnvPool's Hopper, whose returns are in the hundreds."""

import numpy as np
import torch

import isaac_collect as ic
from benchmarks.learning import scored
from benchmarks.measure import table
from benchmarks.ours import OurTrainer

NUM_ENVS = 64
ITERATIONS = 98
SEEDS = 5
SHARED = {"steps": 64, "hidden_dims": (64, 64), "normalize_obs": True, "entropy_coef": 0.0}
CASES = {"off": {}, "on": {"normalize_value": True}, "off, unclipped": {"use_clipped_value_loss": False}}


class SameStep:
    """EnvPool with Isaac Lab's contract. Its own reset would take a step."""

    device = "cpu"

    def __init__(self, task, num_envs, seed):
        import envpool

        self.pool = envpool.make(task, "gymnasium", num_envs=num_envs, num_threads=1, seed=seed)
        self.num_envs, self.single_action_space = num_envs, self.pool.action_space

    def reset(self):
        return {"policy": torch.tensor(self.pool.reset()[0]).float()}, {}

    def step(self, action):
        final, reward, *flags, _ = self.pool.step(action.clamp(-1, 1).double().numpy())
        obs, ended = final.copy(), np.flatnonzero(flags[0] | flags[1]).astype(np.int32)
        if len(ended):
            fresh, info = self.pool.reset(ended)
            obs[info["env_id"]] = fresh
        obs, final, reward = (torch.tensor(x).float() for x in (obs, final, reward))
        return {"policy": obs}, reward, *map(torch.tensor, flags), {"final_obs": {"policy": final}}


def last_return(case, seed):
    """The mean over the last tenth of the run."""
    env = ic.wrap(SameStep("Hopper-v5", NUM_ENVS, seed))
    with scored(env, False) as returns:
        torch.manual_seed(seed)
        trainer = OurTrainer(env, seed=seed, **SHARED, **CASES[case])
        curve = []
        for _ in range(ITERATIONS):
            trainer.collect()
            trainer.update()
            curve.append(np.mean(returns[-NUM_ENVS:] or [0.0]))
    return np.mean(curve[-ITERATIONS // 10 :])


if __name__ == "__main__":
    rows = []
    for case in CASES:
        returns = [last_return(case, seed) for seed in range(SEEDS)]
        rows.append([case, ", ".join(f"{x:.0f}" for x in returns), f"{np.mean(returns):.0f}"])
    print(table(["normalize_value", "Return, by seed", "Mean"], rows))
