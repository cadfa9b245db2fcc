"""A network's feed-forward layers: MLPs, the input vector, and the normalisers of that vector and of the value."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from isaac_collect.envs.spec import Field
from isaac_collect.graphs.executor import is_fused
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves, mean_and_variance, select

_BLOCK_EXPANSION = 4  # how many times wider a residual block is inside
_BATCH_NORM_MOMENTUM = 0.01
_VALUE_EPSILON = 1e-5
_VALUE_LIMIT = 5.0  # in standard deviations


class _FusedELU(torch.autograd.Function):
    """ELU in a form that torch.compile can fuse, and whose backward pass reads only the output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.where(x > 0, x, x.exp() - 1)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy * (ctx.saved_tensors[0].clamp(max=0) + 1)  # The slope is 1 above zero, and y + 1 below.


class ELU(nn.Module):
    """An ELU that takes its derivative from its output, so the backward pass needs neither exp nor the input."""

    def forward(self, x: Tensor) -> Tensor:
        if is_fused():
            return _FusedELU.apply(x)
        return nn.functional.elu(x, inplace=True)


ACTIVATIONS: dict[str, type[nn.Module]] = {
    "elu": ELU,
    "selu": nn.SELU,
    "relu": nn.ReLU,
    "crelu": nn.CELU,  # as in rsl_rl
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
    widths = [input_dim, *hidden_dims]
    return nn.Sequential(*layers, nn.Linear(widths[-1], output_dim))


class _BatchNorm(nn.BatchNorm1d):
    """A batch norm whose caller picks the statistics, so that no mode is left behind for the collector."""

    def forward(self, x: Tensor, use_batch_stats: bool = False) -> Tensor:
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, use_batch_stats, _BATCH_NORM_MOMENTUM
        )


