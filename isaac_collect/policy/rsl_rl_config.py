"""Builds rsl_rl's model classes from their configs, for `policy.actor.model` and `policy.critic.model`."""

import contextlib
import copy
import inspect
import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.errors import UsageError, import_named, require
from isaac_collect.policy.network import Network, NetworkConfig
from isaac_collect.policy.reading import Reading
from isaac_collect.tensors import Leaves, nest


def qualified(name: Any) -> str:
    """A class or function as module:name. rsl_rl also takes dots alone, and the bare names of its own classes."""
    if callable(name) and not isinstance(name, str):
        return f"{name.__module__}:{name.__qualname__}"
    module, dot, attribute = str(name).rpartition(".")
    return str(name) if ":" in name or not dot else f"{module}:{attribute}"


def class_names_in(config: Any) -> Iterator[str]:
    for key, value in config.items() if isinstance(config, Mapping) else ():
        yield from [qualified(value)] if key == "class_name" else class_names_in(value)


def find_class(name: str, base: type) -> Any:
    resolve = require("rsl_rl.utils", "rsl-rl").resolve_callable
    try:
        kind = import_named(name) if ":" in name else resolve(name)
    except ValueError as error:
        raise UsageError(f"Cannot find the class {name}. Name it as module:Class. ({error})") from error
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UsageError(f"{name} does not derive from {base.__name__}. Name a class that does.")
    return kind


def _zeros(reading: Reading) -> Leaves:
    return {key: field.zeros(2, device=torch.device("cpu")) for key, field in reading.fields.items()}


def build_model(
    role: str,
    reading: Reading,
    spec: EnvSpec,
    model: Mapping[str, Any],
    config: NetworkConfig,
    noise: Mapping[str, Any],
    cnns: nn.Module | None,
) -> Network:
    """Our own settings reach the class under rsl_rl's names. `noise` has those of the distribution that are set."""
    from isaac_collect.policy.rsl_rl_model import ModelNetwork  # It imports torch's compiler, which is slow.

    if not isinstance(model, Mapping) or "class_name" not in model:
        raise UsageError(f"{role}.model is rsl_rl's config of a model. Set {role}.model.class_name=module:Class.")
    for name in class_names_in(model):
        find_class(name, nn.Module)
    arguments = copy.deepcopy(dict(model))
    kind = find_class(qualified(arguments.pop("class_name")), nn.Module)
    usual: dict[str, Any] = {
        "hidden_dims": config.hidden_dims,
        "activation": config.activation,
        "obs_normalization": config.normalize_obs,
    }
    accepted = inspect.signature(kind).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in accepted.values())
    arguments = {name: x for name, x in usual.items() if takes_any or name in accepted} | arguments
    if config.rnn:
        arguments |= {"rnn_type": config.rnn, "rnn_hidden_dim": config.rnn_hidden_dim}
        arguments |= {"rnn_num_layers": config.rnn_num_layers}
    if config.cnn:
        arguments["cnn_cfg"] = (arguments.get("cnn_cfg") or {}) | config.cnn
    if role == "actor":
        if noise.keys() & {"distribution", "state_dependent_std"}:
            raise UsageError("actor.model has its own distribution. Set actor.model.distribution_cfg.class_name.")
        arguments["distribution_cfg"] = (
            arguments.get("distribution_cfg", {"class_name": "GaussianDistribution"}) | noise
        )
    groups, obs = list(dict.fromkeys(key[0] for key in reading.fields)), _zeros(reading)
    outputs = torch.Size(spec.action.shape).numel() if role == "actor" else 1
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            built = kind(
                TensorDict(nest(obs), [2]), {role: groups}, role, outputs, **arguments, **{"cnns": cnns} if cnns else {}
            )
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{kind.__name__} cannot be built as the {role}, from observations of zero and {arguments}: {error} "
            "Mend those settings, or run your own script under `python -m isaac_collect.rsl_rl`."
        ) from error
    return ModelNetwork(reading, built, obs)


def run_constructor(algorithm: Mapping[str, Any], actor: Any, critic: Any) -> None:
    """A PPO subclass may use its constructor to change the models, such as to share an encoder between them."""
    if not all(hasattr(network, "model") for network in (actor, critic)):
        raise UsageError("rsl_rl_algorithm works on rsl_rl's models. Set actor.model and critic.model, or drop it.")
    stock, arguments = require("rsl_rl.algorithms", "rsl-rl").PPO, dict(algorithm)
    kind = find_class(qualified(arguments.pop("class_name", "PPO")), stock)
    obs = TensorDict(nest(_zeros(actor.reading) | _zeros(critic.reading)), [2])
    storage = require("rsl_rl.storage", "rsl-rl").RolloutStorage(
        "rl", 2, 1, obs, [actor.model.distribution.output_dim], "cpu"
    )
    theirs, plain = kind(actor.model, critic.model, storage, **arguments), stock(actor.model, critic.model, storage)
    changed = [name for name, x in vars(plain).items() if isinstance(x, int | float | str) and vars(theirs)[name] != x]
    if changed or repr(theirs.optimizer) != repr(plain.optimizer):
        raise UsageError(
            f"{kind.__name__}.__init__ sets its own {', '.join(changed) or 'optimizer'}. Move that into the agent "
            "config, or run your own script under `python -m isaac_collect.rsl_rl`."
        )
