"""The policy: an actor and a critic, and which observation groups each reads."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.envs.wrap import wrap
from isaac_collect.errors import UsageError, check_choice, check_flag, check_number, unknown
from isaac_collect.policy import user_modules
from isaac_collect.policy.distributions import Categorical, Distribution, Gaussian
from isaac_collect.policy.network import BuiltinNetwork, Network, NetworkConfig
from isaac_collect.policy.protocol import ROLES, networks_of
from isaac_collect.policy.reading import Reading, read
from isaac_collect.tensors import Key, dotted, flatten


class ActorCritic(nn.Module):
    """An actor and a critic for `env`.

    The arguments from `hidden_dims` to `cnn` set both networks. `actor` and `critic` each take a dict that overrides
    them, or a module of the user's own. In the dict, `network`, `encoder` and `head` give the user's modules or their
    classes, also as "module:Class", with arguments in `network_args` and so on. With `critic=False` there is none.

    obs_shapes: the shape in which to read an observation, such as {"scan": [1, 17, 11]} for an image, or flat.
    image_channels: "first" or "last". "auto" tells by the shape, and warns if that leaves doubt.
    one_hot: give each choice of a Discrete observation an input.
    distribution: a module of the user's own, in place of the Gaussian or the categorical one.
    """

    version: Tensor

    def __init__(
        self,
        env: Any,
        hidden_dims: Sequence[int] = (128, 128, 128),
        rnn: str | None = None,
        rnn_hidden_dim: int = 256,
        rnn_num_layers: int = 1,
        normalize_obs: bool = False,
        activation: str = "elu",
        cnn: dict[str, Any] | None = None,
        *,
        actor: Mapping[str, Any] | nn.Module | None = None,
        critic: Mapping[str, Any] | nn.Module | bool | None = None,
        obs_groups: Mapping[str, Sequence[str]] | None = None,
        share_cnn: bool = False,
        init_std: float = 1.0,
        std_type: str = "scalar",
        state_dependent_std: bool = False,
        std_range: Sequence[float] = (1e-6, 1e6),
        obs_shapes: Mapping[str, Any] | None = None,
        image_channels: str = "auto",
        one_hot: bool | None = None,
        distribution: Any = None,
    ) -> None:
        super().__init__()
        self.spec = env if isinstance(env, EnvSpec) else wrap(env).spec
        both = NetworkConfig(
            hidden_dims=hidden_dims,
            rnn=rnn,
            rnn_hidden_dim=rnn_hidden_dim,
            rnn_num_layers=rnn_num_layers,
            normalize_obs=normalize_obs,
            activation=activation,
            cnn=cnn,
        )
        self.obs_groups = _resolve_groups(self.spec, obs_groups or {})
        if distribution is None:
            distribution = _distribution(self.spec, init_std, std_type, state_dependent_std, std_range)
        else:
            distribution = _users_distribution(self.spec, distribution)
        keys = {role: self._keys(role) for role in ROLES if role == "actor" or critic is not False}
        fields = {key: self.spec.obs[key] for own in keys.values() for key in own}
        reading = read(fields, obs_shapes or {}, image_channels, one_hot)
        self.actor = _build("actor", reading.of(keys["actor"]), both, actor, distribution)
        self.critic: Any = (
            _build("critic", reading.of(keys["critic"]), both, critic, None) if "critic" in keys else None
        )
        if not reading.images and any(
            isinstance(n, BuiltinNetwork) and n.config.cnn for n in (self.actor, self.critic)
        ):
            warnings.warn(
                f"The cnn settings have no effect, since none of {', '.join(map(reading.describe, fields))} is read "
                "as an image. Give one the shape [C, H, W] in obs_shapes.",
                stacklevel=2,
            )
        if share_cnn:
            builtin = hasattr(self.actor, "cnns") and hasattr(self.critic, "cnns")
            if (
                not builtin
                or self.critic is None
                or self.actor.image_keys != self.critic.image_keys
                or repr(self.actor.cnns) != repr(self.critic.cnns)
            ):
                raise UsageError("share_cnn needs both networks to read the same images with the same cnn settings.")
            self.critic.cnns = self.actor.cnns
        self.deployment: dict[str, Any] = {}  # for an export's metadata, if the policy is from a run
        self.register_buffer("version", torch.zeros((), dtype=torch.int64))
        self.to(self.spec.device)

    def forward(self, *arguments: Any) -> None:
        raise UsageError("A policy is not called. Use action, memory = policy.actor.step(obs, memory).")

    def _keys(self, role: str) -> list[Key]:
        return list({key: None for name in self.obs_groups[role] for key in self.spec.obs if _names(name, key)})

    def update_normalizer(self, batch: TensorDict, distributed: bool = False) -> None:
        """Merge the batch's valid observations into the statistics, which change nowhere else."""
        for network in networks_of(self).values():
            if network.normalizer is not None:
                x = network.vector(flatten(batch["steps", "obs"]))
                network.normalizer.update(x, batch["steps", "valid"], distributed)


def default_settings() -> dict[str, Any]:
    """ActorCritic's arguments. Runs store them all, so that a later change of a default cannot change an old run."""
    parameters = list(inspect.signature(ActorCritic).parameters.values())[1:]
    return {p.name: list(p.default) if isinstance(p.default, tuple) else p.default for p in parameters}


