"""The policy: an actor and a critic, and which observation groups each reads.

Start at `ActorCritic`. `Policy` is the smaller protocol that the collector and the learners rely on.
"""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.envs.wrap import wrap
from isaac_collect.policy.bounded import JOINT_LIMITS, find_action_range
from isaac_collect.policy.building import NoiseConfig, build_network
from isaac_collect.policy.estimator import EstimatingActor, EstimatorConfig
from isaac_collect.policy.inputs import InputSpec, read
from isaac_collect.policy.network import Network, NetworkConfig, StockNetwork
from isaac_collect.utils.errors import IdleSettingError, UsageError, check_choice, check_flag, unknown
from isaac_collect.utils.imports import import_named
from isaac_collect.utils.tensors import Key, dotted, flatten

ROLES = ("actor", "critic")
DEFAULT_ACTOR_GROUPS: tuple[str, ...] = ("policy", "actor", "observation")  # as Isaac Lab, mjlab and TorchRL call it


class ActorCritic(nn.Module):
    """An actor and a critic for `env`.

    hidden_dims: the layers of the MLP.
    rnn: `lstm` or `gru`, in front of the MLP.
    rnn_hidden_dim: the RNN's width.
    rnn_num_layers: its depth.
    normalize_obs: normalises observations, but for images, by their running mean and variance.
    activation: one of rsl_rl's names.
    cnn: any of `output_channels`, `kernel_size`, `stride`, `dilation`, `padding`, `norm`, `activation`, `max_pool`
        and `global_pool`.
    actor: the settings above for the actor alone, or a module of your own. `network`, `encoder` and `head` name your
        classes, and `model` is the config of a model class for rsl_rl.
    critic: the same for the critic, or false for none.
    obs_groups: the lists of groups that the `actor` and the `critic` read.
    share_cnn: the critic uses the actor's CNNs.
    init_std: the actions' standard deviation at the start.
    std_type: with `log`, its logarithm is learned.
    state_dependent_std: the network outputs it.
    std_range: its limits.
    obs_shapes: by group, the shape in which to read it. `[1,17,11]` sends a flat scan through a CNN.
    image_channels: `first` or `last`. `auto` warns if the shape leaves doubt.
    one_hot: each choice of a Discrete observation gets an input.
    distribution: `beta`, `squashed`, `stretched` as in rl_games, or your class. By default Gaussian or categorical.
    learn_std: with false, the deviation stays as it starts.
    action_range: `[lowest,highest]` for those three distributions. `squashed` also takes `joint_limits`.
    residual: uses SAC's blocks with batch norm in place of the MLP.
    rsl_rl_algorithm: the config of an rsl_rl PPO subclass whose constructor changes the models.
    normalizer: whose formula normalises. `rl_games` and `skrl` clamp the result to ±5.
    clip_obs: clamps raw observations to plus or minus this.
    rnn_layer_norm: puts a LayerNorm after the RNN.
    rnn_after_mlp: puts the MLP in front of the RNN.
    share_trunk: the critic is one more output layer on the actor.
    auxiliary_value: beside the critic, the actor's layers learn values too.
    estimator: in Python, a dict of the `estimator.*` settings.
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
        learn_std: bool = True,
        action_range: Any = None,
        residual: bool = False,
        rsl_rl_algorithm: Mapping[str, Any] | None = None,
        normalizer: str = "rsl_rl",
        clip_obs: float | None = None,
        rnn_layer_norm: bool = False,
        rnn_after_mlp: bool = False,
        share_trunk: bool = False,
        auxiliary_value: bool = False,
        estimator: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.spec = env if isinstance(env, EnvSpec) else wrap(env).spec
        shared_config = NetworkConfig(
            hidden_dims=hidden_dims,
            rnn=rnn,
            rnn_hidden_dim=rnn_hidden_dim,
            rnn_num_layers=rnn_num_layers,
            normalize_obs=normalize_obs,
            activation=activation,
            cnn=cnn,
            residual=residual,
            normalizer=normalizer,
            clip_obs=clip_obs,
            rnn_layer_norm=rnn_layer_norm,
            rnn_after_mlp=rnn_after_mlp,
        )
        self.network_config = shared_config
        self._read_options = (obs_shapes or {}, image_channels, one_hot)
        if distribution == "squashed" and not isinstance(env, EnvSpec):
            action_range = find_action_range(wrap(env), action_range)
        self.obs_groups = resolve_groups(self.spec, obs_groups or {})
        noise = NoiseConfig(init_std, std_type, state_dependent_std, std_range, distribution, learn_std, action_range)
        has_critic = critic is not False
        keys = {"actor": self.keys_of("actor")}
        if has_critic:
            keys["critic"] = self.keys_of("critic")
        fields = {key: self.spec.obs[key] for names in keys.values() for key in names}
        input_spec = read(fields, *self._read_options)

        self.actor = build_network("actor", input_spec.of(keys["actor"]), self.spec, shared_config, actor, noise)
        if estimator is not None:
            estimator_config = EstimatorConfig.from_settings(estimator)
            self.actor = EstimatingActor(self.actor, self.spec, estimator_config)

        self.critic: Any = None
        critic_flags = {"share_cnn": share_cnn, "share_trunk": share_trunk, "auxiliary_value": auxiliary_value}
        for name, is_set in critic_flags.items():
            check_flag(name, is_set)
            if is_set and not has_critic:
                raise UsageError(f"{name} needs a critic. Drop it.")
        if share_trunk:
            reads_other_groups = keys["critic"] != keys["actor"] and "critic" in (obs_groups or {})
            if critic or auxiliary_value or reads_other_groups:
                raise UsageError(
                    "With share_trunk the critic has the actor's layers and inputs. Drop the critic's own settings, "
                    "obs_groups.critic and auxiliary_value, or set share_trunk=false."
                )
            self.critic = StockNetwork.from_actor_trunk(self.actor, "share_trunk")
        elif has_critic:
            cnn_owner = self.actor if share_cnn else None
            critic_inputs = input_spec.of(keys["critic"])
            self.critic = build_network("critic", critic_inputs, self.spec, shared_config, critic, noise, cnn_owner)
        self.auxiliary_critic: Network | None = None
        if auxiliary_value:
            self.auxiliary_critic = StockNetwork.from_actor_trunk(self.actor, "auxiliary_value")
        if self.spec.reward_groups:
            for network in filter(None, (self.critic, self.auxiliary_critic)):
                network.set_num_value_outputs(len(self.spec.reward_groups))

        if rsl_rl_algorithm:
            run_constructor = import_named("isaac_collect.interop.rsl_rl_opaque:run_constructor")
            run_constructor(rsl_rl_algorithm, self.actor, self.critic)
        builtin = [network for network in (self.actor, self.critic) if isinstance(network, StockNetwork)]
        if not input_spec.images and any(network.config.cnn for network in builtin):
            raise IdleSettingError(
                f"The cnn settings have no effect, since none of {', '.join(map(input_spec.describe, fields))} is read "
                "as an image. Give one the shape [C, H, W] in obs_shapes, or drop them with policy.cnn=null.",
                without="cnn",
            )
        self.deployment: dict[str, Any] = {}  # for an export's metadata, if the policy is from a run
        self.register_buffer("version", torch.zeros((), dtype=torch.int64))  # how many updates it has had
        self.to(self.spec.device)

    def forward(self, *arguments: Any) -> None:
        raise UsageError("A policy is not called. Use action, memory = policy.actor.step(obs, memory).")

    def keys_of(self, role: str) -> list[Key]:
        """Returns what a role reads: its `obs_groups`, or else the group of its name, or else what the actor reads."""
        if role in self.obs_groups:
            return keys_named(self.spec, self.obs_groups[role])
        if role in self.spec.groups:
            return keys_named(self.spec, [role])
        return keys_named(self.spec, self.obs_groups["actor"])

    def input_spec_of(self, role: str) -> InputSpec:
        """Returns the inputs of a network that a learner builds for this role."""
        keys = self.keys_of(role)
        fields = {key: self.spec.obs[key] for key in (*self.keys_of("actor"), *keys)}
        return read(fields, *self._read_options).of(keys)

    def update_normalizer(self, batch: TensorDict, distributed: bool = False) -> None:
        """Merges the batch's valid observations into the statistics, which change nowhere else."""
        obs = flatten(batch["steps", "obs"])
        valid = batch["steps", "valid"]
        for network in networks_of(self).values():
            network.update_normalizer(obs, valid, distributed)


