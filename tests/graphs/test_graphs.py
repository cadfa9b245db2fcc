import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from support import (
    GRAPH_MODES,
    ScriptedEnv,
    Walk,
    assert_same,
    device_of,
    needs_torchscript,
    small_policy,
    starts,
    train,
)
from support.graphs import Custom, Probe, assert_same_weights, collect
from torch import nn

import isaac_collect as ic

UNSAFE = {
    "item": lambda x: x.sum().item(),
    "float": lambda x: float(x[0, 0]),
    "int": lambda x: int(x[0, 0]),
    "if": lambda x: 1 if x.sum() > 0 else 2,
    "any": lambda x: bool((x > 0).any()),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(force=True),
    "asarray": lambda x: np.asarray(x),
    "cpu": lambda x: x.cpu(),
    "print": lambda x: print(x),
    "format": lambda x: f"{x[0, 0]:.2f}",
    "equal": lambda x: torch.equal(x, x),
    "allclose": lambda x: torch.allclose(x, x),
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 0),
    "argwhere": lambda x: torch.argwhere(x),
    "mask": lambda x: x[x > 0],
    "mask_assignment": lambda x: x.clone().__setitem__(x > 0, 0.0),
    "masked_select": lambda x: x.masked_select(x > 0),
    "unique": lambda x: x.unique(),
    "bincount": lambda x: (x[:, 0] > 0).long().bincount(),
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] > 0).long(), 0),
    "tensor_as_size": lambda x: torch.zeros((x > 0).sum()),
    "tensor_as_slice": lambda x: x[: (x > 0).sum()],
    "one_hot_of_unknown_width": lambda x: F.one_hot((x > 0).long()),
    "tensor": lambda x: torch.tensor([1.0, 2.0]),
    "scalar_tensor": lambda x: torch.tensor(1.0),
    "as_tensor": lambda x: torch.as_tensor([1.0]),
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "from_numpy": lambda x: torch.from_numpy(np.ones(2)),
    "list_index": lambda x: x[:, [0, 1]],
    "number_at_indices": lambda x: x.clone().__setitem__(x[:, 0].argsort()[:2], 1.0),
    "number_at_one_place": lambda x: x.clone().__setitem__((0, 1), 1.0),
    "normal": lambda x: torch.normal(x, x.abs()),
    "multinomial": lambda x: torch.multinomial(x.abs() + 1, 1),
    "distribution": lambda x: torch.distributions.Normal(x, x.abs() + 1, validate_args=True),
    "inverse": lambda x: torch.linalg.inv(x.T @ x + torch.eye(2, device=x.device)),
}
SAFE = {
    "where": lambda x: torch.where(x > 0, x, 0.0),
    "fill": lambda x: x.clone().__setitem__((slice(None), 0), 1.0),
    "one_hot": lambda x: F.one_hot((x > 0).long(), 2),
    "gather": lambda x: x[x[:, 0].argsort()],
    "global_random": lambda x: x.add_(torch.rand_like(x)),
    "reshape_in_place": lambda x: x.add_(x.clone().t_().unsqueeze_(0).sum(0).T),
}


def line_of(function):
    return rf"test_graphs.py:{function.__code__.co_firstlineno}\b"


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("name", UNSAFE)
def test_unsafe_code_is_refused_with_its_line(mode, name):
    if (mode, name) == ("cuda_graph", "asarray"):
        pytest.skip("torch itself refuses it for a tensor on a GPU")
    with pytest.raises(ic.CaptureError, match=line_of(UNSAFE[name])):
        collect(Probe(UNSAFE[name], device_of(mode)), mode)


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("name", SAFE)
def test_safe_code_is_captured(mode, name):
    assert_same(*(collect(Probe(SAFE[name], device_of(mode)), m) for m in ("eager", mode)))


def rebound_state(task):
    task.state["position"] = task.state["position"] + 1


def rebound_attribute(task):
    task.extra = getattr(task, "extra", task.state["start"]) + 1


def python_counter(task):
    task.state["position"].add_(task.calls)


def counter_in_a_fill(task):
    task.state["position"][:, 0] = task.calls


def python_random(task):
    task.state["position"].add_(random.random())


def numpy_random(task):
    task.state["position"].mul_(float(np.random.rand()))


def python_branch(task):
    task.state["position"].add_(1) if task.calls % 2 else task.state["position"].neg_()


