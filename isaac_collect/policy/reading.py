"""What each observation means to a network: numbers, choices or an image."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from isaac_collect.envs.spec import Field
from isaac_collect.errors import UsageError, check_choice, check_count, check_flag, unknown
from isaac_collect.tensors import Key, dotted, flatten

IMAGE_CHANNELS = ("auto", "first", "last", "fewest")
_SMALLEST_IMAGE_SIDE = 8


@dataclass(frozen=True)
class Image:
    stored: tuple[int, ...]  # the shape that the env gives
    shape: tuple[int, ...]  # [H, W], [..., C, H, W] or [..., H, W, C]
    channels_last: bool

    @property
    def planes(self) -> tuple[int, int, int]:
        """Channels, height and width. Stacked frames count as channels."""
        height, width = self.shape[-3:-1] if self.channels_last else self.shape[-2:]
        return math.prod(self.shape) // (height * width), height, width


@dataclass(frozen=True)
class Reading:
    fields: dict[Key, Field]
    images: dict[Key, Image] = field(default_factory=dict)
    one_hot: tuple[Key, ...] = ()

    def of(self, keys: list[Key]) -> "Reading":
        images = {key: self.images[key] for key in keys if key in self.images}
        return Reading({key: self.fields[key] for key in keys}, images, tuple(k for k in keys if k in self.one_hot))

    def width(self, key: Key) -> int:
        """In the vector that a network reads."""
        own = self.fields[key]
        return sum(map(len, own.choices)) if key in self.one_hot else math.prod(own.shape)

    def describe(self, key: Key) -> str:
        text = f"{dotted(key)} {list(self.fields[key].shape)}"
        if key in self.images:
            scaled = ", divided by 255" if self.fields[key].dtype == torch.uint8 else ""
            return "{} as an image ({} channels of {} x {}{})".format(text, *self.images[key].planes, scaled)
        return f"{text} one-hot ({self.width(key)})" if key in self.one_hot else text


def read(fields: dict[Key, Field], obs_shapes: Mapping[str, Any], channels: str, one_hot: bool | None) -> Reading:
    check_choice("image_channels", channels, IMAGE_CHANNELS)
    check_flag("one_hot", False if one_hot is None else one_hot)
    shapes = _given_shapes(fields, obs_shapes)
    images = {key: _image(key, own, shapes.get(key), channels) for key, own in fields.items()}
    choices = tuple(key for key, own in fields.items() if own.choices and key not in shapes)
    if choices and one_hot is None:
        warnings.warn(
            f"The observation {dotted(choices[0])!r} is Discrete, and is read as a number, as if its choices had an "
            "order. Set one_hot=True to give each choice an input, or one_hot=False to keep the number.",
            stacklevel=3,
        )
    return Reading(fields, {key: image for key, image in images.items() if image}, choices if one_hot else ())


def _given_shapes(fields: dict[Key, Field], obs_shapes: Mapping[str, Any]) -> dict[Key, tuple[int, ...]]:
    keys, shapes = {dotted(key): key for key in fields}, {}
    for path, shape in flatten(obs_shapes).items():
        if (name := dotted(path)) not in keys:
            raise UsageError(
                f"{unknown('observation in obs_shapes:', name, keys)} The term of a simulator's group has a name of "
                "its own only with concatenate_terms=false on that group."
            )
        sizes, entries = shape if isinstance(shape, list | tuple) else [shape], math.prod(fields[keys[name]].shape)
        for size in sizes:
            check_count(f"obs_shapes.{name}", size)
        if math.prod(sizes) != entries:
            raise UsageError(f"obs_shapes.{name}={shape} does not fit. Give sizes whose product is {entries}.")
        shapes[keys[name]] = tuple(sizes)
    return shapes


def _image(key: Key, own: Field, given: tuple[int, ...] | None, channels: str) -> Image | None:
    shape = given or own.shape
    if len(shape) < (2 if given or own.dtype == torch.uint8 else 3):
        return None
    if len(shape) >= 3 and (given or channels in ("first", "last")):
        return Image(own.shape, shape, channels == "last")
    image = Image(own.shape, shape, len(shape) >= 3 and shape[-1] < shape[-3])
    if len(shape) >= 3 and channels == "auto" and min(shape[-3:]) >= _SMALLEST_IMAGE_SIDE:
        a, b, c = shape[-3:]  # Either end could be the channels, so a square side decides.
        if (a == b) != (b == c):
            return Image(own.shape, shape, a == b)
        warnings.warn(
            f"The observation {dotted(key)!r} has shape {list(shape)}, and is read as {image.planes[0]} channels of "
            f"{image.planes[1]} x {image.planes[2]}. To say where its channels are, set image_channels to first or "
            "last. If it is no image, give it a flat shape in obs_shapes.",
            stacklevel=5,
        )
    return image if given or min(image.planes[1:]) >= _SMALLEST_IMAGE_SIDE else None
