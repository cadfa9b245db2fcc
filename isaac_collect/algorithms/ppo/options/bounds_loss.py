"""rl_games' bounds loss."""

from typing import Any

from torch import Tensor

from isaac_collect.algorithms.ppo.config import PPOConfig
from isaac_collect.learn.extension import Extension
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import Policy


class BoundsLoss(Extension):
    """Penalises the square of how far each mean action lies beyond `soft_bound`."""

    def __init__(self, policy: Policy, config: PPOConfig) -> None:
        self._policy = policy
        self._config = config

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        distribution = self._policy.actor.distribution
        # A distribution with an action range has `unstretched`: the mean in units in which that range is [-1, 1].
        mean = getattr(distribution, "unstretched", distribution.mode)(outputs["actor"])
        excess = (mean.abs() - self._config.soft_bound).relu()
        penalty = minibatch.mean(excess.square().flatten(minibatch.weight.dim()).sum(-1))
        return loss.add(penalty, alpha=self._config.bounds_loss_coef), {"bounds_loss": penalty}