def complete_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run without `image_channels` is from a release that took the smaller end of a shape for the channels."""
    return default_settings() | {"image_channels": "fewest"} | dict(stored)


def from_stored(spec: EnvSpec, settings: Mapping[str, Any]) -> ActorCritic:
    return ActorCritic(spec, **complete_settings(settings))


def check_settings(settings: Mapping[str, Any]) -> None:
    """What can be checked before there is an env."""
    defaults = default_settings()
    for name in settings:
        check_choice("key", f"policy.{name}", (f"policy.{known}" for known in defaults))
    for name in (*ROLES, "obs_groups", "cnn", "obs_shapes"):
        if not isinstance(settings.get(name) or {}, dict):
            raise UsageError(f"policy.{name} is a group of settings. Write policy.{name}.<name>=<value>.")
    NetworkConfig(**{name: settings.get(name, defaults[name]) for name in NetworkConfig.__dataclass_fields__})


def _names(name: str, key: Key) -> bool:
    """A name is a group, or a term in it: `policy` or `policy.joint_pos`."""
    return any(name == dotted(key[:depth]) for depth in range(1, len(key) + 1))


def _resolve_groups(spec: EnvSpec, given: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    groups = {}
    for role, names in given.items():
        check_choice("key of obs_groups", role, ROLES)
        groups[role] = [names] if isinstance(names, str) else list(names)
        if not groups[role]:
            raise UsageError(f"obs_groups gives the {role} nothing to read. List some of {spec.groups}.")
        for name in groups[role]:
            if not any(_names(name, key) for key in spec.obs):
                raise unknown(f"observation group in obs_groups.{role}:", name, spec.groups)
    if "actor" not in groups:
        groups["actor"] = [str(name) for name in ("policy", "actor") if name in spec.groups][:1]
        if not groups["actor"]:
            raise UsageError(
                f"The env has no observation group 'policy' or 'actor', only {spec.groups}. Say what the actor "
                f"reads: obs_groups={{'actor': {spec.groups[:1]}}}, or policy.obs_groups.actor=[{spec.groups[0]}]."
            )
    groups.setdefault("critic", ["critic"] if "critic" in spec.groups else groups["actor"])
    return groups


def _distribution(
    spec: EnvSpec, init_std: float, std_type: str, state_dependent: bool, std_range: Sequence[float]
) -> Distribution:
    check_number("init_std", init_std, above=True)
    check_choice("std_type", std_type, ("scalar", "log"))
    check_flag("state_dependent_std", state_dependent)
    if not isinstance(std_range, list | tuple) or len(std_range) != 2 or std_range[0] > std_range[1]:
        raise UsageError(f"std_range={std_range!r} is not valid. Set it to [lowest, highest].")
    space: Any = spec.action_space
    if not isinstance(space, Box):
        return Categorical(space)
    return Gaussian(space.shape, init_std, std_type == "log", state_dependent, (max(std_range[0], 1e-6), std_range[1]))


def _users_distribution(spec: EnvSpec, given: Any) -> Any:
    distribution = user_modules.instantiate({"distribution": given}, "policy", "distribution", spec.action_space)
    members = [*Distribution.__annotations__, *(name for name in vars(Distribution) if not name.startswith("_"))]
    if missing := [name for name in members if not hasattr(distribution, name)]:
        raise UsageError(f"{type(distribution).__name__} is no distribution yet. Give it {', '.join(missing)}.")
    return distribution


def _build(role: str, reading: Reading, both: NetworkConfig, own: Any, distribution: Distribution | None) -> Network:
    settings = {"network": own} if isinstance(own, nn.Module | type) else dict(own or {})
    for name in settings:
        check_choice(f"{role} setting", name, (*asdict(both), *user_modules.SETTINGS))
    modules = {name: x for name in user_modules.SETTINGS if (x := settings.pop(name, None)) is not None}
    for part in user_modules.PARTS:
        if modules.get(f"{part}_args") and part not in modules:
            raise UsageError(f"{role}.{part}_args has no class to go to. Add {role}.{part}=module:Class.")
    config = replace(both, **settings)
    if not modules.keys() & set(user_modules.PARTS):
        return BuiltinNetwork(reading, config, distribution)
    network: Network
    if "network" not in modules:
        network = user_modules.MixedNetwork(reading, config, distribution, modules, role)
        last_part, last = "head", network.head
    elif modules.keys() & {"encoder", "head"}:
        raise UsageError(f"{role}.network replaces the whole network. Drop it, or drop {role}.encoder and {role}.head.")
    else:
        outputs = 1 if distribution is None else distribution.width
        last_part = "network"
        last = user_modules.instantiate(modules, role, last_part, user_modules.input_shapes(reading), outputs)
        network = user_modules.UserNetwork(reading, last, config.normalize_obs, distribution)
    if last is not None and isinstance(distribution, Gaussian) and distribution.std_param is None:
        is_new = last is not modules[last_part]  # An instance may be trained already.
        if is_new or distribution.init_std != 1:
            user_modules.initialise_std(network, last)
    return network
