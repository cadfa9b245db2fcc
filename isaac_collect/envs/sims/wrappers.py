"""The user's `gymnasium.Wrapper`s around a simulator."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import gymnasium
import torch

from isaac_collect.envs.sims.internals import replaced
from isaac_collect.envs.spec import as_groups
from isaac_collect.errors import UsageError
from isaac_collect.tensors import Leaves, snapshot

_ADDED_BY_MAKE = (gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker)


class Wrappers:
    def __init__(self, env: Any) -> None:
        self._core, self.of_the_user = env.unwrapped, []
        while env is not self._core:
            if not isinstance(env, gymnasium.Wrapper):
                raise UsageError(
                    f"{type(env).__name__} changes what the env returns. Pass the env itself: env.unwrapped."
                )
            if type(env) not in _ADDED_BY_MAKE:
                self.of_the_user.append(env)
            env = env.env
        self.layers = [*self.of_the_user, self._core]  # from the outside in
        self.owner = self.layers[0]
        self.names = " or ".join(type(getattr(wrapper, "vec_env", wrapper)).__name__ for wrapper in self.of_the_user)
        self._unedited: Leaves = {}

    @property
    def action_space(self) -> gymnasium.Space:
        return next(x.single_action_space for x in self.layers if hasattr(x, "single_action_space"))

    def watching(self, method: str) -> AbstractContextManager[None]:
        """Keeps the observation that the simulator's `step` or `reset` hands to the wrappers."""
        return self._watching(method) if self.of_the_user else nullcontext()

    @contextmanager
    def _watching(self, method: str) -> Iterator[None]:
        original = getattr(self._core, method)

        def keep(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._unedited = snapshot(as_groups(result[0]))
            return result

        with replaced(self._core, method, keep):
            yield

    def edited(self, obs: Leaves) -> bool:
        """Whether the wrappers have changed that observation. It costs a host read if there are any."""
        before = self._unedited
        return bool(self.of_the_user) and not all(
            key in before and x.dtype == before[key].dtype and torch.equal(x.nan_to_num(), before[key].nan_to_num())
            for key, x in obs.items()
        )
