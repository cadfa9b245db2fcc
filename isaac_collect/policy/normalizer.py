"""Running statistics of observations."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isaac_collect.tensors import select


class Formula(NamedTuple):
    added_to_variance: float
    added_to_deviation: float
    limit: float | None  # of the result


FORMULAS = {"rsl_rl": Formula(0.0, 1e-2, None), "rl_games": Formula(1e-5, 0.0, 5.0), "skrl": Formula(0.0, 1e-8, 5.0)}
_OUTLIER_FACTOR, _LEAST_OUTLIER = 10, 1.5  # A flag is never an outlier.
_FEWEST_ENVS, _ENVS_PER_OUTLIER = 4, 1000


class Normalizer(nn.Module):
    mean: Tensor
    var: Tensor
    count: Tensor
    outliers: Tensor  # for each input, how far out the last batch's outlier lay, or 0

    def __init__(self, width: int, formula: str = "rsl_rl") -> None:
        super().__init__()
        self.formula = FORMULAS[formula]
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("var", torch.ones(width))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("outliers", torch.zeros(width), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        to_variance, to_deviation, limit = self.formula
        x = (x - self.mean) / ((self.var + to_variance).sqrt() if to_variance else self.var.sqrt() + to_deviation)
        return x if limit is None else x.clamp(-limit, limit)

    def in_rsl_rls_form(self) -> dict[str, Tensor]:
        return {"_mean": self.mean[None], "_var": self.var[None], "_std": self.var.sqrt()[None], "count": self.count}

    def _tamed(self, x: Tensor, valid: Tensor) -> Tensor:
        """Clamp readings that lie ten times as far out as those of nearly all other envs, and as the deviation.

        One reading of 1e6 would otherwise flatten its input for the rest of the run. A real change of scale shows in
        many envs, and passes.
        """
        if len(x) < _FEWEST_ENVS:  # Then steps are compared.
            x, valid = x.flatten(0, 1).unsqueeze(1), valid.reshape(-1, 1)
        centre = select(valid[:, 0], x[:, 0], torch.nan).nanmedian(0).values
        centre = torch.where(centre.isnan(), self.mean, centre)
        x = select(valid, x, centre)
        reach = torch.maximum(x.amax(1) - centre, centre - x.amin(1))
        ranked = reach.topk(min(len(x), 2 + len(x) // _ENVS_PER_OUTLIER), 0).values
        usual = torch.maximum(ranked[-1], self.var.sqrt())
        limit = (_OUTLIER_FACTOR * usual).clamp(min=_LEAST_OUTLIER)
        self.outliers.copy_(torch.where(ranked[0] > limit, ranked[0], 0.0))
        return x.clamp_(centre - limit, centre + limit)

    @torch.no_grad()
    def update(self, x: Tensor, valid: Tensor, distributed: bool) -> None:
        """Merge in the steps of x [N, T, width] that are `valid`, from all ranks if `distributed`."""
        x, valid = self._tamed(x, valid).flatten(0, 1), valid.flatten()
        count = valid.sum()
        total = select(valid, x, 0.0).sum(0)
        if distributed:
            dist.all_reduce(count)
            dist.all_reduce(total)
        mean = total / count.clamp(min=1)
        squares = select(valid, x - mean, 0.0).square_().sum(0)
        if distributed:
            dist.all_reduce(squares)
        share = count / (self.count + count).clamp(min=1)
        shift = mean - self.mean
        var = (1 - share) * (self.var + share * shift.square()) + share * squares / count.clamp(min=1)
        usable = var.isfinite().all()  # Huge values can overflow, although each is finite.
        self.mean.copy_(torch.where(usable, self.mean + share * shift, self.mean))
        self.var.copy_(torch.where(usable, var, self.var))
        self.count.add_(count * usable)
