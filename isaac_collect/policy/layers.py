"""Feed-forward parts: the MLP, and the CNN that encodes an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isaac_collect.errors import UsageError, check_choice, check_count
from isaac_collect.graphs.compiler import is_fused
from isaac_collect.policy.reading import Image

_BATCH_NORM_IMAGES = 256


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


@dataclass(frozen=True, kw_only=True)
class CNNConfig:
    """rsl_rl's `cnn_cfg`. Sizes, `norm` and `max_pool` are one value for all layers, or a list with one for each."""

    output_channels: Sequence[int] = (16, 32)
    kernel_size: int | Sequence[int] = (4, 3)
    stride: int | Sequence[int] = 2
    dilation: int | Sequence[int] = 1
    padding: str = "none"
    norm: str | Sequence[str] = "none"
    activation: str = "elu"
    max_pool: bool | Sequence[bool] = False
    global_pool: str = "none"

    def __post_init__(self) -> None:
        check_choice("cnn.padding", self.padding, ("none", "zeros", "reflect", "replicate", "circular"))
        check_choice("cnn.global_pool", self.global_pool, ("none", "max", "avg"))
        check_choice("cnn.activation", self.activation, ACTIVATIONS)
        for name in ("output_channels", "kernel_size", "stride", "dilation"):
            for value in self.per_layer(name):
                check_count(f"cnn.{name}", value)
        for norm in self.per_layer("norm"):
            check_choice("cnn.norm", norm, ("none", "layer", "batch"))

    def per_layer(self, name: str) -> list[Any]:
        if not isinstance(self.output_channels, list | tuple):
            raise UsageError("cnn.output_channels must be a list, such as [16, 32].")
        value, depth = getattr(self, name), len(self.output_channels)
        values = list(value) if isinstance(value, list | tuple) else [value] * depth
        if len(values) != depth:
            raise UsageError(f"cnn.{name} has {len(values)} entries for {depth} layers. Give one, or one per layer.")
        return values


class SteadyBatchNorm(nn.BatchNorm2d):
    """Always uses its running statistics, so that learning sees the policy that acted. They move once per rollout."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)

    def update(self, x: Tensor, distributed: bool) -> None:
        moments = torch.stack([x.double().mean((0, 2, 3)), x.double().square().mean((0, 2, 3))])
        if distributed:
            dist.all_reduce(moments)
            moments /= dist.get_world_size()
        share = (1 / self.num_batches_tracked.add_(1)).clamp(min=self.momentum)
        self.running_mean.lerp_(moments[0].float(), share)
        self.running_var.lerp_((moments[1] - moments[0].square()).clamp(min=0).float(), share)


class CNN(nn.Sequential):
    """Images [..., *shape] -> features [..., output_dim]. uint8 is scaled to [0, 1]."""

    def __init__(self, image: Image, config: CNNConfig) -> None:
        super().__init__()
        self._image = image
        channels, *size = self._planes = image.planes
        names = ("output_channels", "kernel_size", "stride", "dilation", "norm", "max_pool")
        for out, kernel, stride, dilation, norm, max_pool in zip(*map(config.per_layer, names)):
            reach = dilation * (kernel - 1) + 1
            pad: Any = [
                0 if config.padding == "none" else max(0, math.ceil((reach - stride - s % stride) / 2)) for s in size
            ]
            mode: Any = "zeros" if config.padding == "none" else config.padding
            self.append(nn.Conv2d(channels, out, kernel, stride, tuple(pad), dilation, padding_mode=mode))
            channels, size = out, [(s + 2 * p - reach) // stride + 1 for s, p in zip(size, pad)]
            if min(size) < 1:
                raise UsageError(
                    f"The CNN shrinks an image of {image.planes[1]} x {image.planes[2]} to nothing. Use smaller "
                    f"kernels or strides, or set image_channels if {list(image.shape)} has its channels at the other "
                    "end."
                )
            if norm != "none":
                self.append(nn.LayerNorm([channels, *size]) if norm == "layer" else SteadyBatchNorm(channels))
            self.append(ACTIVATIONS[config.activation]())
            if max_pool:
                self.append(nn.MaxPool2d(3, 2, 1))
                size = [math.ceil(s / 2) for s in size]
        if config.global_pool != "none":
            self.append(nn.AdaptiveMaxPool2d(1) if config.global_pool == "max" else nn.AdaptiveAvgPool2d(1))
            size = [1]
        self.output_dim = channels * math.prod(size)

    def _as_planes(self, image: Tensor) -> Tensor:
        x = image.reshape(-1, *self._image.shape)
        x = (x.movedim(-1, -3) if self._image.channels_last else x).reshape(-1, *self._planes)
        return x / 255.0 if x.dtype == torch.uint8 else x.float()

    def forward(self, image: Tensor) -> Tensor:
        leading = image.shape[: image.dim() - len(self._image.stored)]
        return super().forward(self._as_planes(image)).reshape(*leading, self.output_dim)

    @torch.no_grad()
    def update_batch_norm(self, images: Tensor, distributed: bool) -> None:
        if any(isinstance(layer, SteadyBatchNorm) for layer in self):
            # An odd stride, so that the sample is not all from one step of the rollout.
            x = self._as_planes(images[:: len(images) // _BATCH_NORM_IMAGES | 1])
            for layer in self:
                if isinstance(layer, SteadyBatchNorm):
                    layer.update(x, distributed)
                x = layer(x)
