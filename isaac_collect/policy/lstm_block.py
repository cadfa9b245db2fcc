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
    (h, c), w_rec = state, w_rec.mT
    gates = torch.bmm(x.flatten(1, 2), w_in.mT).unflatten(1, x.shape[1:3])
    out, old_h, old_c, squashed = (x.new_empty(*x.shape[:3], h.shape[-1]) for _ in range(4))
    buffers = gates, gates[..., : 2 * h.shape[-1]], *gates.chunk(4, -1), out, old_h, old_c, squashed
    for kept, all_four, i_and_f, i, f, g, o, new_h, h_in, c_in, tanh_c in zip(keep, *(b.unbind(1) for b in buffers)):
        all_four.baddbmm_(torch.mul(h, kept, out=h_in), w_rec)
        i_and_f.sigmoid_()
        c = (f * torch.mul(c, kept, out=c_in)).addcmul_(i, g.tanh_())
        h = torch.mul(o.sigmoid_(), torch.tanh(c, out=tanh_c), out=new_h)
    return out, (h.clone(), c), old_h, (gates, old_c, squashed)


def backward(
    cell: Cell, inputs: State, old_h: Tensor, saved: State, d_out: Tensor, d_state: State, needs_dx: bool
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
    steps = list(zip(keep, *(b.unbind(1) for b in buffers)))
    for kept, d_step, all_four, first_three, last, h_to_c, c_to_c in reversed(steps):
        dh = dh + d_step
        dc = torch.addcmul(dc, dh, h_to_c)
        first_three.mul_(dc.unsqueeze(-2))
        last.mul_(dh)
        dh, dc = torch.bmm(all_four, w_rec).mul_(kept), dc.mul_(c_to_c)
    flat = d_gates.flatten(1, 2)
    dx = torch.bmm(flat, w_in).view(x.shape) if needs_dx else None
    return dx, None, torch.bmm(flat.mT, x.flatten(1, 2)), torch.bmm(flat.mT, old_h.flatten(1, 2)), None, dh, dc
