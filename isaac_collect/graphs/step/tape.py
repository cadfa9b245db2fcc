"""The torch ops of one call, as an FX graph. Tensors that are older than the call are its inputs."""

import operator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from isaac_collect.graphs.journal import leaves_in, storage_id, tensors_in, written_by
from isaac_collect.graphs.rules import objection
from isaac_collect.graphs.step.proof import Place, Proof
from isaac_collect.graphs.step.trusted import TENSOR_FACTS

aten = torch.ops.aten
_COPIES_FROM_THE_HOST = ("aten::copy_", "aten::_to_copy", "aten::index", "aten::index_put", "aten::index_put_")
_LINALG_WITHOUT_CHECKS = ("aten::linalg_cross", "aten::linalg_vector_norm")
_MOST_BRANCHES = 2
_NO_KERNEL = ("aten::empty", "aten::new_empty", "aten::_unsafe_view")


class Call(NamedTuple):
    text: str  # the op and its arguments, apart from tensors
    place: Place


class Branch(NamedTuple):
    """The code has read a flag from the device, as in `if x.any():`. A replay must find the same, before it starts."""

    module: fx.GraphModule  # the tape up to there, which gives the flag
    inputs: int  # how many of the tape's it takes
    outcome: bool


def view_key(x: Tensor) -> tuple:
    """Tensors with the same key can stand for each other."""
    return storage_id(x), x.dtype, x.storage_offset(), x.shape, x.stride()


def is_kernel(op: Any) -> bool:
    return not op.is_view and torch.Tag.inplace_view not in op.tags and not op._schema.name.startswith(_NO_KERNEL)


def is_composite(op: Any) -> bool:
    """Under inference_mode such an op arrives whole, and would hide the ones that it is made of."""
    has = op.has_kernel_for_dispatch_key
    in_cpp = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
    return in_cpp and not has(DispatchKey.CPU) and not has(DispatchKey.CompositeExplicitAutograd)


