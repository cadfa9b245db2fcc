"""A recurrent layer over a window, with fixed shapes: memory is cleared by a mask, and nothing is split or padded.

Shapes: G networks of one size run side by side, over T steps, on B envs. The window goes in blocks of steps.
Only a block is compiled, so compile time does not grow with T. Within a block each step costs one matmul in each
direction, and the weight gradients follow after the loop.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from isaac_collect.devices import rows_per_pass
from isaac_collect.graphs.compiler import compiled
from isaac_collect.policy import lstm_block
from isaac_collect.policy.cells import Cell, LSTMCell, State

BLOCK_STEPS = 8


def _matmul(a: Tensor, weight: Tensor) -> Tensor:
    """In the weight's precision, which is bf16 under autocast. The state stays in fp32."""
    return torch.bmm(a, weight) if a.dtype == weight.dtype else torch.bmm(a.to(weight.dtype), weight).to(a.dtype)


def keep_factor(clear: Tensor) -> Tensor:
    """0 where memory is cleared, else 1. A product is cheaper than a select, and safe: the inputs are finite."""
    return (~clear).unsqueeze(-1).float()


def _forward(
    cell: Cell, x: Tensor, keep: Tensor, w_in: Tensor, w_rec: Tensor, bias: Tensor | None, state: State
) -> tuple[Tensor, State, Tensor, list[State]]:
    """x [G, K, B, D], keep [K, B, 1] -> the outputs, the last state, each step's old output, and what to save."""
    projected = _matmul(x.flatten(1, 2), w_in.mT).unflatten(1, x.shape[1:3])
    w_rec = w_rec.mT
    outputs, previous, saved = [], [], []
    for step_input, step_keep in zip(projected.unbind(1), keep.unbind(0)):
        state = tuple(s * step_keep for s in state)
        previous.append(state[0])
        recurrent = _matmul(state[0], w_rec)
        state, kept = cell.forward(step_input, recurrent if bias is None else recurrent + bias, state)
        outputs.append(state[0])
        saved.append(kept)
    return torch.stack(outputs, 1), state, torch.stack(previous, 1), saved


def _backward(
    cell: Cell,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor],
    previous: Tensor,
    saved: list[State],
    d_out: Tensor,
    d_state: State,
    needs_dx: bool,
) -> tuple[Tensor | None, ...]:
    x, keep, w_in, w_rec = inputs
    d_projected, d_recurrent = [], []
    for step_d_out, step_keep, kept in reversed(list(zip(d_out.unbind(1), keep.unbind(0), saved))):
        dp, dr, direct = cell.backward((d_state[0] + step_d_out, *d_state[1:]), kept)
        dh = _matmul(dr, w_rec)
        d_old: Any = (dh if direct[0] is None else dh + direct[0], *direct[1:])
        d_state = tuple(d * step_keep for d in d_old)
        d_projected.append(dp)
        d_recurrent.append(dr)
    has_bias = d_projected[0] is not d_recurrent[0]
    dp = torch.cat(d_projected[::-1], 1)
    dr = torch.cat(d_recurrent[::-1], 1) if has_bias else dp
    return (
        _matmul(dp, w_in).view(x.shape) if needs_dx else None,
        None,
        _matmul(dp.mT, x.flatten(1, 2).to(w_in.dtype)),
        _matmul(dr.mT, previous.flatten(1, 2).to(w_rec.dtype)),
        dr.sum(1, keepdim=True) if has_bias else None,
        *d_state,
    )


@cache
def _kernels(compile: bool, signature: tuple) -> tuple[Callable, Callable]:
    """One compiled pair for each signature, which keeps each below Dynamo's limit on variants."""
    return compiled(_forward, compile), compiled(_backward, compile)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Cell, compile: bool, *tensors: Any) -> tuple[Tensor, ...]:
        # Detached, so that blocks which differ only in what needs a gradient share one compiled kernel.
        detached: list[Any] = [t if t is None else t.detach() for t in tensors]
        x, keep, w_in, w_rec, bias, *state = detached
        if cell is LSTMCell and not compile and w_rec.dtype == x.dtype:
            forward, ctx.kernel = lstm_block.forward, lstm_block.backward
        else:
            signature = (len(state), x.shape, x.stride(), w_rec.shape, w_rec.dtype, x.device)
            forward, ctx.kernel = _kernels(compile, signature)
        out, last, ctx.previous, ctx.saved = forward(cell, x, keep, w_in, w_rec, bias, tuple(state))
        ctx.cell, ctx.inputs = cell, (x, keep, w_in, w_rec)
        return out, *last

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, *d_state: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.kernel(ctx.cell, ctx.inputs, ctx.previous, ctx.saved, d_out, d_state, ctx.needs_input_grad[2])
        del ctx.previous, ctx.saved
        return None, None, *grads


def scan(
    cell: Cell, x: Tensor, clear: Tensor, w_in: Tensor, w_rec: Tensor, bias: Tensor | None, state: State, compile: bool
) -> Tensor:
    """The outputs [G, T, B, H] for x [G, T, B, D], from `state` [G, B, H], cleared before the steps in clear [T, B]."""
    # Uncompiled, a longer block costs no compile time, and has fewer kernels per step.
    rows_per_step = x.shape[0] * x.shape[2]
    length = BLOCK_STEPS if compile else max(BLOCK_STEPS, rows_per_pass(x.device, w_rec.shape[1]) // rows_per_step)
    outputs = []
    for block, keep in zip(x.split(length, 1), keep_factor(clear).split(length)):
        out, *last = _Block.apply(cell, compile, block, keep, w_in, w_rec, bias, *state)
        state = tuple(last)
        outputs.append(out)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
