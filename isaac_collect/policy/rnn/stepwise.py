"""The scan's loop in plain torch. It runs on any device, and is the reference for the Triton kernels.

Each op writes straight into the block's buffers. In the backward pass, the gates' derivatives are first worked out
for all steps at once, per unit of the gradient that reaches them, so that the loop only has to scale them.
"""

from typing import Any

import torch
from torch import Tensor

from isaac_collect.devices import rows_per_pass
from isaac_collect.policy.rnn.cells import Cell, LSTMCell, State
from isaac_collect.policy.rnn.scan import Layer, matmul

_FEWEST_STEPS = 8
_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


class StepwiseLoop:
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


def _steps(keep: Tensor, *buffers: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(keep, *(buffer.unbind(1) for buffer in buffers)))


def _lstm_forward(
    keep: Tensor, weight: Tensor, joined: Tensor, gates: Tensor, out: Tensor, h: Tensor, c: Tensor
) -> tuple[State, list[Tensor]]:
    # One sigmoid serves all four gates, since tanh(a) = 2 * sigmoid(2 * a) - 1.
    weight, low, high = weight.clone().mT, out.new_full((), -1.0), out.new_ones(())
    weight.chunk(4, -1)[2].mul_(2)
    old_c, squashed = torch.empty_like(out), torch.empty_like(out)
    buffers = joined, joined[..., : h.shape[-1]], gates, *gates.chunk(4, -1), out, old_c, squashed
    for kept, both, old_h, all_four, i, f, g, o, new_h, c_in, tanh_c in _steps(keep, *buffers):
        torch.mul(h, kept, out=old_h)
        torch.sigmoid(matmul(both, weight), out=all_four)
        c = (f * torch.mul(c, kept, out=c_in)).addcmul_(i, torch.lerp(low, high, g, out=g))
        h = torch.mul(o, torch.tanh(c, out=tanh_c), out=new_h)
    return (h, c), [gates, old_c, squashed]


def _lstm_backward(
    keep: Tensor, w_rec: Tensor, d_out: Tensor, gates: Tensor, old_c: Tensor, squashed: Tensor, dh: Tensor, dc: Tensor
) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, -1)
    d_gates = torch.empty_like(gates)
    d_i, d_f, d_g, d_o = d_gates.chunk(4, -1)
    _through_sigmoid.grad_input(g, i, grad_input=d_i)
    _through_sigmoid.grad_input(old_c, f, grad_input=d_f)
    _through_tanh.grad_input(i, g, grad_input=d_g)
    _through_sigmoid.grad_input(squashed, o, grad_input=d_o)  # per unit of dh; the other three per unit of dc
    from_dc = d_gates.unflatten(-1, (4, -1))[..., :3, :]
    buffers = d_out, d_gates, from_dc, d_o, _through_tanh.default(o, squashed), f * keep
    later = None
    for kept, d_step, all_four, first_three, last, h_to_c, c_to_c in reversed(_steps(keep, *buffers)):
        dh = d_step + dh if later is None else torch.addcmul(d_step, matmul(later[0], w_rec), later[1])
        dc = torch.addcmul(dc, dh, h_to_c)
        first_three.mul_(dc.unsqueeze(-2))
        last.mul_(dh)
        dc, later = dc.mul_(c_to_c), (all_four, kept)
    return d_gates, dc


def _gru_forward(
    keep: Tensor, weight: Tensor, joined: Tensor, gates: Tensor, out: Tensor, h: Tensor
) -> tuple[State, list[Tensor]]:
    hidden, weight = h.shape[-1], weight.mT
    previous = joined[..., :hidden]
    buffers = joined, previous, gates[..., : 2 * hidden], *gates.chunk(4, -1), out
    for kept, both, old_h, first_two, r, z, gated, n, new_h in _steps(keep, *buffers):
        torch.mul(h, kept, out=old_h)
        raw_two, recurrent_n, input_n = matmul(both, weight).split_with_sizes([2 * hidden, hidden, hidden], -1)
        torch.sigmoid(raw_two, out=first_two)
        torch.tanh(torch.mul(r, recurrent_n, out=gated) + input_n, out=n)
        h = torch.lerp(n, old_h, z, out=new_h)
    return (h,), [gates, previous]


def _gru_backward(
    keep: Tensor, w_rec: Tensor, d_out: Tensor, gates: Tensor, previous: Tensor, direct: Tensor
) -> tuple[Tensor, Tensor]:
    r, z, gated, n = gates.chunk(4, -1)
    d_gates, recurrent = torch.empty_like(gates), 3 * n.shape[-1]  # The fourth gate does not read the old output.
    d_r, d_z, d_recurrent_n, d_n = d_gates.chunk(4, -1)
    _through_tanh.grad_input(1 - z, n, grad_input=d_n)
    torch.mul(d_n - torch.mul(d_n, r, out=d_recurrent_n), gated, out=d_r)
    _through_sigmoid.grad_input(previous - n, z, grad_input=d_z)
    buffers = d_out, d_gates.unflatten(-1, (4, -1)), d_gates[..., :recurrent], z * keep
    later, w_rec = None, w_rec[:, :recurrent]
    for kept, d_step, each_gate, first_three, h_to_h in reversed(_steps(keep, *buffers)):
        dh = d_step + direct
        if later is not None:
            dh.addcmul_(matmul(later[0], w_rec), later[1])
        each_gate.mul_(dh.unsqueeze(-2))
        direct, later = dh.mul_(h_to_h), (first_three, kept)
    return d_gates, direct
