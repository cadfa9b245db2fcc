"""Which samples form each minibatch. Shapes are fixed, so uneven splits are padded with samples of weight zero."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from isaac_collect.devices import rows_per_pass
from isaac_collect.errors import UsageError
from isaac_collect.policy.network import Network
from isaac_collect.tensors import Leaves, below, finite, nest, select


class Minibatch:
    """Samples [B], or with a recurrent network whole rollouts [B, T].

    Its attributes are the entries of the batch's `steps`, and those that the learner's `prepare` returned. `memory`
    is each network's at the start of the rollout. `weight` is zero on padding and invalid steps, and sums to one.
    """

    def __init__(self, of: "Minibatches", batch: Leaves, ids: Tensor, columns: Tensor) -> None:
        self.ids, self.recurrent, self.unrolled = ids, of.recurrent, None
        self._batch, self._takes_nan, self._columns = batch, of.takes_nan, dict(zip(of.names, columns.unbind()))
        self.weight = self._columns["weight"]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._columns:
            return self._columns[name]
        if ("steps", name) in self._batch:
            return self._take(self._batch["steps", name])
        if group := below(self._batch, "steps", name):
            return nest({key: self._take(x) for key, x in group.items()})
        raise AttributeError(f"The minibatch has no {name!r}. It has {[*self._columns, *self.entries()]}.")

    def entries(self) -> list[str]:
        return list(dict.fromkeys(key[1] for key in self._batch if key[0] == "steps"))

    def mean(self, x: Tensor) -> Tensor:
        """Of one number per sample, over the samples that count."""
        return (self.weight * x).sum()

    def means(self, **terms: Tensor) -> dict[str, Tensor]:
        """`mean` of each term, in fewer ops."""
        table = torch.stack([x.expand_as(self.weight) for x in terms.values()])
        return dict(zip(terms, (table * self.weight).flatten(1).sum(1).unbind()))

    @property
    def valid(self) -> Tensor:
        return self.weight > 0

    @property
    def obs(self) -> dict[str, Any]:
        # The collector lets no NaN in, but a postproc can. Weight zero would not stop it: 0 * nan is nan.
        groups = {key: self._take(x) for key, x in below(self._batch, "steps", "obs").items()}
        return nest({key: x if key in self._takes_nan else finite(x) for key, x in groups.items()})

    @property
    def memory(self) -> dict[str, Any]:
        memory = below(self._batch, "memory") if self.recurrent else {}
        return nest({key: x.index_select(0, self.ids) for key, x in memory.items()})

    @property
    def action_std(self) -> Tensor | None:
        """The deviation that acted, if all states share one."""
        if (std := self._batch.get(("action_std",))) is None:
            return None
        if self.recurrent:
            return std.index_select(0, self.ids).unsqueeze(1)
        return std.index_select(0, self.ids // self._batch["steps", "valid"].shape[1])

    def _take(self, x: Tensor) -> Tensor:
        return (x if self.recurrent else x.flatten(0, 1)).index_select(0, self.ids)


class Minibatches:
    """A unit is an env's whole rollout for a recurrent network, and one step otherwise.

    A minibatch goes through the networks in `passes` pieces, whose gradients add up, so memory stays bounded.
    """

    def __init__(
        self, networks: Sequence[Network], shape: torch.Size, device: torch.device, count: int, in_one_pass: bool
    ) -> None:
        (num_envs, num_steps), recurrent = shape, any(network.recurrent for network in networks)
        self.count, self.recurrent, self._shape = count, recurrent, shape
        self.takes_nan = {key for network in networks for key in network.takes_nan}
        self._units = num_envs if recurrent else num_envs * num_steps
        if self._units < count:
            what = "envs, and a recurrent minibatch holds whole envs" if recurrent else "samples"
            raise UsageError(
                f"num_mini_batches={count}, but there are only {self._units} {what}. Lower it, or add envs."
            )
        size, self.passes = math.ceil(self._units / count), 1
        if not in_one_pass:
            # A recurrent pass works on one step of its envs at a time, so it needs as many envs as others need samples.
            row_size = max(network.input_size for network in networks) * (num_steps if recurrent else 1)
            image_bytes = num_envs * num_steps * max(network.image_bytes for network in networks)
            self.passes = math.ceil(size / rows_per_pass(device, row_size, image_bytes))
        self.size = size = math.ceil(size / self.passes)
        # Dealt like cards, so that the padding is spread over the minibatches.
        position = (
            torch.arange(count * self.passes * size, device=device).view(size, self.passes, count).permute(2, 1, 0)
        )
        self._position = (position % self._units).contiguous()
        self._is_sample = (position < self._units).contiguous()
        self.ids = self._position.clone()  # [count, passes, size]
        self.names: list[str] = []  # of the entries with one number per step, which are kept in minibatch order
        self._table = torch.empty(0)  # [count, passes, names, size(, T)]
        self._wide: Leaves = {}  # the other entries, [N, T, ...]

    def shuffle(self, generator: torch.Generator) -> None:
        order = torch.randperm(self._units, generator=generator, device=self.ids.device)
        self.ids.copy_(order[self._position])

    def load(self, entries: Mapping[str, Tensor], valid: Tensor) -> None:
        """Take a learner's own entries [N, T, ...]. Their buffers are made by the first call."""
        for name, x in entries.items():
            if not isinstance(x, Tensor) or x.shape[:2] != self._shape:
                raise UsageError(f"prepare returned {name!r}. Make it a tensor {list(self._shape)}, or one number.")
        numbers = {"weight": valid} | {name: x for name, x in entries.items() if x.dim() == 2 and x.is_floating_point()}
        table = select(valid, torch.stack(list(numbers.values()), -1).float(), 0.0)
        rows = (table if self.recurrent else table.flatten(0, 1))[self.ids]
        rows = select(self._is_sample, rows, 0.0).movedim(-1, 2)
        wide = {("steps", name): x for name, x in entries.items() if name not in numbers}
        if not self.names:
            self.names, self._table = list(numbers), torch.empty_like(rows, memory_format=torch.contiguous_format)
            self._wide = {key: torch.empty_like(x, memory_format=torch.contiguous_format) for key, x in wide.items()}
        self._table.copy_(rows)
        for key, x in wide.items():
            self._wide[key].copy_(x)

    def _column(self, name: str) -> Tensor:
        if name not in self.names:
            raise UsageError(f"{name!r} cannot be standardised. Have prepare return it, with one number per step.")
        return self._table[:, :, self.names.index(name)]

    def moments(self, name: str) -> Tensor:
        """The count, the sum and the sum of squares of an entry in each minibatch, [3, count]."""
        x = self._column(name).double().flatten(1)
        return torch.stack([self._column("weight").flatten(1).sum(1), x.sum(1), x.square().sum(1)])

    def standardise(self, name: str, moments: Tensor) -> None:
        """`moments` are [3, count], or [3, 1] for all minibatches alike."""
        x = self._column(name)
        count, total, squares = moments.view(3, -1, *[1] * (x.dim() - 1)).unbind()
        mean = total / count.clamp(min=1)
        std = ((squares - total * mean).clamp(min=0) / (count - 1).clamp(min=1)).sqrt()
        x.copy_(torch.where(self._column("weight") > 0, (x - mean.float()) / (std.float() + 1e-8), 0.0))

    def scale_weights(self) -> None:
        weight = self._column("weight")
        weight /= weight.sum(list(range(1, weight.dim())), keepdim=True).clamp(min=1)

    def passes_of(self, batch: Leaves, step: Tensor) -> list[Minibatch]:
        """The minibatch of a gradient step, whose number is on the device."""
        which, batch = step % self.count, batch | self._wide
        pieces = zip(self.ids.index_select(0, which)[0], self._table.index_select(0, which)[0])
        return [Minibatch(self, batch, ids, columns) for ids, columns in pieces]
