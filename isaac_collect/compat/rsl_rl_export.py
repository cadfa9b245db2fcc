"""The way back: one of our checkpoints as a `model_<n>.pt` that the installed rsl_rl loads."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from isaac_collect.compat.rsl_rl_algorithm import OPTIMIZERS, write_optimizer
from isaac_collect.errors import UsageError
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.policy.beta import Beta
from isaac_collect.policy.distributions import Gaussian
from isaac_collect.policy.network import BuiltinNetwork
from isaac_collect.policy.protocol import networks_of
from isaac_collect.policy.stretched import StretchedGaussian
from isaac_collect.policy.value_head import ValueHead

_VERSION_3_PREFIXES = {  # by the first part of a newer name
    "distribution": "",
    "rnn": "memory_{role[0]}.",
    "mlp": "{role}.",
    "obs_normalizer": "{role}_obs_normalizer.",
    "cnns": "{role}_cnns.",
}


def installed_version() -> tuple[int, ...] | None:
    try:
        return tuple(map(int, importlib.metadata.version("rsl-rl-lib").split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        return None


def _tensors(role: str, network: Any) -> dict[str, Tensor]:
    """Under rsl_rl's names and in its order, by which its optimizer knows them."""
    if hasattr(network, "model"):
        return network.model.state_dict(keep_vars=True)
    _check_is_stock(role, network)
    tensors = {} if network.normalizer is None else _below("obs_normalizer", network.normalizer.in_rsl_rls_form())
    if getattr(network.distribution, "std_param", None) is not None:
        tensors[f"distribution.{'log_' * network.distribution.log}std_param"] = network.distribution.std_param
    modules = {"mlp": network.mlp, "rnn.rnn": network.rnn}
    modules |= {f"cnns.{key[0]}": cnn for key, cnn in zip(network.image_keys, network.cnns)}
    for name, module in modules.items():
        tensors |= {} if module is None else _below(name, module.state_dict(keep_vars=True))
    return tensors


def _below(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": x for name, x in tensors.items()}


def _check_is_stock(role: str, network: Any) -> None:
    images = network.reading.images
    ours = network.config.beyond_rsl_rl() if hasattr(network, "config") else []
    obstacles = {
        "the actor's trunk": isinstance(network, ValueHead),
        "normalised values": network.value_normalizer is not None,
        f"the setting {', '.join(ours)}": ours,
        "modules of your own": type(network) is not BuiltinNetwork,
        "a distribution that is neither Gaussian nor Beta": not isinstance(
            network.distribution, Gaussian | Beta | None
        ),
        "stretched actions": isinstance(network.distribution, StretchedGaussian),
        "residual blocks": getattr(getattr(network, "config", None), "residual", False),
        "one-hot observations": network.reading.one_hot,
        "both images and memory": images and network.recurrent,
        "an image that is not [C, H, W] in floats": any(
            image.planes != image.stored or not network.inputs[key].dtype.is_floating_point
            for key, image in images.items()
        ),
    }
    for what in (what for what, is_there in obstacles.items() if is_there):
        raise UsageError(f"The {role} has {what}, for which rsl_rl has no model. Drop format=rsl_rl, and use ONNX.")


def _for_version_3(models: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    renamed = {}
    for role, tensors in models.items():
        for part, prefix in _VERSION_3_PREFIXES.items():
            for name in (name for name in tensors if name.startswith(f"{part}.")):
                renamed[prefix.format(role=role) + name.partition(".")[2].removesuffix("_param")] = tensors[name]
    return renamed


def for_rsl_rl(policy: ActorCritic, optimizer_state: Mapping[str, Any], iteration: int, infos: Any) -> dict[str, Any]:
    """In the layout of the installed version, or with none installed in that of 5."""
    if policy.critic is None:
        raise UsageError("rsl_rl's PPO needs a critic. Add one first: train init_from=<this run> iterations=0.")
    major = (installed_version() or (5,))[0]
    models = {role: _tensors(role, network) for role, network in networks_of(policy).items()}
    if major < 4:
        models = {"model": _for_version_3(models)}
    names = {id(p): name for name, p in policy.named_parameters()}
    parameters = [x for tensors in models.values() for x in tensors.values() if id(x) in names]
    optimizer: Any = OPTIMIZERS[optimizer_state["kind"]](
        list(dict.fromkeys(parameters)), float(optimizer_state["learning_rate"])
    )
    if major == 5:  # It lists a shared parameter twice.
        optimizer.param_groups[0]["params"] = parameters
    write_optimizer(optimizer, dict(policy.named_parameters()), optimizer_state)
    saved = {f"{role}_state_dict": {name: x.detach() for name, x in own.items()} for role, own in models.items()}
    return saved | {"optimizer_state_dict": optimizer.state_dict(), "iter": iteration, "infos": infos}
