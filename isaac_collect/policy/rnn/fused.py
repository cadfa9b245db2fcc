"""The scan's loop as Triton kernels: at most one launch per step in each direction.

The launches are inside registered ops, since a graph's warm-up and the emulator see only what passes the dispatcher.
"""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isaac_collect.policy.rnn.cells import Cell, LSTMCell, State, matmul
from isaac_collect.policy.rnn.scan import Layer


class Tile(NamedTuple):
    envs: int
    units: int
    depth: int  # of the matmul's summed dimension, per pass of its loop
    warps: int
    stages: int


def choose_tile(backward: bool, envs: int, hidden: int, precision: str) -> Tile:
    if hidden <= 64:  # One tile holds all units, so one launch does all steps.
        units = max(16, 1 << (hidden - 1).bit_length())
        return Tile(16, units, 32 if units > 16 or backward else 16, 4, 2)
    if envs <= 128:
        return Tile(16, 16, 128 if backward else 32, 4, 3)
    return Tile(64, 32, 32, 8, 3)


def dot_precision(dtype: torch.dtype) -> str:
    """Follows torch's TF32 setting. Without TF32, three tensor-core products make up one of fp32's precision."""
    return "tf32" if dtype != torch.float32 or _torch_uses_tf32() else "tf32x3"


def _torch_uses_tf32() -> bool:
    backend = torch.backends.cuda.matmul
    # From torch 2.9, reading allow_tf32 raises if the precision was set through fp32_precision.
    return backend.fp32_precision == "tf32" if hasattr(backend, "fp32_precision") else backend.allow_tf32


def launch_options(backward: bool, lstm: bool, envs: int, hidden: int, precision: str) -> dict[str, Any]:
    tile = choose_tile(backward, envs, hidden, precision)
    sizes = {"H": hidden, "ENVS": tile.envs, "UNITS": tile.units, "DEPTH": tile.depth}
    return sizes | {"LSTM": lstm, "PRECISION": precision, "num_warps": tile.warps, "num_stages": tile.stages}


def _launch(backward: bool, buffers: list[Tensor], shape: torch.Size, w_rec: Tensor) -> None:
    from isaac_collect.policy.rnn import kernels  # Triton is slow to import, and some builds of torch lack it.

    networks, steps, envs, hidden = shape
    options = launch_options(backward, w_rec.shape[1] == 4 * hidden, envs, hidden, dot_precision(w_rec.dtype))
    grid = (math.ceil(envs / options["ENVS"]), math.ceil(hidden / options["UNITS"]), networks)
    spans = [(0, steps)] if hidden <= options["UNITS"] else [(t, t + 1) for t in range(steps)]
    kernel: Any = kernels.backward_steps if backward else kernels.forward_steps
    with torch.cuda.device(w_rec.device) if w_rec.is_cuda else nullcontext():
        for start, stop in reversed(spans) if backward else spans:
            kernel[grid](*buffers, start, stop, steps, envs, **options)


@torch.library.custom_op("isaac_collect::scan_forward", mutates_args=())
def _forward(
    projected: Tensor, keep: Tensor, w_rec: Tensor, bias: Tensor | None, first_h: Tensor, first_carry: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, previous, carry, gates = _forward_results(projected, keep, w_rec, bias, first_h, first_carry)
    torch.mul(first_h, keep[0], out=previous[:, 0])
    carry[:, 0] = first_carry
    given = [x.contiguous() for x in (projected, keep, w_rec, keep if bias is None else bias)]
    _launch(False, [*given, previous, carry, out, gates], out.shape, w_rec)
    return out, previous, carry, gates


@_forward.register_fake
def _forward_results(
    projected: Tensor, keep: Tensor, w_rec: Tensor, bias: Tensor | None, first_h: Tensor, first_carry: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (networks, steps, envs, _), hidden = projected.shape, w_rec.shape[-1]
    out = first_h.new_empty(networks, steps, envs, hidden)
    carry, gates = out.new_empty(networks, steps + 1, envs, hidden), out.new_empty(networks, steps, envs, 4 * hidden)
    return out, w_rec.new_empty(out.shape), carry, gates


@torch.library.custom_op("isaac_collect::scan_backward", mutates_args=())
def _backward(
    d_out: Tensor, d_last_h: Tensor, d_last_carry: Tensor, keep: Tensor, w_rec: Tensor, carry: Tensor, gates: Tensor
) -> list[Tensor]:
    d_carry, *d_gates = _backward_results(d_out, d_last_h, d_last_carry, keep, w_rec, carry, gates)
    d_carry.copy_(d_last_carry)
    given = [x.contiguous() for x in (d_out, d_last_h, keep, w_rec.mT, carry, gates)]
    _launch(True, [*given, d_carry, d_gates[0], d_gates[-1]], d_out.shape, w_rec)
    return [d_carry, *d_gates]


@_backward.register_fake
def _backward_results(
    d_out: Tensor, d_last_h: Tensor, d_last_carry: Tensor, keep: Tensor, w_rec: Tensor, carry: Tensor, gates: Tensor
) -> list[Tensor]:
    """The gradients of the first carry and of the gates. In a GRU, those of the gates' two shares differ."""
    shares = 1 if w_rec.shape[1] == gates.shape[-1] else 2
    d_gates = [w_rec.new_empty(*d_out.shape[:-1], w_rec.shape[1]) for _ in range(shares)]
    return [d_last_carry.new_empty(d_last_carry.shape), *d_gates]


class FusedLoop:
    def block_steps(self, layer: Layer) -> int:
        return layer.x.shape[1]

    def forward(
        self, cell: Cell, projected: Tensor, keep: Tensor, w_rec: Tensor, bias: Tensor | None, state: State
    ) -> tuple[Tensor, State, Tensor, list[Tensor]]:
        out, previous, carry, gates = _forward(projected, keep, w_rec, bias, state[0], state[-1])
        last = (out[:, -1], carry[:, -1]) if cell is LSTMCell else (carry[:, -1],)
        return out, last, previous, [carry, gates]

    def backward(
        self, cell: Cell, keep: Tensor, w_rec: Tensor, saved: list[Tensor], d_out: Tensor, d_last: State, d_first: bool
    ) -> tuple[Tensor, Tensor, tuple[Tensor | None, ...]]:
        d_carry, *d_gates = _backward(d_out, d_last[0], d_last[-1], keep, w_rec, *saved)
        d_projected, d_recurrent = d_gates[0], d_gates[-1]
        if not d_first:
            return d_projected, d_recurrent, (None,) * len(d_last)
        d_h = matmul(d_recurrent[:, 0], w_rec) * keep[0]
        return d_projected, d_recurrent, (d_h, d_carry) if cell is LSTMCell else (d_h + d_carry,)
