"""FlashSAC's network: residual blocks with batch norm, and weights that are kept on the unit sphere."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isaac_collect.errors import UsageError

_EXPANSION, _MOMENTUM = 4, 0.01


class _Norm(nn.BatchNorm1d):
    """Each call says which statistics it wants, so that no mode is left behind for the collector."""

    def forward(self, x: Tensor, of_the_batch: bool = False) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, of_the_batch, _MOMENTUM)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear1, self.norm1 = nn.Linear(width, _EXPANSION * width, bias=False), _Norm(_EXPANSION * width)
        self.linear2, self.norm2 = nn.Linear(_EXPANSION * width, width, bias=False), _Norm(width)

    def forward(self, x: Tensor, of_the_batch: bool) -> Tensor:
        y = self.norm1(self.linear1(x), of_the_batch).relu_()
        return x + self.norm2(self.linear2(y), of_the_batch).relu_()


class ResidualMLP(nn.Module):
    """One block for each of `hidden_dims`. The names are those of rsl_rl's."""

    def __init__(self, input_dim: int, hidden_dims: Sequence[int], output_dim: int) -> None:
        super().__init__()
        if len(set(hidden_dims)) != 1:
            raise UsageError(
                f"Residual blocks have one width, and hidden_dims is {list(hidden_dims)}. Give one such as [128,128], "
                "or set residual=false."
            )
        width = hidden_dims[0]
        self.input_norm, self.input_layer = _Norm(input_dim), nn.Linear(input_dim, width, bias=False)
        self.blocks = nn.ModuleList(_Block(width) for _ in hidden_dims)
        self.output_norm, self.output_layer = nn.RMSNorm(width, eps=1e-6), nn.Linear(width, output_dim)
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
