"""Envs, modes and slow references that the tests share."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import isaac_collect as ic

TESTS = Path(__file__).parents[1]

needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ON_STANDIN = "STANDIN_BUILD" in os.environ
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has dropped it.
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
GRAPH_MODES = ["emulated", pytest.param("cuda_graph", marks=needs_cuda)]
MODES = ["eager", *GRAPH_MODES]
KINDS = [None, "lstm", "gru"]


def not_on_the_standin(what):
    return pytest.mark.skipif(ON_STANDIN, reason=f"the stand-in cannot show {what}")


def device_of(mode):
    return "cuda" if mode == "cuda_graph" else "cpu"


def small_policy(env, rnn=None, seed=0, **options):
    torch.manual_seed(seed)
    return ic.ActorCritic(env, **{"hidden_dims": (8,), "rnn": rnn, "rnn_hidden_dim": 6} | options)


class ScriptedEnv:
    """Isaac Lab's contract, with scripted flags [time, env]. It reuses its tensors; `history` has the truth."""

    def __init__(self, terminated, truncated, device="cpu", action_space=None, with_final=True, image=False):
        self.flags = terminated.to(device), truncated.to(device)
        self.num_envs, self.device = terminated.shape[1], device
        self.single_action_space = action_space or Box(-1, 1, (2,))
        self.generator = torch.Generator(device).manual_seed(1)
        self.with_final, self.image = with_final, image
        self.obs, self.final = self.draw(), self.draw()
        self.reward = torch.zeros(self.num_envs, device=device)
        self.time, self.history = 0, []
        self.tamper = lambda env: None

    @classmethod
    def random(cls, num_envs=6, length=64, rate=0.15, seed=0, **options):
        flags = torch.rand(2, length, num_envs, generator=torch.Generator().manual_seed(seed)) < rate
        return cls(*flags, **options)

    def draw(self):
        random = {"generator": self.generator, "device": self.device}
        obs = {"policy": torch.randn(self.num_envs, 3, **random), "critic": 2 + torch.randn(self.num_envs, 5, **random)}
        if self.image:
            obs["camera"] = torch.randint(256, (self.num_envs, 10, 12, 3), dtype=torch.uint8, **random)
        return obs

    def reset(self):
        return self.obs, {}

    def step(self, action):
        terminated, truncated = (flag[self.time % len(flag)] for flag in self.flags)
        done, successor, fresh = terminated | truncated, self.draw(), self.draw()
        self.reward.copy_(action.float().reshape(self.num_envs, -1).sum(1).tanh() + self.obs["policy"][:, 0])
        for group, x in successor.items():
            mask = done.view(-1, *[1] * (x.dim() - 1))
            self.obs[group].copy_(torch.where(mask, fresh[group], x))
            self.final[group].copy_(torch.where(mask, x, float("nan") if x.is_floating_point() else 0))
        self.tamper(self)
        self.history.append({"successor": successor, "action": action.clone()})
        self.time += 1
        return self.obs, self.reward, terminated, truncated, {"final_obs": self.final} if self.with_final else {}


class Walk(ic.Task):
    """A capturable task whose episodes end at random, and whose first observation shows its reset input."""

    capturable = True

    def __init__(self, num_envs=6, device="cpu", seed=0, limit=5, rate=0.2, action_space=None, image=False):
        super().__init__(num_envs, action_space or Box(-1, 1, (2,)), limit, device, seed)
        self.rate, self.image = rate, image
        self.state["position"] = torch.zeros(num_envs, 2, device=device)
        self.state["start"] = torch.zeros(num_envs, 2, device=device)

    def reset(self, mask, inputs):
        start = torch.rand(self.num_envs, 2, generator=self.generator, device=self.device)
        for name in ("position", "start"):
            self.state[name].copy_(
                torch.where(mask[:, None], start if inputs is None else inputs["start"], self.state[name])
            )

    def step(self, action):
        self.state["position"].add_(0.1 * action.float().reshape(self.num_envs, -1))
        ends = torch.rand(self.num_envs, generator=self.generator, device=self.device) < self.rate
        return -self.state["position"].tanh().square().sum(1), ends

    def observe(self):
        obs = {"policy": self.state["position"], "start": self.state["start"]}
        if self.image:
            shade = (255 * self.state["position"].sigmoid()).to(torch.uint8)
            obs["camera"] = shade[:, :, None, None].expand(-1, -1, 10, 10)
        return obs


