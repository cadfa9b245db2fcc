"""`critic_cfg`: the critic learns with an optimizer of its own, after each of PPO's updates."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.algorithms.ppo.config import CriticConfig, PPOConfig
from isaac_collect.algorithms.ppo.losses import value_loss
from isaac_collect.algorithms.ppo.options.schedules import LinearDecay
from isaac_collect.algorithms.ppo.options.value_scale import RestatedValues
from isaac_collect.learn.config import LearnerOptions
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.learner import Driven, Learner
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import plain_names
from isaac_collect.utils.tensors import copy_into


class SeparateCritic(Learner, stock=True):
    """Learns PPO's value targets. Its settings are PPO's, but for the schedule and those in `critic_cfg`."""

    Config = CriticConfig
    config: CriticConfig
    advances_policy = False

    def __init__(
        self,
        policy: ActorCritic,
        fake_batch: TensorDict,
        ppo_config: PPOConfig,
        execution: str,
        compile: bool,
        rnn_kernel: str,
    ) -> None:
        if {*policy.actor.parameters()} & {*policy.critic.parameters()}:
            raise UsageError("A critic that shares layers with the actor cannot learn apart. Drop critic_cfg.")
        steps = fake_batch["steps"]
        # Fixed buffers that this learner's graphs read. `DrivenCritic` fills them in each update.
        self.targets = {name: torch.ones_like(steps["value"]) for name in ("old_value", "value_target")}
        self.targets["valid"] = torch.ones_like(steps["valid"])

        inherited = {name: getattr(ppo_config, name) for name in plain_names(CriticConfig) if name != "schedule"}
        settings = inherited | dict(ppo_config.critic_cfg or {})
        options = LearnerOptions(skipped_roles=("actor", "auxiliary_critic"), is_builtin_loss=True)
        super().__init__(
            policy, fake_batch, execution, compile, rnn_kernel=rnn_kernel, learner_options=options, **settings
        )

        extensions: list[Extension] = []
        if self.config.schedule == "linear":
            extensions.append(LinearDecay(self.config, self.flat_optimizer.learning_rate))
        if policy.critic.value_normalizer is not None:
            extensions.append(RestatedValues(policy.critic.value_normalizer))
        self._set_extensions(extensions)

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        return self.targets

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        output = self.unroll(minibatch)["critic"].output
        loss = minibatch.mean(value_loss(output, minibatch, self.policy.critic, self.config))
        return loss, {"value_loss": loss}

    def _trained_module(self) -> nn.Module:
        return self.policy.critic


class DrivenCritic(Driven):
    """Drives a `SeparateCritic`, and hands it the targets that PPO has prepared."""

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        missing = self.learner.targets.keys() - entries.keys()
        if missing:
            raise UsageError(f"With critic_cfg, prepare must return {', '.join(sorted(missing))}, as PPO's does.")
        copy_into(self.learner.targets, entries)
        return entries


def without_critic(policy: nn.Module) -> nn.Module:
    """Returns a module with all else of the policy, under the same names, for PPO's optimizer."""
    rest = nn.ModuleDict({name: module for name, module in policy.named_children() if name != "critic"})
    for name, parameter in policy.named_parameters(recurse=False):
        rest.register_parameter(name, parameter)
    return rest
