"""A network's feed-forward layers: MLPs, and the normalisers of its input and its value."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from isaac_collect.graphs.executor import is_fused
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import mean_and_variance, select

_EXPANSION = 4
_MOMENTUM = 0.01
_EPSILON = 1e-5
_LIMIT = 5.0


class _FusedELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.where(x > 0, x, x.exp() - 1)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy * (ctx.saved_tensors[0].clamp(max=0) + 1)


class ELU(nn.Module):
    """Takes its derivative from its output, so the backward pass needs no exp, and the input need not be kept."""

    def forward(self, x: Tensor) -> Tensor:
        return _FusedELU.apply(x) if is_fused() else nn.functional.elu(x, inplace=True)


ACTIVATIONS: dict[str, type[nn.Module]] = {
    "elu": ELU,
    "selu": nn.SELU,
    "relu": nn.ReLU,
    "crelu": nn.CELU,
    "lrelu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "gelu": nn.GELU,
    "swish": nn.SiLU,
    "mish": nn.Mish,
    "identity": nn.Identity,
}


def hidden_layers(input_dim: int, hidden_dims: Sequence[int], activation: str) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width in hidden_dims:
        layers += [nn.Linear(input_dim, width), ACTIVATIONS[activation]()]
        input_dim = width
    return layers


def mlp(input_dim: int, hidden_dims: Sequence[int], output_dim: int, activation: str) -> nn.Sequential:
    layers = hidden_layers(input_dim, hidden_dims, activation)
    return nn.Sequential(*layers, nn.Linear([input_dim, *hidden_dims][-1], output_dim))


class _Norm(nn.BatchNorm1d):
    """Each call says which statistics it wants, so that no mode is left behind for the collector."""

    def forward(self, x: Tensor, of_the_batch: bool = False) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, of_the_batch, _MOMENTUM)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear1 = nn.Linear(width, _EXPANSION * width, bias=False)
        self.norm1 = _Norm(_EXPANSION * width)
        self.linear2 = nn.Linear(_EXPANSION * width, width, bias=False)
        self.norm2 = _Norm(width)

    def forward(self, x: Tensor, of_the_batch: bool) -> Tensor:
        y = self.norm1(self.linear1(x), of_the_batch).relu_()
        return x + self.norm2(self.linear2(y), of_the_batch).relu_()


class ResidualMLP(nn.Module):
    """FlashSAC's network, with rsl_rl's names: a block with batch norm for each of `hidden_dims`."""

    def __init__(self, input_dim: int, hidden_dims: Sequence[int], output_dim: int) -> None:
        super().__init__()
        if len(set(hidden_dims)) != 1:
            raise UsageError(
                f"Residual blocks have one width, and hidden_dims is {list(hidden_dims)}. Give one such as [128,128], "
                "or set residual=false."
            )
        width = hidden_dims[0]
        self.input_norm = _Norm(input_dim)
        self.input_layer = nn.Linear(input_dim, width, bias=False)
        self.blocks = nn.ModuleList(_Block(width) for _ in hidden_dims)
        self.output_norm = nn.RMSNorm(width, eps=1e-6)
        self.output_layer = nn.Linear(width, output_dim)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(self.output_layer.bias)
        project_weights(self)

    def forward(self, x: Tensor, rows: slice | None = None) -> Tensor:
        """With `rows`, it normalises by the statistics of all of `x`, learns from them, and returns only those rows."""
        x = self.input_layer(self.input_norm(x, rows is not None))
        for block in self.blocks:
            x = block(x, rows is not None)
        return self.output_layer(self.output_norm(x if rows is None else x[rows]))


@torch.no_grad()
def project_weights(model: nn.Module) -> None:
    """After each step: a unit norm for each row of a layer, and a mean square of one for each norm's parameters."""
    layers = [layer for mlp in model.modules() if isinstance(mlp, ResidualMLP) for layer in mlp.modules()]
    for weight in (layer.weight for layer in layers if isinstance(layer, nn.Linear)):
        weight /= torch.linalg.vector_norm(weight, dim=-1, keepdim=True).clamp_(min=1e-8)
    for norm in (layer for layer in layers if isinstance(layer, _Norm | nn.RMSNorm)):
        parameters: list[Tensor] = list(norm.parameters())
        size = torch.linalg.vector_norm(torch.cat(parameters)).clamp_(min=1e-4) / math.sqrt(len(parameters[0]))
        torch._foreach_div_(parameters, size)


class Formula(NamedTuple):
    added_to_variance: float
    added_to_deviation: float
    limit: float | None  # of the result


FORMULAS = {"rsl_rl": Formula(0.0, 1e-2, None), "rl_games": Formula(1e-5, 0.0, 5.0), "skrl": Formula(0.0, 1e-8, 5.0)}
_OUTLIER_FACTOR = 10
_LEAST_OUTLIER = 1.5  # Inputs that only take the values 0 and 1 are not clipped.
_FEWEST_ENVS = 4
_ENVS_PER_OUTLIER = 1000


class Normalizer(nn.Module):
    """Running statistics of observations."""

    mean: Tensor
    var: Tensor
    count: Tensor
    outliers: Tensor  # for each input, how far out the last batch's outlier lay, or 0
    _not_captured = ("is_frozen",)

    def __init__(self, width: int, formula: str = "rsl_rl") -> None:
        super().__init__()
        self.formula = FORMULAS[formula]
        self.is_frozen = False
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
            x = x.flatten(0, 1).unsqueeze(1)
            valid = valid.reshape(-1, 1)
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
        if self.is_frozen:
            return
        x = self._tamed(x, valid).flatten(0, 1)
        valid = valid.flatten()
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


class ValueNormalizer(nn.Module):
    """The running scale of a critic's targets, as rl_games and skrl keep it.

    The network's last layer works in standard deviations. All that leaves the network is in the reward's units.
    """

    moments: Tensor  # the count, the sum and the sum of squares
    mean: Tensor
    std: Tensor
    of_old_values: Tensor  # the mean and the deviation before the latest targets came in

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([1.0, 0.0, 1.0], dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))
        self.register_buffer("of_old_values", torch.tensor([0.0, 1.0]), persistent=False)

    def forward(self, output: Tensor, clamp: bool = False) -> Tensor:
        return torch.addcmul(self.mean, self.std, output.clamp(-_LIMIT, _LIMIT) if clamp else output)

    def update(self, of_values: Tensor, of_targets: Tensor) -> None:
        """Take in the moments of a rollout's values, and then those of its targets."""
        moments = self.moments + torch.stack([of_values, of_values + of_targets])
        moments = torch.where(moments.isfinite().all(), moments, self.moments)
        mean, variance = mean_and_variance(moments)
        std = (variance + _EPSILON).sqrt()
        self.of_old_values.copy_(torch.stack([mean[0], std[0]]))
        self.moments.copy_(moments[1])
        self.mean.copy_(mean[1])
        self.std.copy_(std[1])

    def restated(self, old_value: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Both within five deviations. An old value keeps its place in the scale, which the targets have just moved."""
        mean, std = self.of_old_values.unbind()
        return self((old_value - mean) / std, clamp=True), self((target - self.mean) / self.std, clamp=True)
