"""Both forms of the scan against torch's own layers. Without a GPU, the kernels run in Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from support import GRAPH_MODES, TESTS, Meter, ScriptedEnv, needs_cuda, not_on_the_standin, small_policy, train
from torch import nn

import isaac_collect as ic
from isaac_collect.policy.rnn import fused, scan
from isaac_collect.policy.rnn.fused import FusedLoop
from isaac_collect.policy.rnn.recurrent import Recurrent, unroll_together
from isaac_collect.policy.rnn.scan import StepwiseLoop

ON_GPU = torch.cuda.is_available()
TRITON_DEVICE = "cuda" if ON_GPU else "cpu"
needs_triton = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="needs Triton; see `make test-kernels`"
)
FORMS = ["short blocks", "one block", pytest.param("triton", marks=[needs_triton, pytest.mark.cuda])]


def with_torch(layers, x, memory, is_init):
    """One step at a time through torch's own layers, in float64."""
    state, outputs = [m.double().transpose(0, 1) for m in memory.values()], []
    for t in range(len(x)):
        state = [(s * ~is_init[t, :, None]).contiguous() for s in state]
        output, state = layers(x[t : t + 1].double(), tuple(state) if len(state) > 1 else state[0])
        state = state if isinstance(state, tuple) else [state]
        outputs.append(output[0])
    return torch.stack(outputs)


def check_against_torch(loop, kind, steps, envs, hidden, depth, device, tolerance=2e-5):
    widths, is_init = (3, 8), torch.rand(steps, envs, device=device) < 0.2
    cores = [Recurrent(kind, width, hidden, depth).to(device) for width in widths]
    xs = [torch.randn(steps, envs, width, device=device, requires_grad=True) for width in widths]
    memories = [{k: torch.randn_like(m).requires_grad_() for k, m in core.fresh_memory(envs).items()} for core in cores]
    for core, x, memory, ours in zip(cores, xs, memories, unroll_together(cores, xs, memories, is_init, loop)[0]):
        layers = getattr(nn, kind.upper())(x.shape[-1], hidden, depth).to(device, torch.float64)
        layers.load_state_dict(core.state_dict())
        theirs, upstream, inputs = with_torch(layers, x, memory, is_init), torch.randn_like(ours), [x, *memory.values()]
        # The graph is kept, so the second core's gradients come from a second backward pass through the same scan.
        found = torch.autograd.grad(ours, [*inputs, *core.parameters()], upstream, retain_graph=True)
        expected = torch.autograd.grad(theirs, [*inputs, *layers.parameters()], upstream.double())
        for a, b in zip((ours, *found), (theirs, *expected)):
            assert (a - b).abs().max() <= tolerance * b.abs().max()


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_the_scan_and_its_gradients_match_torchs_layers(kind, form, seed, monkeypatch):
    monkeypatch.setattr("isaac_collect.policy.rnn.scan.rows_per_pass", lambda *_: 1 if form == "short blocks" else 4096)
    torch.manual_seed(seed)
    loop, device, longest = (FusedLoop(), TRITON_DEVICE, 9) if form == "triton" else (StepwiseLoop(), "cpu", 30)
    check_against_torch(loop, kind, *(int(torch.randint(1, high, ())) for high in (longest, 6, 9, 4)), device)


@needs_triton
@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.long  # test-kernels runs it too.
@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize(("envs", "hidden"), [(19, 37), (3, 70), (131, 67)])
def test_the_kernels_match_with_sizes_that_fill_no_tile(kind, envs, hidden):
    torch.manual_seed(0)
    check_against_torch(FusedLoop(), kind, 3, envs, hidden, 1, TRITON_DEVICE)


@needs_triton
@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_kernels_pass_state_and_gradients_from_block_to_block(kind, monkeypatch):
    monkeypatch.setattr(FusedLoop, "block_steps", lambda *_: 2)
    torch.manual_seed(0)
    check_against_torch(FusedLoop(), kind, 5, 3, 7, 1, TRITON_DEVICE)


@pytest.fixture
def set_tf32():
    before = torch.get_float32_matmul_precision()
    yield lambda is_on: torch.set_float32_matmul_precision("high" if is_on else "highest")
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@not_on_the_standin("races between a kernel's threads")
@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    "sizes", [pytest.param(s, marks=needs_cuda) for s in [(24, 1024, 256, 1), (64, 1000, 64, 1), (128, 4, 1024, 2)]]
)
def test_the_kernels_match_at_full_size_where_a_race_would_show(kind, tf32, sizes, set_tf32):
    set_tf32(tf32)
    torch.manual_seed(0)
    check_against_torch(FusedLoop(), kind, *sizes, "cuda", 5e-3 if tf32 else 2e-5)


