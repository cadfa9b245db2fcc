"""Which samples form each minibatch. Shapes are fixed, so uneven splits are padded with samples of weight zero.

A large minibatch, such as one of images, passes the networks in small pieces whose gradients add up. A user's loss
needs it whole, and so takes more memory.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.batch import check_batch, source_of
from isaac_collect.policy.distributions import Distribution
from isaac_collect.policy.network import Network
from isaac_collect.policy.unroll import RecurrentReplayer
from isaac_collect.utils.devices import DEFAULT_ACTIVATIONS, rows_per_pass
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.rng import make_generator
from isaac_collect.utils.tensors import (
    Key,
    Leaves,
    below,
    copy_into,
    copy_together,
    dotted,
    flatten,
    is_zero,
    nest,
    screened,
    select,
)


def sequence_length_for(num_steps: int, wanted: int | None) -> int:
    if wanted is not None and wanted < num_steps and num_steps % wanted:
        raise UsageError(
            f"sequence_length={wanted} does not divide the rollout's {num_steps} steps. Pick one that does."
        )
    return min(wanted or num_steps, num_steps)


def _activations_per_sample(networks: Mapping[str, Network]) -> int:
    """Returns how many activations one sample costs, at about four numbers for each unit.

    Narrow MLPs can thus take more samples in a pass, and so need fewer ops.
    """
    if any(network.has_user_code or network.recurrent or network.image_keys for network in networks.values()):
        return DEFAULT_ACTIVATIONS
    layers = {x for network in networks.values() for x in network.modules() if isinstance(x, nn.Linear)}
    return min(DEFAULT_ACTIVATIONS, 4 * sum(layer.out_features for layer in layers))


class Minibatch:
    """Samples [B], or with a recurrent network sequences [B, T], which by default are whole rollouts.

    Its attributes are the entries of the batch's `steps`, and those that the learner's `prepare` returned. `memory`
    is each network's at the start of the sequence. `weight` is zero on padding and invalid steps, and sums to one.
    """

    def __init__(self, minibatches: "Minibatches", batch: Leaves, ids: Tensor, columns: Tensor) -> None:
        self.ids = ids  # which of the batch's steps, or sequences, these are
        self.recurrent = minibatches.recurrent
        self.unrolled = None  # `Learner.unroll` caches its result here.
        self._batch = batch
        self._takes_nan = minibatches.takes_nan
        self._columns = dict(zip(minibatches.names, columns.unbind()))
        self.weight = self._columns["weight"]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._columns:
            return self._columns[name]
        if ("steps", name) in self._batch:
            return self._take(self._batch["steps", name])
        group = below(self._batch, "steps", name)
        if group:
            return nest({key: self._take(x) for key, x in group.items()})
        raise AttributeError(f"The minibatch has no {name!r}. It has {[*self._columns, *self.entries()]}.")

    def entries(self) -> list[str]:
        """Returns the names in the batch's `steps`."""
        return list(dict.fromkeys(key[1] for key in self._batch if key[0] == "steps"))

    def mean(self, x: Tensor) -> Tensor:
        """Returns the mean of one number per sample, over the samples that count."""
        return (self.weight * x).sum()

    def means(self, **terms: Tensor) -> dict[str, Tensor]:
        """Returns the `mean` of each term, in fewer ops."""
        table = torch.stack([x.expand_as(self.weight) for x in terms.values()])
        return dict(zip(terms, (table * self.weight).flatten(1).sum(1).unbind()))

    @property
    def valid(self) -> Tensor:
        return self.weight > 0

    @property
    def obs(self) -> dict[str, Any]:
        # The collector lets no NaN in, but a postproc can. Weight zero would not stop it: 0 * nan is nan.
        groups = {key: self._take(x) for key, x in below(self._batch, "steps", "obs").items()}
        return nest(screened(groups, self._takes_nan))

    @property
    def memory(self) -> dict[str, Any]:
        if not self.recurrent:
            return {}
        memory = below(self._batch, "memory")
        return nest({key: x.index_select(0, self.ids) for key, x in memory.items()})

    @property
    def action_std(self) -> Tensor | None:
        """The deviation that acted, if all states share one."""
        std = self._batch.get(("action_std",))
        if std is None:
            return None
        if self.recurrent:
            return std.index_select(0, self.ids).unsqueeze(1)
        return std.index_select(0, self.ids // self._batch["steps", "valid"].shape[1])

    def put(self, name: str, x: Tensor) -> None:
        """Overwrites an entry of `prepare` that has several numbers per step, for the epochs to come."""
        self._as_units(self._batch["steps", name]).index_copy_(0, self.ids, x.detach())

    def _take(self, x: Tensor) -> Tensor:
        return self._as_units(x).index_select(0, self.ids)

    def _as_units(self, x: Tensor) -> Tensor:
        """Returns a view of an entry whose first dimension `ids` indexes: sequences, or else single steps."""
        return x if self.recurrent else x.flatten(0, 1)


class Minibatches:
    """Deals a batch's units into `count` minibatches, and holds the entries that `prepare` adds.

    A unit is a sequence of one env's steps for a recurrent network, and one step otherwise.
    A minibatch goes through the networks in `passes` pieces, whose gradients add up, so memory stays bounded.
    """

    def __init__(
        self,
        networks: Mapping[str, Network],
        shape: torch.Size,
        device: torch.device,
        count: int,
        sequence_length: int | None,
        in_one_pass: bool,
    ) -> None:
        self.recurrent = recurrent = any(network.recurrent for network in networks.values())
        self.count = count
        self._shape = shape
        self.length = sequence_length_for(shape[1], sequence_length if recurrent else None)
        self._sequences_per_env = shape[1] // self.length
        steps_per_unit = self.length if recurrent else 1
        self._num_units = shape.numel() // steps_per_unit
        if self._num_units < count:
            what = "envs (or sequences), and a recurrent minibatch holds whole envs" if recurrent else "samples"
            raise UsageError(
                f"num_mini_batches={count}, but there are only {self._num_units} {what}. Lower it, or add envs."
            )
        self.takes_nan = {key for network in networks.values() for key in network.takes_nan}
        self._replayers: dict[str, RecurrentReplayer] = {}  # They recompute the memory within a rollout.
        for role, network in networks.items():
            if network.recurrent and self._sequences_per_env > 1:
                self._replayers[role] = RecurrentReplayer(network, shape[0])

        size = math.ceil(self._num_units / count)
        self.passes = 1
        if not in_one_pass:
            # A recurrent pass works on one step of its envs at a time, so it needs as many envs as others need samples.
            row_size = max(network.input_size for network in networks.values()) * steps_per_unit
            image_bytes = shape.numel() * max(network.image_bytes for network in networks.values())
            max_rows = rows_per_pass(device, row_size, image_bytes, _activations_per_sample(networks))
            self.passes = math.ceil(size / max_rows)
        self.size = size = math.ceil(size / self.passes)  # units in one pass
        # Dealt like cards, so that the padding is spread over the minibatches.
        position = torch.arange(count * self.passes * size, device=device)
        position = position.view(size, self.passes, count).permute(2, 1, 0)
        self._position = (position % self._num_units).contiguous()  # each slot's place in the shuffled order
        self._is_sample = (position < self._num_units).contiguous()  # false on padding
        self.ids = self._position.clone()  # [count, passes, size]
        self.names: list[str] = []  # of the entries with one number per step, which are kept in minibatch order
        self._table = torch.empty(0)  # [count, passes, names, size(, T)]
        self._overrides: Leaves = {}  # what replaces the batch's entries, or adds to them

    def shuffle(self, generator: torch.Generator) -> None:
        order = torch.randperm(self._num_units, generator=generator, device=self.ids.device)
        self.ids.copy_(order[self._position])

    def load(self, entries: Mapping[str, Tensor], valid: Tensor, batch: Leaves) -> None:
        """Loads a learner's entries [N, T, ...]. Their buffers are made by the first call."""
        for name, x in entries.items():
            if not isinstance(x, Tensor) or x.shape[:2] != self._shape:
                raise UsageError(f"prepare returned {name!r}. Make it a tensor {list(self._shape)}, or one number.")
        numbers = {"weight": valid} | {name: x for name, x in entries.items() if x.dim() == 2 and x.is_floating_point()}
        table = select(valid, torch.stack(list(numbers.values()), -1).float(), 0.0)
        units = self.as_sequences(table) if self.recurrent else table.flatten(0, 1)
        rows = select(self._is_sample, units[self.ids], 0.0).movedim(-1, 2)
        overrides: Leaves = {("steps", name): x for name, x in entries.items() if name not in numbers}
        if self._sequences_per_env > 1:
            overrides |= self._start_of_each_sequence(batch)
        if not self.names:
            self.names = list(numbers)
            self._table = torch.empty_like(rows, memory_format=torch.contiguous_format)
            self._overrides = {
                key: torch.empty_like(x, memory_format=torch.contiguous_format) for key, x in overrides.items()
            }
        self._table.copy_(rows)
        copy_into(self._overrides, overrides)

    def as_sequences(self, x: Tensor) -> Tensor:
        """Reshapes [N, T, ...] to [sequences, length, ...]."""
        if self._sequences_per_env == 1:
            return x
        return x.reshape(-1, self.length, *x.shape[2:])

    def _start_of_each_sequence(self, batch: Leaves) -> Leaves:
        """Returns the memory and the action's deviation at the start of each sequence.

        The batch has memory once per rollout. The weights that acted give it again for the steps between.
        """
        obs = below(batch, "steps", "obs")
        starts = Leaves()
        for role, replayer in self._replayers.items():
            copy_into(replayer.memory, below(batch, "memory", role))
            memory = replayer.sequence_start_memory(obs, batch["steps", "is_init"], self.length, run_to_end=False)
            starts |= {("memory", role, *key): x for key, x in memory.items()}
        std = batch.get(("action_std",))
        if std is not None:
            starts["action_std",] = std.unsqueeze(1).expand(-1, self._sequences_per_env, -1).flatten(0, 1)
        return starts

    def column(self, name: str) -> Tensor:
        """Returns an entry with one number per step, to be changed in place."""
        if name not in self.names:
            raise UsageError(f"{name!r} cannot be standardised. Have prepare return it, with one number per step.")
        return self._table[:, :, self.names.index(name)]

    def moments(self, name: str) -> Tensor:
        """Returns the count, the sum and the sum of squares of an entry in each minibatch, [3, count]."""
        x = self.column(name).double().flatten(1)
        return torch.stack([self.column("weight").flatten(1).sum(1), x.sum(1), x.square().sum(1)])

    def standardise(self, name: str, moments: Tensor) -> None:
        """Gives an entry mean 0 and deviation 1. `moments` are [3, count], or [3, 1] for all minibatches alike."""
        x = self.column(name)
        count, total, squares = moments.view(3, -1, *[1] * (x.dim() - 1)).unbind()
        mean = total / count.clamp(min=1)
        std = ((squares - total * mean).clamp(min=0) / (count - 1).clamp(min=1)).sqrt()
        x.copy_(torch.where(self.column("weight") > 0, (x - mean.float()) / (std.float() + 1e-8), 0.0))

    def scale_weights(self) -> None:
        """Makes each minibatch's weights sum to one."""
        weight = self.column("weight")
        weight /= weight.sum(list(range(1, weight.dim())), keepdim=True).clamp(min=1)

    def passes_of(self, batch: Leaves, step: Tensor) -> list[Minibatch]:
        """Returns the pieces of the minibatch for a gradient step, whose number is on the device."""
        which = step % self.count
        batch = batch | self._overrides
        if self._sequences_per_env > 1:
            batch = {key: x for key, x in batch.items() if key[0] != "memory" or key in self._overrides}
            batch |= {key: self.as_sequences(x) for key, x in batch.items() if key[0] == "steps"}
        pieces = zip(self.ids.index_select(0, which)[0], self._table.index_select(0, which)[0])
        return [Minibatch(self, batch, ids, columns) for ids, columns in pieces]


def _memory_shapes(memory: Leaves) -> dict[str, list[int]]:
    return {dotted(key): list(x.shape[1:]) for key, x in memory.items()}


class BatchInputs:
    """A learner's view of the batch: checked against the fake batch, and at fixed addresses if graphs read it.

    Graphs read the observations in the collector's own buffers. The rest is small, and is copied.
    `fixed` says that graphs read it, and `_borrowed` has the keys that are read in those buffers.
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
            expected = _memory_shapes(network.fresh_memory(1))
            found = _memory_shapes(below(fake, "memory", role))
            if expected != found:
                raise UsageError(
                    f"The {role}'s memory is {expected}, and the batch's {found}. Use the collector's policy."
                )
        self._device = device
        self._shapes = {key: (x.shape, x.dtype, device) for key, x in fake.items()}
        self._fixed = fixed
        self._borrowed: set[Key] = set()
        self.leaves: Leaves = {}
        if fixed:
            self._allocate(fake, source_of(fake_batch).observations)

    def _allocate(self, fake: Leaves, collector_buffers: Leaves) -> None:
        for key, x in fake.items():
            buffer = collector_buffers.get(key)
            if buffer is not None and (buffer.shape, buffer.dtype) == (x.shape, x.dtype):
                self.leaves[key] = buffer
                self._borrowed.add(key)
            else:
                self.leaves[key] = x.detach().clone()

    def accept(self, batch: TensorDict) -> Leaves:
        """Checks the batch, and returns its leaves.

        If its observations lie elsewhere than the collector's, as a clone's do, they are copied from then on.
        """
        check_batch(batch)
        incoming = flatten(batch)
        for key, expected in self._shapes.items():
            x = incoming.get(key)
            if x is None or (x.shape, x.dtype, x.device) != expected:
                found = "missing" if x is None else f"{list(x.shape)} {x.dtype} on {x.device}"
                raise UsageError(
                    f"The batch's {dotted(key)!r} is {found}, and the learner was built for {list(expected[0])} "
                    f"{expected[1]} on {expected[2]}. Build it from the fake_tensordict() of its own collector."
                )
        for key in list(self._borrowed):
            if incoming[key].data_ptr() != self.leaves[key].data_ptr() or not incoming[key].is_contiguous():
                self.leaves[key] = torch.zeros_like(self.leaves[key])
                self._borrowed.remove(key)
        return incoming

    def load(self, incoming: Leaves) -> None:
        if self._fixed:
            copy_together([(x, incoming[key]) for key, x in self.leaves.items() if key not in self._borrowed])
        else:
            self.leaves = {key: incoming[key] for key in self._shapes}

    def batch(self) -> TensorDict:
        tree = nest(self.leaves)
        shape = self.leaves["steps", "valid"].shape
        return TensorDict(tree | {"steps": TensorDict(tree["steps"], shape)}, shape[:1])

    def make_up(self, distribution: Distribution) -> list[Tensor]:
        """Fills the buffers with made-up data. Returns the borrowed ones that it filled, for the caller to zero.

        A borrowed buffer that is not zero holds a real batch, which serves as well and must stay.
        """
        generator = make_generator("warm-up", 0, self._device)
        to_fill = {key: x for key, x in self.leaves.items() if key not in self._borrowed or is_zero(x)}
        for x in to_fill.values():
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
        return [x for key, x in to_fill.items() if key in self._borrowed]
