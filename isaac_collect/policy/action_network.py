"""What the networks share whose output is the action itself, as that of a user's own policy is."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.policy.inputs import InputSpec
from isaac_collect.policy.network import Network
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves


class ChosenActions:
    """A stand-in for the distribution of a policy that outputs its actions directly."""

    width = 0  # So the batch has no action_params.
    size = 0  # of the noise, as in `Distribution`

    def sample(self, actions: Tensor, noise: Tensor) -> Tensor:
        return actions

    def mode(self, actions: Tensor) -> Tensor:
        return actions

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        pass

    def shared_std(self) -> None:
        return None


class ActionNetwork(Network):
    """The base of networks whose output is the action, and not a distribution's parameters."""

    def __init__(self, spec: EnvSpec, keys: list[Key], distribution: Any) -> None:
        super().__init__(InputSpec({key: spec.obs[key] for key in keys}), False, distribution)
        self._spec = spec

    def fresh_memory(self, n: int) -> Leaves:
        return {}

    def forward(self, obs: Leaves, memory: Leaves | None = None) -> tuple[Any, Leaves]:
        actions, memory, _ = self.act(obs, memory or {})
        return actions, memory

    def _as_action(self, output: Any, n: int) -> Tensor:
        """Checks a policy's output, and returns it in the shape and dtype of the env's actions."""
        field = self._spec.action
        if not isinstance(output, Tensor):
            raise UsageError(f"The policy returned a {type(output).__name__}. Return the actions as one tensor.")
        has_one_number = math.prod(field.shape) == 1 and output.shape in ((n,), (n, 1))
        if output.shape != (n, *field.shape) and not has_one_number:
            raise UsageError(
                f"The policy returned actions of shape {list(output.shape)}, and the env's {self._spec.action_space} "
                f"takes {[n, *field.shape]}. Change the policy's last layer."
            )
        if output.is_floating_point() and not field.dtype.is_floating_point:
            raise UsageError(
                f"The policy returned {output.dtype}, and the env's {self._spec.action_space} takes whole numbers. "
                "Return the choice, such as logits.argmax(-1)."
            )
        if output.device != self._spec.device:
            raise UsageError(f"The policy's actions are on {output.device}. Move it to {self._spec.device}.")
        return output.reshape(n, *field.shape).to(field.dtype)


def num_rows(obs: Leaves) -> int:
    return len(next(iter(obs.values())))


@contextmanager
def without_argument_checks() -> Iterator[None]:
    """Turns off the argument checks of torch's distributions, since they read from the device."""
    distribution: Any = torch.distributions.Distribution
    before = distribution._validate_args  # noqa: SLF001
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)
