"""One gradient step of any loss: backward, all-reduce, clip, skip if not finite, step. None of it reads the device."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from isaac_collect.errors import UsageError
from isaac_collect.graphs.compiler import compiled
from isaac_collect.learn.optimizer import FlatOptimizer
from isaac_collect.learn.schedules import Schedule
from isaac_collect.tensors import finite

Statistics = dict[str, Tensor]
Loss = Callable[[], tuple[Tensor, Statistics]]

MOST_STATISTICS = 64


class GradientStep:
    """An update is `begin`, then `steps` times `backward` and `apply`. Between those two, ranks add up `shared`."""

    def __init__(
        self,
        optimizer: FlatOptimizer,
        steps: int,
        passes: int,
        schedule: Schedule | None,
        mixed_precision: bool,
        world_size: int,
        compile: bool,
    ) -> None:
        self.optimizer, self.steps, device = optimizer, steps, optimizer.device
        self._schedule, self._mixed_precision, self._world_size = schedule, mixed_precision, world_size
        # The gradient, then the schedule's statistic.
        self.shared = torch.zeros(optimizer.size + bool(schedule), device=device)
        self.index = torch.zeros(1, dtype=torch.int64, device=device)  # of the step, within the update
        self._names: list[str] = []
        self._history = torch.zeros(steps, passes, MOST_STATISTICS, device=device)
        self._norms = torch.zeros(steps, device=device)  # of the gradients
        self._one = torch.ones((), device=device)  # Autograd would launch a kernel to make it.
        self._compute_delta = compiled(self._delta, compile)

    def begin(self) -> None:
        self.index.zero_()

    def backward(self, passes: Iterable[Loss]) -> None:
        """The gradients and the statistics of the passes add up."""
        rows: list[Tensor] = []
        for compute in passes:
            with torch.enable_grad(), self._precision():
                loss, statistics = _checked(compute())
            grads = torch.autograd.grad(
                loss, self.optimizer.parameters, self._one.view_as(loss), materialize_grads=True
            )
            parts = [grad.reshape(-1) for grad in grads]
            if self._schedule:
                if self._schedule.statistic not in statistics:
                    raise UsageError(
                        f"The schedule follows the statistic {self._schedule.statistic!r}. Return that from loss, or "
                        "set schedule=fixed."
                    )
                parts.append(statistics[self._schedule.statistic].reshape(1))
            self.shared.add_(torch.cat(parts)) if rows else torch.cat(parts, out=self.shared)
            statistics = statistics or {"loss": loss}
            self._names = list(statistics)
            rows.append(torch.stack([x.detach().reshape(()) for x in statistics.values()]).float())
        table = torch.stack(rows) if len(rows) > 1 else rows[0].unsqueeze(0)
        self._history[..., : len(self._names)].index_copy_(0, self.index, table.unsqueeze(0))

    def apply(self) -> None:
        if self._world_size > 1:
            self.shared /= self._world_size
        self._compute_delta()
        self.optimizer.apply_delta()

    def _delta(self) -> None:
        optimizer, schedule = self.optimizer, self._schedule
        if schedule:
            schedule.before_step(optimizer.learning_rate, self.shared[optimizer.size], self.index[0])
        norm = optimizer.compute_delta(self.shared[: optimizer.size])
        if schedule:
            schedule.after_step(optimizer.learning_rate, self.shared[optimizer.size], self.index[0])
        self._norms.index_copy_(0, self.index, norm.unsqueeze(0))
        self.index.add_(1).remainder_(self.steps)

    def _precision(self) -> AbstractContextManager:
        if not self._mixed_precision:
            return nullcontext()
        # Cached casts of the weights would outlive a capture, and go stale with the first step.
        return torch.autocast(self.optimizer.device.type, torch.bfloat16, cache_enabled=False)

    def history(self, name: str) -> Tensor:
        """A statistic in each step and pass of the last update, [steps, passes]."""
        return self._history[..., self._names.index(name)]

    def means(self) -> Statistics:
        """Over the last update. `grad_norm` is from before clipping, and NaN if every step was skipped."""
        taken = (self._norms < torch.inf).sum(dtype=torch.float32)
        own = {"grad_norm": finite(self._norms).sum() / taken, "skipped_updates": self.steps - taken}
        return dict(zip(self._names, self._history.sum(1).mean(0).unbind())) | own


def _checked(result: object) -> tuple[Tensor, Statistics]:
    loss, statistics = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
    if not isinstance(statistics, Mapping) or not all(is_scalar(x) for x in (loss, *statistics.values())):
        raise UsageError("loss must return (loss, {name: statistic}), each a tensor with one element. Take means.")
    if len(statistics) > MOST_STATISTICS:
        raise UsageError(f"The loss has {len(statistics)} statistics. At most {MOST_STATISTICS} can be logged.")
    assert loss is not None
    if not loss.requires_grad:
        raise UsageError("The loss does not depend on any trained parameter. Compute it from unroll(minibatch).")
    return loss, dict(statistics)


def is_scalar(x: object) -> bool:
    return isinstance(x, Tensor) and x.numel() == 1