def default_settings() -> dict[str, Any]:
    """Returns ActorCritic's defaults. Runs store them all, so that changing a default cannot change an old run."""
    parameters = list(inspect.signature(ActorCritic).parameters.values())[1:]
    return {p.name: list(p.default) if isinstance(p.default, tuple) else p.default for p in parameters}


def run_settings() -> dict[str, Any]:
    """Returns the defaults of a new run. They differ from ActorCritic's, where `one_hot` is left unset."""
    return default_settings() | {"one_hot": True}


def complete_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns stored settings, with defaults for those that they lack.

    A run without `image_channels` is from a release that took the smaller end of a shape for the channels.
    """
    return default_settings() | {"image_channels": "fewest"} | dict(stored)


def from_stored(spec: EnvSpec, settings: Mapping[str, Any]) -> ActorCritic:
    """Builds a stored run's policy. It drops any setting without effect, since the weights were trained without it."""
    settings = complete_settings(settings)
    try:
        return ActorCritic(spec, **settings)
    except IdleSettingError as error:
        settings[error.without] = default_settings()[error.without]
        for role in ROLES:
            if isinstance(settings[role], Mapping):
                settings[role] = {name: x for name, x in settings[role].items() if name != error.without}
        return from_stored(spec, settings)


def check_settings(settings: Mapping[str, Any]) -> None:
    """Checks the `policy.*` settings, as far as that needs no env."""
    defaults = default_settings()
    for name in settings:
        check_choice("key", f"policy.{name}", (f"policy.{known}" for known in defaults))
    for name in (*ROLES, "obs_groups", "cnn", "obs_shapes"):
        if not isinstance(settings.get(name) or {}, dict):
            raise UsageError(f"policy.{name} is a group of settings. Write policy.{name}.<name>=<value>.")
    if isinstance(settings.get("action_range"), str):
        check_choice("policy.action_range", settings["action_range"], (JOINT_LIMITS, "[lowest,highest]"))
    NetworkConfig(**{name: settings.get(name, defaults[name]) for name in NetworkConfig.__dataclass_fields__})


