"""What each observation means to a network: numbers, choices, or an image that a CNN encodes."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isaac_collect.envs.spec import Field
from isaac_collect.policy.layers import ACTIVATIONS
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_flag, unknown
from isaac_collect.utils.tensors import Key, dotted, flatten

# Where an image has its channels. "fewest" takes the shorter end of its last three dimensions. So does "auto", unless
# both ends are large enough to be sides: then two equal neighbours are the height and the width.
IMAGE_CHANNELS = ("auto", "first", "last", "fewest")
_SMALLEST_IMAGE_SIDE = 8  # An observation with a shorter side is not guessed to be an image.
_BATCH_NORM_IMAGES = 256  # roughly how many of a rollout's images update a batch norm


@dataclass(frozen=True)
class Image:
    """The layout of an observation that is read as an image."""

    stored: tuple[int, ...]  # the shape that the env gives
    shape: tuple[int, ...]  # [H, W], [..., C, H, W] or [..., H, W, C]
    channels_last: bool

    @property
    def planes(self) -> tuple[int, int, int]:
        """The image's channels, height and width. Stacked frames count as channels."""
        if self.channels_last:
            height, width = self.shape[-3:-1]
        else:
            height, width = self.shape[-2:]
        return math.prod(self.shape) // (height * width), height, width


@dataclass(frozen=True)
class InputSpec:
    """The observations that a network reads, and which of them are images or one-hot choices."""

    fields: dict[Key, Field]
    images: dict[Key, Image] = field(default_factory=dict)
    one_hot: tuple[Key, ...] = ()

    def of(self, keys: list[Key]) -> "InputSpec":
        """Returns the spec of only these keys, in their order."""
        images = {key: self.images[key] for key in keys if key in self.images}
        one_hot = tuple(key for key in keys if key in self.one_hot)
        return InputSpec({key: self.fields[key] for key in keys}, images, one_hot)

    def width(self, key: Key) -> int:
        """Returns how many entries an observation has in the vector that a network reads."""
        if key in self.one_hot:
            return sum(map(len, self.fields[key].choices))
        return math.prod(self.fields[key].shape)

    def describe(self, key: Key) -> str:
        text = f"{dotted(key)} {list(self.fields[key].shape)}"
        if key in self.images:
            scaled = ", divided by 255" if self.fields[key].dtype == torch.uint8 else ""
            return "{} as an image ({} channels of {} x {}{})".format(text, *self.images[key].planes, scaled)
        if key in self.one_hot:
            return f"{text} one-hot ({self.width(key)})"
        return text


def read(fields: dict[Key, Field], obs_shapes: Mapping[str, Any], channels: str, one_hot: bool | None) -> InputSpec:
    """Decides how to read each observation, by the policy's `obs_shapes`, `image_channels` and `one_hot`."""
    check_choice("image_channels", channels, IMAGE_CHANNELS)
    if one_hot is not None:
        check_flag("one_hot", one_hot)
    shapes = _stated_shapes(fields, obs_shapes)
    images = {key: _as_image(key, obs_field, shapes.get(key), channels) for key, obs_field in fields.items()}
    choices = tuple(key for key, obs_field in fields.items() if obs_field.choices and key not in shapes)
    if choices and one_hot is None:
        warnings.warn(
            f"The observation {dotted(choices[0])!r} is Discrete, and is read as a number, as if its choices had an "
            "order. Set one_hot=True to give each choice an input, or one_hot=False to keep the number.",
            stacklevel=3,
        )
    return InputSpec(fields, {key: image for key, image in images.items() if image}, choices if one_hot else ())


def _stated_shapes(fields: dict[Key, Field], obs_shapes: Mapping[str, Any]) -> dict[Key, tuple[int, ...]]:
    """Checks the setting `obs_shapes`, and returns its shapes by key."""
    keys = {dotted(key): key for key in fields}
    shapes = {}
    for path, shape in flatten(obs_shapes).items():
        name = dotted(path)
        if name not in keys:
            raise UsageError(
                f"{unknown('observation in obs_shapes:', name, keys)} The term of a simulator's group has a name of "
                "its own only with concatenate_terms=false on that group."
            )
        sizes = shape if isinstance(shape, list | tuple) else [shape]
        entries = math.prod(fields[keys[name]].shape)
        for size in sizes:
            check_count(f"obs_shapes.{name}", size)
        if math.prod(sizes) != entries:
            raise UsageError(f"obs_shapes.{name}={shape} does not fit. Give sizes whose product is {entries}.")
        shapes[keys[name]] = tuple(sizes)
    return shapes


