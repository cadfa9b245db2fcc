"""A learner's view of the batch: checked against the fake batch, and at fixed addresses if graphs read it."""

from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.batch import buffer_behind, check_batch
from isaac_collect.devices import make_generator
from isaac_collect.errors import UsageError
from isaac_collect.policy.distributions import Distribution
from isaac_collect.policy.network import Network
from isaac_collect.tensors import Key, Leaves, below, copy_together, dotted, flatten, is_zero, nest


class BatchInputs:
    """Graphs read the observations in the collector's own buffers. The rest is small, and is copied.

    Unless `keep_all`, it leaves out the observations that no network reads.
    """

    def __init__(
        self, fake_batch: TensorDict, networks: Mapping[str, Network], device: torch.device, fixed: bool, keep_all: bool
    ) -> None:
        def is_read(key: Key) -> bool:
            if key[:2] == ("steps", "obs"):
                return any(key[2:] in network.inputs for network in networks.values())
            return key[0] != "last_obs" and key[:2] != ("steps", "next_obs")

        fake = {
            key: x for key, x in flatten(fake_batch).items() if isinstance(x, Tensor) and (keep_all or is_read(key))
        }
        for role, network in networks.items():
            memories = network.fresh_memory(1), below(fake, "memory", role)
            ours, theirs = ({dotted(key): list(x.shape[1:]) for key, x in memory.items()} for memory in memories)
            if ours != theirs:
                raise UsageError(
                    f"The {role}'s memory is {ours}, and the batch's {theirs}. Use the collector's policy."
                )
        self._device = device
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
                    f"The batch's {dotted(key)!r} is {found}, and the learner was built for {list(expected[0])} "
                    f"{expected[1]} on {expected[2]}. Build it from the fake_tensordict() of its own collector."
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

    def batch(self) -> TensorDict:
        tree, shape = nest(self.leaves), self.leaves["steps", "valid"].shape
        return TensorDict(tree | {"steps": TensorDict(tree["steps"], shape)}, shape[:1])

    def make_up(self, distribution: Distribution) -> list[Tensor]:
        """Fill with made-up data. Returns the borrowed buffers among them, which the caller must zero again.

        A borrowed buffer that is not zero holds a real batch, which serves as well and must stay.
        """
        generator = make_generator("warm-up", 0, self._device)
        chosen = {key: x for key, x in self.leaves.items() if key not in self._borrowed or is_zero(x)}
        for x in chosen.values():
            if x.is_floating_point():
                x.uniform_(0.25, 1.0, generator=generator)
            elif x.dtype == torch.uint8:
                x.random_(generator=generator)
            elif x.dtype == torch.bool:
                x.bernoulli_(0.2, generator=generator)
        steps = below(self.leaves, "steps")  # made consistent, so that every part of a loss has a gradient
        steps["valid",].fill_(True)
        steps["action",].copy_(distribution.mode(steps["action_params",]))
        steps["log_prob",].copy_(distribution.log_prob(steps["action_params",], steps["action",]))
        return [x for key, x in chosen.items() if key in self._borrowed]
