"""Finds out by trial what a TensorDictModule carries from step to step, and whether that can be worked out again.

TorchRL passes all that a policy has written on to its next call, and modules read more than their `in_keys` say.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from isaac_collect.graphs.journal import storage_id, tensors_in, written_by
from isaac_collect.utils.rng import global_streams
from isaac_collect.utils.tensors import Key, Leaves, snapshot

Call = Callable[[Leaves], Leaves]  # from what is carried to all that the module returns
_TRIAL_STEPS = 3


class _Flow(TorchDispatchMode):
    """Follows which of the `given` entries each tensor is computed from."""

    def __init__(self, given: Leaves) -> None:
        super().__init__()
        self.read_on_the_host: set[Key] = set()
        self._origins = {storage_id(x): {key} for key, x in given.items()}
        self._held: list[Tensor] = []  # so that no storage's id is used again

    def origins_of(self, tensors: Iterable[Tensor]) -> set[Key]:
        return {key for x in tensors for key in self._origins.get(storage_id(x), ())}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        origins = self.origins_of(tensors_in((args, kwargs)))
        made = [*tensors_in(result), *written_by(op, args, kwargs)]
        if not made:
            self.read_on_the_host |= origins
        self._origins |= {storage_id(x): origins | self.origins_of([x]) for x in made}
        self._held += made
        return result


def keys_read(call: Call, given: Leaves, outputs: list[Key]) -> set[Key]:
    """Returns those of the `given` entries that go into one of the `outputs`, whatever the weights are now."""
    given = snapshot(given)  # Each gets a storage of its own.
    with _Flow(given) as flow:
        result = call(given)
    return flow.read_on_the_host | flow.origins_of(result[key] for key in outputs)


class _Chance(TorchDispatchMode):
    """Follows which tensors a later pass could not reproduce: those from a random draw, or from unknown weights."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.writes_its_state = False
        self._own = {storage_id(x) for x in (*module.parameters(), *module.buffers())}
        self._touched: dict[int, Tensor] = {}  # Holding the tensor keeps its storage's id from being used again.

    def has_touched(self, x: Tensor) -> bool:
        return storage_id(x) in self._touched or (x.requires_grad and storage_id(x) not in self._own)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        written = written_by(op, args, kwargs)
        self.writes_its_state |= any(storage_id(x) in self._own for x in written)
        if _draws(op, args, kwargs) or any(map(self.has_touched, tensors_in((args, kwargs)))):
            self._touched |= {storage_id(x): x for x in (*tensors_in(result), *written)}
        return result


def _draws(op: Any, args: tuple, kwargs: dict) -> bool:
    """The kernels of RNNs and of attention are tagged as random, and draw only with dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
    dropouts = [argument.name for argument in op._schema.arguments if argument.name in ("dropout", "dropout_p")]
    return not dropouts or any(named.get(name) for name in dropouts)


def reproducible_outputs(module: nn.Module, call: Call, memory: Leaves, carry: Call) -> set[Key]:
    """Returns the outputs that follow from the weights, the observations and the first memory alone."""

    def host_streams() -> str:
        streams = global_streams(torch.device("cpu"))
        return repr((streams["python"], streams["numpy"]))

    before = host_streams()
    chance = _Chance(module)
    with chance:
        for _ in range(max(_TRIAL_STEPS, len(memory) + 1)):  # Chance may pass through each entry in turn.
            result = call(memory)
            memory = carry(result)
    if chance.writes_its_state or host_streams() != before:
        return set()
    return {key for key, x in result.items() if isinstance(x, Tensor) and not chance.has_touched(x)}