class Tape(TorchDispatchMode):
    def __init__(self, proof: Proof, device: torch.device) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.inputs: list[Any] = []  # tensors and generators
        self.kernels: list[Call] = []
        self.made: dict[int, Tensor] = {}  # each new storage, with the tensor that it was made for
        self.last_write: dict[int, int] = {}  # for each storage, a position among the kernels
        self.written: set[int] = set()
        self.branches: list[Branch] = []
        self.uploads = 0
        self._proof = proof
        self.device = device
        self._nodes: dict[tuple, fx.Node] = {}
        self._literals: set[int] = set()  # storages that hold Python data, and are not on the tape yet
        self._held: list[Any] = []  # so that no other storage can take one of those ids
        self._has_drawn = False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not self._proof.is_watching:
            return op(*args, **kwargs)
        if is_composite(op):
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self._proof.unwatched(self._record, op, args, kwargs)

    def _record(self, op: Any, args: tuple, kwargs: dict) -> Any:
        given = tensors_in((args, kwargs))
        if op is aten.lift_fresh.default:
            self.uploads += 1
            return self._as_literal(args[0])
        if op is aten.detach_.default and storage_id(args[0]) in self.made:
            return op(*args)
        if self._can_be_folded(op, given, kwargs):
            return self._as_literal(op(*args, **kwargs))
        if op is aten._local_scalar_dense.default and self._can_branch_on(args[0]):
            return self._branch(args[0])
        reason = self._objection(op, args, kwargs)
        if reason:
            name = op._schema.name.removeprefix("aten::").replace("_local_scalar_dense", "item` or `bool")
            self._proof.refuse(f"calls `{name}`, which {reason.partition('. ')[0]}")
            return op(*args, **kwargs)

        self._has_drawn |= torch.Tag.nondeterministic_seeded in op.tags
        node = self._add_node(op, args, kwargs)
        written = written_by(op, args, kwargs)
        keys = [view_key(x) for x in written]
        result = op(*args, **kwargs)
        if torch.Tag.inplace_view not in op.tags and keys != [view_key(x) for x in written]:
            self._proof.refuse("resizes a tensor")
        self._note_results(node, result, {storage_id(x) for x in given})
        if is_kernel(op):
            self.written.update(map(storage_id, written))
            self.last_write |= dict.fromkeys(map(storage_id, [*written, *tensors_in(result)]), len(self.kernels))
            values = [x for x in leaves_in((args, kwargs)) if not isinstance(x, Tensor | torch.Generator)]
            self.kernels.append(Call(f"{op}{values}", self._proof.place()))
        return result

    def _can_branch_on(self, flag: Tensor) -> bool:
        """Only while the call has changed nothing, so that plain code can still take over."""
        is_a_flag = flag.dtype == torch.bool and flag.device.type == self.device.type
        has_changed_nothing = self.written <= self.made.keys() and not self._has_drawn
        return is_a_flag and has_changed_nothing and len(self.branches) < _MOST_BRANCHES

    def _branch(self, flag: Tensor) -> bool:
        node = self.node_of(flag)
        so_far = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        so_far.graph_copy(self.graph, copies)
        so_far.output([copies[node]])
        self.branches.append(Branch(fx.GraphModule(torch.nn.Module(), so_far), len(self.inputs), bool(flag)))
        return self.branches[-1].outcome

    def _as_literal(self, result: Any) -> Any:
        for x in tensors_in(result):
            self._literals.add(storage_id(x))
            self.made.setdefault(storage_id(x), x)
        return result

    def _is_literal(self, x: Any) -> bool:
        return isinstance(x, Tensor) and storage_id(x) in self._literals

    def _can_be_folded(self, op: Any, given: list[Tensor], kwargs: dict) -> bool:
        """Work on Python data alone gives the same on every call, since the guards cover that data."""
        if op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten":
            return False
        if given:
            return all(map(self._is_literal, given))
        is_on_the_host = torch.device(kwargs.get("device") or "cpu").type != self.device.type
        return is_on_the_host and is_kernel(op)

    def _objection(self, op: Any, args: tuple, kwargs: dict) -> str | None:
        name = op._schema.name
        given = tensors_in((args, kwargs))
        if op.namespace != "aten":
            return "is not one of torch's own ops"
        if torch.is_grad_enabled() and any(x.requires_grad for x in given):
            return "computes with gradients"
        if torch.Tag.inplace_view in op.tags and not self._has_a_twin_that_is_a_view(op, args[0]):
            return "changes a tensor's shape or memory in place"
        if "linalg" in name and name not in _LINALG_WITHOUT_CHECKS:
            return "checks its result on the host"
        on_the_host = [x for x in given if x.device.type != self.device.type and not self._is_literal(x)]
        target = torch.device(kwargs.get("device") or (self.device if given else "cpu"))
        is_written_there = any(x.device.type != self.device.type for x in written_by(op, args, kwargs))
        if on_the_host or is_written_there or target.type != self.device.type:
            return "works on a tensor that is on the host"
        return None if self._fills_a_mask(op, args) else objection(op, args, kwargs)

    def _has_a_twin_that_is_a_view(self, op: Any, x: Tensor) -> bool:
        is_reshaping = op._schema.name in ("aten::squeeze_", "aten::unsqueeze_", "aten::t_", "aten::transpose_")
        return is_reshaping and storage_id(x) in self.made and storage_id(x) not in self._literals

    def _fills_a_mask(self, op: Any, args: tuple) -> bool:
        """`x[mask] = 0.0` needs no shape that depends on the data."""
        if op is not aten.index_put_.default or len(args[1]) != 1 or any(args[3:]):
            return False
        return args[1][0].dtype == torch.bool and self._is_literal(args[2]) and args[2].dim() == 0

    def _add_node(self, op: Any, args: tuple, kwargs: dict) -> fx.Node:
        if torch.Tag.inplace_view in op.tags:
            op = getattr(getattr(aten, op._schema.name.removeprefix("aten::")[:-1]), op._overloadname)
        if op in (aten.fill_.Tensor, aten.copy_.default) and self._is_literal(args[1]) and args[1].dim() == 0:
            return self.graph.call_function(aten.fill_.Scalar, (self.node_of(args[0]), args[1].item()))
        if self._fills_a_mask(op, args):
            x, (mask,), value = args[:3]
            padded = (self.node_of(mask), [*mask.shape, *[1] * (x.dim() - mask.dim())])
            rows = self.graph.call_function(aten.reshape.default, padded)
            return self.graph.call_function(aten.masked_fill_.Scalar, (self.node_of(x), rows, value.item()))

        def argument(x: Any) -> fx.Node:
            if isinstance(x, torch.Generator):
                return self._input(x)
            # A kernel takes a host scalar by value, and may round otherwise than with one on the device.
            is_scalar = x.device.type != self.device.type and x.dim() == 0
            if is_scalar and op._schema.name not in _COPIES_FROM_THE_HOST:
                return self._input(x)
            return self.node_of(x)

        return self.graph.call_function(op, *tree_map_only((Tensor, torch.Generator), argument, (args, kwargs)))

    def _input(self, value: Any) -> fx.Node:
        self.inputs.append(value.detach() if isinstance(value, Tensor) else value)
        first_call = next((x for x in self.graph.nodes if x.op != "placeholder"), None)
        with self.graph.inserting_before(first_call) if first_call else nullcontext():
            return self.graph.placeholder(f"input_{len(self.inputs)}")

    def node_of(self, x: Tensor) -> fx.Node:
        key = view_key(x)
        if key not in self._nodes:
            self._held.append(x.untyped_storage())
            self._nodes[key] = self._view_of_made(x) if storage_id(x) in self.made else self._input(x)
        return self._nodes[key]

    def _view_of_made(self, x: Tensor) -> fx.Node:
        base = self.made[storage_id(x)]
        if view_key(x) != view_key(base):
            if x.dtype != base.dtype:
                self._proof.refuse("reads a tensor's bytes as another type")
            geometry = (x.shape, x.stride(), x.storage_offset())
            return self.graph.call_function(aten.as_strided.default, (self.node_of(base), *geometry))
        if x.device.type == self.device.type:
            self._literals.discard(storage_id(x))  # It may be written from here on.
        return self.graph.call_function(aten.clone.default, (self._input(x.to(self.device, copy=True)),))

    def _note_results(self, node: fx.Node, result: Any, given: set[int]) -> None:
        for position, x in enumerate([result] if isinstance(result, Tensor) else result or ()):
            if not isinstance(x, Tensor):
                continue
            if storage_id(x) not in given:
                self.made[storage_id(x)] = x.detach()
            own = node if x is result else self.graph.call_function(operator.getitem, (node, position))
            self._nodes[view_key(x)] = own

    def finish(self, outputs: list[Tensor]) -> fx.GraphModule:
        self.graph.output([self.node_of(x) for x in outputs])
        return fx.GraphModule(torch.nn.Module(), self.graph)


