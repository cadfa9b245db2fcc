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
from isaac_collect.graphs.step.python.trusted import TENSOR_FACTS

aten = torch.ops.aten
# Ops for which a host scalar is put on the device first. Other ops take it by value.
_COPIES_FROM_THE_HOST = ("aten::copy_", "aten::_to_copy", "aten::index", "aten::index_put", "aten::index_put_")
_LINALG_WITHOUT_CHECKS = ("aten::linalg_cross", "aten::linalg_vector_norm")  # The other linalg ops are refused.
_MAX_BRANCHES = 2  # per recording. Each costs a replay one GPU sync.
_NO_KERNEL = ("aten::empty", "aten::new_empty", "aten::_unsafe_view")


class Call(NamedTuple):
    """One kernel of the tape, for an audit to compare."""

    text: str  # the op and its arguments, apart from tensors
    place: Place


class Branch(NamedTuple):
    """A flag that the code has read from the device, as in `if x.any():`. A replay first checks its `outcome`."""

    module: fx.GraphModule  # the tape up to there, which gives the flag
    inputs: int  # how many of the tape's inputs it takes
    outcome: bool


def view_key(x: Tensor) -> tuple:
    """Returns a key for a tensor's memory and layout. Tensors with the same key can stand for each other."""
    return storage_id(x), x.dtype, x.storage_offset(), x.shape, x.stride()


def is_kernel(op: Any) -> bool:
    """True if the op launches a kernel, as a view or a bare allocation does not."""
    return not op.is_view and torch.Tag.inplace_view not in op.tags and not op._schema.name.startswith(_NO_KERNEL)


def is_composite(op: Any) -> bool:
    """True for an op that is made of others. Under inference_mode it arrives whole, and would hide them."""
    has_kernel = op.has_kernel_for_dispatch_key
    in_cpp = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
    return in_cpp and not has_kernel(DispatchKey.CPU) and not has_kernel(DispatchKey.CompositeExplicitAutograd)