def test_a_weight_gradient_in_pieces_is_the_same_sum(monkeypatch):
    assert scan.num_sum_pieces(24 * 1024, 32, torch.device("cuda")) == 8
    assert scan.num_sum_pieces(7 * 1009, 2, torch.device("cuda")) == 7
    monkeypatch.setattr(scan, "num_sum_pieces", lambda *_: 5)
    d_gates, inputs = torch.randn(2, 3, 10, 8), torch.randn(2, 3, 10, 7)
    torch.testing.assert_close(scan.weight_gradient(d_gates, inputs), torch.einsum("gtbm,gtbn->gmn", d_gates, inputs))


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", *GRAPH_MODES])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_training_through_the_kernels_equals_training_in_plain_torch(mode, kind):
    policies = []
    for kernel in ("torch", "triton"):
        env = ScriptedEnv.random(device=TRITON_DEVICE)
        policies.append(small_policy(env, kind))
        options = {"optimizer": "sgd", "learning_rate": 0.1, "schedule": "fixed", "num_learning_epochs": 1}
        _, ppo, stats = train(env, policies[-1], 2, mode, 3, rnn_kernel=kernel, **options)
    assert isinstance(ppo._unroller.loop, FusedLoop) and stats[-1]["first_ratio_error"] < 1e-4
    torch.testing.assert_close(policies[0].state_dict(), policies[1].state_dict(), atol=1e-5, rtol=0)


@needs_triton
@pytest.mark.cuda
@pytest.mark.parametrize("backward", [False, True])
def test_a_kernel_that_gives_other_results_is_refused_at_start_up(backward, monkeypatch, set_tf32):
    launch = fused._launch

    def faulty(is_backward, buffers, *rest):
        launch(is_backward, buffers, *rest)
        if is_backward == backward:
            buffers[-1 if backward else -2][0, 1, 0] *= 1.05

    monkeypatch.setattr(fused, "_launch", faulty)
    set_tf32(False)  # Its rounding would explain so small a fault.
    env = ScriptedEnv.random(device=TRITON_DEVICE)
    with pytest.raises(ic.UsageError, match="differs from plain torch.*rnn_kernel=torch"):
        train(env, small_policy(env, "lstm"), 0, rnn_kernel="triton")


def test_a_kernel_that_cannot_run_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    env = ScriptedEnv.random()
    with pytest.raises(ic.UsageError, match="Triton does not start.*rnn_kernel=torch"):
        train(env, small_policy(env, "gru"), 0, rnn_kernel="triton")


@needs_triton
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_recurrent_layers_of_a_minibatch_take_at_most_120_launches(kind, monkeypatch):
    """1,024 envs, 24 steps, 256 units, actor and critic. Meta tensors are split as a GPU's are, and cost nothing."""
    from isaac_collect.policy.rnn import kernels

    class Counted:
        def __getitem__(self, grid):
            return lambda *args, **options: setattr(meter, "ops", meter.ops + 1)

    for name in ("forward_steps", "backward_steps"):
        monkeypatch.setattr(kernels, name, Counted())
    for name in ("_forward", "_backward"):  # The meter cannot look into a registered op.
        monkeypatch.setattr(fused, name, getattr(fused, name)._init_fn)
    with torch.device("meta"):
        cores = [Recurrent(kind, width, 256, 1) for width in (48, 72)]
        xs, is_init = [torch.randn(24, 1024, width) for width in (48, 72)], torch.rand(24, 1024) < 0.1
        memories, upstream = [core.fresh_memory(1024) for core in cores], [torch.randn(24, 1024, 256)] * 2
    with Meter() as meter:
        outputs, _ = unroll_together(cores, xs, memories, is_init, FusedLoop())
        torch.autograd.grad(outputs, [p for core in cores for p in core.parameters()], upstream)
    print("launches:", meter.ops)
    assert 48 < meter.ops <= 120


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("capability", [86, 89, 90, 120])
def test_the_kernels_build_without_spills(capability):
    script = TESTS / "build_kernels.py"
    options = {"env": os.environ | {"TRITON_INTERPRET": "0"}, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, script, str(capability)], **options)
    assert result.returncode == 0, result.stdout + result.stderr
