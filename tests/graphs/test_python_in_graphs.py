"""A graph runs no Python, so code that changes a Python value as it runs is refused with its line."""

import itertools
import random

import numpy as np
import pytest
import torch
from support import GRAPH_MODES, Walk, device_of, needs_torchscript, small_policy

import isaac_collect as ic

CALLS = 0


def count_in_an_attribute(owner):
    owner.calls += 1


def count_in_a_dict(owner):
    owner.stages["calls"] += 1


def count_in_a_global(owner):
    global CALLS
    CALLS += 1


def count_in_an_array(owner):
    owner.array[0] += 1


def draw_from_a_counter(owner):
    next(owner.counter)


def grow_a_list(owner):
    owner.seen.append(1)


def decay(owner):
    owner.weight *= 0.999


def draw_in_python(owner):
    random.random()


def draw_in_numpy(owner):
    np.random.rand()


WRITERS = [count_in_an_attribute, count_in_a_dict, count_in_a_global, count_in_an_array, draw_from_a_counter]
WRITERS += [grow_a_list, decay, draw_in_python, draw_in_numpy]


class Staged(Walk):
    def __init__(self, device, write):
        super().__init__(device=device)
        self.write = write
        self.calls, self.weight, self.seen = 0, 1.0, []
        self.stages, self.array, self.counter = {"calls": 0}, np.zeros(1), itertools.count()

    def step(self, action):
        self.write(self)
        return super().step(action)


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("write", WRITERS)
def test_a_task_that_changes_a_python_value_is_refused_with_that_line(mode, write):
    env = Staged(device_of(mode), write)
    *_, (_, _, line) = write.__code__.co_lines()
    with pytest.raises(ic.CaptureError, match=f"test_python_in_graphs.py:{line}"):
        ic.Collector(env, small_policy(env), 3, execution=mode).collect()


class StagedPPO(ic.PPO):
    calls = 0

    def loss(self, minibatch):
        self.calls += 1
        return super().loss(minibatch)


class TwoOptimizers(ic.PPO):
    def __init__(self, policy, fake_batch, adam, **settings):
        super().__init__(policy, fake_batch, **settings)
        self.estimator = torch.nn.Linear(2, 1)
        self.second = torch.optim.Adam(self.estimator.parameters(), **adam)

    def loss(self, minibatch):
        self.second.zero_grad()
        minibatch.mean(self.estimator(minibatch.obs["policy"]).square().sum(-1)).backward()
        self.second.step()
        return super().loss(minibatch)


class OnlyTheActor(ic.Learner):
    def loss(self, minibatch):
        return minibatch.mean(self.unroll(minibatch)["actor"].output.square().sum(-1)), {}


def parts(mode="emulated"):
    env = Walk(device=device_of(mode))
    policy = small_policy(env)
    return policy, ic.Collector(env, policy, 4)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_loss_that_counts_its_calls_is_refused(mode):
    policy, collector = parts(mode)
    with pytest.raises(ic.CaptureError, match=r"(?s)self.calls \+= 1.*`calls`"):
        StagedPPO(policy, collector.fake_tensordict(), execution=mode).capture()


@pytest.mark.parametrize("adam", [{}, {"capturable": True}])
def test_a_second_optimizer_is_told_what_works(adam):
    policy, collector = parts()
    with pytest.raises(ic.CaptureError, match="fused=True"):
        TwoOptimizers(policy, collector.fake_tensordict(), adam, execution="emulated").capture()
    learner = TwoOptimizers(policy, collector.fake_tensordict(), {"fused": True}, execution="emulated")
    before = learner.estimator.weight.clone()
    learner.update(collector.collect())
    assert not torch.equal(before, learner.estimator.weight)


def test_a_learner_of_a_part_of_the_policy_can_unroll_it():
    policy, collector = parts()
    before = [p.clone() for p in policy.actor.mlp.parameters()]
    OnlyTheActor(policy, collector.fake_tensordict(), model=policy.actor).update(collector.collect())
    assert not any(map(torch.equal, before, policy.actor.mlp.parameters()))


@needs_torchscript
@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_torchscript_converts_its_arguments_as_in_eager_mode(mode):
    @torch.jit.script
    def scaled(x: torch.Tensor, limit: float, weights: list[float], offset: float = 2) -> torch.Tensor:
        return x * weights[1] / limit + offset

    class Scripted(Walk):
        def step(self, action):
            reward, ends = super().step(action)
            return scaled(reward, self.max_episode_length, weights=[1, 3]), ends

    def rewards(execution):
        env = Scripted(device=device_of(mode))
        return ic.Collector(env, small_policy(env), 4, execution=execution).collect()["steps", "reward"]

    torch.testing.assert_close(rewards(mode), rewards("eager"))
