"""A recurrent layer over a rollout, with fixed shapes: memory is cleared by a mask, and nothing is split or padded.

Shapes: G networks of one size run side by side, over T steps, on B envs. Each step's old output sits beside its input,
in `joined`, so one matmul per step gives all four gates, and one after the loop gives the weights' gradient. The
actor and the critic share those matmuls, and the backward pass is written by hand.

A *block* is a run of consecutive steps that forms one autograd node. `d_name` is the loss's gradient by `name`.

The loop over the steps has two forms: plain torch in `StepwiseLoop`, which is the reference, and Triton in `fused.py`.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from isaac_collect.policy.rnn.cells import Cell, LSTMCell, State
from isaac_collect.utils.devices import rows_per_pass

_TILE = 128  # the assumed side of the piece of a matmul's result that one GPU thread block computes
_TILES_TO_FILL_A_GPU = 256
_FEWEST_ROWS_PER_PIECE = 128
_FEWEST_STEPS = 8  # of a block
_sigmoid_backward = torch.ops.aten.sigmoid_backward
_tanh_backward = torch.ops.aten.tanh_backward


@dataclass
class Layer:
    """The tensors of G layers side by side."""

    x: Tensor  # [G, T, B, D]
    weight: Tensor  # [G, 4 * H, H + D]
    state: State  # each [G, B, H]


class Loop(Protocol):
    """Runs the steps of one block. `keep` [T, B, 1] is 0 where memory is cleared before a step, else 1."""

    def block_steps(self, layer: Layer) -> int:
        """Returns how many steps to take in one block."""

    def forward(
        self, cell: Cell, x: Tensor, keep: Tensor, weight: Tensor, state: State
    ) -> tuple[Tensor, State, Tensor, list[Tensor]]:
        """Returns the outputs, the last state, `joined`, and what `backward` needs."""

    def backward(
        self, cell: Cell, keep: Tensor, w_rec: Tensor, saved: list[Tensor], d_out: Tensor, d_last: State
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of the gates, and of the first carry.

        The carry is the state that reaches the next step without passing the matmul: c in an LSTM, and h in a GRU.
        """


def matmul(a: Tensor, weight: Tensor) -> Tensor:
    """Multiplies in the weight's precision, which is bf16 under autocast. The result has the precision of `a`."""
    if a.dtype == weight.dtype:
        return torch.bmm(a, weight)
    return torch.bmm(a.to(weight.dtype), weight).to(a.dtype)


def keep_factor(clear: Tensor) -> Tensor:
    """Returns 0 where memory is cleared, else 1.

    A product is cheaper than a select, and it is safe since the inputs are finite.
    """
    return (~clear).unsqueeze(-1).float()


def scan(loop: Loop, cell: Cell, layer: Layer, keep: Tensor) -> tuple[Tensor, State]:
    """Runs a layer over all steps, block by block. Returns the outputs [G, T, B, H], and the last state."""
    length = loop.block_steps(layer)
    state = layer.state
    outputs = []
    blocks = [(layer.x, keep)]
    if length < len(keep):
        blocks = list(zip(layer.x.split(length, 1), keep.split(length)))
    for x, block_keep in blocks:
        out, *last = _Block.apply(loop, cell, block_keep, x, layer.weight, *state)
        state = tuple(last)
        outputs.append(out)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], state


class _Block(torch.autograd.Function):
    """One block of steps as a single autograd node, whose backward pass is the loop's own."""

    @staticmethod
    def forward(ctx: Any, loop: Loop, cell: Cell, keep: Tensor, x: Tensor, weight: Tensor, *state: Tensor) -> State:
        out, last, joined, saved = loop.forward(cell, x, keep, weight, state)
        ctx.loop = loop
        ctx.cell = cell
        ctx.save_for_backward(keep, weight, joined, *saved)
        return out, *last

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, *d_last: Tensor) -> tuple[Tensor | None, ...]:
        keep, weight, joined, *saved = ctx.saved_tensors
        _, _, _, needs_x, _, *needs_state = ctx.needs_input_grad
        w_rec, w_in = weight.tensor_split([d_out.shape[-1]], -1)
        d_gates, d_carry = ctx.loop.backward(ctx.cell, keep, w_rec, saved, d_out, d_last)
        d_x = None
        if needs_x:
            d_x = matmul(d_gates.flatten(1, 2), w_in).unflatten(1, d_out.shape[1:3])
        d_state: list[Tensor | None] = [None] * len(d_last)
        if any(needs_state):
            d_h = matmul(d_gates[:, 0], w_rec) * keep[0]
            d_state = [d_h, d_carry] if ctx.cell is LSTMCell else [d_h + d_carry]
        return None, None, None, d_x, weight_gradient(d_gates, joined), *d_state


