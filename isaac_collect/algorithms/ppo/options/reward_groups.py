"""Reward groups in PPO: a value and a normalised advantage for each, and their weighted sum as the advantage."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.algorithms.ppo.config import PPOConfig
from isaac_collect.algorithms.ppo.losses import value_errors
from isaac_collect.envs.reward_groups import REST, RewardReader
from isaac_collect.envs.spec import REWARD_GROUPS
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.gae import explained_variance, gae
from isaac_collect.learn.minibatches import Minibatch, Minibatches
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.tensors import finite

_RELATIVE_TOLERANCE = 1e-3  # as a share of the groups' rewards
_ROUNDING_ERRORS = 16  # how many rounding errors the sum of the terms may have gathered


class RewardGroups(Extension):
    """Computes GAE for each reward group, and replaces the advantage with the groups' weighted sum.

    It also checks that the groups add up to the reward.
    """

    _not_captured = ("_reader",)

    def __init__(self, config: PPOConfig, policy: Policy, reader: RewardReader | None, device: torch.device) -> None:
        self._config = config
        self._critic = policy.critic
        self._names = policy.spec.reward_groups
        self._reader = reader
        self._weights = [config.reward_group_weights.get(name, 1.0) for name in self._names]
        self._rest_group = reader.rest_group if reader else None  # takes what the other terms leave of the reward
        self.measured = tuple(f"advantage/{name}" for name in self._names)
        # The count, the sum and the sum of squares of each group's advantage, over all ranks.
        self._moments = torch.zeros(len(self._names), 3, 1, dtype=torch.float64, device=device)
        self._ungrouped = torch.zeros((), device=device)  # the largest reward that no group has

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        steps = batch["steps"]
        rewards = self._rewards(batch, entries["valid"])
        by_group = {"reward": rewards, "value": steps["group_value"], "next_value": steps["next_group_value"]}
        flags = {name: steps[name].unsqueeze(-1) for name in ("valid", "terminated", "truncated")}
        advantage, value_target = gae(by_group | flags, self._config.gamma, self._config.lam, self._config.reward_scale)
        entries |= dict(zip(self.measured, advantage.unbind(-1)))
        valid = entries["valid"] & advantage.isfinite().all(-1)
        value_target = torch.where(valid.unsqueeze(-1), value_target, 0.0)
        entries |= self._measures(rewards, steps["group_value"], value_target, valid)
        return entries | {"valid": valid, "old_value": steps["group_value"], "value_target": value_target}

    def _measures(self, rewards: Tensor, values: Tensor, targets: Tensor, valid: Tensor) -> Entries:
        """Returns each group's mean reward for a step, and how well its value explains its returns."""
        means = torch.where(valid.unsqueeze(-1), rewards, 0.0).sum((0, 1)) / valid.sum().clamp(min=1)
        measures = {}
        for i, name in enumerate(self._names):
            measures[f"reward/{name}"] = means[i]
            measures[f"explained_variance/{name}"] = explained_variance(values[..., i], targets[..., i], valid)
        return measures

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        errors = value_errors(outputs["critic"].detach(), minibatch, self._critic, self._config).unbind(-1)
        return loss, minibatch.means(**{f"value_loss/{name}": error for name, error in zip(self._names, errors)})

    def _rewards(self, batch: TensorDict, valid: Tensor) -> Tensor:
        """Returns each group's reward, [N, T, groups]. A step's terms come with the observation after it."""
        steps = batch["steps"]
        stored, last = (
            torch.stack([obs[REWARD_GROUPS, name] for name in self._names], -1)
            for obs in (steps["obs"], batch["last_obs"])
        )
        rewards = torch.cat([stored[:, 1:], last.unsqueeze(1)], 1)
        rest = steps["reward"] - rewards.sum(-1)
        if self._rest_group is None:
            is_off = valid & (rest.abs() > _RELATIVE_TOLERANCE * rewards.abs().sum(-1) + self._rounding_of_terms())
            self._ungrouped.copy_(torch.where(is_off, rest.abs(), 0.0).amax())
        else:
            rewards[..., self._names.index(self._rest_group)] += rest
        return rewards

    def _rounding_of_terms(self) -> Tensor | float:
        """Returns an absolute tolerance. Terms that nearly cancel leave a small sum with large numbers' rounding."""
        if self._reader is None:
            return 0.0
        return _ROUNDING_ERRORS * self._reader.precision * finite(self._reader.largest_terms).amax()

    def update_running_stats(self, moments: Tensor) -> None:
        self._moments.copy_(moments.unsqueeze(-1))

    def rescale(self, minibatches: Minibatches) -> None:
        total = minibatches.column("advantage").zero_()
        for name, weight, batch_moments in zip(self.measured, self._weights, self._moments):
            if self._config.normalize_advantage_per_mini_batch:
                minibatches.standardise(name, minibatches.moments(name))
            elif self._config.normalize_advantage:
                minibatches.standardise(name, batch_moments)
            total.add_(minibatches.column(name), alpha=weight)

    def statistics(self) -> Statistics:
        return {"ungrouped_reward": self._ungrouped}

    def after_read(self, stats: dict[str, float]) -> None:
        ungrouped = stats.pop("ungrouped_reward")
        if not ungrouped:
            return
        hint = ""
        if self._reader and self._reader.unused:
            hint = f"These entries of extras are in no group: {', '.join(self._reader.unused)}. "
        raise UsageError(
            f"The reward differs from the sum of its groups by up to {ungrouped:.3g}. {hint}List each term in a "
            f"group. The term `{REST}` stands for all else, such as what a wrapper or a reward model adds."
        )


def check_group_weights(weights: Mapping[str, float], groups: list[str]) -> None:
    if weights and not groups:
        raise UsageError("reward_group_weights has no groups to weigh. Add reward_groups.<name>=[terms].")
    for name in weights:
        check_choice("group in reward_group_weights:", name, groups)


def check_fits_groups(config: PPOConfig, policy: Policy, custom_prepare: str | None) -> None:
    """Refuses what knows only one value per step. `custom_prepare` names a subclass that overrides `prepare`."""
    if config.normalize_value or policy.critic.value_normalizer is not None:
        name = "normalize_value"
    elif config.critic_cfg is not None:
        name = "critic_cfg"
    elif custom_prepare:
        name = f"the prepare of {custom_prepare}"
    else:
        return
    raise UsageError(f"Reward groups have a value for each group, and {name} knows only one. Drop one of the two.")
