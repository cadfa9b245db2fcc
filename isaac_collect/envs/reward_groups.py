"""Sums the terms of an env's reward by group. The sums travel as an observation group that no network reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from isaac_collect.envs.base import Env, per_env
from isaac_collect.envs.spec import REWARD_GROUPS
from isaac_collect.utils.errors import UsageError, unknown
from isaac_collect.utils.tensors import Key, Leaves, dotted, flatten

REST = "rest"  # as a term: all of the reward that no other term has
_NO_TERMS = ("log", "episode", "final_obs", "final_observation", "observations")  # entries of `extras`


def as_lists(groups: Mapping[str, Any]) -> dict[str, list[str]]:
    """Checked, as far as that takes no env."""
    lists = {str(name): [terms] if isinstance(terms, str) else terms for name, terms in groups.items()}
    owners: dict[str, str] = {}
    for name, terms in lists.items():
        if not terms or not isinstance(terms, Sequence) or not all(isinstance(term, str) for term in terms):
            raise UsageError(f"reward_groups.{name}={terms!r} is not valid. List the names of its terms, as [a,b].")
        for term in terms:
            if term in owners:
                raise UsageError(f"The reward term {term!r} is in both {owners[term]!r} and {name!r}. Keep it in one.")
            owners[term] = name
    return {name: list(terms) for name, terms in lists.items()}


class RewardReader:
    """The terms are those of the simulator's reward manager, or else entries of `extras` with one number per env."""

    def __init__(self, env: Env, groups: Mapping[str, Any]) -> None:
        self.groups = as_lists(groups)
        self.unused: list[str] = []  # entries of `extras` that could be terms
        self.largest_terms = torch.zeros(env.num_envs, device=env.device)  # so far. They bound the sums' rounding.
        self.precision = torch.finfo(torch.float32).eps  # of the terms, as the env gives them
        self._env = env
        self._of_the_manager = env.reward_term_names()
        owners = {term: name for name, terms in self.groups.items() for term in terms}
        self.group_of_the_rest = None if REST in self._of_the_manager else owners.pop(REST, None)
        self._terms = self._of_the_manager or list(owners)
        self._keys: list[Key] = []  # in `extras`, once a step has shown them
        if self._of_the_manager:
            self._check_terms(self._of_the_manager, list(owners))
        is_member = [[owners.get(term) == name for term in self._terms] for name in self.groups]
        self._is_member = torch.tensor(is_member, dtype=torch.bool, device=env.device).unsqueeze(1)

    def _check_terms(self, known: Sequence[str], listed: Sequence[str]) -> None:
        for term in (term for term in listed if term not in known):
            raise unknown("reward term", term, known)
        left_out = [term for term in known if term not in listed]
        if left_out and self.group_of_the_rest is None:
            raise UsageError(f"The reward terms {', '.join(left_out)} are in no group. List each in reward_groups.")

    def nothing(self) -> Leaves:
        """For a reset."""
        return self._as_leaves(torch.zeros(len(self.groups), self._env.num_envs, device=self._env.device))

    def __call__(self, extras: Mapping[str, Any]) -> Leaves:
        if not self._terms:
            return self.nothing()
        terms = self._env.reward_terms() if self._of_the_manager else self._from_extras(extras)
        if self.group_of_the_rest is None:
            torch.fmax(self.largest_terms, torch.linalg.vector_norm(terms, 1, dim=-1), out=self.largest_terms)
        return self._as_leaves(torch.where(self._is_member, terms, 0.0).sum(-1))

    def _as_leaves(self, sums: Tensor) -> Leaves:
        return {(REWARD_GROUPS, name): x for name, x in zip(self.groups, sums.unbind())}

    def _from_extras(self, extras: Mapping[str, Any]) -> Tensor:
        entries = flatten({name: x for name, x in extras.items() if name not in _NO_TERMS})
        self._keys = self._keys or self._find(entries)
        for key in (key for key in self._keys if key not in entries):
            raise UsageError(f"The env's extras lack the reward term {dotted(key)!r}. Give it on every step.")
        return torch.stack([per_env(entries[key]) for key in self._keys], -1).to(self._env.device, torch.float32)

    def _find(self, entries: dict[Key, Any]) -> list[Key]:
        """A term goes by its dotted path, or by its own name. Those in one dict must all be in a group."""
        shapes = (self._env.num_envs,), (self._env.num_envs, 1)
        keys = [key for key, x in entries.items() if isinstance(x, Tensor) and x.shape in shapes]
        by_name = {key[-1]: key for key in keys} | {dotted(key): key for key in keys}
        for term in (term for term in self._terms if term not in by_name):
            raise unknown("reward term in extras:", term, map(dotted, keys))
        found = [by_name[term] for term in self._terms]
        dicts = {key[:-1] for key in found} - {()}
        related = [dotted(key) for key in keys if key[:-1] in dicts or key in found]
        self._check_terms(related, list(map(dotted, found)))
        dtypes = {entries[key].dtype for key in found if entries[key].is_floating_point()}
        self.precision = max([self.precision, *(torch.finfo(dtype).eps for dtype in dtypes)])
        self.unused = [dotted(key) for key in keys if key not in found and entries[key].is_floating_point()]
        return found