class Tape(TorchDispatchMode):
    """Runs each op of a call, and adds it to an FX graph. An op that cannot be replayed ends the proof.

    A "literal" is a tensor that was built from Python data alone. It becomes a constant of the graph.
    """

    def __init__(self, proof: Proof, device: torch.device) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.inputs: list[Any] = []  # tensors and generators
        self.kernels: list[Call] = []
        self.made: dict[int, Tensor] = {}  # each new storage, with the tensor that it was made for
        self.last_write: dict[int, int] = {}  # for each storage, the position in `kernels` of its last writer
        self.written: set[int] = set()  # the storages that an op has changed in place
        self.branches: list[Branch] = []
        self.uploads = 0  # how many tensors were built from Python data
        self._proof = proof
        self.device = device
        self._nodes: dict[tuple, fx.Node] = {}  # the node that gives each tensor, by `view_key`
        self._literals: set[int] = set()  # storages that hold Python data, and are not on the tape yet
        self._held: list[Any] = []  # so that no other storage can take one of those ids
        self._has_drawn = False  # whether an op has drawn random numbers

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not self._proof.is_watching:
            return op(*args, **kwargs)
        if is_composite(op):  # Run its decomposition under this mode, to record the ops within.
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self._proof.unwatched(self._record, op, args, kwargs)

    def _record(self, op: Any, args: tuple, kwargs: dict) -> Any:
        tensors = tensors_in((args, kwargs))
        if op is aten.lift_fresh.default:  # as from `torch.tensor([1.0, 2.0])`
            self.uploads += 1
            return self._as_literal(args[0])
        if op is aten.detach_.default and storage_id(args[0]) in self.made:
            return op(*args)
        if self._can_be_folded(op, tensors, kwargs):
            return self._as_literal(op(*args, **kwargs))
        if op is aten._local_scalar_dense.default and self._can_branch_on(args[0]):  # `x.item()` or `bool(x)`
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
        self._note_results(node, result, {storage_id(x) for x in tensors})
        if is_kernel(op):
            self.written.update(map(storage_id, written))
            self.last_write |= dict.fromkeys(map(storage_id, [*written, *tensors_in(result)]), len(self.kernels))
            values = [x for x in leaves_in((args, kwargs)) if not isinstance(x, Tensor | torch.Generator)]
            self.kernels.append(Call(f"{op}{values}", self._proof.place()))
        return result

    def _can_branch_on(self, flag: Tensor) -> bool:
        """True if the code may read this flag: only while it has changed nothing, so plain code can take over."""
        is_a_flag = flag.dtype == torch.bool and flag.device.type == self.device.type
        has_changed_nothing = self.written <= self.made.keys() and not self._has_drawn
        return is_a_flag and has_changed_nothing and len(self.branches) < _MAX_BRANCHES

    def _branch(self, flag: Tensor) -> bool:
        """Reads the flag, and keeps a copy of the tape so far, with which a replay computes it again."""
        node = self.node_of(flag)
        prefix = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        prefix.graph_copy(self.graph, copies)
        prefix.output([copies[node]])
        self.branches.append(Branch(fx.GraphModule(torch.nn.Module(), prefix), len(self.inputs), bool(flag)))
        return self.branches[-1].outcome

    def _as_literal(self, result: Any) -> Any:
        for x in tensors_in(result):
            self._literals.add(storage_id(x))
            self.made.setdefault(storage_id(x), x)
        return result

    def _is_literal(self, x: Any) -> bool:
        return isinstance(x, Tensor) and storage_id(x) in self._literals

    def _can_be_folded(self, op: Any, tensors: list[Tensor], kwargs: dict) -> bool:
        """True if the op works on Python data alone. The guards cover that data, so the result is constant."""
        if op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten":
            return False
        if tensors:
            return all(map(self._is_literal, tensors))
        is_on_the_host = torch.device(kwargs.get("device") or "cpu").type != self.device.type
        return is_on_the_host and is_kernel(op)

    def _objection(self, op: Any, args: tuple, kwargs: dict) -> str | None:
        """Returns why this op cannot be replayed, or None if it can."""
        name = op._schema.name
        tensors = tensors_in((args, kwargs))
        if op.namespace != "aten":
            return "is not one of torch's own ops"
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return "computes with gradients"
        if torch.Tag.inplace_view in op.tags and not self._can_become_a_view(op, args[0]):
            return "changes a tensor's shape or memory in place"
        if "linalg" in name and name not in _LINALG_WITHOUT_CHECKS:
            return "checks its result on the host"
        on_the_host = [x for x in tensors if x.device.type != self.device.type and not self._is_literal(x)]
        target = torch.device(kwargs.get("device") or (self.device if tensors else "cpu"))
        is_written_there = any(x.device.type != self.device.type for x in written_by(op, args, kwargs))
        if on_the_host or is_written_there or target.type != self.device.type:
            return "works on a tensor that is on the host"
        if self._fills_a_mask(op, args):
            return None
        return objection(op, args, kwargs)

    def _can_become_a_view(self, op: Any, x: Tensor) -> bool:
        """True if this op reshapes a new tensor in place, so that its out-of-place form can stand for it."""
        is_reshaping = op._schema.name in ("aten::squeeze_", "aten::unsqueeze_", "aten::t_", "aten::transpose_")
        return is_reshaping and storage_id(x) in self.made and storage_id(x) not in self._literals

    def _fills_a_mask(self, op: Any, args: tuple) -> bool:
        """True for `x[mask] = 0.0`, which needs no shape that depends on the data."""
        if op is not aten.index_put_.default or len(args[1]) != 1 or any(args[3:]):
            return False
        return args[1][0].dtype == torch.bool and self._is_literal(args[2]) and args[2].dim() == 0

    def _add_node(self, op: Any, args: tuple, kwargs: dict) -> fx.Node:
        """Adds the op to the graph, or an equivalent of it that a CUDA graph can capture."""
        if torch.Tag.inplace_view in op.tags:
            # the out-of-place form: `squeeze` for `squeeze_`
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
        """Adds a tensor or a generator to the graph's inputs, and returns its placeholder."""
        self.inputs.append(value.detach() if isinstance(value, Tensor) else value)
        first_call = next((x for x in self.graph.nodes if x.op != "placeholder"), None)
        with self.graph.inserting_before(first_call) if first_call else nullcontext():
            return self.graph.placeholder(f"input_{len(self.inputs)}")

    def node_of(self, x: Tensor) -> fx.Node:
        """Returns the node that gives `x`. An older tensor becomes an input at its first use."""
        key = view_key(x)
        if key not in self._nodes:
            self._held.append(x.untyped_storage())
            if storage_id(x) in self.made:
                self._nodes[key] = self._view_of_made(x)
            else:
                self._nodes[key] = self._input(x)
        return self._nodes[key]

    def _view_of_made(self, x: Tensor) -> fx.Node:
        """Returns a node for a view into a new storage, or for the first use of a literal."""
        base = self.made[storage_id(x)]
        if view_key(x) != view_key(base):
            if x.dtype != base.dtype:
                self._proof.refuse("reads a tensor's bytes as another type")
            geometry = (x.shape, x.stride(), x.storage_offset())
            return self.graph.call_function(aten.as_strided.default, (self.node_of(base), *geometry))
        if x.device.type == self.device.type:
            self._literals.discard(storage_id(x))  # It may be written from here on.
        return self.graph.call_function(aten.clone.default, (self._input(x.to(self.device, copy=True)),))

    def _note_results(self, node: fx.Node, result: Any, input_storages: set[int]) -> None:
        """Notes the node that gives each result of an op, and which results lie in new storages."""
        results = [result] if isinstance(result, Tensor) else result
        for position, x in enumerate(results or ()):
            if not isinstance(x, Tensor):
                continue
            if storage_id(x) not in input_storages:
                self.made[storage_id(x)] = x.detach()
            if x is result:
                self._nodes[view_key(x)] = node
            else:
                self._nodes[view_key(x)] = self.graph.call_function(operator.getitem, (node, position))

    def finish(self, outputs: list[Tensor]) -> fx.GraphModule:
        """Returns the tape as a module that gives these outputs."""
        self.graph.output([self.node_of(x) for x in outputs])
        return fx.GraphModule(torch.nn.Module(), self.graph)


