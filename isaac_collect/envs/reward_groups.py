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
_NO_TERMS = ("log", "episode", "final_obs", "final_observation", "observations")  # entries of `extras` to skip


def as_lists(groups: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns each group's terms as a list, checked as far as that is possible without an env."""
    lists = {str(name): [terms] if isinstance(terms, str) else terms for name, terms in groups.items()}
    group_of_term: dict[str, str] = {}
    for name, terms in lists.items():
        if not terms or not isinstance(terms, Sequence) or not all(isinstance(term, str) for term in terms):
            raise UsageError(f"reward_groups.{name}={terms!r} is not valid. List the names of its terms, as [a,b].")
        for term in terms:
            if term in group_of_term:
                other = group_of_term[term]
                raise UsageError(f"The reward term {term!r} is in both {other!r} and {name!r}. Keep it in one.")
            group_of_term[term] = name
    return {name: list(terms) for name, terms in lists.items()}


class RewardReader:
    """Reads the reward's terms after each step, and sums them by group.

    The terms are those of the simulator's reward manager, or else entries of `extras` with one number per env.
    """

    def __init__(self, env: Env, groups: Mapping[str, Any]) -> None:
        self.groups = as_lists(groups)
        self.unused: list[str] = []  # entries of `extras` that could be terms, but are in no group
        # For each env, the largest sum of absolute terms so far. Times `precision`, it is the scale of rounding errors.
        self.largest_terms = torch.zeros(env.num_envs, device=env.device)
        self.precision = torch.finfo(torch.float32).eps  # epsilon of the terms' coarsest dtype, at least float32's
        self._env = env
        self._manager_terms = env.reward_term_names()
        group_of_term = {term: name for name, terms in self.groups.items() for term in terms}
        self.rest_group: str | None = None  # the group that lists `rest`. PPO adds the remainder to it later.
        if REST not in self._manager_terms:
            self.rest_group = group_of_term.pop(REST, None)
        self._terms = self._manager_terms or list(group_of_term)
        self._keys: list[Key] = []  # in `extras`, once a step has shown them
        if self._manager_terms:
            self._check_terms(self._manager_terms, list(group_of_term))
        is_member = [[group_of_term.get(term) == name for term in self._terms] for name in self.groups]
        # [groups, 1, terms], to broadcast against the terms [N, terms]
        self._is_member = torch.tensor(is_member, dtype=torch.bool, device=env.device).unsqueeze(1)

    def _check_terms(self, known: Sequence[str], listed: Sequence[str]) -> None:
        for term in listed:
            if term not in known:
                raise unknown("reward term", term, known)
        left_out = [term for term in known if term not in listed]
        if left_out and self.rest_group is None:
            raise UsageError(f"The reward terms {', '.join(left_out)} are in no group. List each in reward_groups.")

    def zeros(self) -> Leaves:
        """Returns sums of zero, for the observation after a reset."""
        return self._as_leaves(torch.zeros(len(self.groups), self._env.num_envs, device=self._env.device))

    def __call__(self, extras: Mapping[str, Any]) -> Leaves:
        """Returns each group's sum [N] for the last step."""
        if not self._terms:
            return self.zeros()
        terms = self._env.reward_terms() if self._manager_terms else self._from_extras(extras)
        if self.rest_group is None:
            absolute_sum = torch.linalg.vector_norm(terms, 1, dim=-1)
            torch.fmax(self.largest_terms, absolute_sum, out=self.largest_terms)
        return self._as_leaves(torch.where(self._is_member, terms, 0.0).sum(-1))

    def _as_leaves(self, sums: Tensor) -> Leaves:
        return {(REWARD_GROUPS, name): x for name, x in zip(self.groups, sums.unbind())}

    def _from_extras(self, extras: Mapping[str, Any]) -> Tensor:
        """Returns the terms [N, terms] from `extras`."""
        entries = flatten({name: x for name, x in extras.items() if name not in _NO_TERMS})
        if not self._keys:
            self._keys = self._find_keys(entries)
        for key in self._keys:
            if key not in entries:
                raise UsageError(f"The env's extras lack the reward term {dotted(key)!r}. Give it on every step.")
        return torch.stack([per_env(entries[key]) for key in self._keys], -1).to(self._env.device, torch.float32)

    def _find_keys(self, entries: dict[Key, Any]) -> list[Key]:
        """Returns the key of each term in `extras`, and sets `precision` and `unused`.

        A term goes by its dotted path, or by its last name. If one entry of a dict is a term, all must be in a group.
        """
        shapes = (self._env.num_envs,), (self._env.num_envs, 1)
        keys = [key for key, x in entries.items() if isinstance(x, Tensor) and x.shape in shapes]
        by_name = {key[-1]: key for key in keys} | {dotted(key): key for key in keys}
        for term in self._terms:
            if term not in by_name:
                raise unknown("reward term in extras:", term, map(dotted, keys))
        found = [by_name[term] for term in self._terms]
        dicts_with_terms = {key[:-1] for key in found} - {()}
        related = [dotted(key) for key in keys if key[:-1] in dicts_with_terms or key in found]
        self._check_terms(related, list(map(dotted, found)))
        dtypes = {entries[key].dtype for key in found if entries[key].is_floating_point()}
        self.precision = max([self.precision, *(torch.finfo(dtype).eps for dtype in dtypes)])
        self.unused = [dotted(key) for key in keys if key not in found and entries[key].is_floating_point()]
        return found
