"""A recurrent layer over a window, with fixed shapes: memory is cleared by a mask, and nothing is split or padded.

Shapes: G networks of one size run side by side, over T steps, on B envs. The input's matmul and the weight gradients
are done once for many steps, here. The loop over the steps has two forms: plain torch in `stepwise.py`, which is the
reference, and Triton in `fused.py`.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from isaac_collect.policy.rnn.cells import Cell, State, matmul

_TILE, _TILES_TO_FILL_A_GPU, _FEWEST_ROWS_PER_PIECE = 128, 256, 128


@dataclass
class Layer:
    """The tensors of G layers side by side."""

    x: Tensor  # [G, T, B, D]
    w_in: Tensor  # [G, gates * H, D]
    w_rec: Tensor  # [G, gates * H, H]
    bias: Tensor | None  # [G, 1, gates * H], added to the recurrent share of a GRU's gates
    state: State  # each [G, B, H]


class Loop(Protocol):
    """The steps of one block. `keep` [T, B, 1] is 0 where memory is cleared before a step, else 1."""

    def block_steps(self, layer: Layer) -> int: ...

    def forward(
        self, cell: Cell, projected: Tensor, keep: Tensor, w_rec: Tensor, bias: Tensor | None, state: State
    ) -> tuple[Tensor, State, Tensor, list[Tensor]]:
        """The outputs, the last state, each step's old output, and what `backward` needs."""

    def backward(
        self, cell: Cell, keep: Tensor, w_rec: Tensor, saved: list[Tensor], d_out: Tensor, d_last: State, d_first: bool
    ) -> tuple[Tensor, Tensor, tuple[Tensor | None, ...]]:
        """Gradients of the input's and the recurrent share of the gates, and with `d_first` of the first state."""


def keep_factor(clear: Tensor) -> Tensor:
    """0 where memory is cleared, else 1. A product is cheaper than a select, and safe: the inputs are finite."""
    return (~clear).unsqueeze(-1).float()


def scan(loop: Loop, cell: Cell, layer: Layer, keep: Tensor) -> Tensor:
    """The outputs [G, T, B, H]."""
    length, state, outputs = loop.block_steps(layer), layer.state, []
    blocks = zip(layer.x.split(length, 1), keep.split(length)) if length < len(keep) else [(layer.x, keep)]
    for x, block_keep in blocks:
        out, *last = _Block.apply(loop, cell, block_keep, x, layer.w_in, layer.w_rec, layer.bias, *state)
        state = tuple(last)
        outputs.append(out)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, cell: Cell, keep: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        # Detached, so that blocks which differ only in what needs a gradient share one compiled program.
        detached: list[Any] = [t if t is None else t.detach() for t in tensors]
        x, w_in, w_rec, bias, *state = detached
        x = x.to(w_in.dtype)
        projected = torch.bmm(x.flatten(1, 2), w_in.mT).unflatten(1, x.shape[1:3])
        out, last, previous, saved = loop.forward(cell, projected, keep, w_rec, bias, tuple(state))
        ctx.loop, ctx.cell = loop, cell
        ctx.save_for_backward(keep, x, w_in, w_rec, previous, *saved)
        return out, *last

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, *d_last: Tensor) -> tuple[Tensor | None, ...]:
        keep, x, w_in, w_rec, previous, *saved = ctx.saved_tensors
        _, _, _, needs_x, _, _, needs_bias, *needs_state = ctx.needs_input_grad
        d_projected, d_recurrent, d_state = ctx.loop.backward(
            ctx.cell, keep, w_rec, saved, d_out, d_last, any(needs_state)
        )
        d_x = matmul(d_projected.flatten(1, 2), w_in).view(x.shape) if needs_x else None
        d_bias = d_recurrent.flatten(1, 2).sum(1, keepdim=True, dtype=torch.float32) if needs_bias else None
        d_weights = weight_gradient(d_projected, x), weight_gradient(d_recurrent, previous)
        return None, None, None, d_x, *d_weights, d_bias, *d_state


def weight_gradient(d_gates: Tensor, inputs: Tensor) -> Tensor:
    """[G, T, B, M] and [G, T, B, N] -> [G, M, N], summed over steps and envs.

    The result is small and the sum is long, so one matmul would leave most of a GPU idle. The sum is cut into pieces.
    """
    (count, steps, envs, m), n = d_gates.shape, inputs.shape[-1]
    pieces = pieces_of_the_sum(steps * envs, count * math.ceil(m / _TILE) * math.ceil(n / _TILE), inputs.device)
    parts = matmul(d_gates.reshape(count * pieces, -1, m).mT, inputs.reshape(count * pieces, -1, n))
    return parts if pieces == 1 else parts.view(count, pieces, m, n).sum(1)


def pieces_of_the_sum(rows: int, tiles: int, device: torch.device) -> int:
    most = 1 if device.type == "cpu" else min(_TILES_TO_FILL_A_GPU // tiles, rows // _FEWEST_ROWS_PER_PIECE)
    return next((pieces for pieces in range(most, 1, -1) if rows % pieces == 0), 1)
