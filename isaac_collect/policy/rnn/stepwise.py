"""The scan's loop in plain torch. It runs on any device, and is the reference for the Triton kernels."""

from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from isaac_collect.devices import rows_per_pass
from isaac_collect.graphs.compiler import compiled
from isaac_collect.policy.rnn.cells import Cell, State, matmul
from isaac_collect.policy.rnn.scan import Layer

BLOCK_STEPS = 8  # Only a block is compiled, so compile time does not grow with the window.


class StepwiseLoop:
    def __init__(self, compile: bool) -> None:
        self._compile = compile

    def block_steps(self, layer: Layer) -> int:
        networks, _, envs, _ = layer.x.shape
        fitting = rows_per_pass(layer.x.device, layer.w_rec.shape[1]) // (networks * envs)
        return BLOCK_STEPS if self._compile else max(BLOCK_STEPS, fitting)

    def forward(
        self, cell: Cell, projected: Tensor, keep: Tensor, w_rec: Tensor, bias: Tensor | None, state: State
    ) -> tuple[Tensor, State, Tensor, list[Tensor]]:
        return self._program(_forward, cell, keep, w_rec)(cell, projected, keep, w_rec, bias, state)

    def backward(
        self, cell: Cell, keep: Tensor, w_rec: Tensor, saved: list[Tensor], d_out: Tensor, d_last: State, d_first: bool
    ) -> tuple[Tensor, Tensor, tuple[Tensor | None, ...]]:
        return self._program(_backward, cell, keep, w_rec)(cell, keep, w_rec, saved, d_out, d_last)

    def _program(self, function: Callable, cell: Cell, keep: Tensor, w_rec: Tensor) -> Callable:
        return _compiled_for(
            function, self._compile, (cell.state_names, keep.shape, w_rec.shape, w_rec.dtype, w_rec.device)
        )


@cache
def _compiled_for(function: Callable, compile: bool, signature: tuple) -> Callable:
    """One program for each signature, which keeps each below Dynamo's limit on variants."""
    return compiled(function, compile)


def _forward(
    cell: Cell, projected: Tensor, keep: Tensor, w_rec: Tensor, bias: Tensor | None, state: State
) -> tuple[Tensor, State, Tensor, list[Tensor]]:
    w_rec = w_rec.mT
    outputs, previous, saved = [], [], []
    for step_input, step_keep in zip(projected.unbind(1), keep.unbind(0)):
        state = tuple(s * step_keep for s in state)
        previous.append(state[0])
        recurrent = matmul(state[0], w_rec)
        state, kept = cell.forward(step_input, recurrent if bias is None else recurrent + bias, state)
        outputs.append(state[0])
        saved.append(kept)
    return torch.stack(outputs, 1), state, torch.stack(previous, 1).to(w_rec.dtype), list(chain(*saved))


def _backward(
    cell: Cell, keep: Tensor, w_rec: Tensor, saved: list[Tensor], d_out: Tensor, d_state: State
) -> tuple[Tensor, Tensor, State]:
    per_step = len(saved) // len(keep)
    d_projected, d_recurrent = [], []
    for t, (step_d_out, step_keep) in reversed(list(enumerate(zip(d_out.unbind(1), keep.unbind(0))))):
        kept = tuple(saved[t * per_step : (t + 1) * per_step])
        dp, dr, direct = cell.backward((d_state[0] + step_d_out, *d_state[1:]), kept)
        dh = matmul(dr, w_rec)
        d_old: Any = (dh if direct[0] is None else dh + direct[0], *direct[1:])
        d_state = tuple(d * step_keep for d in d_old)
        d_projected.append(dp)
        d_recurrent.append(dr)
    stacked = torch.stack(d_projected[::-1], 1)
    return stacked, stacked if dp is dr else torch.stack(d_recurrent[::-1], 1), d_state
