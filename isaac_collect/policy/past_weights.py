"""Works out the hidden states of a TorchRL policy again, with the weights that acted.

A rollout stores only its first hidden state. So the collector keeps a copy of the weights of its last few rollouts, and
a batch finds its own by its `policy_version`. A pass counts only if it gives the outputs that the batch has stored.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakSet

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.policy.tensordict_network import TensorDictNetwork
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.rng import forked_rng
from isaac_collect.utils.tensors import Leaves, flatten

KEPT_ROLLOUTS = 8
_TOLERANCE = 1e-2  # of an output's mean size. Other kernels round in another way, and an RNN adds that up.
_ALL = WeakSet["PastWeights"]()  # A clone of a batch does not know its collector.


class Acted(NamedTuple):
    """A policy as it was in one rollout."""

    actor: TensorDictNetwork
    numbers: Tensor  # its weights in one vector, and then its version
    training: list[bool]  # of each of its modules


class PastWeights:
    def __init__(self, actor: TensorDictNetwork) -> None:
        self.kept = deque[Acted](maxlen=KEPT_ROLLOUTS)
        self._actor = actor
        _ALL.add(self)

    def keep(self, version: Tensor) -> Acted:
        """Copies the present weights, in one launch."""
        numbers = torch.cat([x.reshape(-1) for x in (*_weights(self._actor), version)])
        self.kept.appendleft(Acted(self._actor, numbers, [module.training for module in self._actor.modules()]))
        return self.kept[0]


def _weights(actor: TensorDictNetwork) -> list[Tensor]:
    """They are taken as `.data`, so that autograd does not count a write that is undone."""
    return [
        x.data for x in (*actor.parameters(), *actor.buffers()) if x.is_floating_point() and x.device == actor.device
    ]


def _load(acted: Acted) -> None:
    weights = _weights(acted.actor)
    for x, numbers in zip(weights, acted.numbers[:-1].split([x.numel() for x in weights])):
        x.copy_(numbers.view_as(x))
    for module, training in zip(acted.actor.modules(), acted.training):
        module.training = training


@contextmanager
def _as_it_was(acted: Acted) -> Iterator[None]:
    now = PastWeights(acted.actor).keep(acted.numbers[-1])
    try:
        _load(acted)
        with forked_rng(acted.actor.device):  # The module samples its actions again.
            yield
    finally:
        _load(now)


@torch.no_grad()
def memory_after_each_step(batch: TensorDict, own: Acted | None) -> Leaves:
    """Returns the hidden states [N, T, ...] that the policy wrote. `own` is the batch's policy, if that is known."""
    steps = flatten(batch["steps"])
    memory = flatten(batch["memory", "actor"])
    best: Leaves = {}
    least_error = _TOLERANCE
    for acted in [own] if own else _candidates(batch):
        with _as_it_was(acted):
            after, error = acted.actor.replay(steps, memory)
        if error <= least_error:
            best, least_error = after, error
        if error == 0:
            break
    if not best:
        raise UsageError(
            "The hidden states of this batch cannot be worked out again. Its observations or its policy have been "
            f"changed, it is a copy that is more than {KEPT_ROLLOUTS} rollouts old, or its collector is gone. "
            "Keep ic.to_torchrl(batch).clone() in its place."
        )
    return best


def _candidates(batch: TensorDict) -> Iterator[Acted]:
    """Yields the kept policies that have this batch's version, observations and kind of memory."""
    versions = set(batch["policy_version"].tolist())
    found = flatten(batch["memory", "actor"]) | {key: x[:, 0] for key, x in flatten(batch["steps", "obs"]).items()}
    for past in list(_ALL):
        for acted in past.kept:
            shapes = {key: tuple(x.shape[1:]) for key, x in acted.actor.fresh_memory(1).items()}
            shapes |= {key: field.shape for key, field in acted.actor.inputs.items()}
            fits = all(key in found and found[key].shape[1:] == shape for key, shape in shapes.items())
            if fits and versions == {int(acted.numbers[-1])}:
                yield acted
