import pytest
import torch
from torch import nn

from isaac_collect.policy.recurrent import Recurrent, unroll_together


def with_torch(layers, x, memory, is_init):
    """One step at a time through torch's own layers."""
    state, outputs = [m.transpose(0, 1) for m in memory.values()], []
    for t in range(len(x)):
        state = [(s * ~is_init[t, :, None]).contiguous() for s in state]
        output, state = layers(x[t : t + 1], tuple(state) if len(state) > 1 else state[0])
        state = state if isinstance(state, tuple) else [state]
        outputs.append(output[0])
    return torch.stack(outputs)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("rows", [1, 4096], ids=["short blocks", "one block"])
@pytest.mark.parametrize("seed", range(4))
def test_the_scan_and_its_gradients_match_torchs_layers(kind, rows, seed, monkeypatch):
    monkeypatch.setattr("isaac_collect.policy.scan.rows_per_pass", lambda *_: rows)
    torch.manual_seed(seed)
    steps, envs, hidden, depth = (int(torch.randint(1, high, ())) for high in (30, 6, 9, 4))
    widths, is_init = (3, 8), torch.rand(steps, envs) < 0.2
    cores = [Recurrent(kind, width, hidden, depth) for width in widths]
    xs = [torch.randn(steps, envs, width, requires_grad=True) for width in widths]
    memories = [{k: torch.randn_like(m).requires_grad_() for k, m in core.fresh_memory(envs).items()} for core in cores]
    for core, x, memory, ours in zip(cores, xs, memories, unroll_together(cores, xs, memories, is_init, False)):
        layers = getattr(nn, kind.upper())(x.shape[-1], hidden, depth)
        layers.load_state_dict(core.state_dict())
        torch.testing.assert_close(ours, with_torch(layers, x, memory, is_init))
    outputs = unroll_together(cores, xs, memories, is_init, False)
    upstream, inputs = torch.randn(steps, envs, hidden), [xs[-1], *memories[-1].values()]
    torch.testing.assert_close(
        torch.autograd.grad(outputs[-1], [*inputs, *cores[-1].parameters()], upstream),
        torch.autograd.grad(with_torch(layers, x, memory, is_init), [*inputs, *layers.parameters()], upstream),
    )
