"""The scan's loop as Triton kernels: at most one launch per step in each direction.

The launches are inside registered ops, since a graph's warm-up and the emulator see only what passes the dispatcher.
"""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isaac_collect.policy.rnn.cells import Cell, LSTMCell, State
from isaac_collect.policy.rnn.scan import Layer
from isaac_collect.utils.devices import uses_tf32


class Tile(NamedTuple):
    envs: int
    units: int
    depth: int  # of the matmul's summed dimension, per pass of its loop
    warps: int
    stages: int


def choose_tile(backward: bool, envs: int, hidden: int, precision: str) -> Tile:
    """Sizes that build without spills and fit 99 KiB of shared memory. They have not been tuned on a GPU."""
    if hidden <= 64:  # One tile holds all units, so one launch does all steps.
        tile = Tile(envs=16, units=max(16, 1 << (hidden - 1).bit_length()), depth=32, warps=4, stages=2)
    elif envs <= 128:  # Reading the weights takes the time, so many programs share that work.
        tile = Tile(envs=16, units=16, depth=128 if backward else 64, warps=4, stages=3)
    else:
        tile = Tile(envs=64, units=32, depth=32, warps=8, stages=3)
    return tile._replace(depth=tile.depth // 2) if precision == "tf32x3" else tile  # It holds each operand twice.


def dot_precision(dtype: torch.dtype) -> str:
    """Follows torch's TF32 setting. Without TF32, three tensor-core products make up one of fp32's precision."""
    return "tf32" if dtype != torch.float32 or uses_tf32() else "tf32x3"


def launch_options(backward: bool, lstm: bool, envs: int, hidden: int, width: int, precision: str) -> dict[str, Any]:
    tile = choose_tile(backward, envs, hidden, precision)
    sizes = {"H": hidden, "WIDTH": width, "ENVS": tile.envs, "UNITS": tile.units, "DEPTH": tile.depth}
    return sizes | {"LSTM": lstm, "PRECISION": precision, "num_warps": tile.warps, "num_stages": tile.stages}


def _launch(backward: bool, buffers: list[Tensor], lstm: bool, shape: torch.Size, weight: Tensor) -> None:
    from isaac_collect.policy.rnn import kernels  # Triton is slow to import, and some builds of torch lack it.

    networks, steps, envs, hidden = shape
    options = launch_options(backward, lstm, envs, hidden, weight.shape[-1], dot_precision(weight.dtype))
    grid = (math.ceil(envs / options["ENVS"]), math.ceil(hidden / options["UNITS"]), networks)
    spans = [(0, steps)] if hidden <= options["UNITS"] else [(t, t + 1) for t in range(steps)]
    kernel: Any = kernels.backward_steps if backward else kernels.forward_steps
    with torch.cuda.device(weight.device) if weight.is_cuda else nullcontext():
        for start, stop in reversed(spans) if backward else spans:
            kernel[grid](*buffers, start, stop, steps, envs, **options)


@torch.library.custom_op("isaac_collect::scan_forward", mutates_args=())
def _forward(x: Tensor, keep: Tensor, weight: Tensor, state: list[Tensor]) -> list[Tensor]:
    out, joined, carry, gates = results = _forward_results(x, keep, weight, state)
    previous, inputs = joined.tensor_split([out.shape[-1]], -1)
    inputs.copy_(x)
    torch.mul(state[0], keep[0], out=previous[:, 0])
    carry[:, 0] = state[-1]
    _launch(
        False, [keep.contiguous(), weight.contiguous(), joined, carry, out, gates], len(state) == 2, out.shape, weight
    )
    return results


@_forward.register_fake
def _forward_results(x: Tensor, keep: Tensor, weight: Tensor, state: list[Tensor]) -> list[Tensor]:
    (networks, steps, envs, _), hidden = x.shape, state[0].shape[-1]
    out, gates = (x.new_empty(networks, steps, envs, width) for width in (hidden, 4 * hidden))
    joined = weight.new_empty(networks, steps, envs, weight.shape[-1])
    return [out, joined, x.new_empty(networks, steps + 1, envs, hidden), gates]


@torch.library.custom_op("isaac_collect::scan_backward", mutates_args=())
def _backward(d_out: Tensor, d_last: list[Tensor], keep: Tensor, w_rec: Tensor, saved: list[Tensor]) -> list[Tensor]:
    d_gates, d_carry = results = _backward_results(d_out, d_last, keep, w_rec, saved)
    d_carry.copy_(d_last[-1])
    lstm = len(d_last) == 2
    w_rec_t = w_rec[:, : (4 if lstm else 3) * d_out.shape[-1]].mT  # A GRU's fourth gate does not read the old output.
    given = [x.contiguous() for x in (d_out, d_last[0], keep, w_rec_t, *saved)]
    _launch(True, [*given, d_carry, d_gates], lstm, d_out.shape, w_rec_t)
    return results


@_backward.register_fake
def _backward_results(
    d_out: Tensor, d_last: list[Tensor], keep: Tensor, w_rec: Tensor, saved: list[Tensor]
) -> list[Tensor]:
    return [w_rec.new_empty(*d_out.shape[:-1], w_rec.shape[1]), d_out.new_empty(d_last[-1].shape)]


class FusedLoop:
    def block_steps(self, layer: Layer) -> int:
        return layer.x.shape[1]

    def forward(
        self, cell: Cell, x: Tensor, keep: Tensor, weight: Tensor, state: State
    ) -> tuple[Tensor, State, Tensor, list[Tensor]]:
        out, joined, carry, gates = _forward(x, keep, weight, list(state))
        last = (out[:, -1], carry[:, -1]) if cell is LSTMCell else (carry[:, -1],)
        return out, last, joined, [carry, gates]

    def backward(
        self, cell: Cell, keep: Tensor, w_rec: Tensor, saved: list[Tensor], d_out: Tensor, d_last: State
    ) -> tuple[Tensor, Tensor]:
        d_gates, d_carry = _backward(d_out, list(d_last), keep, w_rec, saved)
        return d_gates, d_carry
