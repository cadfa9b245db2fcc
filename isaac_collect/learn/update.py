"""An update: a loss, an optimizer and their graph. None of it reads the device."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from isaac_collect.graphs.executor import Executor, compiled
from isaac_collect.learn.optimizer import FlatOptimizer, Schedule
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.ranks import num_joined_ranks
from isaac_collect.utils.tensors import finite

Statistics = dict[str, Tensor]
Loss = Callable[[], tuple[Tensor, Statistics]]
Graphable = Callable[[], None]  # It takes no arguments and changes buffers in place, so that a graph can hold it.
MAX_STATISTICS = 64  # Their buffer is made before the loss has first run, so its width is fixed.


class AllReduceGraph:
    """Runs `before`, sums `shared` over all ranks, and runs `after`.

    With one rank that is one graph. With more it is two, since a graph cannot hold the all-reduce.
    """

    def __init__(self, name: str, executor: Executor, before: Graphable, shared: Tensor, after: Graphable) -> None:
        self._executor = executor
        self._shared = shared
        if num_joined_ranks() == 1:
            self._graphs = [_in_sequence(name, before, after)]
        else:
            self._graphs = [_in_sequence(f"{name}_1", before), _in_sequence(f"{name}_2", after)]

    def graphs(self) -> list[Graphable]:
        """Returns the functions for the executor to capture."""
        return self._graphs

    def step(self) -> None:
        self._executor.run(self._graphs[0])
        if len(self._graphs) > 1:
            dist.all_reduce(self._shared)
            self._executor.run(self._graphs[1])


def _in_sequence(name: str, *steps: Graphable) -> Graphable:
    def run() -> None:
        for step in steps:
            step()

    run.__name__ = name
    return run


class Update(AllReduceGraph):
    """The gradient steps on one loss.

    Each `step` is a backward pass, the all-reduce, the clip, and the optimizer's step unless that is not finite.

    losses: gives the passes of the next step. Their gradients and their statistics add up.
    steps, passes: how many steps there are between two reads of the statistics, and how many passes each has.
    after_step: runs within the graph, such as to keep the weights in range.
    """

    def __init__(
        self,
        name: str,
        executor: Executor,
        optimizer: FlatOptimizer,
        losses: Callable[[], Iterable[Loss]],
        *,
        steps: int,
        passes: int = 1,
        schedule: Schedule | None = None,
        mixed_precision: bool = False,
        after_step: Graphable = lambda: None,
    ) -> None:
        device = optimizer.device
        self.optimizer = optimizer
        self.steps = steps
        self.index = torch.zeros(1, dtype=torch.int64, device=device)  # of the next step
        self._losses = losses
        self.schedule = schedule
        self._mixed_precision = mixed_precision
        self._after_step = after_step
        self._world_size = num_joined_ranks()
        # The flat gradient. With a schedule, one more element holds its statistic, so one all-reduce serves both.
        self._gradient = torch.zeros(optimizer.size + bool(schedule), device=device)
        self._names: list[str] = []  # of the statistics, in the order of `_history`'s last dimension
        self._history = torch.zeros(steps, passes, MAX_STATISTICS, device=device)
        self._norms = torch.zeros(steps, device=device)  # of the gradients
        self._one = torch.ones((), device=device)  # the backward pass's seed, which autograd would launch a kernel for
        self._compute_delta = compiled(self._delta, executor.compile)
        super().__init__(name, executor, self._backward, self._gradient, self._apply)

    def graphs(self) -> list[Graphable]:
        self.optimizer.bind()
        return super().graphs()

    def begin(self) -> None:
        self.index.zero_()

    def _backward(self) -> None:
        """Sums the passes' gradients into the flat buffer, and records their statistics."""
        rows: list[Tensor] = []
        for compute_loss in self._losses():
            with torch.enable_grad(), self._precision():
                loss, statistics = _checked(compute_loss())
            parts = self._gradient_of(loss, statistics)
            if rows:
                self._gradient.add_(torch.cat(parts))
            else:
                torch.cat(parts, out=self._gradient)
            statistics = statistics or {"loss": loss}
            self._names = list(statistics)
            rows.append(torch.stack([x.detach().reshape(()) for x in statistics.values()]).float())
        table = torch.stack(rows) if len(rows) > 1 else rows[0].unsqueeze(0)
        self._history[..., : len(self._names)].index_copy_(0, self.index, table.unsqueeze(0))

    def _gradient_of(self, loss: Tensor, statistics: Statistics) -> list[Tensor]:
        """Returns each parameter's flat gradient, and then the schedule's statistic, so one all-reduce serves both."""
        grads = torch.autograd.grad(loss, self.optimizer.parameters, self._one.view_as(loss), materialize_grads=True)
        parts = [grad.reshape(-1) for grad in grads]
        if self.schedule is None:
            return parts
        name = self.schedule.statistic
        if name not in statistics:
            raise UsageError(
                f"The schedule follows the statistic {name!r}. Return that from loss, or set schedule=fixed."
            )
        return [*parts, statistics[name].reshape(1)]

    def _apply(self) -> None:
        if self._world_size > 1:
            self._gradient /= self._world_size
        self._compute_delta()
        self.optimizer.apply_delta()
        self._after_step()

    def _delta(self) -> None:
        """Works out the parameters' change, and lets the schedule adapt the rate."""
        optimizer = self.optimizer
        if self.schedule:
            self.schedule.before_step(optimizer.learning_rate, self._gradient[optimizer.size], self.index[0])
        norm = optimizer.compute_delta(self._gradient[: optimizer.size])
        if self.schedule:
            self.schedule.after_step(optimizer.learning_rate, self._gradient[optimizer.size], self.index[0])
        self._norms.index_copy_(0, self.index, norm.unsqueeze(0))
        self.index.add_(1).remainder_(self.steps)

    def _precision(self) -> AbstractContextManager:
        if not self._mixed_precision:
            return nullcontext()
        # Cached casts of the weights would outlive a capture, and go stale with the first step.
        return torch.autocast(self.optimizer.device.type, torch.bfloat16, cache_enabled=False)

    def history(self, name: str) -> Tensor:
        """Returns a statistic in each step and pass of the last update, [steps, passes]."""
        return self._history[..., self._names.index(name)]

    def means(self) -> Statistics:
        """Returns the last update's means. `grad_norm` is from before clipping, and NaN if every step was skipped."""
        taken = (self._norms < torch.inf).sum(dtype=torch.float32)
        step_statistics = {"grad_norm": finite(self._norms).sum() / taken, "skipped_updates": self.steps - taken}
        return dict(zip(self._names, self._history.sum(1).mean(0).unbind())) | step_statistics


def _checked(result: object) -> tuple[Tensor, Statistics]:
    loss, statistics = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
    if not isinstance(statistics, Mapping) or not all(is_scalar(x) for x in (loss, *statistics.values())):
        raise UsageError("loss must return (loss, {name: statistic}), each a tensor with one element. Take means.")
    if len(statistics) > MAX_STATISTICS:
        raise UsageError(f"The loss has {len(statistics)} statistics. At most {MAX_STATISTICS} can be logged.")
    assert loss is not None
    if not loss.requires_grad:
        raise UsageError("The loss does not depend on any trained parameter. Compute it from unroll(minibatch).")
    return loss, dict(statistics)


def is_scalar(x: object) -> bool:
    return isinstance(x, Tensor) and x.numel() == 1
