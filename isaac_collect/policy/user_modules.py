"""The user's own modules: a whole network, or the encoder or the head around our recurrent layers."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.policy.inputs import InputSpec
from isaac_collect.utils.errors import IdleSettingError, UsageError
from isaac_collect.utils.imports import import_named
from isaac_collect.utils.tensors import Leaves, dotted, flatten, nest

if TYPE_CHECKING:
    from isaac_collect.policy.network import Network

PARTS = ("network", "encoder", "head")
PART_SETTINGS = (*PARTS, *(f"{part}_args" for part in PARTS))

Extras = dict[str, Tensor]  # named outputs that only a loss reads


def instantiate(settings: Mapping[str, Any], role: str, part: str, *shapes: Any) -> nn.Module:
    """The module that `settings[part]` gives: an instance, a class, or "module:Class"."""
    given = settings[part]
    arguments = settings.get(f"{part}_args") or {}
    if isinstance(given, nn.Module):
        if arguments:
            raise UsageError(f"{role}.{part} is built already, so {part}_args has no effect. Give its class.")
        return given
    kind = import_named(given) if isinstance(given, str) else given
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UsageError(f"{role}.{part}={given} is not a torch.nn.Module class. Name one as module:Class.")
    try:
        inspect.signature(kind).bind(*shapes, **arguments)
    except TypeError as error:
        raise UsageError(
            f"{kind.__name__} is called with {shapes} and {role}.{part}_args={arguments}, but: {error}."
        ) from error
    return kind(*shapes, **arguments)


def input_shapes(input_spec: InputSpec) -> dict[str, tuple[int, ...]]:
    return {dotted(key): input_spec.images.get(key, field).shape for key, field in input_spec.fields.items()}


def _as_the_user_sees(network: "Network", obs: Leaves) -> dict[str, Any]:
    """Groups [n, ...] by name, normalised, and with images in their stated shape."""
    obs = {key: obs[key] for key in network.inputs}
    if network.normalizer is not None:
        widths = [math.prod(network.inputs[key].shape) for key in network.vector_keys]
        parts = network.normalizer(network.vector(obs)).split(widths, -1)
        obs |= {key: part.reshape(obs[key].shape) for key, part in zip(network.vector_keys, parts)}
    return nest(obs | {key: obs[key].reshape(-1, *image.shape) for key, image in network.input_spec.images.items()})


def _checked_extras(module: nn.Module, extras: Any, n: int) -> Extras:
    if not hasattr(extras, "items") or not all(isinstance(x, Tensor) and x.shape[:1] == (n,) for x in extras.values()):
        raise UsageError(f"{type(module).__name__} must return its extra outputs as a dict of tensors [{n}, ...].")
    return dict(extras.items())


def _with_leading(module: nn.Module, result: Any, leading: torch.Size) -> tuple[Tensor, Extras]:
    x, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(x, Tensor) or x.dim() != 2 or len(x) != leading.numel():
        raise UsageError(
            f"{type(module).__name__}.forward must return a tensor [n, width], or that and a dict of extra outputs."
        )
    extras = _checked_extras(module, extras, len(x))
    return x.unflatten(0, leading), {name: extra.unflatten(0, leading) for name, extra in extras.items()}


def step(network: "Network", module: Any, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
    n = len(obs[next(iter(network.inputs))])
    name = type(module).__name__
    result = module.step(_as_the_user_sees(network, obs), TensorDict(nest(memory), [n]))
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise UsageError(f"{name}.step must return (output, memory), also if it has no memory.")
    output, returned_memory, *extras = result
    new_memory = {} if returned_memory is None else flatten(returned_memory)
    if output.shape[:1] != (n,) or output.numel() != n * network.output_dim:
        raise UsageError(f"{name}.step returned shape {list(output.shape)}. Return [{n}, {network.output_dim}].")
    if {key: x.shape for key, x in new_memory.items()} != {key: x.shape for key, x in memory.items()}:
        raise UsageError(f"{name}.step must return memory with the keys and shapes of initial_memory(n).")
    return output.reshape(n, network.output_dim), new_memory, _checked_extras(module, extras[0] if extras else {}, n)


def encode(network: "Network", encoder: nn.Module, obs: Leaves) -> tuple[Tensor, Extras]:
    key, field = next(iter(network.inputs.items()))
    leading = obs[key].shape[: obs[key].dim() - len(field.shape)]
    rows = {key: obs[key].flatten(0, len(leading) - 1) for key in network.inputs}
    return _with_leading(encoder, encoder(_as_the_user_sees(network, rows)), leading)


@torch.no_grad()
def encoded_width(network: "Network", encoder: nn.Module) -> int:
    device = next(encoder.parameters(), torch.empty(0)).device
    trial: Any = copy.deepcopy(network).to(device).eval()
    features, _ = trial.encode({key: field.zeros(2, device=device) for key, field in network.inputs.items()})
    return features.shape[-1]


def decode(head: nn.Module, features: Tensor, output_dim: int) -> tuple[Tensor, Extras]:
    output, extras = _with_leading(head, head(features.flatten(0, -2)), features.shape[:-1])
    if output.shape[-1] != output_dim:
        raise UsageError(f"{type(head).__name__} returned {output.shape[-1]} outputs. Return {output_dim}.")
    return output, extras


@torch.no_grad()
def initialise_std(network: "Network", module: nn.Module) -> None:
    """Make a state-dependent deviation start at `init_std`, by finding the layer of `module` that outputs it."""
    gaussian = network.distribution
    device = next(module.parameters(), torch.empty(0)).device
    obs = {key: field.zeros(2, device=device) + 1 for key, field in network.inputs.items()}
    for layer in reversed([m for m in module.modules() if isinstance(m, nn.Linear) and m.bias is not None]):
        if layer.out_features in (gaussian.size, gaussian.width):
            before = {name: x.clone() for name, x in layer.state_dict().items()}
            gaussian.initialise(layer)
            trial = copy.deepcopy(network).to(device)
            raw = trial(obs, trial.fresh_memory(2))[0][:, gaussian.size :]
            if torch.allclose(raw, torch.full_like(raw, gaussian.initial)):
                return
            layer.load_state_dict(before)
    if gaussian.init_std != 1:
        raise IdleSettingError(
            f"init_std has no effect: no Linear layer of {type(module).__name__} outputs the deviation directly. "
            "Drop it, and set the starting value in your network.",
            without="init_std",
        )