def late_branch(task):
    task.state["position"].add_(1 if task.calls > 10 else 0)


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize(
    "fault",
    [
        rebound_state,
        rebound_attribute,
        python_counter,
        counter_in_a_fill,
        python_random,
        numpy_random,
        python_branch,
        late_branch,
    ],
)
def test_silent_faults_are_caught_at_start_up(mode, fault):
    def snippet(_):
        task.calls += 1
        fault(task)

    task = Probe(snippet, device_of(mode))
    with pytest.raises(ic.CaptureError, match="Python|rebound"):
        collect(task, mode)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_networks_reset_callables_and_extra_losses_get_the_same_checks(mode):
    bad, task = UNSAFE["item"], Walk(device=device_of(mode))
    with pytest.raises(ic.CaptureError, match=line_of(bad)):
        ic.Collector(task, small_policy(task, critic=Custom(1, bad)), 3, execution=mode).collect()
    with pytest.raises(ic.CaptureError, match=line_of(bad)):
        collect(task, mode, reset_inputs=lambda ended: {"start": ended["obs", "start"] + bad(ended["done"])})
    with pytest.raises(ic.CaptureError, match=line_of(bad)):
        train(
            task,
            small_policy(task),
            1,
            mode,
            extra_loss=lambda _, batch: batch["new_value"].sum() * bad(batch["value"]),
        )


def build(kind, space, stepped, with_dataset, device):
    options = {"action_space": space, "device": device, "image": kind == "cnn"}
    env = ScriptedEnv.random(**options) if stepped and not with_dataset else Walk(**options)
    if stepped and with_dataset:
        env.capturable = False
    torch.manual_seed(0)
    networks = {"cnn": {"obs_groups": {"actor": ["policy", "camera"]}}, "mlp": {}}.get(kind, {"rnn": kind})
    if kind == "custom":
        networks = {"actor": Custom(2), "critic": Custom(1)}
    dataset = ic.ResetDataset({"start": starts(17)["start"] / 17}, order="failures") if with_dataset else None
    return env, small_policy(env, normalize_obs=True, **networks), {"reset_inputs": dataset}


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("kind", ["mlp", "lstm", "gru", "cnn"])
@pytest.mark.parametrize("space", [Box(-1, 1, (2,)), Discrete(2)], ids=["gaussian", "categorical"])
@pytest.mark.parametrize("stepped", [False, True], ids=["capturable", "stepped"])
@pytest.mark.parametrize("with_dataset", [pytest.param(False, marks=pytest.mark.slow), True], ids=["plain", "dataset"])
def test_ten_replayed_iterations_equal_eager_ones(mode, kind, space, stepped, with_dataset):
    policies = []
    for execution in ("eager", mode):
        env, policy, options = build(kind, space, stepped, with_dataset, device_of(mode))
        train(env, policy, 10, execution, 3, options, num_learning_epochs=1)
        policies.append(policy)
    assert_same_weights(*policies, mode)
    assert policy.version == 10


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_users_recurrent_network_trains_the_same_in_graphs(mode):
    policies = []
    for execution in ("eager", mode):
        env, policy, _ = build("custom", Box(-1, 1, (2,)), False, False, device_of(mode))
        first = policy.actor.module.first.clone()
        stats = train(env, policy, 4, execution, 4)[2]
        assert max(s["first_ratio_error"] for s in stats) < 1e-4 and not torch.equal(first, policy.actor.module.first)
        policies.append(policy)
    assert_same_weights(*policies, mode)


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("stepped", [False, True])
def test_capture_changes_nothing(mode, stepped):
    env, policy, options = build("lstm", Box(-1, 1, (2,)), stepped, True, device_of(mode))
    collector, ppo, _ = train(env, policy, 2, mode, 4, options)

    def state():
        parts = {"policy": policy, "collector": collector, "ppo": ppo}
        return copy.deepcopy({name: part.state_dict() for name, part in parts.items()} | {"rng": torch.get_rng_state()})

    before = state()
    for executor in (collector.executor, collector.value_executor, ppo.executor):
        executor.invalidate()
    collector.capture()
    ppo.capture()
    assert collector.executor.graphs and ppo.executor.graphs
    assert_same(before, state())


@pytest.fixture
def fused_on_the_cpu():
    """As on a GPU, where TorchScript's fuser launches kernels that the dispatcher never sees."""
    before = torch._C._jit_can_fuse_on_cpu(), torch._C._jit_get_te_must_use_llvm_cpu()
    torch._C._jit_override_can_fuse_on_cpu(True)
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    yield
    torch._C._jit_override_can_fuse_on_cpu(before[0])
    torch._C._jit_set_te_must_use_llvm_cpu(before[1])


class Bend(nn.Module):
    def forward(self, x, gain: float = 0.7):
        return (x * gain + 1.0).sin() * x


def bend(x, gain: float = 0.7):
    return (x * gain + 1.0).sin() * x


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("code", [bend, Bend()], ids=["function", "module"])
def test_a_task_may_call_torchscript_that_is_already_fused(mode, code, fused_on_the_cpu):
    scripted = torch.jit.script(code)
    for _ in range(5):
        scripted(torch.randn(6, device=device_of(mode)))

    class Bent(Walk):
        def step(self, action):
            reward, ends = super().step(action)
            return scripted(reward) + scripted(reward, gain=0.2), ends

    rewards = []
    for execution in ("eager", mode):
        env = Bent(device=device_of(mode))
        collector = ic.Collector(env, small_policy(env), 4, execution=execution)
        rewards.append([collector.collect()["steps", "reward"].clone() for _ in range(2)])
    torch.testing.assert_close(*rewards)
