"""Builds a network from its settings: built-in layers, a user's modules, a mix of both, or a model for rsl_rl."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import nn

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.policy import user_modules
from isaac_collect.policy.bounded import Beta, SquashedGaussian, StretchedGaussian
from isaac_collect.policy.distributions import Categorical, Distribution, Gaussian
from isaac_collect.policy.inputs import InputSpec
from isaac_collect.policy.network import Network, OpaqueNetwork, StockNetwork
from isaac_collect.policy.network_config import NetworkConfig
from isaac_collect.utils.errors import IdleSettingError, UsageError, check_choice, check_flag, check_number, check_range
from isaac_collect.utils.imports import import_named

_BUILD_RSL_RL_MODEL = "isaac_collect.interop.rsl_rl_opaque:build_model"  # imported only when it is used
_RANGE_DISTRIBUTIONS = ("beta", "squashed", "stretched")  # those that take `action_range`
_CANNOT_SHARE_CNN = "share_cnn needs both networks to read the same images with the same cnn settings."


@dataclass(frozen=True)
class NoiseConfig:
    """The settings of an actor's action distribution. `ActorCritic` explains each."""

    init_std: float = 1.0
    std_type: str = "scalar"
    state_dependent_std: bool = False
    std_range: Sequence[float] = (1e-6, 1e6)
    distribution: Any = None
    learn_std: bool = True
    action_range: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        check_number("init_std", self.init_std, above=True)
        check_choice("std_type", self.std_type, ("scalar", "log"))
        check_flag("state_dependent_std", self.state_dependent_std)
        check_flag("learn_std", self.learn_std)
        check_range("std_range", self.std_range)
        if self.state_dependent_std and not self.learn_std:
            raise UsageError("A deviation that depends on the state is always learned. Drop learn_std=false.")
        if self.action_range is not None and self.distribution not in _RANGE_DISTRIBUTIONS:
            raise UsageError(
                "action_range is for distribution=beta, squashed or stretched. Add that, or use clip_actions."
            )

    def build(self, space: Any) -> Any:
        """Returns the distribution for an action space."""
        if self.distribution in _RANGE_DISTRIBUTIONS and not isinstance(space, Box):
            raise UsageError(f"distribution={self.distribution} needs continuous actions. Drop it.")
        if self.distribution == "beta":
            bounds = self.action_range or (-1.0, 1.0)
            check_range("action_range", bounds)
            return Beta(space.shape, bounds)
        if self.distribution == "squashed":
            changed = self.changes()  # Settings left at their defaults give way to the squashed Gaussian's own.
            limits = changed.get("std_range", (math.exp(-5), math.exp(2)))
            return SquashedGaussian(space.shape, self.action_range, changed.get("init_std"), limits)
        if self.distribution not in (None, "stretched"):
            return _build_user_distribution(space, self.distribution)
        if not isinstance(space, Box):
            return Categorical(space)
        limits = max(self.std_range[0], 1e-6), self.std_range[1]
        arguments = space.shape, self.init_std, self.std_type == "log", self.state_dependent_std, limits
        gaussian: Gaussian
        if self.distribution == "stretched":
            gaussian = StretchedGaussian(self.action_range or (-1, 1), *arguments)
        else:
            gaussian = Gaussian(*arguments)
        return gaussian.requires_grad_(self.learn_std)

    def changes(self) -> dict[str, Any]:
        """Returns the settings that differ from the defaults."""
        settings = {name: tuple(x) if isinstance(x, list) else x for name, x in vars(self).items()}
        return {name: x for name, x in settings.items() if x != getattr(NoiseConfig, name)}


def _build_user_distribution(space: Any, source: Any) -> Any:
    distribution = user_modules.instantiate({"distribution": source}, "policy", "distribution", space)
    members = [*Distribution.__annotations__, *(name for name in vars(Distribution) if not name.startswith("_"))]
    missing = [name for name in members if not hasattr(distribution, name)]
    if missing:
        raise UsageError(f"{type(distribution).__name__} is no distribution yet. Give it {', '.join(missing)}.")
    return distribution


def build_network(
    role: str,
    input_spec: InputSpec,
    spec: EnvSpec,
    base_config: NetworkConfig,
    overrides: Any,
    noise: NoiseConfig,
    cnn_source: Any = None,
) -> Network:
    """Builds the actor or the critic.

    base_config: the settings that both networks have in common.
    overrides: the settings of this network alone, or a user's module or class, or a finished `Network`.
    cnn_source: a network whose CNNs are used in place of new ones.
    """
    if isinstance(overrides, Network):
        return overrides
    settings, modules = _split_overrides(role, base_config, overrides)
    model = settings.pop("model", None)  # a model with rsl_rl's interface
    config = replace(base_config, **settings)
    if (model is not None or modules) and config.builtin_only_settings():
        name = config.builtin_only_settings()[0]
        raise UsageError(
            f"The {role} has modules of your own, which {name} cannot reach. "
            f"Set {role}.{name}={str(getattr(NetworkConfig, name)).lower()}, and do that work in your module."
        )
    if model is not None:
        if modules:
            raise UsageError(f"{role}.model replaces the whole network. Drop it, or drop {role}.{next(iter(modules))}.")
        cnns = getattr(getattr(cnn_source, "model", None), "cnns", None)
        if cnn_source is not None and cnns is None:
            raise UsageError(_CANNOT_SHARE_CNN)
        return import_named(_BUILD_RSL_RL_MODEL)(role, input_spec, spec, model, config, noise.changes(), cnns)
    distribution = noise.build(spec.action_space) if role == "actor" else None
    network = _build_from_modules(role, input_spec, config, modules, distribution)
    if cnn_source is not None:
        _share_cnns(cnn_source, network)
    return network