def weight_gradient(d_gates: Tensor, inputs: Tensor) -> Tensor:
    """Returns the product [G, M, N] of d_gates [G, T, B, M] and inputs [G, T, B, N], summed over steps and envs.

    The result is small and the sum is long, so one matmul would leave most of a GPU idle. The sum is cut into pieces.
    """
    count, steps, envs, m = d_gates.shape
    n = inputs.shape[-1]
    pieces = num_sum_pieces(steps * envs, count * math.ceil(m / _TILE) * math.ceil(n / _TILE), inputs.device)
    parts = matmul(d_gates.reshape(count * pieces, -1, m).mT, inputs.reshape(count * pieces, -1, n))
    return parts if pieces == 1 else parts.view(count, pieces, m, n).sum(1)


def num_sum_pieces(rows: int, tiles: int, device: torch.device) -> int:
    """Returns how many equal pieces to cut a sum over `rows` into, so that a result of `tiles` tiles fills a GPU."""
    if device.type == "cpu":
        return 1
    max_pieces = min(_TILES_TO_FILL_A_GPU // tiles, rows // _FEWEST_ROWS_PER_PIECE)
    return next((pieces for pieces in range(max_pieces, 1, -1) if rows % pieces == 0), 1)


class StepwiseLoop:
    """The loop in plain torch. It runs on any device, and is the reference for the Triton kernels.

    Each op writes straight into the block's buffers. In the backward pass, the gates' derivatives are first worked out
    for all steps at once, per unit of the gradient that reaches them, so that the loop only has to scale them.
    """

    def block_steps(self, layer: Layer) -> int:
        networks, _, envs, _ = layer.x.shape
        return max(_FEWEST_STEPS, rows_per_pass(layer.x.device, layer.weight.shape[1]) // (networks * envs))

    def forward(
        self, cell: Cell, x: Tensor, keep: Tensor, weight: Tensor, state: State
    ) -> tuple[Tensor, State, Tensor, list[Tensor]]:
        hidden = state[0].shape[-1]
        joined, gates, out = (x.new_empty(*x.shape[:-1], width) for width in (weight.shape[2], 4 * hidden, hidden))
        joined[..., hidden:] = x
        forward: Any = _lstm_forward if cell is LSTMCell else _gru_forward
        last, saved = forward(keep, weight, joined, gates, out, *state)
        return out, last, joined.to(weight.dtype), saved

    def backward(
        self, cell: Cell, keep: Tensor, w_rec: Tensor, saved: list[Tensor], d_out: Tensor, d_last: State
    ) -> tuple[Tensor, Tensor]:
        backward: Any = _lstm_backward if cell is LSTMCell else _gru_backward
        return backward(keep, w_rec, d_out, *saved, *d_last)


def _split_by_step(keep: Tensor, *buffers: Tensor) -> list[tuple[Tensor, ...]]:
    """Returns, for each step, its `keep` and its view of each buffer [G, T, ...]."""
    return list(zip(keep, *(buffer.unbind(1) for buffer in buffers)))


def _lstm_forward(
    keep: Tensor, weight: Tensor, joined: Tensor, gates: Tensor, out: Tensor, h: Tensor, c: Tensor
) -> tuple[State, list[Tensor]]:
    # One sigmoid serves all four gates, since tanh(a) = 2 * sigmoid(2 * a) - 1.
    weight = weight.clone().mT
    low = out.new_full((), -1.0)  # lerp(low, high, s) is 2 * s - 1
    high = out.new_ones(())
    weight.chunk(4, -1)[2].mul_(2)
    old_c = torch.empty_like(out)
    squashed = torch.empty_like(out)  # tanh(c)
    buffers = joined, joined[..., : h.shape[-1]], gates, *gates.chunk(4, -1), out, old_c, squashed
    for kept, step_joined, old_h, all_four, i, f, g, o, new_h, c_in, tanh_c in _split_by_step(keep, *buffers):
        torch.mul(h, kept, out=old_h)
        torch.sigmoid(matmul(step_joined, weight), out=all_four)
        c = (f * torch.mul(c, kept, out=c_in)).addcmul_(i, torch.lerp(low, high, g, out=g))
        h = torch.mul(o, torch.tanh(c, out=tanh_c), out=new_h)
    return (h, c), [gates, old_c, squashed]


def _lstm_backward(
    keep: Tensor, w_rec: Tensor, d_out: Tensor, gates: Tensor, old_c: Tensor, squashed: Tensor, dh: Tensor, dc: Tensor
) -> tuple[Tensor, Tensor]:
    # `grad_input(a, y, grad_input=out)` writes a times the activation's slope, given its output y, into `out`.
    i, f, g, o = gates.chunk(4, -1)
    d_gates = torch.empty_like(gates)
    d_i, d_f, d_g, d_o = d_gates.chunk(4, -1)
    _sigmoid_backward.grad_input(g, i, grad_input=d_i)
    _sigmoid_backward.grad_input(old_c, f, grad_input=d_f)
    _tanh_backward.grad_input(i, g, grad_input=d_g)
    _sigmoid_backward.grad_input(squashed, o, grad_input=d_o)  # per unit of dh; the other three per unit of dc
    from_dc = d_gates.unflatten(-1, (4, -1))[..., :3, :]
    buffers = d_out, d_gates, from_dc, d_o, _tanh_backward.default(o, squashed), f * keep
    later: tuple[Tensor, Tensor] | None = None  # from the following step
    for kept, d_step, all_four, first_three, last, h_to_c, c_to_c in reversed(_split_by_step(keep, *buffers)):
        if later is None:
            dh = d_step + dh
        else:
            later_d_gates, later_keep = later
            dh = torch.addcmul(d_step, matmul(later_d_gates, w_rec), later_keep)
        dc = torch.addcmul(dc, dh, h_to_c)
        first_three.mul_(dc.unsqueeze(-2))
        last.mul_(dh)
        dc = dc.mul_(c_to_c)
        later = (all_four, kept)
    return d_gates, dc


def _gru_forward(
    keep: Tensor, weight: Tensor, joined: Tensor, gates: Tensor, out: Tensor, h: Tensor
) -> tuple[State, list[Tensor]]:
    hidden = h.shape[-1]
    weight = weight.mT
    previous = joined[..., :hidden]
    buffers = joined, previous, gates[..., : 2 * hidden], *gates.chunk(4, -1), out
    for kept, step_joined, old_h, first_two, r, z, gated, n, new_h in _split_by_step(keep, *buffers):
        torch.mul(h, kept, out=old_h)
        raw_two, recurrent_n, input_n = matmul(step_joined, weight).split_with_sizes([2 * hidden, hidden, hidden], -1)
        torch.sigmoid(raw_two, out=first_two)
        torch.tanh(torch.mul(r, recurrent_n, out=gated) + input_n, out=n)
        h = torch.lerp(n, old_h, z, out=new_h)
    return (h,), [gates, previous]


def _gru_backward(
    keep: Tensor, w_rec: Tensor, d_out: Tensor, gates: Tensor, previous: Tensor, direct: Tensor
) -> tuple[Tensor, Tensor]:
    # `gated` is r times n's recurrent share. `direct` is the gradient of h that does not pass the matmul.
    r, z, gated, n = gates.chunk(4, -1)
    d_gates = torch.empty_like(gates)
    recurrent = 3 * n.shape[-1]  # The fourth gate does not read the old output.
    d_r, d_z, d_recurrent_n, d_n = d_gates.chunk(4, -1)
    _tanh_backward.grad_input(1 - z, n, grad_input=d_n)
    torch.mul(d_n - torch.mul(d_n, r, out=d_recurrent_n), gated, out=d_r)
    _sigmoid_backward.grad_input(previous - n, z, grad_input=d_z)
    buffers = d_out, d_gates.unflatten(-1, (4, -1)), d_gates[..., :recurrent], z * keep
    later: tuple[Tensor, Tensor] | None = None  # from the following step
    w_rec = w_rec[:, :recurrent]
    for kept, d_step, each_gate, first_three, h_to_h in reversed(_split_by_step(keep, *buffers)):
        dh = d_step + direct
        if later is not None:
            later_d_gates, later_keep = later
            dh.addcmul_(matmul(later_d_gates, w_rec), later_keep)
        each_gate.mul_(dh.unsqueeze(-2))
        direct = dh.mul_(h_to_h)
        later = (first_three, kept)
    return d_gates, direct
