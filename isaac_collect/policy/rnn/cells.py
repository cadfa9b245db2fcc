"""What differs between an LSTM and a GRU outside the scan's loop. Gates are in torch's order.

`native` is torch's own step, whose gates are one kernel on a GPU. `fusable` spells it out for torch.compile, from the
input's and the previous output's share of the gates: `projected` is W_ih x + b_ih, and `recurrent` is W_hh h + b_hh.

`four_gates` gives the scan one matrix [4 * H, H + width] for a row of (old output, input, ones). `width` counts the
input and the ones, the first of which carries the bias. `zeros` is a large matrix from which the padding is cut.
"""

import torch
from torch import Tensor

State = tuple[Tensor, ...]


def _tanh(x: Tensor) -> Tensor:
    return 2 * (2 * x).sigmoid() - 1  # In compiled code, exp costs far less than tanh.


class LSTMCell:
    """The equations of an LSTM. Its gates are i, f, g and o."""

    state_names = ("h", "c")

    @staticmethod
    def four_gates(weights: list[Tensor], zeros: Tensor, width: int) -> Tensor:
        w_in, w_rec, b_in, b_rec = weights
        return torch.cat([w_rec, w_in, (b_in + b_rec)[:, None], zeros[:, : width - w_in.shape[1] - 1]], 1)

    @staticmethod
    def native(x: Tensor, state: State, weights: list[Tensor]) -> State:
        return torch.lstm_cell(x, state, *weights)

    @staticmethod
    def fusable(projected: Tensor, recurrent: Tensor, state: State) -> State:
        i, f, g, o = (projected + recurrent).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * _tanh(g)
        return o.sigmoid() * _tanh(c), c


class GRUCell:
    """The equations of a GRU. Its gates are r, z and n."""

    state_names = ("h",)

    @staticmethod
    def four_gates(weights: list[Tensor], zeros: Tensor, width: int) -> Tensor:
        """Returns the rows of r, z, and n's recurrent and input shares apart, since r scales only the first."""
        w_in, w_rec, b_in, b_rec = weights
        hidden = w_rec.shape[1]
        inputs = w_in.shape[1]
        blank = zeros[: 3 * hidden]
        padding = zeros[: 3 * hidden, : width - inputs - 1]
        recurrent_rz, recurrent_n = torch.cat([w_rec, blank[:, :inputs], b_rec[:, None], padding], 1).split(2 * hidden)
        input_rz, input_n = torch.cat([blank[:, :hidden], w_in, b_in[:, None], padding], 1).split(2 * hidden)
        return torch.cat([recurrent_rz + input_rz, recurrent_n, input_n])

    @staticmethod
    def native(x: Tensor, state: State, weights: list[Tensor]) -> State:
        return (torch.gru_cell(x, state[0], *weights),)

    @staticmethod
    def fusable(projected: Tensor, recurrent: Tensor, state: State) -> State:
        width = 2 * state[0].shape[-1]
        r, z = (projected[..., :width] + recurrent[..., :width]).sigmoid().chunk(2, -1)
        n = _tanh(projected[..., width:] + r * recurrent[..., width:])
        return (n + z * (state[0] - n),)


Cell = type[LSTMCell] | type[GRUCell]
CELLS: dict[str, Cell] = {"lstm": LSTMCell, "gru": GRUCell}