class _ResidualBlock(nn.Module):
    """Two linear layers with batch norm and ReLU, the first of which widens, and a skip connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear1 = nn.Linear(width, _BLOCK_EXPANSION * width, bias=False)
        self.norm1 = _BatchNorm(_BLOCK_EXPANSION * width)
        self.linear2 = nn.Linear(_BLOCK_EXPANSION * width, width, bias=False)
        self.norm2 = _BatchNorm(width)

    def forward(self, x: Tensor, use_batch_stats: bool) -> Tensor:
        y = self.norm1(self.linear1(x), use_batch_stats).relu_()
        return x + self.norm2(self.linear2(y), use_batch_stats).relu_()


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
        self.input_norm = _BatchNorm(input_dim)
        self.input_layer = nn.Linear(input_dim, width, bias=False)
        self.blocks = nn.ModuleList(_ResidualBlock(width) for _ in hidden_dims)
        self.output_norm = nn.RMSNorm(width, eps=1e-6)
        self.output_layer = nn.Linear(width, output_dim)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(self.output_layer.bias)
        project_weights(self)

    def forward(self, x: Tensor, rows: slice | None = None) -> Tensor:
        """Returns the output for x [B, input_dim], normalised by the running statistics.

        With `rows`, it normalises by the statistics of all of `x`, updates the running ones, and returns those rows.
        """
        use_batch_stats = rows is not None
        x = self.input_layer(self.input_norm(x, use_batch_stats))
        for block in self.blocks:
            x = block(x, use_batch_stats)
        if rows is not None:
            x = x[rows]
        return self.output_layer(self.output_norm(x))


@torch.no_grad()
def project_weights(model: nn.Module) -> None:
    """Renormalises the weights of each `ResidualMLP` in `model`, after an optimizer step.

    Each row of a linear layer gets a unit norm, and each norm's parameters get a mean square of one.
    """
    layers = [layer for mlp in model.modules() if isinstance(mlp, ResidualMLP) for layer in mlp.modules()]
    for weight in (layer.weight for layer in layers if isinstance(layer, nn.Linear)):
        weight /= torch.linalg.vector_norm(weight, dim=-1, keepdim=True).clamp_(min=1e-8)
    for norm in (layer for layer in layers if isinstance(layer, _BatchNorm | nn.RMSNorm)):
        parameters: list[Tensor] = list(norm.parameters())
        size = torch.linalg.vector_norm(torch.cat(parameters)).clamp_(min=1e-4) / math.sqrt(len(parameters[0]))
        torch._foreach_div_(parameters, size)


def as_vector(obs: Leaves, keys: Sequence[Key], fields: Mapping[Key, Field], one_hot: Collection[Key]) -> Tensor:
    """Flattens and joins the observations `keys` as floats [..., width]. Those in `one_hot` get an entry per choice."""
    parts = []
    for key in keys:
        x = obs[key]
        rank = len(fields[key].shape)
        if rank != 1:
            x = x.reshape(*x.shape[: x.dim() - rank], -1)
        if key in one_hot:
            pairs = zip(x.split(1, -1), fields[key].choices)
            x = torch.cat([entry == torch.arange(c.start, c.stop, device=x.device) for entry, c in pairs], -1)
        parts.append(x.float())
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class Formula(NamedTuple):
    """How one library normalises observations: where it adds its epsilon, and how it clamps the result."""

    added_to_variance: float
    added_to_deviation: float
    limit: float | None  # The result is clamped to ± this.


FORMULAS = {"rsl_rl": Formula(0.0, 1e-2, None), "rl_games": Formula(1e-5, 0.0, 5.0), "skrl": Formula(0.0, 1e-8, 5.0)}
_OUTLIER_FACTOR = 10  # An outlier lies this many times as far out as is usual. See `_clamp_outliers`.
_LEAST_OUTLIER = 1.5  # the least distance of an outlier, so that inputs of only 0 and 1 are not clipped
_FEWEST_ENVS = 4  # for finding outliers by comparing envs
_ENVS_PER_OUTLIER = 1000  # One env may hold outliers, and one more for every so many envs.


class Normalizer(nn.Module):
    """Normalises observations by their running mean and variance, which change only in `update`."""

    mean: Tensor
    var: Tensor
    count: Tensor
    outliers: Tensor  # for each input, how far out the last batch's outlier lay, or 0
    _not_captured = ("is_frozen",)

    def __init__(self, width: int, formula: str = "rsl_rl") -> None:
        super().__init__()
        self.formula = FORMULAS[formula]
        self.is_frozen = False  # While it is set, `update` does nothing.
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("var", torch.ones(width))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("outliers", torch.zeros(width), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        *_, limit = self.formula
        x = (x - self.mean) / self.spread()
        return x if limit is None else x.clamp(-limit, limit)

    def spread(self) -> Tensor:
        """Returns what the centred input is divided by."""
        added_to_variance, added_to_deviation, _ = self.formula
        if added_to_variance:
            return (self.var + added_to_variance).sqrt()
        return self.var.sqrt() + added_to_deviation

    def as_rsl_rl_state(self) -> dict[str, Tensor]:
        """Returns the statistics as the state_dict of rsl_rl's normaliser."""
        return {"_mean": self.mean[None], "_var": self.var[None], "_std": self.var.sqrt()[None], "count": self.count}

    def _clamp_outliers(self, x: Tensor, valid: Tensor) -> Tensor:
        """Clamps readings that lie ten times as far out as those of nearly all other envs, and as the deviation.

        One reading of 1e6 would otherwise flatten its input for the rest of the run. A real change of scale shows in
        many envs, and passes.
        """
        if len(x) < _FEWEST_ENVS:  # With so few envs, compare the steps with each other.
            x = x.flatten(0, 1).unsqueeze(1)
            valid = valid.reshape(-1, 1)
        centre = select(valid[:, 0], x[:, 0], torch.nan).nanmedian(0).values
        centre = torch.where(centre.isnan(), self.mean, centre)
        x = select(valid, x, centre)
        reach = torch.maximum(x.amax(1) - centre, centre - x.amin(1))  # [N, width]: each env's farthest reading
        ranked = reach.topk(min(len(x), 2 + len(x) // _ENVS_PER_OUTLIER), 0).values
        usual = torch.maximum(ranked[-1], self.var.sqrt())
        limit = (_OUTLIER_FACTOR * usual).clamp(min=_LEAST_OUTLIER)
        self.outliers.copy_(torch.where(ranked[0] > limit, ranked[0], 0.0))
        return x.clamp_(centre - limit, centre + limit)

    @torch.no_grad()
    def update(self, x: Tensor, valid: Tensor, distributed: bool) -> None:
        """Merges in the steps of x [N, T, width] that are `valid`, from all ranks if `distributed`."""
        if self.is_frozen:
            return
        x = self._clamp_outliers(x, valid).flatten(0, 1)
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
        # Chan's formula for merging the mean and the variance of two samples.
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
    old_value_stats: Tensor  # the mean and the deviation before the latest targets came in

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([1.0, 0.0, 1.0], dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))
        self.register_buffer("old_value_stats", torch.tensor([0.0, 1.0]), persistent=False)

    def forward(self, output: Tensor, clamp: bool = False) -> Tensor:
        if clamp:
            output = output.clamp(-_VALUE_LIMIT, _VALUE_LIMIT)
        return torch.addcmul(self.mean, self.std, output)

    def update(self, value_moments: Tensor, target_moments: Tensor) -> None:
        """Merges in the moments of a rollout's values, and then those of its targets."""
        moments = self.moments + torch.stack([value_moments, value_moments + target_moments])
        moments = torch.where(moments.isfinite().all(), moments, self.moments)
        mean, variance = mean_and_variance(moments)
        std = (variance + _VALUE_EPSILON).sqrt()
        self.old_value_stats.copy_(torch.stack([mean[0], std[0]]))
        self.moments.copy_(moments[1])
        self.mean.copy_(mean[1])
        self.std.copy_(std[1])

    def restated(self, old_value: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Returns old values and targets, both clamped to five deviations.

        The targets have just moved the scale. An old value moves with it, and keeps its number of deviations.
        """
        mean, std = self.old_value_stats.unbind()
        return self((old_value - mean) / std, clamp=True), self((target - self.mean) / self.std, clamp=True)
