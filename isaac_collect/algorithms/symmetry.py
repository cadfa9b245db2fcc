"""Symmetry: a user's mirror function, the loss for acting alike on mirrored inputs, and PPO's use of both."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.batch import source_of
from isaac_collect.envs.base import Env
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.minibatches import Minibatch, Minibatches
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import ROLES, Policy, inputs_of
from isaac_collect.policy.network import Network
from isaac_collect.policy.unroll import RecurrentReplayer, Unroller
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import import_callable, qualified
from isaac_collect.utils.rng import forked_rng, make_generator
from isaac_collect.utils.settings import Config, number, setting
from isaac_collect.utils.tensors import Key, Leaves, below, copy_into, dotted, flatten, nest, snapshot

_TRIAL_ROWS = 5


@dataclass(frozen=True, kw_only=True)
class SymmetryConfig(Config):
    """rsl_rl's names and defaults. With neither flag, the mirror error is only logged."""

    data_augmentation_func: Any = setting(meaning="Your mirror function, as `module:function`.", code=True)
    use_data_augmentation: bool = setting(False, "Learns from the mirrored copies of each sample too.")
    use_mirror_loss: bool = setting(False, "Adds the mirror error to the loss.")
    mirror_loss_coeff: float = setting(0.0, "Its weight.", check=number())
    env: Any = None  # what the function gets. By default that of the fake batch.


class _AsAVecEnv:
    """What such a function expects of rsl_rl's wrapper."""

    def __init__(self, env: Env) -> None:
        self.unwrapped = env.unwrapped
        self.num_actions = torch.Size(env.spec.action.shape).numel()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("unwrapped"), name)


