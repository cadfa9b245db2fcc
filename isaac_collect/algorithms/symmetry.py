"""Symmetry: a user's mirror function, and the loss for acting alike on mirrored inputs. PPO and SAC use both.

The function runs outside the graphs. Inside them, actions are mirrored by a matrix that is measured from it.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import import_callable, qualified
from isaac_collect.utils.rng import forked_rng, make_generator
from isaac_collect.utils.settings import Config, number, setting
from isaac_collect.utils.tensors import Key, Leaves, dotted, flatten, nest

_TRIAL_ROWS = 5  # the made-up rows on which a mirror function is checked


@dataclass(frozen=True, kw_only=True)
class SymmetryConfig(Config):
    """The `symmetry_cfg` settings, as in rsl_rl. With neither flag, the mirror error is only logged."""

    data_augmentation_func: Any = setting(meaning="Your mirror function, as `module:function`.", code=True)
    use_data_augmentation: bool = setting(False, "Learns from the mirrored copies of each sample too.")
    use_mirror_loss: bool = setting(False, "Adds the mirror error to the loss.")
    mirror_loss_coeff: float = setting(0.0, "Its weight.", check=number())
    env: Any = None  # what the function gets. By default that of the fake batch.


class _VecEnvView:
    """An env with the members that a mirror function expects of rsl_rl's wrapper."""

    def __init__(self, env: Env) -> None:
        self.unwrapped = env.unwrapped
        self.num_actions = torch.Size(env.spec.action.shape).numel()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("unwrapped"), name)


def find_mirror_function(function: Any) -> Any:
    """Returns the mirror function, imported if it is a name, and checks its signature."""
    if isinstance(function, str):
        function = import_callable("data_augmentation_func", qualified(function))
    try:
        inspect.signature(function).bind(env=None, obs=None, actions=None)
    except TypeError as error:
        raise UsageError(f"data_augmentation_func must take the keywords env, obs and actions: {error}.") from error
    return function


def check_mirror_function(symmetry_cfg: Mapping[str, Any] | None) -> None:
    if symmetry_cfg:
        find_mirror_function(symmetry_cfg["data_augmentation_func"])


