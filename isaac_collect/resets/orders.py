"""The orders of a dataset, as endless streams of row numbers within a shard."""

import math
from typing import Any

import torch
from torch import Tensor

from isaac_collect.devices import load_generator, make_generator
from isaac_collect.resets.dataset import ResetDataset

_RECENCY = 0.5  # the weight of a row's latest episode in its failure rate
_LEAST_RATE = 1e-12  # keeps the rates' sum positive when nothing fails


class Order:
    def __init__(self, dataset: ResetDataset, device: torch.device) -> None:
        self.kind, self.size, self.device = dataset.order, len(dataset.rows_of_shard()), device
        self._floor = dataset.floor
        self._generator = make_generator(f"resets/{dataset.shard[0]}", dataset.seed, device)
        self._ahead = torch.zeros(0, dtype=torch.int64, device=device)  # drawn, and not yet handed out
        # Rows start as failed, so that each is tried before it can be thought easy.
        self._failure_rate = torch.ones(self.size if self.kind == "failures" else 0, device=device)
        if dataset.weights is not None:
            self._cumulative = dataset.weights[dataset.shard[0] :: dataset.shard[1]].to(device).cumsum(0)
        elif self.kind == "failures":
            self._cumulative = torch.zeros(self.size, dtype=torch.float64, device=device)
            self._refresh()

    def take(self, count: int) -> Tensor:
        if count > len(self._ahead):
            self._ahead = torch.cat([self._ahead, self._draw(count - len(self._ahead))])
        rows, self._ahead = self._ahead[:count], self._ahead[count:]
        return rows

    def _draw(self, count: int) -> Tensor:
        """At least `count` more rows."""
        passes, random = math.ceil(count / self.size), {"generator": self._generator, "device": self.device}
        if self.kind == "sequential":
            return torch.arange(self.size, device=self.device).repeat(passes)
        if self.kind == "shuffle":
            if passes == 1:
                return torch.randperm(self.size, **random)  # type: ignore[call-overload]
            return torch.rand(passes, self.size, dtype=torch.float64, **random).argsort().flatten()  # type: ignore[call-overload]
        if self.kind == "uniform":
            return torch.randint(self.size, (count,), generator=self._generator, device=self.device)
        return self.in_proportion(torch.ones(count, dtype=torch.bool, device=self.device))

    def in_proportion(self, wanted: Tensor) -> Tensor:
        """A row for each entry that is `wanted`. The others all search for 0, which stays in the cache."""
        points = torch.rand(len(wanted), dtype=torch.float64, generator=self._generator, device=self.device)
        return torch.searchsorted(self._cumulative[:-1], points.mul_(wanted).mul_(self._cumulative[-1]), right=True)

    def _refresh(self) -> None:
        # Each row gets its rate, plus the share of their sum that gives it floor / rows of the whole.
        rates, floor = self._failure_rate, min(self._floor, 1 - 1e-9)
        self._cumulative.copy_(rates).add_(rates.sum().double() * (floor / (1 - floor) / self.size)).cumsum_(0)

    def learn(self, rows: Tensor, failed: Tensor) -> None:
        """Move the failure rates of `rows` towards these outcomes. A row may come several times."""
        rows, order = rows.sort()
        first, last = torch.searchsorted(rows, rows), torch.searchsorted(rows, rows, right=True)
        failures = torch.nn.functional.pad(failed[order].cumsum(0), (1, 0))
        episodes = last - first
        observed = (failures[last] - failures[first]) / episodes
        kept = (math.log(1 - _RECENCY) * episodes).exp()
        self._failure_rate[rows] = kept * self._failure_rate[rows] + (1 - kept) * observed + _LEAST_RATE
        self._refresh()

    def state_dict(self, queued: Tensor) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "size": self.size,
            "ahead": torch.cat([queued.to(self.device), self._ahead]),
            "failure_rate": self._failure_rate.clone(),
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ahead = state["ahead"].to(self.device)
        self._failure_rate.copy_(state["failure_rate"])
        if self.kind == "failures":
            self._refresh()
        load_generator(self._generator, state["generator"])
