import dataclasses
import io
import types
from functools import partial

import numpy as np
import pytest
import torch
from support import GRAPH_MODES, Walk, assert_same, device_of, small_policy, train
from support.graphs import Probe, assert_same_weights, collect
from torch import nn

import isaac_collect as ic


def load_other_weights(task, policy, ppo):
    policy.load_state_dict(small_policy(task, "gru", seed=5, normalize_obs=True).state_dict())


def assign_other_weights(task, policy, ppo):
    policy.load_state_dict(small_policy(task, "gru", seed=5, normalize_obs=True).state_dict(), assign=True)


def change_coefficients(task, policy, ppo):
    ppo.learning_rate, ppo.entropy_coef = 0.02, 0.5


def rebind_data(task, policy, ppo):
    for parameter in policy.parameters():
        parameter.data = parameter.data * 0.5


def rebind_buffer(task, policy, ppo):
    policy.actor.normalizer.mean = policy.actor.normalizer.mean + 1


def convert_and_back(task, policy, ppo):
    policy.double().float()


def change_the_task(task, policy, ppo):
    task.rate = 0.9
    task.state["position"] = task.state["position"] + 1


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize(
    "change",
    [
        load_other_weights,
        assign_other_weights,
        change_coefficients,
        rebind_data,
        rebind_buffer,
        convert_and_back,
        change_the_task,
    ],
)
def test_graphs_never_go_stale(mode, change):
    policies = []
    for execution, changes in (("eager", False), ("eager", True), (mode, True)):
        task = Walk(device=device_of(mode))
        policies.append(small_policy(task, "gru", normalize_obs=True))
        collector, ppo, _ = train(task, policies[-1], 1, execution, 3)
        if changes:
            change(task, policies[-1], ppo)
        for _ in range(2):
            ppo.update(collector.collect())
    assert_same_weights(*policies[1:], mode)
    if change is not convert_and_back:
        assert not torch.equal(policies[0].actor.mlp[0].weight, policies[1].actor.mlp[0].weight)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_replay_runs_no_python_and_graphs_are_captured_once(mode):
    calls = io.StringIO()  # A list that grows would be refused.
    task = Probe(lambda _: calls.write("."), device_of(mode))
    collector, ppo, _ = train(task, small_policy(task), 1, mode, 3)
    before, graph = calls.tell(), ppo.executor.graphs["minibatch"]
    ppo.update(collector.collect())
    assert calls.tell() == before > 0 and ppo.executor.graphs["minibatch"] is graph


GAIN = 1.0
SETTINGS = types.ModuleType("settings")


def scaled(x):
    return x * GAIN


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Tuned(Walk):
    SCALE = 1.0

    def __init__(self, device):
        super().__init__(device=device)
        self.scalar, self.array, self.slotted, self.shape = np.float32(1), np.ones(2), Slotted(), torch.tanh
        self.deep = {"a": {"b": {"c": {"d": {"e": [1.0]}}}}}

    def step(self, action):
        reward, ends = super().step(action)
        gains = self.SCALE * float(self.scalar * self.array[1]) * self.slotted.gain * SETTINGS.gain
        return scaled(self.shape(reward)) * gains * self.deep["a"]["b"]["c"]["d"]["e"][0], ends


