"""Installs values.cpp, and supplies what torch has for CUDA alone."""

import contextlib
import ctypes
import os

import torch

_library = torch.library.Library("aten", "IMPL")


def patch(_):
    ctypes.CDLL(os.path.join(os.environ["STANDIN_BUILD"], "values.so")).standin_install()
    torch.backends.cudnn.enabled = False
    torch._C._jit_set_texpr_fuser_enabled(False)  # TorchScript would build kernels that nothing here can compute.
    torch.cuda._device_count_nvml = lambda: -1
    recurrent = (
        _thnn_fused_lstm_cell,
        _thnn_fused_lstm_cell_backward_impl,
        _thnn_fused_gru_cell,
        _thnn_fused_gru_cell_backward,
    )
    for kernel in (*recurrent, _fused_rms_norm_backward):
        _library.impl(kernel.__name__, kernel, "CPU")
    _gloo_for_nccl()


@contextlib.contextmanager
def unseen():
    """The program's modes must not see the stand-in's own ops."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def alias(tensor, device):
    """The same memory, as a tensor on another device. It does not keep that memory alive."""
    with unseen():
        extent = (
            1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
        )
        size = extent * tensor.element_size()
        storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), torch.device(device), size)
        return torch.empty(0, dtype=tensor.dtype, device=device).set_(storage, 0, tensor.shape, tensor.stride())


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _thnn_fused_lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


def _thnn_fused_lstm_cell_backward_impl(d_hy, d_cy, cx, cy, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    d_hy, d_cy = (torch.zeros_like(cy) if d is None else d for d in (d_hy, d_cy))
    d_c = d_hy * o * (1 - cy.tanh() ** 2) + d_cy
    d_gates = torch.cat(
        [d_c * g * i * (1 - i), d_c * cx * f * (1 - f), d_c * i * (1 - g * g), d_hy * cy.tanh() * o * (1 - o)], 1
    )
    return d_gates, d_c * f, d_gates.sum(0)


def _thnn_fused_gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    (ir, iz, i_n), (hr, hz, hn) = (
        _biased(input_gates, input_bias).chunk(3, 1),
        _biased(hidden_gates, hidden_bias).chunk(3, 1),
    )
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (i_n + r * hn).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hn], 1)


def _thnn_fused_gru_cell_backward(d_hy, workspace, has_bias):
    r, z, n, hx, hn = workspace.chunk(5, 1)
    d_n, d_z = d_hy * (1 - z) * (1 - n * n), d_hy * (hx - n) * z * (1 - z)
    d_r = d_n * hn * r * (1 - r)
    d_input, d_hidden = torch.cat([d_r, d_z, d_n], 1), torch.cat([d_r, d_z, d_n * r], 1)
    return d_input, d_hidden, d_hy * z, d_input.sum(0), d_hidden.sum(0)


def _fused_rms_norm_backward(d_out, x, shape, rstd, weight, wanted):
    dims = tuple(range(-len(shape), 0))
    unit, d_unit = x * rstd, d_out if weight is None else d_out * weight
    return rstd * (d_unit - unit * (d_unit * unit).mean(dims, keepdim=True)), (d_out * unit).reshape(-1, *shape).sum(0)


def _gloo_for_nccl():
    """Gloo takes CUDA tensors through the host. Unlike NCCL's, its collectives cannot be captured."""
    start = torch.distributed.init_process_group

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        return start("gloo", *args, **kwargs)

    torch.distributed.init_process_group = init_process_group
