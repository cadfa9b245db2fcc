"""TorchRL's batched envs, and what its policies need to run in a graph."""

import numbers
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.envs.base import BoxClip, Env, Request, Step, per_env
from isaac_collect.envs.observations import describe
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import class_names
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.tensors import Leaves, select, snapshot

_IS_CAPTURING = "safe_is_current_stream_capturing"  # what TanhNormal calls to learn whether a graph is being captured
_DISTRIBUTIONS = "torchrl.modules.distributions.continuous"


def squashing_parts(policy: nn.Module) -> list[nn.Module]:
    """Returns the modules of a policy that build a TanhNormal."""
    classes = {part: getattr(part, "distribution_class", None) for part in policy.modules()}
    tanh_normal = sys.modules[_DISTRIBUTIONS].TanhNormal
    return [part for part, cls in classes.items() if isinstance(cls, type) and issubclass(cls, tanh_normal)]


@contextmanager
def without_host_reads(parts: list[Any], device: torch.device) -> Iterator[None]:
    """Keeps the TanhNormals of those modules from reading or uploading their bounds. Their results stay as they are.

    A TanhNormal checks its bounds on the host unless it is being captured, and uploads them unless they are tensors.
    So it is always told that it is being captured, and gets the same bounds as tensors.
    """
    with ExitStack() as stack:
        stack.enter_context(replaced(sys.modules[_DISTRIBUTIONS], _IS_CAPTURING, lambda: True))
        for part in parts:
            arguments = dict(part.distribution_kwargs)
            if part.distribution_class is sys.modules[_DISTRIBUTIONS].TanhNormal:
                defaults = {name: x for name, x in {"low": -1.0, "high": 1.0}.items() if name not in part.dist_keys}
                arguments = defaults | arguments
            for name in arguments.keys() & {"low", "high"}:
                if isinstance(arguments[name], numbers.Real):
                    arguments[name] = torch.full((), float(arguments[name]), device=device)
            stack.enter_context(replaced(part, "distribution_kwargs", arguments))
        yield


class TorchRLEnv(Env):
    """A batched TorchRL env, with its transforms.

    Each entry of its observation spec is a group, except for those that only a policy's memory needs.
    """

    reads_the_policy = may_lack_some_final_obs = True

    def __init__(self, env: Any) -> None:
        if len(env.batch_size) != 1:
            raise UsageError(
                f"The TorchRL env has batch size {list(env.batch_size)}, and we need [num_envs]. Put it in a SerialEnv "
                "or a ParallelEnv, or give GymEnv num_envs=."
            )
        for name, keys in {"action": env.action_keys, "reward": env.reward_keys}.items():
            if list(keys) != [name]:
                raise UsageError(f"The TorchRL env has the {name} keys {keys}. Join them into one, named {name!r}.")
        self._current = env.reset()
        device = resolve_device(env.device or self._current["done"].device)
        keys = [key if isinstance(key, tuple) else (key,) for key in env.observation_spec.keys(True, True)]
        self._keys = [key for key in keys if key != ("is_init",) and "recurrent_state" not in key[-1]]
        self._action_spec = env.full_action_spec["action"]
        fields = describe(self._groups(self._current), len(self._current), device, None)
        super().__init__(env, len(self._current), EnvSpec(fields, _space_of(self._action_spec), device))
        self._clip = BoxClip(self.spec)
        self.not_saved = "the state of the TorchRL env and its transforms"

    def _groups(self, data: TensorDict) -> Leaves:
        return {key: data.get(key) for key in self._keys}

    def _reset(self, inputs: TensorDict | None) -> Leaves:
        self._current = self.unwrapped.reset()
        return self._groups(self._current)

    def action_that_runs(self, action: Tensor) -> Tensor:
        return self._clip(super().action_that_runs(action))

    def step(self, action: Tensor, request: Request) -> Step:
        action = self.action_that_runs(action)
        if "OneHot" in class_names(self._action_spec):
            action = torch.nn.functional.one_hot(action, self._action_spec.shape[-1])
        self._current["action"] = action.to(self._action_spec.dtype)
        for key, x in (request.written or {}).items():
            self._current[key] = x.clone()
        before = snapshot(self._groups(self._current))
        stepped, self._current = self.unwrapped.step_and_maybe_reset(self._current)
        after = stepped["next"]
        terminated = per_env(after["terminated"])
        truncated = per_env(after.get("truncated", after["done"] & ~after["terminated"]))
        final = self._groups(after)
        # An env that resets itself says with NaN that it does not know an episode's last observation.
        unknown = [x.reshape(len(x), -1).isnan().all(1) for x in final.values()]
        lacking = (terminated | truncated) & torch.stack(unknown).any(0)
        final = {key: select(lacking, before[key], x) for key, x in final.items()}
        return Step(self._groups(self._current), per_env(after["reward"]), terminated, truncated, final, None, lacking)

    # The base class looks these three up in the env's attributes, and a batched env would ask its workers for each.
    def _clock(self) -> tuple[None, None]:
        return None, None

    def terminations(self) -> dict[str, Tensor]:
        return {}

    def action_reach(self) -> None:
        return None


def _space_of(spec: Any) -> gymnasium.Space:
    """Returns the action space of one env, from the batched spec."""
    classes = class_names(spec)
    shape = tuple(spec.shape[1:])
    if "Bounded" in classes and spec.dtype.is_floating_point:
        low, high = (bound.expand(spec.shape)[0].cpu().float().numpy() for bound in (spec.low, spec.high))
        return Box(low, high, shape)
    if "Unbounded" in classes and spec.dtype.is_floating_point:
        return Box(-np.inf, np.inf, shape)
    if "OneHot" in classes and "MultiOneHot" not in classes and len(shape) == 1:
        return gymnasium.spaces.Discrete(shape[0])
    if "MultiCategorical" in classes:
        return gymnasium.spaces.MultiDiscrete(spec.nvec.expand(spec.shape)[0].cpu().numpy())
    if "Categorical" in classes:
        if shape:
            return gymnasium.spaces.MultiDiscrete(np.full(shape, spec.n))
        return gymnasium.spaces.Discrete(spec.n)
    raise UsageError(
        f"The TorchRL env's actions are {type(spec).__name__}. Use Bounded, Unbounded, Categorical or OneHot."
    )