PYTHON_CHANGES = {
    "numpy scalar": lambda task, patch: patch.setattr(task, "scalar", np.float32(3)),
    "numpy array": lambda task, patch: task.array.fill(3),
    "class attribute": lambda task, patch: patch.setattr(Tuned, "SCALE", 3.0),
    "a helper's constant": lambda task, patch: patch.setitem(globals(), "GAIN", 3.0),
    "another module's constant": lambda task, patch: patch.setattr(SETTINGS, "gain", 3.0),
    "slot": lambda task, patch: patch.setattr(task.slotted, "gain", 3.0),
    "function": lambda task, patch: patch.setattr(task, "shape", torch.exp),
    "deep entry": lambda task, patch: task.deep["a"]["b"]["c"]["d"].update(e=[3.0]),
}


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("change", PYTHON_CHANGES)
def test_a_changed_python_value_reaches_the_graph(mode, change, monkeypatch):
    SETTINGS.gain, rewards = 1.0, []
    for execution, changes in (("eager", False), ("eager", True), (mode, True)):
        task = Tuned(device_of(mode))
        collector = ic.Collector(task, small_policy(task), 2, execution=execution)
        collector.collect()
        with monkeypatch.context() as patch:
            PYTHON_CHANGES[change](task, patch) if changes else None
            rewards.append(collector.collect()["steps", "reward"])
    assert torch.equal(*rewards[1:]) and not torch.equal(*rewards[:2])


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_loss_schedule_in_a_global_is_followed_and_named_as_slow(mode, monkeypatch, caplog):
    task = Walk(device=device_of(mode))
    collector, ppo, _ = train(
        task, small_policy(task), 0, mode, 2, extra_loss=lambda _, m: scaled(m["new_value"].mean() * 0 + 1)
    )
    for gain in (2.0, 3.0, 4.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert ppo.update(collector.collect())["extra_loss"] == gain
    assert "`GAIN` keeps changing" in caplog.text


def lazy_sum(task, x):
    if "total" not in vars(task):
        task.total, task.constant = torch.zeros_like(x), torch.full_like(x, 0.25)
        task.scratch = torch.empty_like(x)
    x.add_(task.scratch.copy_(task.total.add_(task.constant)))


def lazy_previous(task, x):
    if "previous" not in vars(task):
        task.previous = x + 1
    x.add_(0.5 * task.previous)
    task.previous.copy_(x)


def set_up_once(task, x):
    if not task.calls:
        task.calls = task.state["start"].add_(1).dim()


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_state_from_the_first_call_starts_anew_or_is_refused(mode):
    def batch(snippet, execution):
        task = Probe(lambda x: snippet(task, x), device_of(mode))
        return collect(task, execution)

    assert_same(batch(lazy_sum, "eager"), batch(lazy_sum, mode))
    with pytest.raises(ic.CaptureError, match=r"task.previous = x \+ 1\n.*first call"):
        batch(lazy_previous, mode)
    with pytest.raises(ic.CaptureError, match="first call"):
        batch(set_up_once, mode)


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("kind", [partial(torch.optim.SGD, momentum=0.9), partial(torch.optim.Adam, fused=True)])
def test_a_torch_optimizer_inside_a_graph_starts_with_fresh_moments(mode, kind):
    weights = []
    for execution in ("eager", mode):
        task, weight = Walk(device=device_of(mode)), nn.Parameter(torch.ones(2, device=device_of(mode)))
        optimizer = kind([weight], lr=0.1)
        optimizer.param_groups[0]["capturable"] = mode == "cuda_graph"

        def side_model(policy, minibatch, weight=weight, optimizer=optimizer):
            (minibatch["action"] - weight).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            return 0 * minibatch["new_value"].mean()

        train(task, small_policy(task), 1, execution, 3, extra_loss=side_model)
        weights.append(weight)
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_what_is_kept_from_a_fake_batch_is_refused_or_named(mode):
    task, kept = Walk(device=device_of(mode)), {}

    def relative(policy, minibatch):
        if not kept:
            kept["first"] = minibatch["value"].mean()
        return (minibatch["new_value"] - kept["first"]).mean()

    def centred(batch):
        return batch.set(
            ("steps", "reward"), batch["steps", "reward"] - kept.setdefault(0, batch["steps", "reward"].mean())
        )

    with pytest.raises(ic.CaptureError, match="made-up values"):
        train(task, small_policy(task), 1, mode, 3, extra_loss=relative)
    with pytest.warns(UserWarning, match="test_stale_graphs.py.*keeps a tensor"):
        ic.Collector(task, small_policy(task), 3, postproc=centred).fake_tensordict()
