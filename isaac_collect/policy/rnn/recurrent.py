"""Stacked LSTM and GRU layers whose memory is an argument: h (and c), each [n, layers, hidden]."""

import copy
import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isaac_collect.graphs.executor import is_fused
from isaac_collect.policy.rnn.cells import CELLS
from isaac_collect.policy.rnn.fused import FusedLoop, dot_precision
from isaac_collect.policy.rnn.scan import Layer, Loop, StepwiseLoop, keep_factor, scan
from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.rng import make_generator
from isaac_collect.utils.tensors import Leaves

_ALIGNMENT = 8  # Tensor cores want the inner dimension of a matmul in multiples of this.
RNN_KERNELS = ("auto", "triton", "torch")
_CHECKED_STEPS = 6  # the length of the sequences in `_check_kernels`
_HOW_TO_TURN_OFF = "Turn it off with rnn_kernel=torch."


class Recurrent(nn.Module):
    """A "core": a stack of LSTM or GRU layers that keeps no state. A call takes the memory and returns the new one."""

    def __init__(self, rnn_type: str, input_dim: int, hidden_dim: int, num_layers: int) -> None:
        super().__init__()
        self.cell = CELLS[rnn_type]
        self.hidden_dim = hidden_dim
        self.num_layers = num_layers
        # The names and the initial values of torch's own layers, so that checkpoints carry over.
        for name, parameter in getattr(nn, rnn_type.upper())(input_dim, hidden_dim, num_layers).named_parameters():
            self.register_parameter(name, parameter)

    @property
    def device(self) -> torch.device:
        return self.weights(0)[0].device

    def weights(self, layer: int) -> list[Tensor]:
        return [getattr(self, f"{name}_l{layer}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]

    def fresh_memory(self, n: int) -> Leaves:
        like = self.weights(0)[0]
        return {(name,): like.new_zeros(n, self.num_layers, self.hidden_dim) for name in self.cell.state_names}

    def forward(self, x: Tensor, memory: Leaves) -> tuple[Tensor, Leaves]:
        """Takes one step on x [n, D]. Returns the output [n, H] and the new memory."""
        states = []
        for layer in range(self.num_layers):
            w_in, w_rec, b_in, b_rec = weights = self.weights(layer)
            state = tuple(memory[name,][:, layer] for name in self.cell.state_names)
            if is_fused():
                state = self.cell.fusable(F.linear(x, w_in, b_in), F.linear(state[0], w_rec, b_rec), state)
            else:
                state = self.cell.native(x, state, weights)
            states.append(state)
            x = state[0]
        return x, {
            (name,): torch.stack(layers, 1) if len(layers) > 1 else layers[0].unsqueeze(1)
            for name, layers in zip(self.cell.state_names, zip(*states))
        }

    def trace(self, x: Tensor, memory: Leaves, is_init: Tensor) -> tuple[Tensor, list[Leaves]]:
        """Returns the outputs [K, B, H] for x [K, B, D], and the memory after each step."""
        outputs = []
        memories = []
        for step_input, keep in zip(x.unbind(0), keep_factor(is_init).unsqueeze(-1).unbind(0)):
            output, memory = self.forward(step_input, {key: state * keep for key, state in memory.items()})
            outputs.append(output)
            memories.append(memory)
        return torch.stack(outputs), memories


def _group_by_size(cores: Sequence[Recurrent]) -> list[list[int]]:
    """Returns the positions of the cores, in groups that can run side by side."""
    groups: dict[tuple, list[int]] = {}
    for position, core in enumerate(cores):
        groups.setdefault((core.cell, core.hidden_dim, core.num_layers), []).append(position)
    return list(groups.values())


def unroll_together(
    cores: Sequence[Recurrent],
    xs: Sequence[Tensor],
    memories: Sequence[Leaves],
    is_init: Tensor,
    loop: Loop,
    last_memory: bool = False,
) -> tuple[list[Tensor], list[Leaves]]:
    """Runs each core over its input [T, B, D]. Cores of one size share each step's matmul.

    Returns each core's outputs [T, B, H], and its last memory, which is empty without `last_memory`.
    """
    device = is_init.device.type
    keep = keep_factor(is_init)
    xs = list(xs)
    dtype = None
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    last: list[Leaves] = [{} for _ in cores]
    for group in _group_by_size(cores):
        group_cores = [cores[i] for i in group]
        first = cores[group[0]]
        states = []
        for depth in range(first.num_layers):
            layer = _stack_layer(group_cores, [xs[i] for i in group], [memories[i] for i in group], depth, dtype)
            outputs, state = scan(loop, first.cell, layer, keep)
            states.append(state)
            for position, output in zip(group, outputs.unbind(0)):
                xs[position] = output
        if last_memory:
            for name, layers in zip(first.cell.state_names, zip(*states)):
                for position, memory in zip(group, torch.stack(layers, 2).unbind(0)):
                    last[position][name,] = memory
    return xs, last


def _stack_layer(
    cores: list[Recurrent], xs: list[Tensor], memories: list[Leaves], depth: int, dtype: torch.dtype | None
) -> Layer:
    """Stacks the cores' inputs, weights and states. Inputs are padded with ones, and the first carries the bias."""
    cell = cores[0].cell
    hidden = cores[0].hidden_dim
    like = cores[0].weights(0)[0]
    width = (max(x.shape[-1] for x in xs) // _ALIGNMENT + 1) * _ALIGNMENT
    zeros = like.new_zeros(4 * hidden, max(hidden, width))
    ones = like.new_ones(*xs[0].shape[:-1], width)
    return Layer(
        x=torch.stack([torch.cat([x.to(like.dtype), ones[..., x.shape[-1] :]], -1) for x in xs]),
        weight=torch.stack([cell.four_gates(core.weights(depth), zeros, width) for core in cores]).to(dtype=dtype),
        state=tuple(torch.stack([memory[name,][:, depth] for memory in memories]) for name in cell.state_names),
    )


def choose_loop(rnn_kernel: str, cores: Sequence[Recurrent], envs: int, dtype: torch.dtype) -> Loop:
    """Returns the loop for unrolling `cores` over `envs` envs at a time, with matmuls in `dtype`.

    The Triton kernels are compared with plain torch on this device before they train anything.
    """
    check_choice("rnn_kernel", rnn_kernel, RNN_KERNELS)
    if not cores or rnn_kernel == "torch" or (rnn_kernel == "auto" and cores[0].device.type != "cuda"):
        return StepwiseLoop()
    obstacle = _why_triton_cannot_run(cores[0].device)
    if obstacle:
        if rnn_kernel == "triton":
            raise UsageError(f"rnn_kernel=triton cannot run here: {obstacle}. Use rnn_kernel=torch.")
        warnings.warn(
            f"The recurrent layers run in plain torch, which is slower: {obstacle}. rnn_kernel=torch silences this.",
            stacklevel=3,
        )
        return StepwiseLoop()
    _check_kernels(list(cores), envs, dtype)
    return FusedLoop()


def _why_triton_cannot_run(device: torch.device) -> str | None:
    try:
        from triton.runtime import JITFunction, driver

        from isaac_collect.policy.rnn import kernels

        if device.type != "cuda":
            interpreted = not isinstance(kernels.forward_steps, JITFunction)
            if interpreted:
                return None
            return "without a GPU, Triton needs its interpreter (TRITON_INTERPRET=1)"
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or newer"
        driver.active.get_current_target()  # Builds Triton's launcher, which needs a C compiler and Python's headers.
    except Exception as error:
        return f"Triton does not start ({type(error).__name__}: {error})"
    return None


def _check_kernels(cores: list[Recurrent], envs: int, dtype: torch.dtype) -> None:
    """Compares the kernels' outputs and gradients with plain torch, at the real sizes, on random data with resets."""
    device = cores[0].device
    generator = make_generator("kernel check", 0, cores[0].device)

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator, device=device)

    # Random weights, since trained ones can magnify rounding, or pass no gradient at all.
    cores = [copy.deepcopy(core).requires_grad_() for core in cores]
    parameters = [p for core in cores for p in core.parameters()]
    for parameter in parameters:
        parameter.data = random(*parameter.shape) * parameter.shape[-1] ** -0.5
    xs = [random(_CHECKED_STEPS, envs, core.weights(0)[0].shape[1]).requires_grad_() for core in cores]
    memories = [{key: random(*x.shape) for key, x in core.fresh_memory(envs).items()} for core in cores]
    is_init = random(_CHECKED_STEPS, envs) > 1
    d_out = [random(_CHECKED_STEPS, envs, c.hidden_dim) for c in cores]

    @torch.enable_grad()
    def results(loop: Loop) -> list[Tensor]:
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False):
            outputs, _ = unroll_together(cores, xs, memories, is_init, loop)
        return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs, [*xs, *parameters], d_out))]

    expected = results(StepwiseLoop())
    try:
        found = results(FusedLoop())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UsageError(
            f"The Triton kernel of the recurrent layers failed on {device}: {error}\n{_HOW_TO_TURN_OFF}"
        ) from error
    difference = float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-6) for a, b in zip(found, expected)]).max())
    if dtype != torch.float32:
        allowed = 5e-2
    elif dot_precision(dtype) == "tf32":
        allowed = 1e-2
    else:
        allowed = 1e-4
    if not difference <= allowed:
        raise UsageError(
            f"The Triton kernel of the recurrent layers differs from plain torch on {device}, by {difference:.2g} "
            f"of the result where rounding explains {allowed:.0e}. {_HOW_TO_TURN_OFF}"
        )
