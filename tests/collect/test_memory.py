"""How much memory a start takes, and that sharing the collector's buffers harms no batch."""

import pytest
import torch
from gymnasium.spaces import Box
from support import (
    GRAPH_MODES,
    MODES,
    ScriptedEnv,
    Walk,
    assert_same,
    device_of,
    not_on_the_standin,
    small_policy,
    train,
)

import isaac_collect as ic
from benchmarks.measure import peak_bytes
from isaac_collect.cli.main import main
from isaac_collect.graphs.emulator import Recording
from isaac_collect.graphs.executor import Executor

SIDE = 64


class Camera(ic.Task):
    def __init__(self, num_envs, device, capturable=False, dtype="float32"):
        super().__init__(num_envs, Box(-1, 1, (1,)), 30, device)
        self.capturable, self.dtype = capturable, getattr(torch, dtype)
        self.state["shade"] = torch.zeros(num_envs, device=device)

    def reset(self, mask, inputs):
        self.state["shade"].masked_fill_(mask, 9.0)

    def step(self, action):
        return self.state["shade"].add_(action[:, 0]).tanh(), self.state["shade"] < 0

    def observe(self):
        return self.state["shade"].to(self.dtype).view(-1, 1, 1, 1).expand(-1, SIDE, SIDE, 3)


class ContractCamera:
    """Nothing bounds the time-outs of an env that has only Isaac Lab's step contract."""

    def __init__(self, num_envs, device):
        self.num_envs, self.device, self.single_action_space = num_envs, device, Box(-1, 1, (1,))
        self.image, self.time = torch.rand(1, SIDE, SIDE, 3, device=device).expand(num_envs, -1, -1, -1), 0

    def reset(self):
        return self.image, {}

    def step(self, action):
        self.time += 1
        truncated = (torch.arange(self.num_envs, device=self.device) + self.time) % 50 == 0
        return self.image, action[:, 0], torch.zeros_like(truncated), truncated, {"final_obs": self.image}


@pytest.mark.parametrize("mode", [pytest.param(m, marks=pytest.mark.slow) for m in MODES[:2]] + MODES[2:])
@pytest.mark.parametrize("task", ["Camera", "Camera env.capturable=true", "ContractCamera"])
@not_on_the_standin("the memory that cuDNN's convolutions take")
def test_with_images_the_launchers_peak_is_at_most_one_and_a_half_batches(mode, task, tmp_path):
    envs, steps = (2048 if mode == "cuda_graph" else 96), 32
    words = f"train task=test_memory:{task} num_envs={envs} num_steps_per_env={steps} iterations=2 execution={mode}"
    words += " policy.hidden_dims=[16] policy.cnn.stride=4 ppo.num_learning_epochs=1"
    statuses, device = [], device_of(mode)
    peak = peak_bytes(
        lambda: statuses.append(main([*words.split(), f"device={device}", f"run_dir={tmp_path}"])), device
    )
    batches = peak / (envs * steps * SIDE * SIDE * 3 * 4)
    print(f"the peak is {batches:.2f} batches")
    assert statuses == [0] and 1 < batches <= 1.5


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("built", ["before the first batch", "after it"])
def test_ppo_reads_the_collectors_observations_in_place_and_never_writes_them(mode, built):
    policies = []
    for execution in ("eager", mode):
        env = ScriptedEnv.random(device=device_of(mode))
        policies.append(small_policy(env, "gru"))
        collector = ic.Collector(env, policies[-1], 5, execution=execution)
        batch = collector.collect() if built == "after it" else collector._batch
        kept = batch.clone()
        ppo = ic.PPO(policies[-1], collector.fake_tensordict(), execution=execution, num_learning_epochs=1)
        assert_same(batch, kept)
        ppo.update(batch := collector.collect())
        assert ppo._inputs.leaves["steps", "obs", "policy"].data_ptr() == batch["steps", "obs", "policy"].data_ptr()
        old, batch = batch.clone(), collector.collect()
        kept = batch.clone()
        ppo.update(old)
        assert_same(batch, kept)
        ppo.update(batch)
    torch.testing.assert_close(policies[0].state_dict(), policies[1].state_dict())


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("start", [0.0, 3.0])
def test_a_large_buffer_is_restored_and_one_wrong_value_in_it_is_caught(mode, start):
    device = torch.empty(0, device=device_of(mode)).device
    buffer, calls = torch.full((2**19 + 77,), start, device=device), []

    def write(late):
        calls.append(1)
        buffer[123_456:123_457].add_(2.0 if len(calls) > late else 1.0)

    Executor(mode, device, False).ensure(lambda: [lambda: write(99)])
    calls.clear()
    with pytest.raises(ic.CaptureError, match="does not give what"):
        Executor(mode, device, False).ensure(lambda: [lambda: write(3 if mode == "emulated" else 7)])
    assert (buffer == start).all()


def test_the_emulator_writes_a_large_result_that_the_function_has_kept():
    x, kept = torch.ones(2**15), {}
    replay = Recording(lambda: kept.update(y=(x * 2 + 1)[5:]), replayable=True).replay
    x.fill_(4)
    replay()
    assert (kept["y"] == 9).all()


def test_running_out_of_memory_names_the_settings_that_help(capsys, tmp_path):
    assert main(["train", "num_envs=1000000", "num_steps_per_env=1000000000", f"run_dir={tmp_path / 'a'}"]) == 1
    error = capsys.readouterr().err
    assert "Out of memory" in error and "num_steps_per_env" in error and not (tmp_path / "a").exists()
    with pytest.raises(RuntimeError) as caught:
        train(Walk(), small_policy(Walk()), 0, num_steps=10**15)
    assert "num_envs" in caught.value.__notes__[0]