def find_mirror_function(given: Any) -> Any:
    function = import_callable("data_augmentation_func", qualified(given)) if isinstance(given, str) else given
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
        self._env = _AsAVecEnv(env) if isinstance(env, Env) else env
        generator = make_generator("mirror", 0, steps["action"].device)

        def made_up(like: Tensor) -> Tensor:
            x = like.new_zeros(_TRIAL_ROWS, *like.shape[2:])
            return x.normal_(generator=generator) if x.is_floating_point() else x

        obs = {key: made_up(x) for key, x in flatten(steps["obs"]).items()}
        self._actions = made_up(steps["action"])
        with forked_rng(self._actions.device):
            self.copies = self._try(obs, self._actions)

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(
            f"The mirror function {getattr(self._function, '__name__', self._function)} {problem}. It must return "
            "(obs, actions), each with the rows that it was given and then one or more mirrored copies of them."
        )

    def _call(self, obs: Leaves | None, actions: Tensor) -> tuple[Leaves, Any]:
        groups = None if obs is None else TensorDict(nest(obs), [len(actions)], actions.device)
        result = self._function(env=self._env, obs=groups, actions=actions)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self._refusal(f"returns a {type(result).__name__}")
        return flatten(result[0]) if hasattr(result[0], "items") else {}, result[1]

    def _try(self, obs: Leaves, actions: Tensor) -> int:
        lent = {key: x.clone() for key, x in obs.items()}
        lent_actions = actions.clone()
        try:
            all_obs, all_actions = self._call(lent, lent_actions)
        except UsageError:
            raise
        except Exception as error:
            error.add_note("This is from a trial of the mirror function on made-up rows, before training.")
            raise
        parts = {f"the group {dotted(key)!r}": (obs[key], lent[key], all_obs.get(key)) for key in self._keys}
        parts["the actions"] = actions, lent_actions, all_actions
        count = max(2, len(all_actions) // _TRIAL_ROWS) if isinstance(all_actions, Tensor) else 2
        for what, (given, afterwards, returned) in parts.items():
            if not isinstance(returned, Tensor) or returned.shape != (count * _TRIAL_ROWS, *given.shape[1:]):
                found = list(returned.shape) if isinstance(returned, Tensor) else None
                raise self._refusal(f"turns {what} of shape {list(given.shape)} into {found}")
            if not torch.equal(given, afterwards):
                raise self._refusal(f"changes {what} in place")
            if not torch.allclose(returned[:_TRIAL_ROWS].float(), given.float(), atol=1e-6):
                raise self._refusal(f"does not return the originals of {what} first")
        return count - 1

    def __call__(self, steps: TensorDict) -> tuple[Leaves, Tensor]:
        """The mirrored observations and actions of a rollout, each [copies, N, T, ...]."""
        rows = {key: x.flatten(0, 1) for key, x in flatten(steps["obs"]).items()}
        obs, actions = self._call(rows, steps["action"].flatten(0, 1))
        shape = (1 + self.copies, *steps.shape)
        return {key: obs[key].unflatten(0, shape)[1:] for key in self._keys}, actions.unflatten(0, shape)[1:]

    def as_affine_map(self) -> tuple[Tensor, Tensor] | None:
        """A matrix [copies, A, A] and an offset that mirror flat actions as the function does, for use in a graph."""
        trial = self._actions.flatten(1) if self._actions.dim() > 1 else self._actions
        size = self._actions[0].numel()
        if not self._actions.is_floating_point():
            return None
        probes = torch.cat([trial[:1] * 0, torch.eye(size, device=trial.device), 3 * trial])
        mirrored = self._call(None, probes.view(-1, *self._actions.shape[1:]).clone())[1]
        if not isinstance(mirrored, Tensor) or mirrored.numel() != (1 + self.copies) * probes.numel():
            raise self._refusal("does not mirror the actions alone when obs is None")
        offset, of_units, expected = mirrored.reshape(-1, *probes.shape)[1:].split([1, size, _TRIAL_ROWS], 1)
        matrix = of_units - offset
        found = (3 * trial.double() @ matrix.double()).float() + offset
        if torch.allclose(found, expected, atol=1e-4):
            return (matrix, offset.clone())
        return None


class MirrorLoss:
    """How far the actions on mirrored observations are from the mirrored actions. Unless it is used, it is logged."""

    def __init__(self, config: SymmetryConfig, mirror: Mirror) -> None:
        self._coefficient = config.mirror_loss_coeff if config.use_mirror_loss else 0.0
        self._on_actions = mirror.as_affine_map()
        if self._on_actions is None and (config.use_mirror_loss or not config.use_data_augmentation):
            raise UsageError(
                "The mirror loss needs continuous actions that the function mirrors linearly, such as by swapping "
                "joints and signs. Set use_data_augmentation=true and use_mirror_loss=false."
            )

    def __call__(self, actions: Tensor, of_copies: Tensor, weight: Tensor) -> tuple[Tensor | float, dict[str, Tensor]]:
        if self._on_actions is None:
            return 0.0, {}
        matrix, offset = self._on_actions
        with torch.autocast(actions.device.type, enabled=False):
            target = actions.detach().reshape(1, weight.numel(), -1) @ matrix + offset
        found = (of_copies if self._coefficient else of_copies.detach()).reshape(target.shape)
        error = ((found - target).square().mean((0, 2)) * weight.flatten()).sum()
        return self._coefficient * error, {"symmetry_loss": error}


class MirroredBatch(NamedTuple):
    """The mirrored copies of a minibatch, each [copies, B, ...]."""

    action: Tensor
    outputs: dict[str, Tensor]  # by role


class Symmetry(Extension):
    """Each mirrored copy is a stream of its own. Its memory is neither the original's nor zero, so it is carried."""

    _not_captured = ("_mirror", "_minibatches", "_unroller")

    def __init__(
        self,
        settings: Mapping[str, Any],
        policy: Policy,
        networks: dict[str, Network],
        fake_batch: TensorDict,
        minibatches: Minibatches,
        unroller: Unroller,
        losses_of: Callable[[Minibatch, MirroredBatch], Statistics],
    ) -> None:
        self._unroller = unroller
        self._losses_of = losses_of
        config = SymmetryConfig.from_settings(settings)
        steps = fake_batch["steps"]
        env = source_of(fake_batch).env if config.env is None else config.env
        self._mirror = mirror = Mirror(config.data_augmentation_func, env, steps, list(inputs_of(policy)))
        self._augments = config.use_data_augmentation
        self._distribution = policy.actor.distribution
        self._mirror_loss = MirrorLoss(config, mirror)
        self._networks = networks if self._augments else {"actor": policy.actor}
        self._minibatches = minibatches
        obs = flatten(steps["obs"])
        copies = mirror.copies
        self._obs = {key: obs[key].new_zeros(copies, *obs[key].shape) for key in inputs_of(policy)}
        self._action = steps["action"].new_zeros(copies, *steps["action"].shape)
        recurrent = {role: n for role, n in self._networks.items() if n.recurrent and role in ROLES}
        self._replayers = {role: RecurrentReplayer(n, copies * len(steps)) for role, n in recurrent.items()}
        sequences = copies * steps.numel() // minibatches.length
        self._first_memory = snapshot(flatten({role: n.fresh_memory(sequences) for role, n in recurrent.items()}))

    def _carried_memory(self) -> Leaves:
        return flatten({role: replayer.memory for role, replayer in self._replayers.items()})

    def before_update(self, batch: TensorDict) -> None:
        """Outside the graphs, since users' functions build tensors and index with lists."""
        obs, action = self._mirror(batch["steps"])
        copy_into(self._obs, self._networks["actor"].screened(obs))
        self._action.copy_(action)

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        """Before the first gradient step, so that the memory comes from the weights that acted."""
        is_init = batch["steps", "is_init"]
        for role, replayer in self._replayers.items():
            obs = {key: x.flatten(0, 1) for key, x in self._obs.items()}
            starts = is_init.repeat(len(self._action), 1)
            copy_into(below(self._first_memory, role), replayer.in_sequences(obs, starts, self._minibatches.length))
        return entries

    def outputs(self, minibatch: Minibatch) -> dict[str, Any]:
        copies = len(self._action)
        ids = minibatch.ids

        def take(x: Tensor) -> Tensor:
            unit = (self._minibatches.length,) if minibatch.recurrent else ()
            return x.view(copies, -1, *unit, *x.shape[3:]).index_select(1, ids)

        obs = {key: take(x).flatten(0, 1) for key, x in self._obs.items()}
        memory = {
            key: x.unflatten(0, (copies, -1)).index_select(1, ids).flatten(0, 1)
            for key, x in self._first_memory.items()
        }
        unrolled = self._unroller(self._networks, obs, memory, torch.cat([minibatch.is_init] * copies))
        outputs = {role: result.output.unflatten(0, (copies, -1)) for role, result in unrolled.items()}
        return {"mirrored": MirroredBatch(take(self._action), outputs)}

    def revise_terms(self, minibatch: Minibatch, outputs: dict[str, Any], terms: Statistics) -> Statistics:
        """With data augmentation, a mirrored sample counts as much as its original."""
        if not self._augments:
            return terms
        mirrored = self._losses_of(minibatch, outputs["mirrored"])
        return terms | {name: torch.cat([terms[name][None], x]).mean(0) for name, x in mirrored.items()}

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        actions = self._distribution.mode(outputs["actor"])
        of_copies = self._distribution.mode(outputs["mirrored"].outputs["actor"])
        mirror_loss, statistics = self._mirror_loss(actions, of_copies, minibatch.weight)
        return loss + mirror_loss, statistics

    def state_dict(self) -> dict[str, Any]:
        return {"memory": snapshot(self._carried_memory())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for role, replayer in self._replayers.items():
            replayer.load_state_dict(below(state.get("memory", {}), role))