class Mirror:
    """A function with rsl_rl's contract: `func(env=, obs=, actions=)` returns the originals, and then copies.

    It is tried on made-up rows first. `steps` gives their shapes, and `keys` the groups that are needed.
    """

    def __init__(self, function: Any, env: Any, steps: TensorDict, keys: list[Key]) -> None:
        self._function = find_mirror_function(function)
        self._keys = keys
        self._env = _VecEnvView(env) if isinstance(env, Env) else env
        generator = make_generator("mirror", 0, steps["action"].device)

        def made_up(like: Tensor) -> Tensor:
            x = like.new_zeros(_TRIAL_ROWS, *like.shape[2:])
            return x.normal_(generator=generator) if x.is_floating_point() else x

        obs = {key: made_up(x) for key, x in flatten(steps["obs"]).items()}
        self._actions = made_up(steps["action"])
        with forked_rng(self._actions.device):
            self.copies = self._check_contract(obs, self._actions)

    def _contract_error(self, problem: str) -> UsageError:
        return UsageError(
            f"The mirror function {getattr(self._function, '__name__', self._function)} {problem}. It must return "
            "(obs, actions), each with the rows that it was given and then one or more mirrored copies of them."
        )

    def _call(self, obs: Leaves | None, actions: Tensor) -> tuple[Leaves, Any]:
        groups = None if obs is None else TensorDict(nest(obs), [len(actions)], actions.device)
        result = self._function(env=self._env, obs=groups, actions=actions)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self._contract_error(f"returns a {type(result).__name__}")
        all_obs, all_actions = result
        if not hasattr(all_obs, "items"):
            return {}, all_actions
        return flatten(all_obs), all_actions

    def _check_contract(self, obs: Leaves, actions: Tensor) -> int:
        """Calls the function on made-up rows, checks the result, and returns the number of mirrored copies."""
        passed_obs = {key: x.clone() for key, x in obs.items()}
        passed_actions = actions.clone()
        try:
            all_obs, all_actions = self._call(passed_obs, passed_actions)
        except UsageError:
            raise
        except Exception as error:
            error.add_note("This is from a trial of the mirror function on made-up rows, before training.")
            raise
        parts = {f"the group {dotted(key)!r}": (obs[key], passed_obs[key], all_obs.get(key)) for key in self._keys}
        parts["the actions"] = actions, passed_actions, all_actions
        count = 2  # the originals, and at least one copy
        if isinstance(all_actions, Tensor):
            count = max(count, len(all_actions) // _TRIAL_ROWS)
        for what, (original, afterwards, returned) in parts.items():
            if not isinstance(returned, Tensor) or returned.shape != (count * _TRIAL_ROWS, *original.shape[1:]):
                found = list(returned.shape) if isinstance(returned, Tensor) else None
                raise self._contract_error(f"turns {what} of shape {list(original.shape)} into {found}")
            if not torch.equal(original, afterwards):
                raise self._contract_error(f"changes {what} in place")
            if not torch.allclose(returned[:_TRIAL_ROWS].float(), original.float(), atol=1e-6):
                raise self._contract_error(f"does not return the originals of {what} first")
        return count - 1

    def __call__(self, steps: TensorDict) -> tuple[Leaves, Tensor]:
        """Returns the mirrored observations and actions of a rollout, each [copies, N, T, ...]."""
        rows = {key: x.flatten(0, 1) for key, x in flatten(steps["obs"]).items()}
        obs, actions = self._call(rows, steps["action"].flatten(0, 1))
        shape = (1 + self.copies, *steps.shape)
        return {key: obs[key].unflatten(0, shape)[1:] for key in self._keys}, actions.unflatten(0, shape)[1:]

    def as_affine_map(self) -> tuple[Tensor, Tensor] | None:
        """Returns a matrix [copies, A, A] and an offset that mirror flat actions as the function does, or else None.

        They are measured on zero and the unit vectors, and checked on random actions. A graph can hold them.
        """
        trial = self._actions.flatten(1) if self._actions.dim() > 1 else self._actions
        size = self._actions[0].numel()
        if not self._actions.is_floating_point():
            return None
        # The zero action gives the offset, the unit vectors give the matrix, and the random rows check both.
        probes = torch.cat([trial[:1] * 0, torch.eye(size, device=trial.device), 3 * trial])
        mirrored = self._call(None, probes.view(-1, *self._actions.shape[1:]).clone())[1]
        if not isinstance(mirrored, Tensor) or mirrored.numel() != (1 + self.copies) * probes.numel():
            raise self._contract_error("does not mirror the actions alone when obs is None")
        offset, mirrored_units, expected = mirrored.reshape(-1, *probes.shape)[1:].split([1, size, _TRIAL_ROWS], 1)
        matrix = mirrored_units - offset
        found = (3 * trial.double() @ matrix.double()).float() + offset
        if torch.allclose(found, expected, atol=1e-4):
            return (matrix, offset.clone())
        return None


class MirrorLoss:
    """The squared error between the actions on mirrored observations and the mirrored actions.

    Without `use_mirror_loss` it is only logged.
    """

    def __init__(self, config: SymmetryConfig, mirror: Mirror) -> None:
        self._coefficient = config.mirror_loss_coeff if config.use_mirror_loss else 0.0
        self._action_map = mirror.as_affine_map()
        if self._action_map is None and (config.use_mirror_loss or not config.use_data_augmentation):
            raise UsageError(
                "The mirror loss needs continuous actions that the function mirrors linearly, such as by swapping "
                "joints and signs. Set use_data_augmentation=true and use_mirror_loss=false."
            )

    def __call__(
        self, actions: Tensor, mirrored_actions: Tensor, weight: Tensor
    ) -> tuple[Tensor | float, dict[str, Tensor]]:
        """`mirrored_actions` [copies, ...] are the actor's on mirrored observations. `weight` weighs each sample."""
        if self._action_map is None:
            return 0.0, {}
        matrix, offset = self._action_map
        with torch.autocast(actions.device.type, enabled=False):
            target = actions.detach().reshape(1, weight.numel(), -1) @ matrix + offset
        if not self._coefficient:
            mirrored_actions = mirrored_actions.detach()
        found = mirrored_actions.reshape(target.shape)
        error = ((found - target).square().mean((0, 2)) * weight.flatten()).sum()
        return self._coefficient * error, {"symmetry_loss": error}
