"""Entries of an env's `extras`, recorded as observation groups."""

from collections.abc import Mapping, Sequence
from typing import Any

from isaac_collect.errors import UsageError, unknown
from isaac_collect.tensors import Leaves, snapshot


class ExtraGroups:
    """Each belongs to the observation that it came with."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = tuple(names)
        self._previous: Leaves = {}
        self._latest: Leaves = {}

    def added_to(self, obs: Leaves, extras: Mapping[str, Any]) -> Leaves:
        if not self.names:
            return obs
        for name in self.names:
            if name not in extras:
                raise UsageError(f"{unknown('entry of extras:', name, extras)} Both reset and step must give it.")
            if any(key[0] == name for key in obs):
                raise UsageError(f"{name!r} is an observation group already. Drop it from extras=.")
        self._previous, self._latest = self._latest, snapshot({(name,): extras[name] for name in self.names})
        return obs | self._latest

    def added_to_final(self, final: Leaves | None) -> Leaves | None:
        """Unless the env gives their final values, those from before the last step stand in."""
        return final if final is None or not self.names else self._previous | final