def keys_named(spec: EnvSpec, names: Sequence[str]) -> list[Key]:
    """Returns the keys of the observations that these groups or terms hold, in order and each once."""
    return list({key: None for name in names for key in spec.obs if _is_name_of(name, key)})


def _is_name_of(name: str, key: Key) -> bool:
    """True if `name` is the key's group, or a term in it: `policy` or `policy.joint_pos`."""
    return any(name == dotted(key[:depth]) for depth in range(1, len(key) + 1))


def resolve_groups(spec: EnvSpec, obs_groups: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Checks `obs_groups`, and returns it with defaults for the actor and the critic."""
    groups = {}
    for role, names in obs_groups.items():
        check_choice("key of obs_groups", role, (*ROLES, "teacher", "rnd_state"))
        groups[role] = [names] if isinstance(names, str) else list(names)
        if "policy" not in spec.groups and "actor" in spec.groups:  # mjlab's name for that group
            groups[role] = ["actor" if name == "policy" else name for name in groups[role]]
        if not groups[role]:
            raise UsageError(f"obs_groups gives the {role} nothing to read. List some of {spec.groups}.")
        for name in groups[role]:
            if not any(_is_name_of(name, key) for key in spec.obs):
                raise unknown(f"observation group in obs_groups.{role}:", name, spec.groups)
    if "actor" not in groups:
        groups["actor"] = [name for name in DEFAULT_ACTOR_GROUPS if name in spec.groups][:1]
        if not groups["actor"]:
            raise UsageError(
                f"The env has no observation group 'policy' or 'actor', only {spec.groups}. Say what the actor "
                f"reads: obs_groups={{'actor': {spec.groups[:1]}}}, or policy.obs_groups.actor=[{spec.groups[0]}]."
            )
    groups.setdefault("critic", ["critic"] if "critic" in spec.groups else groups["actor"])
    return groups


class Policy(Protocol):
    """What the collector and the learners ask of a policy."""

    spec: EnvSpec
    actor: Network
    critic: Any  # a Network, or None: the batch then has no values
    version: Tensor  # how many updates it has had

    def update_normalizer(self, batch: TensorDict, distributed: bool = False) -> None: ...


def networks_of(policy: Policy) -> dict[str, Network]:
    return {role: getattr(policy, role) for role in ROLES if getattr(policy, role) is not None}


def trained_networks_of(policy: Policy) -> dict[str, Network]:
    """Returns the networks that learn. An auxiliary critic takes no part in collection."""
    networks = networks_of(policy)
    auxiliary = getattr(policy, "auxiliary_critic", None)
    if auxiliary is not None:
        networks["auxiliary_critic"] = auxiliary
    return networks


def inputs_of(policy: Policy) -> dict[Key, Field]:
    return {key: field for network in networks_of(policy).values() for key, field in network.inputs.items()}


def required_finite_keys(networks: Iterable[Network]) -> list[Key]:
    """Returns what these networks read, but for the groups in which each of their readers gives NaN a meaning."""
    return list({key: None for network in networks for key in network.inputs if key not in network.takes_nan})


def is_policy(candidate: object) -> bool:
    has_members = all(hasattr(candidate, name) for name in Policy.__annotations__)
    return has_members and isinstance(getattr(candidate, "actor", None), Network)


def check_inputs(inputs: dict[Key, Field], spec: EnvSpec, reader: str) -> None:
    """Raises unless the env has these observations, in these shapes. `reader`, such as "policy", is for the message."""
    for key, field in inputs.items():
        if key not in spec.obs or spec.obs[key].shape != field.shape:
            available = {dotted(k): list(f.shape) for k, f in spec.obs.items()}
            raise UsageError(
                f"The {reader} reads the group {dotted(key)!r} with shape {list(field.shape)}, and the env has "
                f"{available}. Use the env, with the options, that the {reader} was built for."
            )


def check_fits(policy: Policy, spec: EnvSpec, only_the_actor: bool = False) -> None:
    """Raises unless the policy's inputs, actions and device are those of the env."""
    check_inputs(policy.actor.inputs if only_the_actor else inputs_of(policy), spec, "policy")
    policy_space = policy.spec.action_space
    env_space = spec.action_space
    choices_differ = not isinstance(policy_space, Box) and policy_space != env_space  # A Box's bounds may differ.
    if policy.spec.action != spec.action or choices_differ:
        raise UsageError(
            f"The policy acts in {policy_space}, and the env in {env_space}. Build the policy for this env."
        )
    if policy.version.device != spec.device:
        raise UsageError(f"The policy is on {policy.version.device}. Move it to the env: policy.to('{spec.device}').")
