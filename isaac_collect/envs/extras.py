"""Entries of an env's `extras` that are recorded as observation groups."""

from collections.abc import Mapping, Sequence
from typing import Any

from isaac_collect.envs.spec import REWARD_GROUPS
from isaac_collect.utils.errors import UsageError, unknown
from isaac_collect.utils.tensors import Leaves, snapshot


class ExtraGroups:
    """Entries of an env's `extras`, as observation groups. Each belongs to the observation that it came with.

    rewards: a RewardReader, whose sums are one more group.
    """

    def __init__(self, names: Sequence[str] = (), rewards: Any = None) -> None:
        self.names = tuple(names)
        self.rewards = rewards
        self.groups = (*names, REWARD_GROUPS) if rewards else self.names
        self.is_after_reset = False  # The next observation follows `Env.reset`, so it has no reward.
        self._previous: Leaves = {}
        self._latest: Leaves = {}

    def added_to(self, obs: Leaves, extras: Mapping[str, Any]) -> Leaves:
        """Returns `obs` with the extra groups, read from the `extras` that came with it."""
        if not self.groups:
            return obs
        for name in self.names:
            if name not in extras:
                raise UsageError(f"{unknown('entry of extras:', name, extras)} Both reset and step must give it.")
            if any(key[0] == name for key in obs):
                raise UsageError(f"{name!r} is an observation group already. Drop it from extras=.")
        self._previous = self._latest
        self._latest = snapshot({(name,): extras[name] for name in self.names})
        if self.rewards:
            if self.is_after_reset:
                self._latest |= self.rewards.zeros()
            else:
                self._latest |= self.rewards(extras)
        self.is_after_reset = False
        return obs | self._latest

    def added_to_final(self, final: Leaves | None) -> Leaves | None:
        """Returns a final observation with the extra groups.

        Unless the env gives their final values, those from before the last step stand in.
        """
        if final is None or not self.groups:
            return final
        return self._previous | final