def starts(rows):
    """A dataset for Walk in which each row's start is its own number."""
    return {"start": torch.arange(rows).float()[:, None].repeat(1, 2)}


class SlowNetwork:
    """One env at a time through torch's own LSTM or GRU, in float64."""

    def __init__(self, network, group):
        network = copy.deepcopy(network).cpu().double()
        self.mlp, self.normalizer, self.group, self.rnn = network.mlp, network.normalizer, group, None
        if network.rnn is not None:
            kind = nn.LSTM if len(network.rnn.cell.state_names) == 2 else nn.GRU
            self.rnn = kind(network.vector_dim, network.rnn.hidden_dim, network.rnn.num_layers).double()
            self.rnn.load_state_dict(network.rnn.state_dict())

    @torch.no_grad()
    def __call__(self, obs, env, state):
        x = obs[self.group][env].cpu().double()[None]
        if self.normalizer is not None:
            x = (x - self.normalizer.mean) / (self.normalizer.var.sqrt() + 0.01)
        if self.rnn is not None:
            x, state = self.rnn(x, state)
        return self.mlp(x)[0], state


def slow_gae(steps, gamma, lam):
    advantage = torch.zeros(steps.shape, dtype=torch.float64)
    s = {key: steps[key].tolist() for key in ("reward", "value", "next_value", "terminated", "truncated", "valid")}
    for n in range(steps.shape[0]):
        for t in range(steps.shape[1]):
            for k in range(t, steps.shape[1]):
                if not s["valid"][n][k]:
                    break
                delta = s["reward"][n][k] + gamma * s["next_value"][n][k] - s["value"][n][k]
                advantage[n, t] += (gamma * lam) ** (k - t) * delta
                if s["terminated"][n][k] or s["truncated"][n][k]:
                    break
    return advantage.float().to(steps.device)


def train(env, policy, iterations, mode="eager", num_steps=10, collector_options=None, **ppo_options):
    collector = ic.Collector(env, policy, num_steps, execution=mode, **collector_options or {})
    options = {"num_learning_epochs": 2, "num_mini_batches": 2} | ppo_options
    ppo = ic.PPO(policy, collector.fake_tensordict(), execution=mode, **options)
    return collector, ppo, [ppo.update(collector.collect()) for _ in range(iterations)]


def torchrun(*words, launch=subprocess.run):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *map(str, words)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(x for x in sys.path if Path(x).is_relative_to(TESTS)),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    limit = {"timeout": 400} if launch is subprocess.run else {}
    return launch(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **limit)


def assert_same(a, b, where=()):
    """Bit for bit, through nested dicts and lists."""
    if hasattr(a, "keys"):
        assert set(a.keys()) == set(b.keys())
        for key in a.keys():  # noqa: SIM118
            assert_same(a[key], b[key], (*where, key))
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0)
    else:
        assert a == b, where


def is_mask(index):
    return getattr(index, "dtype", None) == torch.bool


class Meter(TorchDispatchMode):
    """Counts ops and host reads, but for those within `pause`d calls."""

    def __init__(self):
        super().__init__()
        self.ops = self.reads = self.paused = 0
        meter = self

        class HostMethods(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                meter.reads += not meter.paused and getattr(func, "__name__", "") in ("tolist", "numpy", "__array__")
                return func(*args, **kwargs or {})

        self.host_methods = HostMethods()

    def __enter__(self):
        self.host_methods.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.host_methods.__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not self.paused:
            name = str(op)
            masks = "aten.index" in name and isinstance(args[1], list) and any(map(is_mask, args[1]))
            # Under inference_mode, `item` and `is_nonzero` arrive whole, and not as `_local_scalar_dense`.
            self.reads += masks or any(
                s in name for s in ("_local_scalar", "aten.item", "nonzero", "masked_select", "unique", "aten.equal")
            )
            self.ops += not op.is_view
        return op(*args, **kwargs or {})

    def pause(self, function):
        def paused(*args):
            self.paused += 1
            try:
                return function(*args)
            finally:
                self.paused -= 1

        return paused
