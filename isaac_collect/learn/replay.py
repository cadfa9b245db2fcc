"""A ring of past steps on the device, which stores each observation once and hands out n-step transitions.

`add` runs outside the graphs, once per rollout. `sample` has fixed shapes and no host read, so a graph can hold it.
"""

import math
import os
from collections.abc import Mapping
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.spec import Field
from isaac_collect.guards import is_finite_and_not_outlier
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves, copy_into, finite, flatten, select

# How a step ends. An env's k-th time-out, from 0, is stored as _TIME_OUT + k, which locates its final observation.
_UNUSABLE, _GOES_ON, _TERMINATED, _TIME_OUT = range(4)
_BLIND_TIME_OUT = -1  # A time-out without a final observation bootstraps from that step's own, as in rsl_rl.
_ACTION_LEVELS = 2**15 - 1  # An action is stored as an int16, times this.
_DRAWS = 4  # for each sample, of which the first usable one is taken
_ASSUMED_TIME_LIMIT = 32  # in steps, to size the ring of final observations if the limit is not known
_SHARE_OF_MEMORY = 0.8  # the most that the buffer may take of what `_free_bytes` gives


class Transitions(NamedTuple):
    """B transitions of up to n steps each."""

    obs: Leaves  # [2, B, ...]: before the first step, and after the last
    action: Tensor  # [B, A], in [-1, 1]
    reward: Tensor  # [B]: discounted over the steps
    discount: Tensor  # [B]: of the value after them; zero after a termination
    is_usable: Tensor  # [B]: false where no draw found a usable step


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


