"""Picks the form of the scan's loop, and proves the Triton kernels on this machine before they train anything."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from isaac_collect.devices import make_generator
from isaac_collect.errors import UsageError, check_choice
from isaac_collect.policy.rnn.fused import FusedLoop, dot_precision
from isaac_collect.policy.rnn.recurrent import Recurrent, by_size
from isaac_collect.policy.rnn.scan import Layer, Loop, keep_factor, scan
from isaac_collect.policy.rnn.stepwise import StepwiseLoop

RNN_KERNELS = ("auto", "triton", "torch")
_CHECKED_STEPS = 6
_OFF = "Turn it off with rnn_kernel=torch."


def choose_loop(rnn_kernel: str, cores: Sequence[Recurrent], envs: int, dtype: torch.dtype, compile: bool) -> Loop:
    """The loop for unrolling `cores` over `envs` envs at a time, with matmuls in `dtype`."""
    check_choice("rnn_kernel", rnn_kernel, RNN_KERNELS)
    if not cores or rnn_kernel == "torch" or (rnn_kernel == "auto" and cores[0].device.type != "cuda"):
        return StepwiseLoop(compile)
    if obstacle := _obstacle(cores[0].device):
        if rnn_kernel == "triton":
            raise UsageError(f"rnn_kernel=triton cannot run here: {obstacle}. Use rnn_kernel=torch.")
        warnings.warn(
            f"The recurrent layers run in plain torch, which is slower: {obstacle}. rnn_kernel=torch silences this.",
            stacklevel=3,
        )
        return StepwiseLoop(compile)
    for group in by_size(cores):
        _check_kernels(cores[group[0]], len(group), envs, dtype)
    return FusedLoop()


def _obstacle(device: torch.device) -> str | None:
    try:
        from triton.runtime import JITFunction, driver

        from isaac_collect.policy.rnn import kernels

        if device.type != "cuda":
            interpreted = not isinstance(kernels.forward_steps, JITFunction)
            return None if interpreted else "without a GPU, Triton needs its interpreter (TRITON_INTERPRET=1)"
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or newer"
        driver.active.get_current_target()  # Builds Triton's launcher, which needs a C compiler and Python's headers.
    except Exception as error:
        return f"Triton does not start ({type(error).__name__}: {error})"
    return None


def _check_kernels(core: Recurrent, networks: int, envs: int, dtype: torch.dtype) -> None:
    """Compare values and gradients with the plain form, at the real sizes, on made-up data with resets."""
    generator, hidden = make_generator("kernel check", 0, core.device), core.hidden_dim
    gates, width = len(core.weights(0)[0]), 8

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return scale * torch.randn(networks, *shape, generator=generator, device=core.device)

    w_in, w_rec = random(gates, width, scale=width**-0.5), random(gates, hidden, scale=hidden**-0.5)
    bias = random(1, gates) if core.cell.has_recurrent_bias else None
    state = tuple(random(envs, hidden) for _ in core.cell.state_names)
    layer = Layer(random(_CHECKED_STEPS, envs, width), w_in.to(dtype), w_rec.to(dtype), bias, state)
    inputs = [x.requires_grad_() for x in (layer.x, layer.w_in, layer.w_rec, bias, *state) if x is not None]
    keep, d_out = keep_factor(random(_CHECKED_STEPS, envs)[0] > 1), random(_CHECKED_STEPS, envs, hidden)

    @torch.enable_grad()
    def results(loop: Loop) -> list[Tensor]:
        out = scan(loop, core.cell, layer, keep)
        return [x.detach().float() for x in (out, *torch.autograd.grad(out, inputs, d_out))]

    expected = results(StepwiseLoop(compile=False))
    try:
        found = results(FusedLoop())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UsageError(
            f"The Triton kernel of the recurrent layers failed on {core.device}: {error}\n{_OFF}"
        ) from error
    difference = float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-6) for a, b in zip(found, expected)]).max())
    allowed = 5e-2 if dtype != torch.float32 else 1e-2 if dot_precision(dtype) == "tf32" else 1e-4
    if not difference <= allowed:
        raise UsageError(
            f"The Triton kernel of the recurrent layers differs from plain torch on {core.device}, by {difference:.2g} "
            f"of the result where rounding explains {allowed:.0e}. {_OFF}"
        )
