"""Distillation: the student acts, and learns to do what a teacher would have done."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.batch import source_of
from isaac_collect.guards import is_finite_and_not_outlier
from isaac_collect.learn.algorithm import Needs, config_class_of
from isaac_collect.learn.learner import Learner, LearnerConfig
from isaac_collect.learn.update import Loss, Statistics
from isaac_collect.policy.actor_critic import ActorCritic, is_policy, required_finite_keys
from isaac_collect.policy.distributions import action_std_of
from isaac_collect.policy.unroll import RecurrentReplayer, env_chunks
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import POSITIVE, count, one_of, setting
from isaac_collect.utils.tensors import Key, Leaves, below, copy_into, dotted, flatten, select, snapshot

_LOSSES: dict[str, Any] = {"mse": nn.functional.mse_loss, "huber": nn.functional.huber_loss}
_DEFAULT_LENGTH = 15  # rsl_rl's `gradient_length`


@dataclass(frozen=True, kw_only=True)
class DistillationConfig(LearnerConfig):
    """Distillation's settings: rsl_rl's names and defaults, but for `gradient_length`."""

    num_learning_epochs: int = setting(1, "The passes over each batch.", check=count())
    num_mini_batches: int = 1
    sequence_length: int | None = None
    max_grad_norm: float | None = setting(None, "The gradient is clipped to this.", check=POSITIVE)
    gradient_length: int | None = setting(
        None,
        "How many steps, in time order, make one gradient step. By default the rollout's largest divisor up to 15.",
        check=count(),
    )
    loss_type: str = setting("mse", "Or `huber`. The mean loss is logged as `behavior_loss`.", check=one_of(_LOSSES))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_mini_batches != 1 or self.sequence_length:
            raise UsageError("Distillation goes through all envs in time order. Set gradient_length, not minibatches.")

    def length_for(self, num_steps: int) -> int:
        """Returns how many steps make one gradient step, for rollouts of `num_steps`."""
        total = self.num_learning_epochs * num_steps
        length = self.gradient_length or max(n for n in range(1, _DEFAULT_LENGTH + 1) if num_steps % n == 0)
        if length > total:
            raise UsageError(f"gradient_length={length}, but an update has only {total} steps. Lower it.")
        if total % length:
            warnings.warn(
                f"The last {total % length} of an update's {total} steps are not learned from. "
                f"Set gradient_length to a divisor of {total}.",
                stacklevel=2,
            )
        return length


class Teacher:
    """Says what a trained policy would have done on the student's steps."""

    def __init__(self, teacher: Any, student: ActorCritic, fake_batch: TensorDict) -> None:
        self._sources = _teacher_sources(teacher, student)
        self.replayer = RecurrentReplayer(teacher.actor.to(student.version.device).eval(), len(fake_batch))
        teacher_keys = [source for key, source in self._sources.items() if key not in teacher.actor.takes_nan]
        self._checked_keys = list(dict.fromkeys([*required_finite_keys([student.actor]), *teacher_keys]))
        source = source_of(fake_batch)
        source.guard(self._checked_keys)
        # Under the same clip, the student does what the teacher did by giving the same output.
        clip = getattr(teacher, "deployment", {}).get("clip_actions")
        self._clip = None if clip == getattr(source.env, "clip_actions", None) else clip

    def labels(self, steps: TensorDict) -> tuple[Tensor, Tensor]:
        """Returns the teacher's actions [N, T, ...] on the next rollout, and the mask of those fit to learn from."""
        obs = {key: steps["obs"][source] for key, source in self._sources.items()}
        valid = steps["valid"]
        for key in self._checked_keys:
            valid = valid & is_finite_and_not_outlier(steps["obs"][key])
        labels = self.replayer.network.distribution.mode(self.replayer(obs, steps["is_init"]))
        valid = valid & is_finite_and_not_outlier(labels)
        if self._clip is not None:
            labels = labels.clamp(-self._clip, self._clip)
        return labels, valid

    def weights(self) -> dict[str, Tensor]:
        return snapshot(self.replayer.network.state_dict())

    def load(self, weights: Mapping[str, Tensor], memory: Leaves) -> None:
        self.replayer.network.load_state_dict(weights)
        self.replayer.load_state_dict(memory)


