"""Trees of tensors as flat dicts, and small tensor functions.

TensorDicts are slow to use on every step, so they serve only the public API. Inside, data is a dict keyed by tuples.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase
from torch import Tensor

Key = tuple[str, ...]
Leaves = dict[Key, Tensor]


def flatten(tree: Any, prefix: Key = ()) -> dict[Key, Any]:
    """Returns the leaves of a nested mapping by path: {"a": {"b": x}} -> {("a", "b"): x}."""
    leaves: dict[Key, Any] = {}
    for name, value in tree.items():
        key = prefix + (name if isinstance(name, tuple) else (str(name),))
        if isinstance(value, Tensor):
            leaves[key] = value
        elif isinstance(value, Mapping | TensorDictBase) and not isinstance(value, NonTensorStack | NonTensorData):
            leaves.update(flatten(value, key))
        else:
            leaves[key] = value
    return leaves


def nest(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    """Returns the nested dict that has these leaves. It is the inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in leaves.items():
        node = tree
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = value
    return tree


def below(leaves: Leaves, *prefix: str) -> Leaves:
    """Returns the leaves under `prefix`, with the prefix taken off their keys."""
    return {key[len(prefix) :]: value for key, value in leaves.items() if key[: len(prefix)] == prefix}


def dotted(key: Key) -> str:
    return ".".join(key)


def select(mask: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    """`torch.where`, with the mask on the leading dimensions."""
    for _ in range(chosen.dim() - mask.dim()):
        mask = mask.unsqueeze(-1)
    return torch.where(mask, chosen, other)


def finite(x: Tensor) -> Tensor:
    """Returns `x` with zero in place of NaN and infinity."""
    return x.nan_to_num(0.0, 0.0, 0.0) if x.is_floating_point() else x


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """Returns the mean of `x` where `mask` is true, or zero if it is true nowhere."""
    return torch.where(mask, x, 0.0).sum() / mask.sum().clamp(min=1)


def squared_error(x: Tensor, target: Tensor) -> Tensor:
    """`(x - target) ** 2`, as one kernel in each direction. `target` broadcasts to `x`."""
    return torch.nn.functional.mse_loss(x, target.expand_as(x), reduction="none")


def at_least(x: Tensor, floor: Tensor) -> Tensor:
    """`torch.maximum` in a third of the kernels. At a tie, all of the gradient goes to `x`."""
    return torch.where(floor > x, floor, x)


def copy_into(targets: Mapping[Any, Tensor], sources: Mapping[Any, Tensor]) -> None:
    for key, target in targets.items():
        target.copy_(sources[key])


def copy_together(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copies (target, source) pairs with one op per dtype. A mixed list would cost a GPU a launch per tensor."""
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for pair in pairs:
        by_dtype.setdefault(pair[0].dtype, []).append(pair)
    for group in by_dtype.values():
        torch._foreach_copy_([target for target, _ in group], [source for _, source in group])


def is_zero(x: Tensor) -> bool:
    """True if every element is zero. It costs a GPU sync, but no temporary of the tensor's size."""
    return not x.numel() or not torch.stack(x.aminmax()).any()


def snapshot(tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    """Returns a detached copy of each tensor."""
    return {key: value.detach().clone() for key, value in tensors.items()}


def load_if_shapes_match(module: torch.nn.Module, state: Mapping[str, Tensor]) -> bool:
    """Loads `state` only if its names and shapes are the module's. Returns whether it did."""
    module_shapes = {name: x.shape for name, x in module.state_dict().items()}
    state_shapes = {name: x.shape for name, x in state.items()}
    if module_shapes != state_shapes:
        return False
    module.load_state_dict(state)
    return True


def screened(obs: Leaves, takes_nan: Collection[Key]) -> Leaves:
    """Returns the observations with NaN and infinity zeroed, except for the keys in `takes_nan`."""
    return {key: x if key in takes_nan else finite(x) for key, x in obs.items()}


def moments_of(x: Tensor) -> Tensor:
    """Returns the count, the sum and the sum of squares over the last dimension: [..., N] -> [..., 3].

    The moments of two samples add up.
    """
    x = x.double()
    return torch.stack([torch.ones_like(x), x, x.square()], -2).sum(-1)


def mean_and_variance(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean [...] and the population variance [...] for the result [..., 3] of `moments_of`."""
    count, total, squares = moments.unbind(-1)
    mean = total / count
    return mean, (squares / count - mean.square()).clamp(min=0)


def appended(rows: Tensor, more: Tensor) -> Tensor:
    """Returns `torch.cat([rows, more])`, written into the spare room behind `rows`.

    Nothing else may use that room. When it runs out, it is doubled.
    """
    count = len(rows) + len(more)
    width = rows.shape[1:].numel()
    room = rows.untyped_storage().nbytes() // rows.itemsize - int(rows.storage_offset())
    if not rows.is_contiguous() or room < count * width:
        larger = rows.new_empty(2 * count, *rows.shape[1:])
        rows = larger[: len(rows)].copy_(rows)
    result = rows.as_strided((count * width,), (1,)).view(count, *rows.shape[1:])
    result[len(rows) :] = more
    return result