class ReplayBuffer:
    """A ring buffer in which each row is one step of all envs.

    A step's next observation is in the following row, or is a time-out's final one. The final observations lie in a
    smaller ring, after the rows. Actions in [-1, 1] are rounded to 16 bits.

    time_limit: sizes the smaller ring. None if it is not known, and infinite if batches have no final observations.
    """

    _not_captured = ("_head", "steps")  # A change in these needs no new capture. See graphs/fingerprint.py.

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        obs: Mapping[Key, Field],
        actions: int,
        time_limit: float | None,
        device: torch.device,
    ) -> None:
        self.rows = capacity // num_envs + 1  # The head's row has only its observation yet.
        self.num_envs = num_envs
        self._slots = int(self.rows // (time_limit or _ASSUMED_TIME_LIMIT)) + 2  # final observations for each env
        height = self.rows + self._slots + 1  # with a last row for what is to be dropped
        obs_bytes = sum(math.prod(field.shape) * field.dtype.itemsize for field in obs.values())
        needed = num_envs * (height * obs_bytes + self.rows * (2 * actions + 8))
        room = _SHARE_OF_MEMORY * _free_bytes(device)
        if needed > room:
            fitting = int(float(f"{0.9 * capacity * room / needed:.2g}"))
            raise UsageError(
                f"A replay buffer of {capacity:,} steps needs {needed / 2**30:,.1f} GiB, and {device} has room for "
                f"{room / 2**30:,.1f}. Set replay_buffer_capacity={fitting}."
            )
        self._obs = {key: field.zeros(height, num_envs, device=device) for key, field in obs.items()}
        self._action = torch.zeros(self.rows, num_envs, actions, dtype=torch.int16, device=device)
        self._reward = torch.zeros(self.rows, num_envs, device=device)
        self._ending = torch.zeros(self.rows, num_envs, dtype=torch.int32, device=device)
        self._time_outs = torch.zeros(num_envs, dtype=torch.int32, device=device)  # each env's count so far
        self._filled = torch.ones((), dtype=torch.int64, device=device)  # rows that may hold a step
        self._envs = torch.arange(num_envs, device=device)
        self._head = self.steps = 0  # the row to write next, and the steps that each env has added in all

    def _tensors(self) -> dict[Any, Tensor]:
        rings = {"action": self._action, "reward": self._reward, "ending": self._ending}
        return flatten(rings | {"time_outs": self._time_outs, "filled": self._filled, "obs": self._obs})

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._tensors().values())

    def add(self, batch: TensorDict, action: Tensor) -> None:
        """Stores a rollout without a host read. `action` [N, T, A] is the batch's, scaled to [-1, 1]."""
        leaves = flatten(batch)
        valid, terminated, truncated = (leaves["steps", name].T for name in ("valid", "terminated", "truncated"))
        obs = {
            key: torch.cat([leaves["steps", "obs", *key].transpose(0, 1), leaves["last_obs", *key][None]])
            for key in self._obs
        }
        is_finite = _all_groups_usable(obs)
        ending = torch.where(terminated, _TERMINATED, torch.where(is_finite[1:] & ~truncated, _GOES_ON, _UNUSABLE))
        if all(("steps", "next_obs", *key) in leaves for key in obs):
            final = {key: leaves["steps", "next_obs", *key].transpose(0, 1) for key in obs}
            kept = truncated & _all_groups_usable(final)
            ending = torch.where(kept, _TIME_OUT + self._store_final_obs(final, kept), ending)
        else:
            ending = ending.masked_fill(truncated, _BLIND_TIME_OUT)
        ending = torch.cat([ending * (valid & is_finite[:-1]), torch.zeros_like(ending[:1])])
        # If an env was started anew, the successor of its previous step is lost.
        previous_ending = self._ending[self._head - 1]
        previous_ending.masked_fill_((previous_ending == _GOES_ON) & leaves["steps", "is_init"][:, 0], _UNUSABLE)
        for key, x in obs.items():
            self._write(self._obs[key], finite(x))
        self._write(self._ending, ending)
        self._write(self._action, (finite(action).clamp(-1, 1) * _ACTION_LEVELS).round().transpose(0, 1))
        self._write(self._reward, finite(leaves["steps", "reward"]).T)
        self._head = (self._head + len(valid)) % self.rows
        self.steps = self.steps + len(valid)
        self._filled.fill_(min(self.steps, self.rows))

    def _write(self, ring: Tensor, rows: Tensor) -> None:
        """Writes `rows` at the head of a ring, and wraps around at its end."""
        fits = min(len(rows), self.rows - self._head)
        ring[self._head : self._head + fits].copy_(rows[:fits])
        if fits < len(rows):
            ring[: len(rows) - fits].copy_(rows[fits:])

    def _store_final_obs(self, final: Leaves, kept: Tensor) -> Tensor:
        """Stores the final observations where `kept` [T, N]. Returns the number of each time-out, [T, N]."""
        number = self._time_outs + kept.cumsum(0) - 1
        self._time_outs.copy_(number[-1] + 1)
        # Indexing by a mask would need a host read. So all steps are written, the unwanted ones to the last row.
        slot = torch.where(kept & (self._time_outs - number <= self._slots), number % self._slots, self._slots)
        for key, x in final.items():
            self._obs[key][self.rows + slot, self._envs] = x
        return number

    def _is_usable(self, ending: Tensor, env: Tensor) -> Tensor:
        """Returns false for unusable steps, and for time-outs whose final observation has been overwritten."""
        is_overwritten = (ending >= _TIME_OUT) & (self._time_outs[env] + _TIME_OUT - ending > self._slots)
        return (ending != _UNUSABLE) & ~is_overwritten

    def sample(self, count: int, discounts: Tensor, generator: torch.Generator) -> Transitions:
        """Draws uniformly from the usable steps. `discounts` [n + 1] are the powers of gamma from 0 to n."""
        index = torch.randint(2**62, (count, _DRAWS), generator=generator, device=discounts.device)
        index %= self._filled * self.num_envs
        is_usable = self._is_usable(self._ending.view(-1)[index], index % self.num_envs)
        index = index.gather(1, is_usable.int().argmax(1, keepdim=True)).squeeze(1)
        return self.starting_at(index // self.num_envs, index % self.num_envs, discounts)

    def starting_at(self, row: Tensor, env: Tensor, discounts: Tensor) -> Transitions:
        """Returns the transitions that start at `row` and `env`, both [B]. Each stops early at its episode's end."""
        rows = (row[:, None] + torch.arange(len(discounts) - 1, device=row.device)) % self.rows
        ending = self._ending[rows, env[:, None]]
        is_reached = self._is_usable(ending, env[:, None])
        is_reached[:, 1:] &= ending[:, :-1] == _GOES_ON
        is_taken = (~is_reached).cumsum(1) == 0  # the steps before the first that is not reached
        length = is_taken.sum(1)
        last = ending.gather(1, (length[:, None] - 1).clamp(min=0)).squeeze(1)
        following = (row + length - (last == _BLIND_TIME_OUT).long()) % self.rows
        next_obs_row = torch.where(last >= _TIME_OUT, self.rows + (last - _TIME_OUT) % self._slots, following)
        index = torch.stack([row, next_obs_row]) * self.num_envs + env
        return Transitions(
            obs={
                key: x.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, (2, -1))
                for key, x in self._obs.items()
            },
            action=self._action[row, env] / _ACTION_LEVELS,
            reward=(select(is_taken, self._reward[rows, env[:, None]], 0.0) * discounts[:-1]).sum(1),
            discount=discounts[length] * (last != _TERMINATED),
            is_usable=length > 0,
        )

    def _written_views(self, steps: int) -> dict[Any, Tensor]:
        """Returns views of what that many steps have written."""
        used = min(steps + 1, self.rows)
        rings = {"action": self._action, "reward": self._reward, "ending": self._ending}
        parts: dict[str, Any] = {name: x[:used] for name, x in rings.items()}
        parts["obs"] = {key: x[:used] for key, x in self._obs.items()}
        parts["final_obs"] = {key: x[self.rows : self.rows + min(used, self._slots)] for key, x in self._obs.items()}
        return flatten(parts | {"time_outs": self._time_outs, "filled": self._filled})

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy on the host, since the device may have no room for one."""
        tensors = {key: x.to("cpu", copy=True) for key, x in self._written_views(self.steps).items()}
        return {"steps": self.steps, "size": [self.rows, self._slots], "tensors": tensors}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Loads a saved buffer. Returns false, with nothing changed, if that has another size."""
        saved = state["tensors"]
        # A state without `size` holds the empty rows too.
        targets = self._written_views(state["steps"]) if "size" in state else self._tensors()
        rows, slots = state.get("size", [self.rows, self._slots])
        if slots != self._slots and not saved["time_outs",].any():  # It has no final observations, so any room will do.
            slots = self._slots
            saved = {key: x for key, x in saved.items() if key[0] != "final_obs"}
            targets = {key: x for key, x in targets.items() if key[0] != "final_obs"}
        shapes_match = {key: x.shape for key, x in targets.items()} == {key: x.shape for key, x in saved.items()}
        if not shapes_match or (rows, slots) != (self.rows, self._slots):
            return False
        self._ending.fill_(_UNUSABLE)
        copy_into(targets, saved)
        self.steps = state["steps"]
        self._head = self.steps % self.rows
        return True


def _all_groups_usable(obs: Leaves) -> Tensor:
    """Returns [T, N]: whether every group of the observations [T, N, ...] is free of bad numbers."""
    return reduce(and_, (is_finite_and_not_outlier(x.transpose(0, 1)).T for x in obs.values()))
