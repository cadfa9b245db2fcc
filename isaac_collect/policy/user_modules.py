"""Builds, calls and checks a user's modules: a whole network, or an encoder or a head around the built-in RNN."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.policy.inputs import InputSpec
from isaac_collect.policy.layers import Normalizer, as_vector
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import import_named
from isaac_collect.utils.tensors import Leaves, dotted, flatten, nest

PARTS = ("network", "encoder", "head")
PART_SETTINGS = (*PARTS, *(f"{part}_args" for part in PARTS))

Extras = dict[str, Tensor]  # named outputs that only a loss reads


def instantiate(settings: Mapping[str, Any], role: str, part: str, *shapes: Any) -> nn.Module:
    """Returns the module that `settings[part]` names: an instance, a class, or "module:Class".

    A class is called with `shapes` and the setting `<part>_args`. `role` is only for messages.
    """
    source = settings[part]
    arguments = settings.get(f"{part}_args") or {}
    if isinstance(source, nn.Module):
        if arguments:
            raise UsageError(f"{role}.{part} is built already, so {part}_args has no effect. Give its class.")
        return source
    cls = import_named(source) if isinstance(source, str) else source
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise UsageError(f"{role}.{part}={source} is not a torch.nn.Module class. Name one as module:Class.")
    try:
        inspect.signature(cls).bind(*shapes, **arguments)
    except TypeError as error:
        raise UsageError(
            f"{cls.__name__} is called with {shapes} and {role}.{part}_args={arguments}, but: {error}."
        ) from error
    return cls(*shapes, **arguments)


def input_shapes(input_spec: InputSpec) -> dict[str, tuple[int, ...]]:
    """Returns each group's shape by name, which a user's network or encoder is built with."""
    return {dotted(key): input_spec.images.get(key, field).shape for key, field in input_spec.fields.items()}


def _prepare_obs(inputs: InputSpec, normalizer: Normalizer | None, obs: Leaves) -> dict[str, Any]:
    """Returns what a user's module reads: groups [n, ...] by name, normalised, with images in their stated shape."""
    obs = {key: obs[key] for key in inputs.fields}
    if normalizer is not None:
        keys = [key for key in inputs.fields if key not in inputs.images]
        widths = [math.prod(inputs.fields[key].shape) for key in keys]
        parts = normalizer(as_vector(obs, keys, inputs.fields, inputs.one_hot)).split(widths, -1)
        obs |= {key: part.reshape(obs[key].shape) for key, part in zip(keys, parts)}
    images = {key: obs[key].reshape(-1, *image.shape) for key, image in inputs.images.items()}
    return nest(obs | images)


def _checked_extras(module: nn.Module, extras: Any, n: int) -> Extras:
    if not hasattr(extras, "items") or not all(isinstance(x, Tensor) and x.shape[:1] == (n,) for x in extras.values()):
        raise UsageError(f"{type(module).__name__} must return its extra outputs as a dict of tensors [{n}, ...].")
    return dict(extras.items())


def _unflatten_result(module: nn.Module, result: Any, leading: torch.Size) -> tuple[Tensor, Extras]:
    """Checks a module's result for flat rows [n, ...], and gives it the `leading` dimensions back."""
    if isinstance(result, tuple) and len(result) == 2:
        x, extras = result
    else:
        x, extras = result, {}
    if not isinstance(x, Tensor) or x.dim() != 2 or len(x) != leading.numel():
        raise UsageError(
            f"{type(module).__name__}.forward must return a tensor [n, width], or that and a dict of extra outputs."
        )
    extras = _checked_extras(module, extras, len(x))
    return x.unflatten(0, leading), {name: extra.unflatten(0, leading) for name, extra in extras.items()}


def step(
    module: Any, inputs: InputSpec, normalizer: Normalizer | None, obs: Leaves, memory: Leaves, output_dim: int
) -> tuple[Tensor, Leaves, Extras]:
    """Takes one step of a whole network. Returns its checked output [n, output_dim], new memory and extras."""
    n = len(obs[next(iter(inputs.fields))])
    name = type(module).__name__
    result = module.step(_prepare_obs(inputs, normalizer, obs), TensorDict(nest(memory), [n]))
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise UsageError(f"{name}.step must return (output, memory), also if it has no memory.")
    output, returned_memory, *extras = result
    new_memory = {} if returned_memory is None else flatten(returned_memory)
    if output.shape[:1] != (n,) or output.numel() != n * output_dim:
        raise UsageError(f"{name}.step returned shape {list(output.shape)}. Return [{n}, {output_dim}].")
    if {key: x.shape for key, x in new_memory.items()} != {key: x.shape for key, x in memory.items()}:
        raise UsageError(f"{name}.step must return memory with the keys and shapes of initial_memory(n).")
    return output.reshape(n, output_dim), new_memory, _checked_extras(module, extras[0] if extras else {}, n)


def encode(encoder: nn.Module, inputs: InputSpec, normalizer: Normalizer | None, obs: Leaves) -> tuple[Tensor, Extras]:
    """Runs an encoder on observations with any leading dimensions. Returns its features [..., width] and extras."""
    key, field = next(iter(inputs.fields.items()))
    leading = obs[key].shape[: obs[key].dim() - len(field.shape)]
    rows = {key: obs[key].flatten(0, len(leading) - 1) for key in inputs.fields}
    return _unflatten_result(encoder, encoder(_prepare_obs(inputs, normalizer, rows)), leading)


@torch.no_grad()
def encoded_width(encoder: nn.Module, inputs: InputSpec, normalizer: Normalizer | None) -> int:
    """Returns the width of an encoder's features. It tries a copy, so that the encoder's state stays as it is."""
    device = next(encoder.parameters(), torch.empty(0)).device
    encoder = copy.deepcopy(encoder).to(device).eval()
    if normalizer is not None:
        normalizer = copy.deepcopy(normalizer).to(device)
    obs = {key: field.zeros(2, device=device) for key, field in inputs.fields.items()}
    features, _ = encode(encoder, inputs, normalizer, obs)
    return features.shape[-1]


def decode(head: nn.Module, features: Tensor, output_dim: int) -> tuple[Tensor, Extras]:
    """Runs a head on features [..., width]. Returns its output [..., output_dim] and extras."""
    output, extras = _unflatten_result(head, head(features.flatten(0, -2)), features.shape[:-1])
    if output.shape[-1] != output_dim:
        raise UsageError(f"{type(head).__name__} returned {output.shape[-1]} outputs. Return {output_dim}.")
    return output, extras
