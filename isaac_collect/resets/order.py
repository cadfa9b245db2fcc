"""The order in which episodes get a dataset's rows."""

import math
import random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.utils.rng import load_generator, make_generator
from isaac_collect.utils.tensors import appended

_RECENCY = 0.5  # the weight of a row's latest episode in its failure rate
_MIN_RATE = 1e-12  # keeps the rates' sum positive when nothing fails


class Order:
    """An endless stream of rows, each given as its place: its index within this rank's shard.

    The rows that lie ahead may have been read already, so a change of the dataset alters as few of them as it can.
    A pass has each row once, under the orders `sequential` and `shuffle`. `stream` names the random stream.
    """

    def __init__(self, dataset: ResetDataset, device: torch.device, stream: str = "resets") -> None:
        self.kind = dataset.order
        self.size = dataset.shard_size
        self.device = device
        self._dataset = dataset
        self._generator = make_generator(f"{stream}/{dataset.shard[0]}", dataset.seed, device)
        self._ahead = torch.zeros(0, dtype=torch.int64, device=device)  # drawn, and not yet used
        # Rows start as failed, so that each is tried before it can be thought easy.
        self._failure_rate = torch.ones(self.size if self.kind == "failures" else 0, device=device)
        self._cumulative = torch.zeros(0, dtype=torch.float64, device=device)  # of unnormalised probabilities
        self._update_probabilities()

    def upcoming(self, count: int) -> Tensor:
        """Returns the next `count` rows. They stay ahead until `skip`."""
        if count > len(self._ahead):
            self._ahead = torch.cat([self._ahead, self._draw(count - len(self._ahead))])
        return self._ahead[:count]

    def drawn(self) -> Tensor:
        """Returns all the rows ahead that have been drawn so far."""
        return self._ahead

    def skip(self, count: int) -> None:
        self._ahead = self._ahead[count:]

    def _draw(self, count: int) -> Tensor:
        """Draws at least `count` more rows."""
        passes = math.ceil(count / self.size)
        if self.kind == "sequential":
            return torch.arange(self.size, device=self.device).repeat(passes)
        if self.kind == "shuffle":
            if passes == 1:
                return torch.randperm(self.size, generator=self._generator, device=self.device)
            return self._random(passes, self.size).argsort().flatten()
        if self.kind == "uniform":
            return torch.randint(self.size, (count,), generator=self._generator, device=self.device)
        return self.draw_weighted(torch.ones(count, dtype=torch.bool, device=self.device))

    def _random(self, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, generator=self._generator, device=self.device)

    def draw_weighted(self, wanted: Tensor) -> Tensor:
        """Draws a row by its probability for each true entry of the mask `wanted`. Ignore the other entries' rows.

        Those all search for 0, which keeps the shape fixed and is cheap, since they read the same cached memory.
        """
        return _inverse_cdf(self._random(len(wanted)).mul_(wanted), self._cumulative)

    def follow_dataset(self) -> None:
        """Takes up the dataset's new rows and new weights."""
        new = torch.arange(self.size, self._dataset.shard_size, device=self.device)
        if self.kind in ("sequential", "shuffle"):
            self._extend_passes(new)
        elif self.kind == "uniform" and len(new):
            # Each row ahead becomes a new one with the new rows' share of the chance, so the draw stays uniform.
            anywhere = (self._random(len(self._ahead)) * (self.size + len(new))).long()
            self._ahead = torch.where(anywhere < self.size, self._ahead, anywhere)
        elif self.kind == "failures":
            self._failure_rate = pad(self._failure_rate, (0, len(new)), value=1.0)
        self.size += len(new)
        self._update_probabilities()

    def _extend_passes(self, new: Tensor) -> None:
        """Adds new rows to the pass that is under way, and to the next. Later passes are drawn again."""
        left = len(self._ahead) % self.size or self.size  # rows left in the pass that is under way
        if len(self._ahead) > left:
            passes = [self._ahead[:left].clone(), self._ahead[left : left + self.size].clone()]
            self._ahead = torch.cat([self._insert_rows(rows, new) for rows in passes])
        elif len(self._ahead):
            self._ahead = self._insert_rows(self._ahead, new)

    def _insert_rows(self, rows: Tensor, new: Tensor) -> Tensor:
        """Returns `rows` with `new`. Under `shuffle` each takes a random place, and displaced rows go to the end."""
        mixed = appended(rows, new)
        if self.kind == "sequential" or not len(new):
            return mixed
        rng = random.Random(float(self._random(1)))  # torch cannot pick a few of many without shuffling all.
        places = rng.sample(range(len(mixed)), len(new))
        taken = [place for place in places if place < len(rows)]
        free = sorted(set(range(len(rows), len(mixed))) - set(places))
        mixed[free] = mixed[taken]
        mixed[places] = new
        return mixed

    def _update_probabilities(self) -> None:
        """Recomputes the rows' probabilities, for the orders in which they differ."""
        if self.kind not in ("weighted", "failures"):
            return
        before = _probabilities(self._cumulative) if len(self._ahead) else None
        if len(self._cumulative) != self.size:
            self._cumulative = self._cumulative.new_empty(self.size)
        if self._dataset.weights is not None:
            self._cumulative.copy_(self._dataset.select_shard(self._dataset.weights)).cumsum_(0)
        else:
            # Each row gets its rate, plus the share of their sum that gives it floor / rows of the whole.
            rates = self._failure_rate
            floor = min(self._dataset.floor, 1 - 1e-9)
            self._cumulative.copy_(rates).add_(rates.sum().double() * (floor / (1 - floor) / self.size)).cumsum_(0)
        if before is not None:
            self._redraw(pad(before, (0, self.size - len(before))))

    def _redraw(self, before: Tensor) -> None:
        """Makes the rows ahead, drawn by the probabilities `before`, follow the new ones (a maximal coupling).

        A row stays with the chance min(1, now / before). Otherwise it is drawn again from the rows that have gained.
        """
        rows = self._ahead
        now = _probabilities(self._cumulative)
        gains = (now - before).clamp_(min=0).cumsum_(0)
        is_replaced = (self._random(len(rows)) * before[rows] >= now[rows]) & (gains[-1] > 0)
        self._ahead = torch.where(is_replaced, _inverse_cdf(self._random(len(rows)), gains), rows)

    def update_failure_rates(self, rows: Tensor, counts: Tensor, failed: Tensor) -> None:
        """Moves the failure rates of `rows`, which are moving averages, towards the outcomes of their episodes.

        The arguments have one entry per episode, so a row may come several times. `counts` is 0 for an episode to
        ignore.
        """
        rows, order = rows.sort()
        first = torch.searchsorted(rows, rows)
        last = torch.searchsorted(rows, rows, right=True)

        # Gives each episode the sum over its row's episodes, so that all writes to one row below agree.
        def sum_by_row(flags: Tensor) -> Tensor:
            sums = pad(flags[order].cumsum(0), (1, 0))
            return sums[last] - sums[first]

        episodes = sum_by_row(counts)
        observed = sum_by_row(failed * counts) / episodes.clamp(min=1)
        kept = (math.log(1 - _RECENCY) * episodes).exp()
        self._failure_rate[rows] = kept * self._failure_rate[rows] + (1 - kept) * observed + _MIN_RATE
        self._update_probabilities()

    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "size": self.size,
            "ahead": self._ahead.clone(),
            "failure_rate": self._failure_rate.clone(),
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the stream, also if the dataset has gained rows since the save."""
        self._ahead = self._ahead[:0]
        self._failure_rate[: len(state["failure_rate"])] = state["failure_rate"].to(self.device)
        self._update_probabilities()
        load_generator(self._generator, state["generator"])
        has_grown = state["size"] < self.size
        if has_grown and self.kind in ("weighted", "failures"):  # The saved rows were drawn by other probabilities.
            return
        self._ahead = state["ahead"].to(self.device, copy=True)
        if has_grown:
            self.size = state["size"]
            self.follow_dataset()


def _probabilities(cumulative: Tensor) -> Tensor:
    return pad(cumulative, (1, 0)).diff() / cumulative[-1]


def _inverse_cdf(shares: Tensor, cumulative: Tensor) -> Tensor:
    """Returns the row that each of `shares`, in [0, 1), falls on. It overwrites `shares`."""
    return torch.searchsorted(cumulative[:-1], shares.mul_(cumulative[-1]), right=True)