class TensorMethods(TorchFunctionMode):
    """Some of torch's functions work past the dispatcher. Such a one shows by what it takes or gives."""

    def __init__(self, proof: Proof, tape: Tape) -> None:
        super().__init__()
        self._proof = proof
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]  # TorchScript calls overloads.
        if not self._proof.is_watching or name in (*TENSOR_FACTS, "_set_grad_enabled"):
            return func(*args, **kwargs)
        nodes = len(self._tape.graph.nodes)
        uploads = self._tape.uploads
        branches = len(self._tape.branches)
        result = func(*args, **kwargs)
        if type(result) is bool and len(self._tape.branches) > branches:
            return result
        if not all(isinstance(x, _RESULTS) for x in leaves_in(result)):
            self._proof.refuse(f"calls `{name}`, which reads a tensor on the host")
        elif name.endswith("_") and not name.endswith("__") and len(self._tape.graph.nodes) == nodes:
            self._proof.refuse(f"calls `{name}`, which changes a tensor without an op")
        elif self._tape.uploads > uploads and _has_tensors_in_a_list(name, args, kwargs):
            self._proof.refuse(f"calls `{name}`, which reads a list of tensors on the host")
        return result


_RESULTS = (Tensor, torch.dtype, torch.device, type(None), type(NotImplemented))


def _has_tensors_in_a_list(name: str, args: tuple, kwargs: dict) -> bool:
    parts = [*args, *kwargs.values()]
    if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple):
        parts[1:2] = args[1]
    return any(isinstance(part, list | tuple) and tensors_in(part) for part in parts)
