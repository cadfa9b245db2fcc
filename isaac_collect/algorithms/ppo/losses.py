"""The terms of PPO's loss, as pure functions."""

import torch
from torch import Tensor

from isaac_collect.algorithms.ppo.config import CriticConfig, PPOConfig
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.policy.network import Network
from isaac_collect.utils.tensors import at_least, squared_error


def probability_ratio(log_prob: Tensor, minibatch: Minibatch) -> Tensor:
    """Returns the action's probability now, divided by that when it was taken. It is 1 on steps that do not count."""
    old_log_prob = minibatch.old_log_prob
    return (torch.where(minibatch.valid, log_prob, old_log_prob) - old_log_prob).exp()


def surrogate_loss(ratio: Tensor, advantage: Tensor, config: PPOConfig) -> Tensor:
    """Returns max(-advantage * ratio, -advantage * clamp(ratio, 1 - clip, 1 + clip)), for each sample."""
    clip = config.clip_param
    cost = -advantage
    if config.smooth_clip:
        clipped = 1 + clip * ((ratio - 1) / clip).tanh()
        return at_least(cost * ratio, cost * clipped)
    clipped = ratio.detach().clamp(1 - clip, 1 + clip)  # Where it differs from the ratio, it has no gradient.
    return at_least(cost * ratio, cost * clipped)


def value_loss(
    output: Tensor, minibatch: Minibatch, critic: Network, config: CriticConfig, by_group: bool = False
) -> Tensor:
    """Returns the squared error for each sample. A value gains nothing from moving further than the clip.

    The critic's `output` is [..., 1]. With `by_group` it is [..., reward groups], and the groups' errors add up.
    """
    errors = value_errors(output if by_group else output.squeeze(-1), minibatch, critic, config)
    return errors.sum(-1) if by_group else errors


def value_errors(output: Tensor, minibatch: Minibatch, critic: Network, config: CriticConfig) -> Tensor:
    # With `normalize_value`, learned units are standard deviations of the returns. Otherwise they are the reward's.
    value = critic.in_learned_units(output)
    target = critic.in_learned_units(minibatch.value_target)
    error = squared_error(value, target)
    if config.use_clipped_value_loss:
        old_value = critic.in_learned_units(minibatch.old_value)
        clipped = value.detach().clamp(old_value - config.clip_param, old_value + config.clip_param)
        error = at_least(error, squared_error(clipped, target))
    return error
