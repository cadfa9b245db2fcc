"""Builds our networks on the parameters of rsl_rl's live models, so that training the one trains the other.

A stock model becomes a `StockNetwork` on the same layers. Any other model runs as it is, as a `ModelNetwork`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.interop.rsl_rl_opaque import (
    FixedNoise,
    ModelNetwork,
    attributes_restored,
    overrides,
    stock_distribution,
)
from isaac_collect.policy.distributions import Gaussian
from isaac_collect.policy.inputs import InputSpec, read
from isaac_collect.policy.layers import ACTIVATIONS, ELU, Normalizer
from isaac_collect.policy.network import Layers, Network, NetworkConfig, StockNetwork, in_eval_mode
from isaac_collect.policy.rnn.recurrent import Recurrent
from isaac_collect.policy.user_modules import Extras
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Leaves, finite, nest

_PLAIN_LAYERS = (nn.Linear, nn.ELU, nn.Unflatten, *ACTIVATIONS.values())
_CNN_LAYERS = (
    *_PLAIN_LAYERS,
    nn.Conv2d,
    nn.LayerNorm,
    nn.MaxPool2d,
    nn.AdaptiveMaxPool2d,
    nn.AdaptiveAvgPool2d,
    nn.Flatten,
)
# A model of rsl_rl 5 or 6 that overrides one of these must run as it is.
_MODEL_METHODS = ("forward", "get_latent", "update_normalization", "reset")
# A policy of rsl_rl 3 that overrides one of these is refused, since our Gaussian computes them in its place.
_FIXED_IN_VERSION_3 = ("get_actions_log_prob", "entropy", "action_mean", "action_std")
# A policy of rsl_rl 3 that overrides one of these must run as it is.
_VERSION_3_METHODS = (
    *("act", "act_inference", "evaluate", "_update_distribution", "update_distribution", "update_normalization"),
    *(f"get_{name}_obs" for name in ("actor", "critic", "student", "teacher")),
)
_NORMALIZER_EPS = 1e-2  # rsl_rl's default
_TF32_TOLERANCE = 1e-2  # for comparing our outputs with the model's, since TF32 matmuls round coarsely


@dataclass
class _ModelParts:
    """The parts of an actor or a critic of rsl_rl's, in the same form for every version."""

    normalizer: Any
    cnns: Any
    rnn: Any
    mlp: Any
    distribution: Any

    def are_stock(self) -> bool:
        """Whether a `StockNetwork` can run all of these parts."""
        normalizer = self.normalizer
        is_empirical = type(normalizer).__module__.startswith("rsl_rl.") and normalizer.eps == _NORMALIZER_EPS
        if not is_empirical and type(normalizer) is not nn.Identity:
            return False
        if not _has_only(self.mlp, _PLAIN_LAYERS):
            return False
        if not all(_has_only(cnn, _CNN_LAYERS) for cnn in self.cnns.values()):
            return False
        rnn = self.rnn
        if rnn is None:
            return True
        return type(rnn) in (nn.LSTM, nn.GRU) and not rnn.dropout and rnn.bias and not rnn.proj_size


def _has_only(module: Any, layer_classes: tuple[type, ...]) -> bool:
    """Whether a module is a plain `nn.Sequential` of layers of exactly those classes."""
    if not isinstance(module, nn.Sequential) or overrides(module, "forward"):
        return False
    return all(type(layer) in layer_classes for layer in module)


class _ImageEncoder(nn.Module):
    """Runs a CNN of rsl_rl's on images [..., C, H, W] with any leading dimensions."""

    def __init__(self, cnn: nn.Module) -> None:
        super().__init__()
        self.cnn = cnn

    def forward(self, images: Tensor) -> Tensor:
        return self.cnn(images.flatten(0, -4)).unflatten(0, images.shape[:-3])


def _network_sharing_layers(input_spec: InputSpec, parts: _ModelParts) -> StockNetwork:
    """Returns our fast network, made of a stock model's layers. Only the normaliser is a copy, to be kept in step."""
    layers = [layer for layer in parts.mlp if not isinstance(layer, nn.Unflatten)]
    mlp = nn.Sequential(*(ELU() if isinstance(x, nn.ELU) and x.alpha == 1 else x for x in layers))
    config = NetworkConfig(
        hidden_dims=[layer.out_features for layer in layers[:-1] if isinstance(layer, nn.Linear)],
        activation=next((name for name, cls in ACTIVATIONS.items() if cls in map(type, mlp)), "identity"),
        rnn=None if parts.rnn is None else type(parts.rnn).__name__.lower(),
        rnn_hidden_dim=getattr(parts.rnn, "hidden_size", 1),
        rnn_num_layers=getattr(parts.rnn, "num_layers", 1),
        normalize_obs=not isinstance(parts.normalizer, nn.Identity),
        cnn=None,
    )
    cnns = nn.ModuleList(_ImageEncoder(parts.cnns[key[0]]) for key in input_spec.images)
    rnn = None if parts.rnn is None else _rnn_sharing_weights(parts.rnn)
    network = StockNetwork(input_spec, config, parts.distribution, layers=Layers(cnns, None, rnn, mlp))
    network.to(next(mlp.parameters()).device)
    if network.normalizer is not None:
        read_normalizer(network.normalizer, parts.normalizer)
    return network