def _as_image(key: Key, obs_field: Field, stated_shape: tuple[int, ...] | None, channels: str) -> Image | None:
    """Returns how to read an observation as an image, or None if it is a vector. `stated_shape` is from obs_shapes."""
    shape = stated_shape or obs_field.shape
    fewest_dims = 2 if stated_shape or obs_field.dtype == torch.uint8 else 3
    if len(shape) < fewest_dims:
        return None
    has_channels = len(shape) >= 3
    if has_channels and (stated_shape or channels in ("first", "last")):
        return Image(obs_field.shape, shape, channels_last=channels == "last")
    image = Image(obs_field.shape, shape, channels_last=has_channels and shape[-1] < shape[-3])
    if has_channels and channels == "auto" and min(shape[-3:]) >= _SMALLEST_IMAGE_SIDE:
        a, b, c = shape[-3:]  # Either end could be the channels, so a square side decides.
        if (a == b) != (b == c):
            return Image(obs_field.shape, shape, channels_last=a == b)
        warnings.warn(
            f"The observation {dotted(key)!r} has shape {list(shape)}, and is read as {image.planes[0]} channels of "
            f"{image.planes[1]} x {image.planes[2]}. To say where its channels are, set image_channels to first or "
            "last. If it is no image, give it a flat shape in obs_shapes.",
            stacklevel=5,
        )
    if stated_shape or min(image.planes[1:]) >= _SMALLEST_IMAGE_SIDE:
        return image
    return None


@dataclass(frozen=True, kw_only=True)
class CNNConfig:
    """The settings of a CNN, as in rsl_rl's `cnn_cfg`.

    Sizes, `norm` and `max_pool` are one value for all layers, or a list with one for each.
    """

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
        """Returns a setting as a list with one value for each layer."""
        if not isinstance(self.output_channels, list | tuple):
            raise UsageError("cnn.output_channels must be a list, such as [16, 32].")
        value = getattr(self, name)
        depth = len(self.output_channels)
        values = list(value) if isinstance(value, list | tuple) else [value] * depth
        if len(values) != depth:
            raise UsageError(f"cnn.{name} has {len(values)} entries for {depth} layers. Give one, or one per layer.")
        return values

    def describe(self) -> str:
        return f"CNN {list(self.output_channels)} (kernel {self.kernel_size}, stride {self.stride}, {self.activation})"


class SteadyBatchNorm(nn.BatchNorm2d):
    """A batch norm that always uses its running statistics, so that learning sees the policy that acted.

    The statistics move once per rollout.
    """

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
        # A plain average of the first rollouts, and then a moving average with `momentum`.
        share = (1 / self.num_batches_tracked.add_(1)).clamp(min=self.momentum)
        self.running_mean.lerp_(moments[0].float(), share)
        self.running_var.lerp_((moments[1] - moments[0].square()).clamp(min=0).float(), share)


class CNN(nn.Sequential):
    """Encodes images [..., *shape] as features [..., output_dim]. uint8 is scaled to [0, 1]."""

    def __init__(self, image: Image, config: CNNConfig) -> None:
        super().__init__()
        self._image = image
        channels, *size = self._planes = image.planes
        names = ("output_channels", "kernel_size", "stride", "dilation", "norm", "max_pool")
        for out, kernel, stride, dilation, norm, max_pool in zip(*map(config.per_layer, names)):
            reach = dilation * (kernel - 1) + 1
            pad: Any = [0, 0]
            mode: Any = "zeros"
            if config.padding != "none":
                pad = [max(0, math.ceil((reach - stride - s % stride) / 2)) for s in size]
                mode = config.padding
            self.append(nn.Conv2d(channels, out, kernel, stride, tuple(pad), dilation, padding_mode=mode))
            channels = out
            size = [(s + 2 * p - reach) // stride + 1 for s, p in zip(size, pad)]
            if min(size) < 1:
                raise UsageError(
                    f"The CNN shrinks an image of {image.planes[1]} x {image.planes[2]} to nothing. Use smaller "
                    f"kernels or strides, or set image_channels if {list(image.shape)} has its channels at the other "
                    "end."
                )
            if norm == "layer":
                self.append(nn.LayerNorm([channels, *size]))
            elif norm == "batch":
                self.append(SteadyBatchNorm(channels))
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
        if self._image.channels_last:
            x = x.movedim(-1, -3)
        x = x.reshape(-1, *self._planes)
        return x / 255.0 if x.dtype == torch.uint8 else x.float()

    def forward(self, image: Tensor) -> Tensor:
        leading = image.shape[: image.dim() - len(self._image.stored)]
        return super().forward(self._as_planes(image)).reshape(*leading, self.output_dim)

    @torch.no_grad()
    def update_batch_norm(self, images: Tensor, distributed: bool) -> None:
        """Updates the running statistics of any batch norms, from a sample of a rollout's images [N * T, ...]."""
        if not any(isinstance(layer, SteadyBatchNorm) for layer in self):
            return
        stride = (len(images) // _BATCH_NORM_IMAGES) | 1  # Odd, so that the sample is not all from one step.
        x = self._as_planes(images[::stride])
        for layer in self:
            if isinstance(layer, SteadyBatchNorm):
                layer.update(x, distributed)
            x = layer(x)