class TensorMethods(TorchFunctionMode):
    """Ends the proof at a torch function whose work the tape cannot see, such as `tolist` or `numpy`.

    Such a function gives Python data, or changes a tensor without an op, or builds one from a list of tensors.
    """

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
        if type(result) is bool and len(self._tape.branches) > branches:  # The tape has noted this read as a `Branch`.
            return result
        if not all(isinstance(x, _RESULTS) for x in leaves_in(result)):
            self._proof.refuse(f"calls `{name}`, which reads a tensor on the host")
        elif name.endswith("_") and not name.endswith("__") and len(self._tape.graph.nodes) == nodes:
            self._proof.refuse(f"calls `{name}`, which changes a tensor without an op")
        elif self._tape.uploads > uploads and _has_tensors_in_a_list(name, args, kwargs):
            self._proof.refuse(f"calls `{name}`, which reads a list of tensors on the host")
        return result


# results that hold no tensor's values as Python data
_RESULTS = (Tensor, torch.dtype, torch.device, type(None), type(NotImplemented))


def _has_tensors_in_a_list(name: str, args: tuple, kwargs: dict) -> bool:
    parts = [*args, *kwargs.values()]
    if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple):
        parts[1:2] = args[1]
    return any(isinstance(part, list | tuple) and tensors_in(part) for part in parts)
