"""Picks the form of the scan's loop, and proves the Triton kernels on this machine before they train anything."""

import copy
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from isaac_collect.devices import make_generator
from isaac_collect.errors import UsageError, check_choice
from isaac_collect.policy.rnn.fused import FusedLoop, dot_precision
from isaac_collect.policy.rnn.recurrent import Recurrent, unroll_together
from isaac_collect.policy.rnn.scan import Loop
from isaac_collect.policy.rnn.stepwise import StepwiseLoop

RNN_KERNELS = ("auto", "triton", "torch")
_CHECKED_STEPS = 6
_OFF = "Turn it off with rnn_kernel=torch."


def choose_loop(rnn_kernel: str, cores: Sequence[Recurrent], envs: int, dtype: torch.dtype) -> Loop:
    """The loop for unrolling `cores` over `envs` envs at a time, with matmuls in `dtype`."""
    check_choice("rnn_kernel", rnn_kernel, RNN_KERNELS)
    if not cores or rnn_kernel == "torch" or (rnn_kernel == "auto" and cores[0].device.type != "cuda"):
        return StepwiseLoop()
    if obstacle := _obstacle(cores[0].device):
        if rnn_kernel == "triton":
            raise UsageError(f"rnn_kernel=triton cannot run here: {obstacle}. Use rnn_kernel=torch.")
        warnings.warn(
            f"The recurrent layers run in plain torch, which is slower: {obstacle}. rnn_kernel=torch silences this.",
            stacklevel=3,
        )
        return StepwiseLoop()
    _check_kernels(list(cores), envs, dtype)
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


def _check_kernels(cores: list[Recurrent], envs: int, dtype: torch.dtype) -> None:
    """Compare outputs and gradients with the plain form, at the real sizes, on made-up data with resets."""
    device, generator = cores[0].device, make_generator("kernel check", 0, cores[0].device)

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator, device=device)

    # Weights of our own choosing, since trained ones can magnify rounding, or pass no gradient at all.
    cores = [copy.deepcopy(core).requires_grad_() for core in cores]
    for parameter in (parameters := [p for core in cores for p in core.parameters()]):
        parameter.data = random(*parameter.shape) * parameter.shape[-1] ** -0.5
    xs = [random(_CHECKED_STEPS, envs, core.weights(0)[0].shape[1]).requires_grad_() for core in cores]
    memories = [{key: random(*x.shape) for key, x in core.fresh_memory(envs).items()} for core in cores]
    is_init, d_out = random(_CHECKED_STEPS, envs) > 1, [random(_CHECKED_STEPS, envs, c.hidden_dim) for c in cores]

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
        raise UsageError(f"The Triton kernel of the recurrent layers failed on {device}: {error}\n{_OFF}") from error
    difference = float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-6) for a, b in zip(found, expected)]).max())
    allowed = 5e-2 if dtype != torch.float32 else 1e-2 if dot_precision(dtype) == "tf32" else 1e-4
    if not difference <= allowed:
        raise UsageError(
            f"The Triton kernel of the recurrent layers differs from plain torch on {device}, by {difference:.2g} "
            f"of the result where rounding explains {allowed:.0e}. {_OFF}"
        )
