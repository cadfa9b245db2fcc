"""Networks and rollouts for comparing graphs with eager mode."""

import torch
from tensordict import TensorDict
from torch import nn

import isaac_collect as ic
from support import (
    Walk,
    small_policy,
)


class Probe(Walk):
    def __init__(self, snippet, device):
        super().__init__(device=device)
        self.snippet, self.calls = snippet, 0

    def step(self, action):
        self.snippet(self.state["position"])
        return super().step(action)


def collect(task, mode, **options):
    return ic.Collector(task, small_policy(task), 3, execution=mode, **options).collect()


class Custom(nn.Module):
    """A user's recurrent network around torch's own LSTM, with a learned first state."""

    def __init__(self, outputs, snippet=lambda x: None):
        super().__init__()
        self.lstm, self.head, self.snippet = nn.LSTM(2, 5), nn.Linear(5, outputs), snippet
        self.first = nn.Parameter(torch.randn(1, 5))

    def initial_memory(self, n):
        return TensorDict(h=self.first.expand(n, -1), c=torch.ones_like(self.first).expand(n, -1), batch_size=[n])

    def step(self, obs, memory):
        self.snippet(obs["policy"])
        out, (h, c) = self.lstm(obs["policy"][None], (memory["h"][None].contiguous(), memory["c"][None].contiguous()))
        return self.head(out[0]), TensorDict(h=h[0], c=c[0], batch_size=memory.batch_size)


def assert_same_weights(a, b, mode):
    tolerance = 1e-3 if mode == "cuda_graph" else 0  # cuDNN adds in no fixed order
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=tolerance, rtol=0)
