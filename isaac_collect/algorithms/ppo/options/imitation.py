"""PPO from a head start: a first phase in which only the critic learns, and a decaying loss towards a teacher."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.algorithms.distillation import Teacher
from isaac_collect.algorithms.ppo.ppo import PPO
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.optimizer import Schedule
from isaac_collect.learn.update import Statistics
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import below, flatten, select, squared_error


class Imitation(Extension):
    """The weight is whole until the warm-up has ended, and then falls to zero in a straight line."""

    _not_captured = ("_updates",)

    def __init__(self, ppo: PPO, teacher: Any, fake_batch: TensorDict) -> None:
        if not ppo.config.imitation_coef:
            raise UsageError("The teacher would have no effect. Set imitation_coef, such as to 1.")
        self._config = ppo.config
        self._distribution = ppo.policy.actor.distribution
        self._teacher = Teacher(teacher, ppo.policy, fake_batch)
        self._coef = torch.full((), float(ppo.config.imitation_coef), device=ppo.executor.device)
        self._updates = 0

    def before_update(self, batch: TensorDict) -> None:
        config = self._config
        progress = max(0, self._updates - config.critic_warmup_iterations) / config.imitation_decay_iterations
        self._coef.fill_(config.imitation_coef * max(0.0, 1 - progress))
        self._updates += 1

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        labels, is_sound = self._teacher.labels(batch["steps"])
        labels = select(is_sound, labels, 0.0).reshape(*is_sound.shape, -1)
        return entries | {"teacher_action": labels, "has_label": is_sound.float()}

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


@dataclass(frozen=True)
class _Pausable(Schedule):
    """An actor that stands still has a KL of zero, which would send the rate to its ceiling."""

    schedule: Schedule
    is_paused: Tensor

    def before_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        self.schedule.before_step(rate, kl.masked_fill(self.is_paused, self.target), index)

    def after_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        self.schedule.after_step(rate, kl.masked_fill(self.is_paused, self.target), index)


class CriticWarmUp(Extension):
    """Meanwhile all of the actor has a rate of zero, its normaliser is frozen, and the schedule rests."""

    _not_captured = ("_updates", "_ppo", "_learners")

    def __init__(self, ppo: PPO, others: list[Extension]) -> None:
        self._ppo = ppo
        self._learners = [ppo, *(learner for extension in others for learner in extension.learners())]
        self._updates = 0
        self._is_on = torch.ones((), dtype=torch.bool, device=ppo.executor.device)
        schedule = ppo.gradient_step.schedule
        if schedule:
            ppo.gradient_step.schedule = _Pausable(schedule.statistic, schedule.target, schedule, self._is_on)
        self._hold_the_actor(True)  # before the capture, whose graphs must have the factors

    def _hold_the_actor(self, is_on: bool) -> None:
        self._is_on.fill_(is_on)
        held = {*self._ppo.policy.actor.parameters()} if is_on else set()
        for learner in self._learners:
            optimizer = learner.flat_optimizer
            optimizer.vary("rate_factor", {name: float(p not in held) for name, p in optimizer.named_parameters()})

    def before_update(self, batch: TensorDict) -> None:
        is_on = self._updates < self._ppo.config.critic_warmup_iterations
        self._hold_the_actor(is_on)
        self._freeze_normalizer(is_on)
        self._updates += 1

    def after_read(self, stats: dict[str, float]) -> None:
        self._freeze_normalizer(False)

    def _freeze_normalizer(self, is_frozen: bool) -> None:
        if self._ppo.policy.actor.normalizer is not None:
            self._ppo.policy.actor.normalizer.is_frozen = is_frozen

    def state_dict(self) -> dict[str, Any]:
        return {"warmup_updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updates = state.get("warmup_updates", 0)