def _rnn_sharing_weights(source: nn.RNNBase) -> Recurrent:
    """Returns a `Recurrent` that holds the parameters of a torch LSTM or GRU."""
    with torch.device("meta"):
        rnn = Recurrent(type(source).__name__.lower(), source.input_size, source.hidden_size, source.num_layers)
    for name, parameter in source.named_parameters():
        setattr(rnn, name, parameter)
    return rnn


@torch.no_grad()
def read_normalizer(normalizer: Normalizer, rsl_normalizer: nn.Module) -> None:
    """Copies the statistics of rsl_rl's normaliser into `normalizer`."""
    state = rsl_normalizer.state_dict()
    normalizer.load_state_dict({"mean": state["_mean"][0], "var": state["_var"][0], "count": state["count"]})


@torch.inference_mode()  # rsl_rl's rollouts leave inference tensors, which only this mode can write.
def write_normalizer(normalizer: Normalizer, rsl_normalizer: nn.Module) -> None:
    """Copies the statistics of `normalizer` into rsl_rl's."""
    rsl_normalizer.load_state_dict(normalizer.as_rsl_rl_state())


class Version3Network(ModelNetwork):
    """The actor or the critic of a user's policy class for rsl_rl 3, which holds both and a Normal distribution."""

    def __init__(self, input_spec: InputSpec, policy: Any, actions: int | None, example: Leaves) -> None:
        super().__init__(input_spec, policy, example)
        if actions is not None:
            self._check_returns_its_sample(example, actions)
            self.distribution = Gaussian((actions,), 1.0, False, True, (1e-6, 1e6))
            self.output_dim = self.distribution.width

    def _inspect_model(self, policy: Any, example: Leaves) -> None:
        unsupported = overrides(policy, *_FIXED_IN_VERSION_3)
        if not unsupported and policy.is_recurrent:
            unsupported = ["memory"]
        if unsupported:
            raise UsageError(
                f"{type(policy).__name__} changes rsl_rl 3's policy, and has its own {unsupported[0]}. "
                "isaac_collect runs that only from rsl_rl 5 on. Port it to a model of that version, or use "
                "ActorCriticRecurrent as it is."
            )

    @torch.no_grad()
    def _check_returns_its_sample(self, example: Leaves, actions: int) -> None:
        """Raises if `act` changes its sample. The noise is huge, so that a clamp or a tanh shows."""
        groups = self.groups(example)
        large_noise = next(self.model.parameters()).new_full((len(groups), actions), 1e3)
        with attributes_restored(self.model), in_eval_mode(self.model), FixedNoise(large_noise):
            if not torch.equal(self.model.act(groups), self.model.distribution.sample()):
                raise UsageError(f"{type(self.model).__name__}.act must return distribution.sample() unchanged.")

    @torch.compiler.disable
    def run(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
        if self.distribution is None:
            return self.model.evaluate(self.groups(obs)), memory, {}
        with attributes_restored(self.model), FixedNoise(None):
            self.model.act(self.groups(obs))
            normal = self.model.distribution
            if type(normal) is not torch.distributions.Normal:
                raise UsageError(f"{type(self.model).__name__} must keep a Normal in self.distribution on rsl_rl 3.")
            return torch.cat([normal.loc, normal.scale], -1), memory, {}

    def update_normalizer(self, obs: Leaves, valid: Tensor, distributed: bool) -> None:
        if self.distribution is not None:  # The actor's call updates the critic's normaliser too.
            super().update_normalizer(obs, valid, distributed)


def model_of(algorithm: Any, name: str) -> Any:
    """Returns the algorithm's actor, critic, student or teacher. In rsl_rl 3 one `policy` is all of them."""
    model = getattr(algorithm, "policy" if hasattr(algorithm, "policy") else name)
    return getattr(model, "_orig_mod", model)  # within torch.compile's wrapper


def models_of(algorithm: Any) -> list[Any]:
    """Returns all models that an algorithm of rsl_rl's has."""
    names = [name for name in ("policy", "actor", "critic", "student", "teacher") if hasattr(algorithm, name)]
    return [model_of(algorithm, name) for name in names]


def normalizer_of(algorithm: Any, name: str) -> nn.Module:
    """Returns the observation normaliser of the algorithm's actor, critic, student or teacher."""
    model = model_of(algorithm, name)
    return getattr(model, f"{name}_obs_normalizer" if hasattr(algorithm, "policy") else "obs_normalizer")


def is_frozen(algorithm: Any, name: str, count: Tensor) -> bool:
    """Whether rsl_rl would no longer update the named model's normaliser, once that has seen `count` samples."""
    normalizer: Any = normalizer_of(algorithm, name)
    switch = f"{name}_obs_normalization" if hasattr(algorithm, "policy") else "obs_normalization"
    is_full = normalizer.until is not None and int(count) >= normalizer.until
    return is_full or not normalizer.training or not getattr(model_of(algorithm, name), switch)


def network_for(algorithm: Any, name: str, groups: list[str], spec: EnvSpec, example: Leaves) -> Network:
    """Returns a network for the algorithm's model of that name.

    It is a `StockNetwork` where that does just what the model does, and otherwise the model as it is.
    """
    model = model_of(algorithm, name)
    is_version_3 = hasattr(algorithm, "policy")
    has_actions = name != "critic"
    input_spec = _input_spec_for(spec, groups)
    example = {key: finite(x[:2].clone()) for key, x in example.items()}
    parts = _parts_of_version_3(model, name, spec) if is_version_3 else _parts_of(model)
    if not is_version_3 and has_actions and getattr(model, "distribution", None) is None:
        if name != "teacher" or parts is None:
            raise UsageError(
                f"The {name} has no distribution_cfg, and so cannot explore. Add one, such as "
                '{"class_name": "GaussianDistribution", "init_std": 0.1}.'
            )
        parts.distribution = _teacher_distribution(spec)
    if parts and parts.are_stock() and set(parts.cnns) == {key[0] for key in input_spec.images}:
        shared = _network_sharing_layers(input_spec, parts)
        if not is_version_3:
            call = model
        elif name in ("actor", "student"):
            call = model.act_inference
        else:
            call = model.evaluate
        if _outputs_agree(shared, model, call, example):
            return shared
    if not is_version_3:
        return ModelNetwork(input_spec, model, example)
    if name in ("student", "teacher"):
        raise UsageError(f"{type(model).__name__} changes rsl_rl 3's {name}. isaac_collect runs that from rsl_rl 5 on.")
    all_groups = _input_spec_for(spec, spec.groups)  # The user's code may read any group.
    return Version3Network(all_groups, model, spec.action.shape[0] if has_actions else None, example)


def _input_spec_for(spec: EnvSpec, groups: list[str]) -> InputSpec:
    fields = {key: field for group in groups for key, field in spec.obs.items() if key[0] == group}
    return read(fields, {}, "first", False)


def _teacher_distribution(spec: EnvSpec) -> Gaussian:
    """Returns a frozen distribution for a teacher, of which only the mean is used."""
    return Gaussian(spec.action.shape, 1.0, False, False, (1e-6, 1e6)).requires_grad_(False)


def _parts_of(model: Any) -> _ModelParts | None:
    """Returns the parts of a model of rsl_rl 5 or 6, or None if the user has changed its methods or distribution."""
    if overrides(model, *_MODEL_METHODS) or not hasattr(model, "mlp"):
        return None
    distribution = None
    if model.distribution is not None:
        distribution = stock_distribution(model)
        if distribution is None:
            return None
    rnn = getattr(model, "rnn", None)
    return _ModelParts(
        model.obs_normalizer, getattr(model, "cnns", {}), getattr(rnn, "rnn", rnn), model.mlp, distribution
    )


def _parts_of_version_3(policy: Any, name: str, spec: EnvSpec) -> _ModelParts | None:
    """Returns the parts of one network in a policy of rsl_rl 3, or None if the user has changed its methods."""
    if overrides(policy, *_VERSION_3_METHODS, *_FIXED_IN_VERSION_3) or not hasattr(policy, f"{name}_obs_normalizer"):
        return None
    gaussian = None
    if name == "teacher":
        gaussian = _teacher_distribution(spec)
    elif name != "critic":
        is_log = policy.noise_std_type == "log"
        parameter = getattr(policy, "log_std" if is_log else "std", None)
        gaussian = Gaussian(spec.action.shape, 1.0, is_log, parameter is None, (1e-6, 1e6))
        gaussian.std_param = parameter
    rnn = getattr(getattr(policy, f"memory_{name[0]}", None), "rnn", None)
    cnns = getattr(policy, f"{name}_cnns", None) or {}
    return _ModelParts(getattr(policy, f"{name}_obs_normalizer"), cnns, rnn, getattr(policy, name), gaussian)


@torch.no_grad()
def _outputs_agree(network: Network, model: Any, call: Any, obs: Leaves) -> bool:
    """Whether the network and `call` agree for two steps. A fork of rsl_rl can change a model under its stock name."""
    groups = TensorDict(nest(obs), [len(next(iter(obs.values())))])
    memory = network.fresh_memory(len(groups))
    agrees = True
    with in_eval_mode(model):
        model.reset()
        for _ in range(2):
            output, memory = network(obs, memory)
            if network.distribution is not None:
                output = network.distribution.mode(output)
            expected = call(groups)
            if output.shape != expected.shape or not torch.allclose(output, expected, _TF32_TOLERANCE, _TF32_TOLERANCE):
                agrees = False
        model.reset()
    return agrees
