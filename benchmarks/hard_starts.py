"""order="failures" against "uniform", where 2% of the start states are hard."""

import numpy as np
import torch

import isaac_collect as ic
from benchmarks.measure import hardware, table

SEEDS, CHECKS = 5, (40, 70, 100)


def start_states(easy, hard, seed):
    """Easy rows start near rest. In hard ones the cart is near the end of the rail, and rolls towards it."""
    generator = torch.Generator().manual_seed(seed)
    state = 0.1 * torch.rand(easy + hard, 4, generator=generator) - 0.05
    side = torch.randint(2, (hard, 1), generator=generator) * 2 - 1
    state[easy:, :2] = side * (torch.tensor([1.7, 0.6]) + 0.3 * torch.rand(hard, 2, generator=generator))
    return {"state": state}


def success_rates(order, seed):
    torch.manual_seed(seed)
    env = ic.make("cartpole", 256, seed=seed, max_episode_length=60)
    policy = ic.ActorCritic(env, hidden_dims=(32, 32))
    collector = ic.Collector(env, policy, 24, ic.ResetDataset(start_states(490, 10, seed), order, seed=seed), seed=seed)
    ppo = ic.PPO(policy, collector.fake_tensordict(), seed=seed, gamma=0.97, use_clipped_value_loss=False)
    judge, unseen, rates = ic.make("cartpole", 400, max_episode_length=60), start_states(200, 200, 1000), []
    for iteration in range(1, CHECKS[-1] + 1):
        ppo.update(collector.collect())
        if iteration in CHECKS:
            rates.append((~ic.evaluate(judge, policy, unseen)["terminated"]).view(2, 200).float().mean(1).tolist())
    return rates


if __name__ == "__main__":
    rows = []
    for order in ("uniform", "failures"):
        rates = 100 * np.array([success_rates(order, seed) for seed in range(SEEDS)])
        rows.append([order, *(f"{x.mean():.0f} ± {x.std(ddof=1):.0f}" for x in [*rates[..., 1].T, rates[:, -1, 0]])])
    header = ["Order", *(f"Hard starts survived after {n} iterations, %" for n in CHECKS), "Easy ones at the end, %"]
    print(hardware(), table(header, rows), sep="\n\n")
