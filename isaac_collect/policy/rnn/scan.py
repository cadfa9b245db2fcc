"""A recurrent layer over a rollout, with fixed shapes: memory is cleared by a mask, and nothing is split or padded.

Shapes: G networks of one size run side by side, over T steps, on B envs. Each step's old output sits beside its input,
in `joined`, so one matmul per step gives all four gates, and one after the loop gives the weights' gradient.

The loop over the steps has two forms: plain torch in `stepwise.py`, which is the reference, and Triton in `fused.py`.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from isaac_collect.policy.rnn.cells import Cell, LSTMCell, State

_TILE, _TILES_TO_FILL_A_GPU, _FEWEST_ROWS_PER_PIECE = 128, 256, 128


@dataclass
class Layer:
    """The tensors of G layers side by side."""

    x: Tensor  # [G, T, B, D]
    weight: Tensor  # [G, 4 * H, H + D]
    state: State  # each [G, B, H]


class Loop(Protocol):
    """The steps of one block. `keep` [T, B, 1] is 0 where memory is cleared before a step, else 1."""

    def block_steps(self, layer: Layer) -> int: ...

    def forward(
        self, cell: Cell, x: Tensor, keep: Tensor, weight: Tensor, state: State
    ) -> tuple[Tensor, State, Tensor, list[Tensor]]:
        """The outputs, the last state, `joined`, and what `backward` needs."""

    def backward(
        self, cell: Cell, keep: Tensor, w_rec: Tensor, saved: list[Tensor], d_out: Tensor, d_last: State
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the gates, and of the first carry.

        The carry is the state that reaches the next step without passing the matmul: c in an LSTM, and h in a GRU.
        """


def matmul(a: Tensor, weight: Tensor) -> Tensor:
    """In the weight's precision, which is bf16 under autocast. The result has the precision of `a`."""
    return torch.bmm(a, weight) if a.dtype == weight.dtype else torch.bmm(a.to(weight.dtype), weight).to(a.dtype)


def keep_factor(clear: Tensor) -> Tensor:
    """0 where memory is cleared, else 1. A product is cheaper than a select, and safe: the inputs are finite."""
    return (~clear).unsqueeze(-1).float()


def scan(loop: Loop, cell: Cell, layer: Layer, keep: Tensor) -> tuple[Tensor, State]:
    """The outputs [G, T, B, H], and the last state."""
    length, state, outputs = loop.block_steps(layer), layer.state, []
    blocks = zip(layer.x.split(length, 1), keep.split(length)) if length < len(keep) else [(layer.x, keep)]
    for x, block_keep in blocks:
        out, *last = _Block.apply(loop, cell, block_keep, x, layer.weight, *state)
        state = tuple(last)
        outputs.append(out)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], state


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, cell: Cell, keep: Tensor, x: Tensor, weight: Tensor, *state: Tensor) -> State:
        out, last, joined, saved = loop.forward(cell, x, keep, weight, state)
        ctx.loop, ctx.cell = loop, cell
        ctx.save_for_backward(keep, weight, joined, *saved)
        return out, *last

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, *d_last: Tensor) -> tuple[Tensor | None, ...]:
        keep, weight, joined, *saved = ctx.saved_tensors
        _, _, _, needs_x, _, *needs_state = ctx.needs_input_grad
        w_rec, w_in = weight.tensor_split([d_out.shape[-1]], -1)
        d_gates, d_carry = ctx.loop.backward(ctx.cell, keep, w_rec, saved, d_out, d_last)
        d_x = matmul(d_gates.flatten(1, 2), w_in).unflatten(1, d_out.shape[1:3]) if needs_x else None
        d_state: list[Tensor | None] = [None] * len(d_last)
        if any(needs_state):
            d_h = matmul(d_gates[:, 0], w_rec) * keep[0]
            d_state = [d_h, d_carry] if ctx.cell is LSTMCell else [d_h + d_carry]
        return None, None, None, d_x, weight_gradient(d_gates, joined), *d_state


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
