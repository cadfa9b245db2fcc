"""What decides speed and memory on a GPU, counted: host reads, launches, loose ops, bytes and devices."""

import gc

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from support import KINDS, Meter, ScriptedEnv, Walk, small_policy, starts, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import isaac_collect as ic
from benchmarks.ours import OurTrainer
from benchmarks.workloads import WORKLOADS, DriftEnv


@pytest.mark.parametrize("mode", ["eager", "emulated"])
@pytest.mark.parametrize("order", [None, "shuffle", "failures"])
def test_an_iteration_reads_the_device_twice(mode, order):
    env = Walk() if order else ScriptedEnv.random()
    options = {"reset_inputs": order and ic.ResetDataset(starts(5), order), "traj_ids": True}
    collector, ppo, _ = train(env, small_policy(env, "lstm", normalize_obs=True), 3, mode, 12, options)
    buffer = collector._final_obs_buffer
    buffer.used = buffer.capacity  # Growing the value pass is a capture, which reads more.
    collector.collect()
    with Meter() as meter:
        ppo.update(collector.collect())
    assert meter.reads == 2
    with Meter() as meter:
        collector.episodes()
    assert meter.reads == 1


def count(env, num_steps, **ppo_options):
    """Graph launches and the ops outside graphs and env.step: for a window, and for an update."""
    collector, ppo, _ = train(env, small_policy(env, "lstm"), 2, "emulated", num_steps, **ppo_options)
    meter, results = Meter(), []
    if isinstance(env, ScriptedEnv):
        env.step = meter.pause(env.step)
    graphs = [g for e in (collector.executor, collector.value_executor, ppo.executor) for g in e.graphs.values()]
    for graph in graphs:
        graph.replay = meter.pause(graph.replay)
    for work in (collector.collect, lambda: ppo.update(collector._batch)):
        launches, ops = sum(g.launches for g in graphs), meter.ops
        with meter:
            work()
        results.append((sum(g.launches for g in graphs) - launches, meter.ops - ops))
    return results


def test_a_step_costs_one_launch_and_three_loose_ops():
    never = torch.zeros(1, 6, dtype=torch.bool)
    (short, _), (long, _) = count(ScriptedEnv(never, never), 4), count(ScriptedEnv(never, never), 14)
    assert (long[0] - short[0], long[1] - short[1]) == (10, 30)


def test_a_capturable_window_and_a_minibatch_are_one_launch_each():
    window, update = count(Walk(), 6, num_learning_epochs=3, num_mini_batches=2)
    assert window == (1, 0) and update[0] == 3 * 2 + 1
    assert update[1] == count(Walk(), 6, num_learning_epochs=1, num_mini_batches=1)[1][1]


def test_the_legged_lstm_batch_is_an_eighth_of_rsl_rls_storage():
    w = WORKLOADS["legged-lstm"]
    batch = OurTrainer(DriftEnv(w), w.steps, w.hidden, w.rnn, w.rnn_size).collector.fake_tensordict()
    assert batch.bytes() <= 104 * 2**20 / 8 and batch["memory", "critic", "c"].shape == (1024, 1, 256)


def test_a_task_needs_few_slots():
    env = ic.make("cartpole", 4)
    assert ic.Collector(env, small_policy(env), 512)._final_obs_buffer.capacity == 4


@pytest.mark.parametrize("mode", ["eager", "emulated"])
def test_no_tensor_outlives_its_iteration(mode):
    task = Walk()
    collector, ppo, _ = train(task, small_policy(task, "gru"), 3, mode, 3, {"reset_inputs": ic.ResetDataset(starts(5))})

    def live_tensors():
        gc.collect()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    before = live_tensors()
    for _ in range(20):
        ppo.update(collector.collect())
    assert live_tensors() <= before


class OneDevice(TorchDispatchMode):
    """Fails on any op that mixes the meta device with host tensors, but for 0-d ones and explicit copies."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta or x.dim() == 0 for x in tensors), f"{op} got a tensor that was left on the host"
        result = op(*args, **kwargs or {})
        assert all(x.is_meta or x.dim() == 0 for x in tree_leaves(result) if isinstance(x, torch.Tensor)), op
        return result


@pytest.mark.parametrize("rnn", KINDS)
@pytest.mark.parametrize(
    ("space", "order"), [(Box(-1, 1, (2,)), "failures"), (Discrete(3), "shuffle"), (Discrete(3), None)]
)
@pytest.mark.slow
def test_every_tensor_of_the_loop_is_on_the_envs_device(rnn, space, order, monkeypatch):
    """The meta device stands in for a GPU. It has no values, so the two host reads get made-up ones."""
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: [1, 3] + [0] * (len(x) - 2), raising=False)
    task = Walk(device="meta", action_space=space, image=True)
    policy = small_policy(task, rnn, normalize_obs=True, obs_groups={"actor": ["policy", "camera"]})
    options = {
        "reset_inputs": order and ic.ResetDataset(starts(9), order),
        "traj_ids": True,
        "final_obs": "all",
        "stagger": True,
    }
    collector, ppo, _ = train(task, policy, 0, "eager", 3, options)
    with OneDevice():
        for _ in range(2):
            ppo.update(collector.collect())
    assert all(x.is_meta for x in collector.fake_tensordict().values(True, True))
