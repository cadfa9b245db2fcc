"""A block of the scan for an uncompiled LSTM: the equations of `cells.py`, in half the kernels.

Each op writes straight into the block's buffers, and all of the backward pass that does not depend on a later step is
done once per block. Inductor would turn these writes into copies, so compiled code keeps the plain form.
"""

import torch
from torch import Tensor

from isaac_collect.policy.cells import Cell, State

_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


def forward(
    cell: Cell, x: Tensor, keep: Tensor, w_in: Tensor, w_rec: Tensor, bias: None, state: State
) -> tuple[Tensor, State, Tensor, State]:
    (h, c), width = state, w_rec.shape[-1]
    # Each step's input sits beside the old output, so one matmul gives the gates. One sigmoid then serves all four,
    # since tanh(a) = 2 * sigmoid(2 * a) - 1.
    weight = torch.cat([w_rec, w_in], -1)
    weight[:, 2 * width : 3 * width] *= 2
    weight, low, high = weight.mT, x.new_full((), -1.0), x.new_ones(())
    joined, gates = (x.new_empty(*x.shape[:3], size) for size in weight.shape[1:])
    joined[..., width:] = x
    out, old_c, squashed = (x.new_empty(*x.shape[:3], width) for _ in range(3))
    buffers = joined, joined[..., :width], gates, *gates.chunk(4, -1), out, old_c, squashed
    for kept, both, old_h, all_four, i, f, g, o, new_h, c_in, tanh_c in zip(keep, *(b.unbind(1) for b in buffers)):
        torch.mul(h, kept, out=old_h)
        torch.sigmoid(torch.bmm(both, weight), out=all_four)
        c = (f * torch.mul(c, kept, out=c_in)).addcmul_(i, torch.lerp(low, high, g, out=g))
        h = torch.mul(o, torch.tanh(c, out=tanh_c), out=new_h)
    return out, (h.clone(), c), joined, (gates, old_c, squashed)


def backward(
    cell: Cell, inputs: State, joined: Tensor, saved: State, d_out: Tensor, d_state: State, needs_dx: bool
) -> tuple[Tensor | None, ...]:
    (x, keep, w_in, w_rec), (gates, old_c, squashed), (dh, dc) = inputs, saved, d_state
    i, f, g, o = gates.chunk(4, -1)
    # First each gate's derivative per unit of dc (of dh, for the output gate). The loop then only scales them.
    d_gates = torch.empty_like(gates)
    d_i, d_f, d_g, d_o = d_gates.chunk(4, -1)
    _through_sigmoid.grad_input(g, i, grad_input=d_i)
    _through_sigmoid.grad_input(old_c, f, grad_input=d_f)
    _through_tanh.grad_input(i, g, grad_input=d_g)
    _through_sigmoid.grad_input(squashed, o, grad_input=d_o)
    from_dc = d_gates.unflatten(-1, (4, -1))[..., :3, :]
    buffers = d_out, d_gates, from_dc, d_o, _through_tanh.default(o, squashed), f * keep
    kept_later = torch.ones_like(keep[0])
    for kept, d_step, all_four, first_three, last, h_to_c, c_to_c in reversed(
        list(zip(keep, *(b.unbind(1) for b in buffers)))
    ):
        dh = torch.addcmul(d_step, dh, kept_later)
        dc = torch.addcmul(dc, dh, h_to_c)
        first_three.mul_(dc.unsqueeze(-2))
        last.mul_(dh)
        dh, dc, kept_later = torch.bmm(all_four, w_rec), dc.mul_(c_to_c), kept
    flat = d_gates.flatten(1, 2)
    dx = torch.bmm(flat, w_in).view(x.shape) if needs_dx else None
    d_w_rec, d_w_in = torch.bmm(flat.mT, joined.flatten(1, 2)).split([w_rec.shape[-1], w_in.shape[-1]], -1)
    return dx, None, d_w_in, d_w_rec, None, dh.mul_(kept_later), dc
