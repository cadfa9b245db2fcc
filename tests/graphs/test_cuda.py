"""What only a GPU can show. The other files run their tests on it too, as the mode `cuda_graph`."""

import subprocess
import sys
import warnings

import pytest
import torch
from support import KINDS, TESTS, ScriptedEnv, Walk, needs_cuda, small_policy, starts, train

import isaac_collect as ic

pytestmark = needs_cuda


@pytest.mark.parametrize("rnn", KINDS)
@pytest.mark.parametrize("order", [None, "shuffle", "failures"])
def test_an_iteration_waits_for_the_device_only_in_its_two_reads(rnn, order):
    never = torch.zeros(1, 6, dtype=torch.bool)
    env = Walk(device="cuda") if order else ScriptedEnv(never, never, "cuda")
    options = {"reset_inputs": order and ic.ResetDataset(starts(50), order)}
    collector, ppo, _ = train(env, small_policy(env, rnn, normalize_obs=True), 2, "cuda_graph", 10, options)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ppo.update(collector.collect())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
    assert len(syncs) == 2, syncs


def test_a_script_may_hold_tensors_that_were_computed_from_the_policy():
    env = Walk(device="cuda")
    policy = small_policy(env)
    before = [parameter.clone() for parameter in policy.parameters()]  # Each keeps a node on the default stream.
    train(env, policy, 1, "cuda_graph")
    assert all(not torch.equal(old, new) for old, new in zip(before, policy.parameters()))


def torch_keeps_cublas_workspaces():
    torch._C._cuda_clearCublasWorkspaces()
    x = torch.ones(16, 16, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.mm(x, x)
    return torch.cuda.memory_allocated() > before


def test_freeing_the_cublas_workspaces_frees_nothing_that_a_graph_uses():
    keeps_workspaces = torch_keeps_cublas_workspaces()
    env = Walk(device="cuda")
    torch._C._cuda_clearCublasWorkspaces()
    collector, ppo, _ = train(env, small_policy(env), 1, "cuda_graph")
    our_streams = {owner.executor._cuda._stream.cuda_stream for owner in (collector, ppo)}

    def blocks():
        segments = [segment for segment in torch.cuda.memory_snapshot() if segment["stream"] in our_streams]
        return {
            (block["address"], segment["segment_pool_id"])
            for segment in segments
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        }

    held = blocks()
    torch._C._cuda_clearCublasWorkspaces()  # as Inductor does when a reduce-overhead function records
    freed = held - blocks()
    torch.cuda.empty_cache()
    kept = [range(s["address"], s["address"] + s["total_size"]) for s in torch.cuda.memory_snapshot()]
    assert bool(freed) == keeps_workspaces
    assert all(pool != (0, 0) and any(address in span for span in kept) for address, pool in freed)


def test_a_first_capture_under_inference_mode_leaves_later_ones_possible():
    code = """
import torch
from support import Walk, small_policy, train
import isaac_collect as ic
env = Walk(device="cuda")
policy = small_policy(env)
collector = ic.Collector(env, policy, 3)
with torch.inference_mode():
    collector.collect()
train(env, policy, 1, "cuda_graph")
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=TESTS)
