"""Stacked LSTM and GRU layers whose memory is an argument: h (and c), each [n, layers, hidden]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isaac_collect.graphs.compiler import is_fused
from isaac_collect.policy.cells import CELLS, LSTMCell
from isaac_collect.policy.scan import keep_factor, scan
from isaac_collect.tensors import Leaves

_ALIGNMENT = 8  # Tensor cores want the inner dimension of a matmul in multiples of this.


class Recurrent(nn.Module):
    def __init__(self, kind: str, input_dim: int, hidden_dim: int, num_layers: int) -> None:
        super().__init__()
        self.cell, self.hidden_dim, self.num_layers = CELLS[kind], hidden_dim, num_layers
        # The names and the initial values of torch's own layers, so that checkpoints carry over.
        for name, parameter in getattr(nn, kind.upper())(input_dim, hidden_dim, num_layers).named_parameters():
            self.register_parameter(name, parameter)

    @property
    def size(self) -> tuple:
        return self.cell, self.hidden_dim, self.num_layers

    def weights(self, layer: int) -> list[Tensor]:
        return [getattr(self, f"{name}_l{layer}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]

    def fresh_memory(self, n: int) -> Leaves:
        like = self.weights(0)[0]
        return {(name,): like.new_zeros(n, self.num_layers, self.hidden_dim) for name in self.cell.state_names}

    def forward(self, x: Tensor, memory: Leaves) -> tuple[Tensor, Leaves]:
        """One step."""
        states = []
        for layer in range(self.num_layers):
            w_in, w_rec, b_in, b_rec = weights = self.weights(layer)
            state = tuple(memory[name,][:, layer] for name in self.cell.state_names)
            if is_fused():
                state, _ = self.cell.forward(F.linear(x, w_in, b_in), F.linear(state[0], w_rec, b_rec), state)
            else:
                state = self.cell.native(x, state, weights)
            states.append(state)
            x = state[0]
        return x, {
            (name,): torch.stack(layers, 1) if len(layers) > 1 else layers[0].unsqueeze(1)
            for name, layers in zip(self.cell.state_names, zip(*states))
        }

    def trace(self, x: Tensor, memory: Leaves, is_init: Tensor) -> tuple[Tensor, list[Leaves]]:
        """x [K, B, D] -> the outputs [K, B, H], and the memory after each step."""
        outputs, memories = [], []
        for step_input, keep in zip(x.unbind(0), keep_factor(is_init).unsqueeze(-1).unbind(0)):
            output, memory = self.forward(step_input, {key: state * keep for key, state in memory.items()})
            outputs.append(output)
            memories.append(memory)
        return torch.stack(outputs), memories


def unroll_together(
    cores: Sequence[Recurrent], xs: Sequence[Tensor], memories: Sequence[Leaves], is_init: Tensor, compile: bool
) -> Sequence[Tensor]:
    """Run cores of one size over [T, B, D] inputs, with one batched matmul per step for all of them."""
    device = is_init.device.type
    dtype = torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    for layer in range(cores[0].num_layers):
        x, w_in, w_rec, bias, state = _side_by_side(cores, layer, xs, memories)
        xs = scan(cores[0].cell, x, is_init, w_in.to(dtype=dtype), w_rec.to(dtype=dtype), bias, state, compile).unbind(
            0
        )
    return xs


def _side_by_side(cores: Sequence[Recurrent], layer: int, xs: Sequence[Tensor], memories: Sequence[Leaves]) -> tuple:
    """Stack inputs, weights and states. Inputs are padded with ones, of which the first carries the bias."""
    cell = cores[0].cell
    width = (max(x.shape[-1] for x in xs) // _ALIGNMENT + 1) * _ALIGNMENT
    w_in, w_rec, b_in, b_rec = zip(*(core.weights(layer) for core in cores))
    if cell is LSTMCell:  # A GRU's recurrent bias sits inside its reset gate, and cannot be folded in.
        b_in = tuple(a + b for a, b in zip(b_in, b_rec))
    return (
        torch.stack([F.pad(x.to(w_rec[0].dtype), (0, width - x.shape[-1]), value=1.0) for x in xs]),
        torch.stack([F.pad(torch.cat([w, b[:, None]], 1), (0, width - w.shape[1] - 1)) for w, b in zip(w_in, b_in)]),
        torch.stack(w_rec),
        None if cell is LSTMCell else torch.stack(b_rec).unsqueeze(1),
        tuple(torch.stack([memory[name,][:, layer] for memory in memories]) for name in cell.state_names),
    )
