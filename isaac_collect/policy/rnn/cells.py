"""The LSTM and GRU equations for one step, with their derivatives. Gates are in torch's order.

`projected` is the input's share of the gates, bias included. `recurrent` is the previous output's share.
`native` is torch's own form of the step, whose gates are one kernel on a GPU.
"""

import torch
from torch import Tensor

from isaac_collect.graphs.compiler import is_fused

State = tuple[Tensor, ...]

_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward.default, torch.ops.aten.tanh_backward.default


def matmul(a: Tensor, weight: Tensor) -> Tensor:
    """In the weight's precision, which is bf16 under autocast. The result has the precision of `a`."""
    return torch.bmm(a, weight) if a.dtype == weight.dtype else torch.bmm(a.to(weight.dtype), weight).to(a.dtype)


def _tanh(x: Tensor) -> Tensor:
    # Compiled code fuses the longer form, and exp costs it far less than tanh.
    return 2 * (2 * x).sigmoid() - 1 if is_fused() else x.tanh()


class LSTMCell:
    state_names = ("h", "c")
    has_recurrent_bias = False  # Its two biases add up to one.

    @staticmethod
    def native(x: Tensor, state: State, weights: list[Tensor]) -> State:
        return torch.lstm_cell(x, state, *weights)

    @staticmethod
    def forward(projected: Tensor, recurrent: Tensor, state: State) -> tuple[State, State]:
        """The new state, and what `backward` needs."""
        i, f, g, o = (projected + recurrent).chunk(4, -1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), _tanh(g), o.sigmoid()
        c = torch.addcmul(f * state[1], i, g)
        squashed = _tanh(c)
        return (o * squashed, c), (i, f, g, o, squashed, state[1])

    @staticmethod
    def backward(d_state: State, saved: State) -> tuple[Tensor, Tensor, tuple[Tensor | None, ...]]:
        """Gradients of `projected`, of `recurrent`, and of the old state where it is not through `recurrent`."""
        i, f, g, o, squashed, old_c = saved
        dh = d_state[0]
        dc = d_state[1] + _through_tanh(dh * o, squashed)
        d_gates = torch.cat(
            [
                _through_sigmoid(dc * g, i),
                _through_sigmoid(dc * old_c, f),
                _through_tanh(dc * i, g),
                _through_sigmoid(dh * squashed, o),
            ],
            -1,
        )
        return d_gates, d_gates, (None, dc * f)


class GRUCell:
    state_names = ("h",)
    has_recurrent_bias = True  # It sits inside the reset gate.

    @staticmethod
    def native(x: Tensor, state: State, weights: list[Tensor]) -> State:
        return (torch.gru_cell(x, state[0], *weights),)

    @staticmethod
    def forward(projected: Tensor, recurrent: Tensor, state: State) -> tuple[State, State]:
        width = 2 * state[0].shape[-1]
        r, z = (projected[..., :width] + recurrent[..., :width]).sigmoid().chunk(2, -1)
        gated = r * recurrent[..., width:]
        n = _tanh(projected[..., width:] + gated)
        kept = z * (state[0] - n)
        return (n + kept,), (r, z, n, gated, kept)

    @staticmethod
    def backward(d_state: State, saved: State) -> tuple[Tensor, Tensor, tuple[Tensor | None, ...]]:
        r, z, n, gated, kept = saved
        direct = d_state[0] * z
        through_n = d_state[0] - direct
        dn = _through_tanh(through_n, n)
        d_recurrent_n = dn * r
        dr, dz = (dn - d_recurrent_n) * gated, through_n * kept
        return torch.cat([dr, dz, dn], -1), torch.cat([dr, dz, d_recurrent_n], -1), (direct,)


Cell = type[LSTMCell] | type[GRUCell]
CELLS: dict[str, Cell] = {"lstm": LSTMCell, "gru": GRUCell}
