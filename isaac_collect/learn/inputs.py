"""A learner's view of the batch: checked against the fake batch, and at fixed addresses if graphs read it."""

import torch
from tensordict import TensorDict

from isaac_collect.batch import buffer_behind, check_batch
from isaac_collect.errors import UsageError
from isaac_collect.tensors import Leaves, copy_together, dotted, flatten, is_zero


class BatchInputs:
    """Graphs read the observations in the collector's own buffers. The rest is small, and is copied."""

    def __init__(self, fake: Leaves, device: torch.device, fixed: bool) -> None:
        self._shapes = {key: (x.shape, x.dtype, device) for key, x in fake.items()}
        self._fixed = fixed
        buffers = {key: buffer_behind(x) for key, x in fake.items() if fixed}
        self._borrowed = {key for key, buffer in buffers.items() if buffer is not None}
        self.leaves: Leaves = {key: fake[key].detach().clone() if x is None else x for key, x in buffers.items()}

    def accept(self, batch: TensorDict) -> Leaves:
        """Check the batch. If its observations lie elsewhere, as a clone's do, take buffers of our own from now on."""
        check_batch(batch)
        given = flatten(batch)
        for key, expected in self._shapes.items():
            x = given.get(key)
            if x is None or (x.shape, x.dtype, x.device) != expected:
                found = "missing" if x is None else f"{list(x.shape)} {x.dtype} on {x.device}"
                raise UsageError(
                    f"The batch's {dotted(key)!r} is {found}, and PPO was built for {list(expected[0])} {expected[1]} "
                    f"on {expected[2]}. Build PPO from the fake_tensordict() of the collector that feeds it."
                )
        for key in list(self._borrowed):
            if given[key].data_ptr() != self.leaves[key].data_ptr() or not given[key].is_contiguous():
                self.leaves[key] = torch.zeros_like(self.leaves[key])
                self._borrowed.remove(key)
        return given

    def load(self, given: Leaves) -> None:
        if self._fixed:
            copy_together([(x, given[key]) for key, x in self.leaves.items() if key not in self._borrowed])
        else:
            self.leaves = {key: given[key] for key in self._shapes}

    def scramble(self, generator: torch.Generator) -> list[torch.Tensor]:
        """Fill with made-up data. Returns the borrowed buffers among them, which the caller must zero again.

        A borrowed buffer that is not zero holds a real batch, which serves as well and must stay.
        """
        chosen = {key: x for key, x in self.leaves.items() if key not in self._borrowed or is_zero(x)}
        for x in chosen.values():
            if x.is_floating_point():
                x.uniform_(0.25, 1.0, generator=generator)
            elif x.dtype == torch.uint8:
                x.random_(generator=generator)
            elif x.dtype == torch.bool:
                x.bernoulli_(0.2, generator=generator)
        return [x for key, x in chosen.items() if key in self._borrowed]
