"""`imitation_coef`: a decaying loss towards a teacher's actions."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.algorithms.distillation import Teacher
from isaac_collect.algorithms.ppo.config import PPOConfig
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import below, flatten, select, squared_error


class Imitation(Extension):
    """Adds the squared error between the actor's and the teacher's deterministic actions to the loss.

    The weight is whole until the critic's warm-up has ended, and then falls to zero in a straight line.
    """

    _not_captured = ("_updates",)

    def __init__(self, config: PPOConfig, policy: ActorCritic, teacher: Any, fake_batch: TensorDict) -> None:
        if not config.imitation_coef:
            raise UsageError("The teacher would have no effect. Set imitation_coef, such as to 1.")
        self._config = config
        self._distribution = policy.actor.distribution
        self._teacher = Teacher(teacher, policy, fake_batch)
        # The decaying weight, as a tensor that the graphs read.
        self._coef = torch.full((), float(config.imitation_coef), device=policy.version.device)
        self._updates = 0

    def before_update(self, batch: TensorDict) -> None:
        config = self._config
        progress = max(0, self._updates - config.critic_warmup_iterations) / config.imitation_decay_iterations
        self._coef.fill_(config.imitation_coef * max(0.0, 1 - progress))
        self._updates += 1

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        labels, has_label = self._teacher.labels(batch["steps"])
        labels = select(has_label, labels, 0.0).reshape(*has_label.shape, -1)
        return entries | {"teacher_action": labels, "has_label": has_label.float()}

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        labels = minibatch.teacher_action
        error = squared_error(self._distribution.mode(outputs["actor"]).reshape(labels.shape), labels).mean(-1)
        imitation = minibatch.mean(error * minibatch.has_label)
        return loss.addcmul(self._coef, imitation), {"imitation_loss": imitation}

    def statistics(self) -> Statistics:
        return {"imitation_coef": self._coef}

    def state_dict(self) -> dict[str, Any]:
        memory = flatten({"teacher": self._teacher.replayer.state_dict()})
        return {"teacher": self._teacher.weights(), "imitation_updates": self._updates, "memory": memory}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "teacher" not in state:
            raise UsageError("A teacher cannot be added within a run. Start a new one, with init_from=.")
        self._updates = state["imitation_updates"]
        self._teacher.load(state["teacher"], below(state.get("memory", {}), "teacher"))
