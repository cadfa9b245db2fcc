"""From a network's settings to the network: ours, the user's, a mix of the two, or a model written for rsl_rl."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from gymnasium.spaces import Box
from torch import nn

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.policy import user_modules
from isaac_collect.policy.bounded import Beta, SquashedGaussian, StretchedGaussian
from isaac_collect.policy.distributions import Categorical, Distribution, Gaussian
from isaac_collect.policy.inputs import InputSpec
from isaac_collect.policy.network import Network, NetworkConfig, OpaqueNetwork, StockNetwork
from isaac_collect.utils.errors import UsageError, check_choice, check_flag, check_number, check_range
from isaac_collect.utils.imports import import_named

_BUILD_RSL_RL_MODEL = "isaac_collect.interop.rsl_rl_opaque:build_model"
_ON_A_RANGE = ("beta", "squashed", "stretched")


@dataclass(frozen=True)
class NoiseConfig:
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
        if self.action_range is not None and self.distribution not in _ON_A_RANGE:
            raise UsageError(
                "action_range is for distribution=beta, squashed or stretched. Add that, or use clip_actions."
            )

    def build(self, space: Any) -> Any:
        if self.distribution in _ON_A_RANGE and not isinstance(space, Box):
            raise UsageError(f"distribution={self.distribution} needs continuous actions. Drop it.")
        if self.distribution == "beta":
            bounds = self.action_range or (-1.0, 1.0)
            check_range("action_range", bounds)
            return Beta(space.shape, bounds)
        if self.distribution == "squashed":
            own = self.changes()
            limits = own.get("std_range", (math.exp(-5), math.exp(2)))
            return SquashedGaussian(space.shape, self.action_range, own.get("init_std"), limits)
        if self.distribution not in (None, "stretched"):
            return _users_distribution(space, self.distribution)
        if not isinstance(space, Box):
            return Categorical(space)
        limits = max(self.std_range[0], 1e-6), self.std_range[1]
        noise = space.shape, self.init_std, self.std_type == "log", self.state_dependent_std, limits
        gaussian = StretchedGaussian(self.action_range or (-1, 1), *noise) if self.distribution else Gaussian(*noise)
        return gaussian.requires_grad_(self.learn_std)

    def changes(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        own = {name: tuple(x) if isinstance(x, list) else x for name, x in vars(self).items()}
        return {name: x for name, x in own.items() if x != getattr(NoiseConfig, name)}


def _users_distribution(space: Any, given: Any) -> Any:
    distribution = user_modules.instantiate({"distribution": given}, "policy", "distribution", space)
    members = [*Distribution.__annotations__, *(name for name in vars(Distribution) if not name.startswith("_"))]
    missing = [name for name in members if not hasattr(distribution, name)]
    if missing:
        raise UsageError(f"{type(distribution).__name__} is no distribution yet. Give it {', '.join(missing)}.")
    return distribution


def build_network(
    role: str,
    input_spec: InputSpec,
    spec: EnvSpec,
    both: NetworkConfig,
    own: Any,
    noise: NoiseConfig,
    lender: Any = None,
) -> Network:
    """`own` overrides the settings for `both` networks. The `lender`'s CNNs are used in place of new ones."""
    if isinstance(own, Network):
        return own
    settings: dict[str, Any] = {"network": own} if isinstance(own, nn.Module | type) else dict(own or {})
    for name in settings:
        check_choice(f"{role} setting", name, (*asdict(both), *user_modules.PART_SETTINGS, "model"))
    modules = {name: x for name in user_modules.PART_SETTINGS if (x := settings.pop(name, None)) is not None}
    for part in user_modules.PARTS:
        if modules.get(f"{part}_args") and part not in modules:
            raise UsageError(f"{role}.{part}_args has no class to go to. Add {role}.{part}=module:Class.")
    model = settings.pop("model", None)
    config = replace(both, **settings)
    if (model is not None or modules) and (ours := config.beyond_rsl_rl()):
        raise UsageError(
            f"The {role} has modules of your own, which {ours[0]} cannot reach. "
            f"Set {role}.{ours[0]}={str(getattr(NetworkConfig, ours[0])).lower()}, and do that work in your module."
        )
    cannot_share = UsageError("share_cnn needs both networks to read the same images with the same cnn settings.")
    if model is not None:
        if modules:
            raise UsageError(f"{role}.model replaces the whole network. Drop it, or drop {role}.{next(iter(modules))}.")
        cnns = getattr(getattr(lender, "model", None), "cnns", None)
        if lender is not None and cnns is None:
            raise cannot_share
        return import_named(_BUILD_RSL_RL_MODEL)(role, input_spec, spec, model, config, noise.changes(), cnns)
    distribution = noise.build(spec.action_space) if role == "actor" else None
    network: Any = _with_users_modules(role, input_spec, config, modules, distribution)
    if lender is not None:
        has_cnns = all(isinstance(x, StockNetwork) and x.encoder is None for x in (lender, network))
        if not has_cnns or lender.image_keys != network.image_keys or repr(lender.cnns) != repr(network.cnns):
            raise cannot_share
        network.cnns = lender.cnns
    return network


def _with_users_modules(
    role: str, input_spec: InputSpec, config: NetworkConfig, modules: dict[str, Any], distribution: Distribution | None
) -> Network:
    if not modules.keys() & set(user_modules.PARTS):
        return StockNetwork(input_spec, config, distribution)
    network: Network
    if "network" not in modules:
        network = _with_encoder_or_head(role, input_spec, config, modules, distribution)
        last_part = "head"
        last = network.head
    elif modules.keys() & {"encoder", "head"}:
        raise UsageError(f"{role}.network replaces the whole network. Drop it, or drop {role}.encoder and {role}.head.")
    else:
        outputs = 1 if distribution is None else distribution.width
        last_part = "network"
        last = user_modules.instantiate(modules, role, last_part, user_modules.input_shapes(input_spec), outputs)
        if not callable(getattr(last, "step", None)):
            raise UsageError(f"{type(last).__name__} needs a method step(obs, memory) -> (output, memory).")
        network = OpaqueNetwork(input_spec, last, config.normalize_obs, distribution)
    if last is not None and isinstance(distribution, Gaussian) and distribution.std_param is None:
        is_new = last is not modules[last_part]  # An instance may be trained already.
        if is_new or distribution.init_std != 1:
            user_modules.initialise_std(network, last)
    return network


def _with_encoder_or_head(
    role: str, input_spec: InputSpec, config: NetworkConfig, modules: dict[str, Any], distribution: Distribution | None
) -> StockNetwork:
    encoder = None
    if "encoder" in modules:
        encoder = user_modules.instantiate(modules, role, "encoder", user_modules.input_shapes(input_spec))
        input_spec = replace(input_spec, one_hot=())
    head = partial(user_modules.instantiate, modules, role, "head") if "head" in modules else None
    return StockNetwork(input_spec, config, distribution, encoder=encoder, head=head)
