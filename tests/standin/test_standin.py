"""Checks the stand-in against the CPU, and against CUDA's documented rules."""

import copy
import subprocess
import sys

import pytest
import torch
import warp as wp
from torch import nn

import standin


def test_training_equals_the_cpus():
    torch.manual_seed(0)
    x = torch.randn(5, 7, 6)
    for net in (
        nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.ELU(), nn.RMSNorm(9, 1e-6), nn.BatchNorm1d(7)),
        nn.LSTM(6, 4),
        nn.GRU(6, 4),
        nn.Conv2d(5, 2, 3),
    ):
        results = []
        for device in ("cpu", "cuda"):
            module = copy.deepcopy(net).to(device)
            optimizer = torch.optim.Adam(module.parameters(), fused=device == "cuda")
            for _ in range(3):
                y = module(x.to(device))
                y = y[0] if isinstance(y, tuple) else y
                optimizer.zero_grad()
                (y[y > 0].add(1).lgamma().mean() + y.cumsum(0).sort(-1).values[..., 0].mean()).backward()
                nn.utils.clip_grad_norm_(module.parameters(), 1.0)
                optimizer.step()
            results.append([p.detach().cpu() for p in module.parameters()])
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_launches_waits_and_uploads_are_counted():
    x = torch.ones(8, device="cuda")
    with standin.measured() as seen:
        (x * 2 + 1).sum().item()
    assert (seen["launches"], seen["syncs"]) == (4, 1), seen
    with standin.measured() as seen:
        x[x > 0]
        x[[1, 2]]
    assert (seen["syncs"], seen["uploads"]) == (2, 1), seen
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(8)


def test_python_is_charged_only_where_the_device_would_wait_for_it():
    def python_and_a_long_kernel(kernel_first):
        with standin.measured() as seen:
            if kernel_first:
                standin.runtime.standin_charge_graph(1, 1000.0)
            sum(range(10**6))
            if not kernel_first:
                standin.runtime.standin_charge_graph(1, 1000.0)
            torch.cuda.synchronize()
        assert seen["forecast_seconds"] == pytest.approx(1000, abs=1e-4)
        return (seen["with_host_seconds"] - 1000) / seen["cpu_seconds"]  # the share of the Python that counts

    assert python_and_a_long_kernel(kernel_first=True) < 0.2
    assert python_and_a_long_kernel(kernel_first=False) > 0.8


def test_a_graph_freezes_python_and_draws_anew():
    x, noise, graph, scale = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph(), [1.0]
    with torch.cuda.graph(graph):
        x.add_(torch.ones_like(x) * scale[0])
        noise.copy_(torch.randn_like(x))
    assert x.sum() == 0  # A capture runs nothing.
    scale[0], draws = 5.0, []
    torch.manual_seed(1)
    with standin.measured() as seen:
        for _ in range(2):
            graph.replay()
            draws.append(noise.clone())
    assert x.tolist() == [2.0] * 4 and seen["graph_launches"] == 2 and seen["syncs"] == 0
    torch.manual_seed(1)
    assert all(torch.equal(draw, torch.randn_like(x)) for draw in draws) and not torch.equal(*draws)


def test_a_compiled_function_is_one_launch():
    x = torch.randn(33, 7)
    function = lambda x: (nn.functional.elu(x).tanh() * 2).sum(-1).exp()  # noqa: E731
    fused = torch.compile(function)
    torch.testing.assert_close(fused(x.cuda()).cpu(), function(x))
    on_device = x.cuda()
    with standin.measured() as seen:
        fused(on_device)
    assert seen["launches"] == 1, seen


@wp.kernel
def add_one(x: wp.array(dtype=float)):
    x[wp.tid()] += 1.0


def test_warp_is_captured_only_on_torchs_stream():
    wp.init()
    x, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    array = wp.from_torch(x)
    with torch.cuda.graph(graph):
        wp.launch(add_one, 3, [array], device="cuda:0")  # On Warp's own stream: it runs now, and is not recorded.
        with wp.ScopedStream(wp.stream_from_torch()):
            wp.launch(add_one, 3, [array], device="cuda:0")
        x.mul_(10)
    graph.replay()
    assert x.tolist() == [20.0] * 3, x


def test_a_read_in_a_capture_is_refused():
    code = "import torch\nx = torch.ones(4).cuda()\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): x.nonzero()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)  # It spoils its process.
    assert done.returncode and "capture" in done.stderr
