"""A slow, obvious reference for PPO's networks."""

import torch
from torch import distributions


def slow_outputs(network, steps, memory):
    """Step by step with autograd, where PPO uses its scan and a backward pass written by hand."""
    memory, outputs = {(k,): v for k, v in memory.items()}, []
    for t in range(steps.shape[1]):
        memory = {k: v * ~steps["is_init"][:, t, None, None] for k, v in memory.items()}
        output, memory = network({(k,): v[:, t] for k, v in steps["obs"].items()}, memory)
        outputs.append(output)
    return torch.stack(outputs, 1)


def slow_distribution(policy, params):
    d = policy.actor.distribution
    if hasattr(d, "counts"):
        return distributions.Categorical(logits=params)
    mean, std = (params, d.std_param) if d.std_param is not None else params.chunk(2, -1)
    return distributions.Independent(distributions.Normal(mean, std.exp() if d.log else std.clone()), 1)
