"""Sees the ops within one torch call, and so tells on any device whether a CUDA graph could capture it."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from isaac_collect.graphs.journal import tensors_in, written_by
from isaac_collect.graphs.rules import objection

_NO_KERNEL = ("aten::empty", "aten::new_empty", "aten::_unsafe_view", "aten::lift_fresh")
_LINALG_WITHOUT_CHECKS = ("aten::linalg_cross", "aten::linalg_vector_norm")  # The others check results on the host.
# These do not wait, though `rules` keeps them out of a learner's graphs. A capture would refuse one that did.
_WITHOUT_WAITS = ("aten::multinomial", "aten::_assert_async", "aten::nonzero_static")


def is_kernel(op: Any) -> bool:
    """True if the op launches a kernel, as a view or a bare allocation does not."""
    return not op.is_view and torch.Tag.inplace_view not in op.tags and not op._schema.name.startswith(_NO_KERNEL)


def is_composite(op: Any) -> bool:
    """True for an op that is made of others. Under inference_mode it arrives whole, and would hide them."""
    has_kernel = op.has_kernel_for_dispatch_key
    in_cpp = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
    return in_cpp and not has_kernel(DispatchKey.CPU) and not has_kernel(DispatchKey.CompositeExplicitAutograd)


def waits(op: Any, args: tuple, kwargs: dict) -> bool:
    """True if the op makes the host wait for a GPU, since it reads from there or uploads a list."""
    return op._schema.name not in _WITHOUT_WAITS and objection(op, args, kwargs) is not None


class Watcher(TorchDispatchMode):
    """Notes what the ops within its `with` block do."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.launches = 0
        self.needs_the_host = False  # An op waits, has a shape that follows from data, or is not torch's own.
        self.has_gradients = False
        self.draws = False
        self.written: list[Tensor] = []
        self._device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(op):  # Run its decomposition under this mode, to see the ops within.
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        tensors = tensors_in((args, kwargs))
        self.launches += is_kernel(op)
        self.needs_the_host |= self._needs_the_host(op, args, kwargs, tensors)
        self.has_gradients |= torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        self.draws |= torch.Tag.nondeterministic_seeded in op.tags
        self.written += written_by(op, args, kwargs)
        return op(*args, **kwargs)

    def note_launch(self, written: list[Tensor]) -> None:
        """Notes a kernel that is not a torch op. See `journal.announce_launch`."""
        self.launches += 1
        self.written += written

    def _needs_the_host(self, op: Any, args: tuple, kwargs: dict, tensors: list[Tensor]) -> bool:
        name = op._schema.name
        if op.namespace != "aten" or ("linalg" in name and name not in _LINALG_WITHOUT_CHECKS):
            return True
        on_the_host = [x for x in tensors if x.device.type != self._device.type]
        if on_the_host and (name in ("aten::copy_", "aten::_to_copy") or name.startswith("aten::index")):
            return True
        # Other ops take a 0-d tensor from the host by value.
        if any(x.dim() for x in on_the_host):
            return True
        return waits(op, args, kwargs)