class Distillation(Learner, stock=True):
    """Trains `policy.actor` on the deterministic actions of `teacher`, a policy such as `load_policy` returns.

    The teacher reads the groups in `policy.obs_groups["teacher"]`, or else those that it was trained on.
    """

    Config = DistillationConfig
    config: DistillationConfig
    needs = Needs(critic=False, rewards=False, teacher=True)
    _stream = "distillation"

    def __init__(
        self,
        policy: ActorCritic,
        fake_batch: TensorDict,
        execution: str = "auto",
        compile: bool = False,
        seed: int = 0,
        *,
        teacher: Any = None,
        rnn_kernel: str = "auto",
        **hyperparameters: Any,
    ) -> None:
        self._teacher = Teacher(teacher, policy, fake_batch)
        num_envs, num_steps = fake_batch["steps"].shape
        student = policy.actor
        device = policy.version.device
        # The env steps in one gradient step.
        self._length = config_class_of(type(self)).from_settings(hyperparameters).length_for(num_steps)
        self._env_groups = env_chunks(student, (num_envs, self._length), device)
        self._labels = policy.spec.action.zeros(num_envs, num_steps, device=device)
        self._weights = torch.zeros(num_envs, num_steps, device=device)  # each step's share in the mean over envs
        super().__init__(policy, fake_batch, execution, compile, seed, rnn_kernel=rnn_kernel, **hyperparameters)
        self._memory = snapshot(student.fresh_memory(num_envs))  # the student's, between gradient steps
        # A gradient step that spans two epochs is unrolled in pieces, since memory starts again with each epoch.
        spans_epochs = student.recurrent and self._update.steps * self._length > num_steps
        piece = math.gcd(self._length, num_steps) if spans_epochs else self._length
        self._pieces = torch.arange(self._length, device=device).view(-1, piece)  # time offsets, [pieces, piece]
        if self.is_stock and self.executor.captures:
            self.capture()

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        steps = batch["steps"]
        labels, valid = self._teacher.labels(steps)
        self._labels.copy_(select(valid, labels, 0.0))
        self._weights.copy_(valid / valid.sum(0).clamp(min=1))
        return action_std_of(self.policy.actor.distribution, steps["action_params"], valid)

    def _steps_and_passes(self) -> tuple[int, int]:
        return self.config.num_learning_epochs * self._weights.shape[1] // self._length, len(self._env_groups)

    def _micro_batch_losses(self) -> Iterable[Loss]:
        return (partial(self._behavior_loss, envs) for envs in self._env_groups)

    def _behavior_loss(self, envs: slice) -> tuple[Tensor, Statistics]:
        """Returns the sum, over this gradient step's times, of the mean error over envs."""
        student = self.policy.actor
        batch = self._inputs.leaves
        losses = []
        memory = carried = {key: x[envs] for key, x in self._memory.items()}
        first = below(batch, "memory", "actor")  # at the rollout's start, where each epoch begins
        num_steps = self._weights.shape[1]
        # `index` counts this update's gradient steps. Their times wrap round to 0 with each new epoch.
        for times in (self._update.index * self._length + self._pieces) % num_steps:
            memory = {key: torch.where(times[0] == 0, first[key][envs], x) for key, x in memory.items()}
            obs = {key: batch["steps", "obs", *key][envs].index_select(1, times) for key in student.inputs}
            is_init, labels, weights = (
                x[envs].index_select(1, times) for x in (batch["steps", "is_init"], self._labels, self._weights)
            )
            networks = {"actor": student}
            obs = student.screened(obs)
            result = self._unroller(networks, obs, {"actor": memory}, is_init, last_memory=True)["actor"]
            error = _LOSSES[self.config.loss_type](student.distribution.mode(result.output), labels, reduction="none")
            losses.append((error.flatten(2).mean(-1) * weights).sum())
            memory = result.memory
        copy_into(carried, {key: x.detach() for key, x in memory.items()})
        loss = sum(losses[1:], losses[0])
        return loss, {"behavior_loss": loss / self._length}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "teacher": self._teacher.weights(),
            "memory": self._teacher.replayer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._teacher.load(state["teacher"], flatten(state["memory"]))


def _teacher_sources(teacher: Any, policy: ActorCritic) -> dict[Key, Key]:
    """Returns, for each of the teacher's inputs, the env's group that goes there."""
    if not is_policy(teacher):
        raise UsageError("Learning from a teacher needs a trained policy. Pass teacher=ic.load_policy(<its run>).")
    spec = policy.spec
    inputs = teacher.actor.inputs
    if not isinstance(spec.action_space, Box) or teacher.spec.action != spec.action:
        raise UsageError(
            f"The teacher acts in {teacher.spec.action_space}, and the student in {spec.action_space}. "
            "Learning from a teacher needs continuous actions of one shape."
        )
    sources = list(inputs)
    if "teacher" in getattr(policy, "obs_groups", ()):
        sources = policy.keys_of("teacher")
    if set(sources) == set(inputs):  # The teacher knows their order.
        sources = list(inputs)
    if [getattr(spec.obs.get(key), "shape", None) for key in sources] != [field.shape for field in inputs.values()]:
        wanted = {dotted(key): list(field.shape) for key, field in inputs.items()}
        found = {dotted(key): list(field.shape) for key, field in spec.obs.items()}
        raise UsageError(f"The teacher reads {wanted}, and the env has {found}. Name its groups in obs_groups.teacher.")
    return dict(zip(inputs, sources))
