"""What only a GPU can show. The other files run their tests on it too, as the mode `cuda_graph`."""

import warnings

import pytest
import torch
from support import KINDS, ScriptedEnv, Walk, needs_cuda, small_policy, starts, train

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