def _split_overrides(role: str, base_config: NetworkConfig, overrides: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns one network's plain settings, and the settings that name a user's modules and their arguments."""
    if isinstance(overrides, nn.Module | type):
        overrides = {"network": overrides}
    settings = dict(overrides or {})
    for name in settings:
        check_choice(f"{role} setting", name, (*asdict(base_config), *user_modules.PART_SETTINGS, "model"))
    modules = {}
    for name in user_modules.PART_SETTINGS:
        value = settings.pop(name, None)
        if value is not None:
            modules[name] = value
    for part in user_modules.PARTS:
        if modules.get(f"{part}_args") and part not in modules:
            raise UsageError(f"{role}.{part}_args has no class to go to. Add {role}.{part}=module:Class.")
    return settings, modules


def _share_cnns(source: Any, network: Any) -> None:
    have_cnns = all(isinstance(x, StockNetwork) and x.encoder is None for x in (source, network))
    if not have_cnns or source.image_keys != network.image_keys or repr(source.cnns) != repr(network.cnns):
        raise UsageError(_CANNOT_SHARE_CNN)
    network.cnns = source.cnns


def _build_from_modules(
    role: str, input_spec: InputSpec, config: NetworkConfig, modules: dict[str, Any], distribution: Distribution | None
) -> Network:
    """Builds a network from the user's `modules`, with built-in layers for the parts that those leave out."""
    if not modules.keys() & set(user_modules.PARTS):
        return StockNetwork(input_spec, config, distribution)
    network: Network
    if "network" not in modules:
        network = _build_with_encoder_or_head(role, input_spec, config, modules, distribution)
        output_part = "head"
        output_module = network.head
    elif modules.keys() & {"encoder", "head"}:
        raise UsageError(f"{role}.network replaces the whole network. Drop it, or drop {role}.encoder and {role}.head.")
    else:
        outputs = 1 if distribution is None else distribution.width
        output_part = "network"
        output_module = user_modules.instantiate(
            modules, role, output_part, user_modules.input_shapes(input_spec), outputs
        )
        if not callable(getattr(output_module, "step", None)):
            raise UsageError(f"{type(output_module).__name__} needs a method step(obs, memory) -> (output, memory).")
        network = OpaqueNetwork(input_spec, output_module, config.normalize_obs, distribution)
    if output_module is not None and isinstance(distribution, Gaussian) and distribution.std_param is None:
        is_new = output_module is not modules[output_part]  # An instance may be trained already.
        if is_new or distribution.init_std != 1:
            _initialise_std(network, output_module)
    return network


def _build_with_encoder_or_head(
    role: str, input_spec: InputSpec, config: NetworkConfig, modules: dict[str, Any], distribution: Distribution | None
) -> StockNetwork:
    encoder = None
    if "encoder" in modules:
        encoder = user_modules.instantiate(modules, role, "encoder", user_modules.input_shapes(input_spec))
        input_spec = replace(input_spec, one_hot=())
    head = None
    if "head" in modules:
        head = partial(user_modules.instantiate, modules, role, "head")
    return StockNetwork(input_spec, config, distribution, encoder=encoder, head=head)


@torch.no_grad()
def _initialise_std(network: Network, module: nn.Module) -> None:
    """Makes a state-dependent deviation start at `init_std`, by finding the layer of `module` that outputs it."""
    gaussian = network.distribution
    device = next(module.parameters(), torch.empty(0)).device
    obs = {key: field.zeros(2, device=device) + 1 for key, field in network.inputs.items()}
    # Try each layer of a fitting width, last first, and keep the change if the output is then the wanted value.
    for layer in reversed([m for m in module.modules() if isinstance(m, nn.Linear) and m.bias is not None]):
        if layer.out_features in (gaussian.size, gaussian.width):
            before = {name: x.clone() for name, x in layer.state_dict().items()}
            gaussian.initialise(layer)
            trial = copy.deepcopy(network).to(device)
            raw = trial(obs, trial.fresh_memory(2))[0][:, gaussian.size :]
            if torch.allclose(raw, torch.full_like(raw, gaussian.initial)):
                return
            layer.load_state_dict(before)
    if gaussian.init_std != 1:
        raise IdleSettingError(
            f"init_std has no effect: no Linear layer of {type(module).__name__} outputs the deviation directly. "
            "Drop it, and set the starting value in your network.",
            without="init_std",
        )
