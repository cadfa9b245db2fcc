"""Runs a model class that was written for rsl_rl 5 or 6, as it is.

Such a model keeps its memory and its distribution's state in attributes. Each call here sets them from tensors, and
puts them back afterwards, so that from outside the model is a pure function that a graph can hold.
"""

import contextlib
import copy
import inspect
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.policy.bounded import Beta
from isaac_collect.policy.distributions import Gaussian
from isaac_collect.policy.inputs import InputSpec
from isaac_collect.policy.network import Network, NetworkConfig, OpaqueNetwork, in_eval_mode
from isaac_collect.policy.user_modules import Extras
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import class_names_in, import_named, package_of, qualified, require
from isaac_collect.utils.tensors import Leaves, nest

# A model that overrides one of these has a distribution of its own, even if that is of a stock class.
_DISTRIBUTION_METHODS = ("get_output_log_prob", "output_entropy", "get_kl_divergence", "output_distribution_params")


def overrides(obj: object, *names: str) -> list[str]:
    """Returns the names of those members that are defined outside rsl_rl and torch, or set on the object."""
    overridden = []
    for name in names:
        module = next((cls.__module__ for cls in type(obj).__mro__ if name in vars(cls)), "rsl_rl")
        if package_of(module) not in ("rsl_rl", "torch") or name in vars(obj):
            overridden.append(name)
    return overridden


def stock_distribution(model: Any) -> Any:
    """Returns our equivalent of the model's distribution, on the same parameter, or None if that is not stock."""
    distribution = model.distribution
    cls = type(model.distribution)
    if not cls.__module__.startswith("rsl_rl.") or overrides(model, *_DISTRIBUTION_METHODS):
        return None
    if cls.__name__ == "BetaDistribution":
        return Beta((distribution.output_dim,), distribution.action_range)
    if cls.__name__ not in ("GaussianDistribution", "HeteroscedasticGaussianDistribution"):
        return None
    parameter = next(distribution.parameters(), None)
    limits = getattr(distribution, "std_range", (1e-6, 1e6))
    gaussian = Gaussian((distribution.output_dim,), 1.0, distribution.std_type == "log", parameter is None, limits)
    gaussian.std_param = parameter
    return gaussian


@contextmanager
def attributes_restored(module: nn.Module) -> Iterator[dict[str, Any]]:
    """Yields a module's attributes, and undoes any change to them on exit."""
    before = dict(vars(module))
    try:
        yield vars(module)
    finally:
        vars(module).clear()
        vars(module).update(before)


class FixedNoise(TorchFunctionMode):
    """Replaces `torch.normal` with `mean + std * noise`, since it reads `std` on the host, which a graph cannot do.

    Without noise of the right shape, it draws some.
    """

    def __init__(self, noise: Tensor | None) -> None:
        super().__init__()
        self._noise = noise

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not torch.normal or len(args) != 2 or not isinstance(args[1], Tensor):
            return func(*args, **kwargs or {})
        mean, std = args
        noise = self._noise
        if noise is None or noise.shape != std.shape:
            noise = torch.randn_like(std)
        return mean + std * noise


class ModelDistribution:
    """A user's distribution for rsl_rl, behind our stateless interface.

    `params` [..., width] joins the arguments of its `update` and, for the KL, its `output_distribution_params`.
    The constructor's `arguments` and `kl_params` are examples of those two, which give the shapes.
    """

    def __init__(self, model: Any, arguments: list[Tensor], kl_params: list[Tensor]) -> None:
        self._model = model
        self._num_arguments = len(arguments)
        self._shapes = [x.shape[1:] for x in (*arguments, *kl_params)]
        self.size = model.distribution.output_dim
        self.width = sum(shape.numel() for shape in self._shapes)

    def _split(self, params: Tensor) -> list[Tensor]:
        parts = params.reshape(-1, self.width).split([shape.numel() for shape in self._shapes], 1)
        return [part.reshape(-1, *shape) for part, shape in zip(parts, self._shapes)]

    @torch.compiler.disable
    def _evaluate(self, params: Tensor, function: Any) -> Tensor:
        """Returns `function(model)`, which has a row for each sample, with the distribution set to `params`."""
        with attributes_restored(self._model.distribution):
            self._model.distribution.update(*self._split(params)[: self._num_arguments])
            return function(self._model).unflatten(0, params.shape[:-1])

    def mode(self, params: Tensor) -> Tensor:
        return self._model.distribution.deterministic_output(self._split(params)[0]).unflatten(0, params.shape[:-1])

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        noise.normal_(generator=generator)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        def draw(model: Any) -> Tensor:
            with FixedNoise(noise):
                return model.distribution.sample()

        return self._evaluate(params, draw)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        return self._evaluate(params, lambda model: model.get_output_log_prob(action.reshape(-1, self.size)))

    def entropy(self, params: Tensor) -> Tensor:
        return self._evaluate(params, lambda model: model.output_entropy)

    def kl(self, old_params: Tensor, old_shared_std: Tensor | None, params: Tensor) -> Tensor:
        old, new = (tuple(self._split(x)[self._num_arguments :]) for x in (old_params, params))
        return self._model.get_kl_divergence(old, new).unflatten(0, params.shape[:-1])

    def std(self, params: Tensor) -> Tensor:
        return self._evaluate(params, lambda model: model.output_std.expand(params.shape[:-1].numel(), self.size))

    def shared_std(self) -> None:
        return None

    def keep_in_range(self) -> None:
        pass

    def describe(self) -> str:
        return type(self._model.distribution).__name__


class ModelNetwork(OpaqueNetwork):
    """A network around a model of rsl_rl's, which reads a TensorDict of raw groups and normalises them itself."""

    model: Any
    _attribute = "model"  # where `OpaqueNetwork` keeps the module, and so the prefix of its weights
    _memory_shapes: Mapping[Any, torch.Size] = {}

    def __init__(self, input_spec: InputSpec, model: nn.Module, example: Leaves) -> None:
        super().__init__(input_spec, model, False, None)
        torch.distributions.Distribution.set_default_validate_args(False)  # as rsl_rl does: the checks read the device
        self._inspect_model(model, example)

    def _inspect_model(self, model: Any, example: Leaves) -> None:
        """Runs the model to find its memory, its distribution, and whether it gives NaN in an image a meaning."""
        self.recurrent = bool(model.is_recurrent)
        with torch.no_grad(), in_eval_mode(model):
            arguments, kl_params, memory = self._call(example, {}, wants_params=True)
            self._memory_shapes = {key: x.shape[1:] for key, x in memory.items()}
            if getattr(model, "distribution", None) is not None:
                # Not registered as a submodule, since the model holds its parameters.
                vars(self)["distribution"] = stock_distribution(model) or ModelDistribution(model, arguments, kl_params)
            self.output_dim = self._output(example).shape[1]
            floats = [key for key in self.image_keys if example[key].is_floating_point()]
            # If an image of all NaN still gives a finite output, the model handles NaN there itself.
            self.takes_nan = [k for k in floats if self._output(example | {k: example[k] * torch.nan}).isfinite().all()]

    def _output(self, obs: Leaves) -> Tensor:
        return self.run(obs, {})[0]

    def fresh_memory(self, n: int) -> Leaves:
        return {key: next(self.parameters()).new_zeros(n, *shape) for key, shape in self._memory_shapes.items()}

    def groups(self, obs: Leaves) -> TensorDict:
        """Returns the observations as the TensorDict that the model takes."""
        return TensorDict(nest({key: obs[key] for key in self.inputs}), [len(obs[next(iter(self.inputs))])])

    @torch.no_grad()
    def update_normalizer(self, obs: Leaves, valid: Tensor, distributed: bool) -> None:
        buffers = [(module, dict(module.named_buffers(recurse=False))) for module in self.model.modules()]
        self.model.update_normalization(self.groups({key: obs[key].flatten(0, 1) for key in self.inputs}))
        for module, before in buffers:  # rsl_rl rebinds a buffer, but graphs read the old tensor. So copy into that.
            for name, old in before.items():
                new = getattr(module, name)
                if new is not old:
                    setattr(module, name, old.copy_(new))

    @torch.compiler.disable
    def run(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
        arguments, kl_params, memory = self._call(obs, memory, isinstance(self.distribution, ModelDistribution))
        parts = [x.reshape(len(x), -1).float() for x in (*arguments, *kl_params)]
        output = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return output, memory, {}

    def _call(self, obs: Leaves, memory: Leaves, wants_params: bool) -> tuple[list[Tensor], list[Tensor], Leaves]:
        """Returns the model's outputs, the distribution's parameters for the KL if wanted, and the new memory."""
        hidden_state = self._with_hidden_state(memory) if self.recurrent else nullcontext(memory)
        with hidden_state as new_memory:
            if getattr(self.model, "distribution", None) is None:
                return [self.model(self.groups(obs))], [], new_memory
            return *self._distribution_inputs(self.groups(obs), wants_params), new_memory

    def _distribution_inputs(self, groups: TensorDict, wants_params: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Runs the model without sampling. Returns the arguments of `distribution.update`, and the KL's parameters."""
        model = self.model
        update = self.model.distribution.update
        arguments = list[Any]()
        placeholder = torch.empty(0)

        def recording_update(*args: Any, **kwargs: Any) -> None:
            arguments[:] = inspect.signature(update).bind(*args, **kwargs).args
            update(*args, **kwargs)

        # The patches record what `update` gets, and show whether the model returns `sample()` untouched.
        with attributes_restored(model.distribution) as attributes:
            attributes.update(update=recording_update, sample=lambda: placeholder)
            try:
                returns_sample = model(groups, stochastic_output=True) is placeholder
            except RuntimeError:  # After `update`, this means that the model computed with the empty placeholder.
                if not arguments:
                    raise
                returns_sample = False
            if not returns_sample or not all(isinstance(x, Tensor) and x.shape[:1] == groups.shape for x in arguments):
                raise UsageError(
                    f"{type(model).__name__}.forward must give distribution.update only tensors with a row for each "
                    "sample, and return distribution.sample() unchanged. Move any other step into the distribution."
                )
            if not wants_params:
                return arguments, []
            kl_params = model.output_distribution_params
            # A parameter that all samples share, such as a deviation [A], is expanded to a row for each.
            return arguments, [x.detach().expand(len(groups), *x.shape[x.dim() > 1 :]) for x in kl_params]

    @contextmanager
    def _with_hidden_state(self, memory: Leaves) -> Iterator[Leaves]:
        """Gives the model `memory` [n, layers, hidden], and yields a dict that holds the new memory after the block.

        rsl_rl's hidden state is a tensor [layers, n, hidden], or a pair of them.
        """
        states = tuple(x.transpose(0, 1).contiguous() for x in memory.values())
        new_memory = dict[Any, Tensor]()
        if len(states) == 1:
            self.model.reset(hidden_state=states[0])
        else:
            self.model.reset(hidden_state=states or None)
        try:
            yield new_memory
            after = self.model.get_hidden_state()
            if not isinstance(after, tuple):
                after = (after,)
            if len(after) > 2 or not all(isinstance(x, Tensor) and x.dim() == 3 for x in after):
                raise UsageError(
                    f"{type(self.model).__name__}.get_hidden_state must return one or two tensors [layers, n, hidden]."
                )
            new_memory |= {(name,): x.transpose(0, 1) for name, x in zip("hc", after)}
        finally:
            self.model.reset()


def find_class(name: str, base: type) -> Any:
    """Returns the subclass of `base` that is named as `module:Class`, or in any way that rsl_rl resolves."""
    resolve = require("rsl_rl.utils", "rsl-rl").resolve_callable
    try:
        cls = import_named(name) if ":" in name else resolve(name)
    except ValueError as error:
        raise UsageError(f"Cannot find the class {name}. Name it as module:Class. ({error})") from error
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise UsageError(f"{name} does not derive from {base.__name__}. Name a class that does.")
    return cls


def _zero_obs(input_spec: InputSpec) -> Leaves:
    return {key: field.zeros(2, device=torch.device("cpu")) for key, field in input_spec.fields.items()}


def build_model(
    role: str,
    input_spec: InputSpec,
    spec: EnvSpec,
    model: Mapping[str, Any],
    config: NetworkConfig,
    noise: Mapping[str, Any],
    cnns: nn.Module | None,
) -> Network:
    """Builds the model class that `<role>.model` names, and returns it as a network.

    Our settings reach the class under rsl_rl's names. `noise` has the distribution's settings that are set.
    """

    if not isinstance(model, Mapping) or "class_name" not in model:
        raise UsageError(f"{role}.model is rsl_rl's config of a model. Set {role}.model.class_name=module:Class.")
    for name in class_names_in(model):
        find_class(name, nn.Module)
    arguments = copy.deepcopy(dict(model))
    cls = find_class(qualified(arguments.pop("class_name")), nn.Module)
    standard: dict[str, Any] = {
        "hidden_dims": config.hidden_dims,
        "activation": config.activation,
        "obs_normalization": config.normalize_obs,
    }
    accepted = inspect.signature(cls).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in accepted.values())
    arguments = {name: x for name, x in standard.items() if takes_any or name in accepted} | arguments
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
    groups = list(dict.fromkeys(key[0] for key in input_spec.fields))
    obs = _zero_obs(input_spec)
    outputs = torch.Size(spec.action.shape).numel() if role == "actor" else 1
    shared_cnns = {"cnns": cnns} if cnns else {}
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            built = cls(TensorDict(nest(obs), [2]), {role: groups}, role, outputs, **arguments, **shared_cnns)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{cls.__name__} cannot be built as the {role}, from observations of zero and {arguments}: {error} "
            "Mend those settings, or run your own script under `isaac-collect run`."
        ) from error
    return ModelNetwork(input_spec, built, obs)


def run_constructor(algorithm: Mapping[str, Any], actor: Any, critic: Any) -> None:
    """Runs a PPO subclass's constructor, which may change the models, such as to share an encoder between them.

    Raises if it also changes a setting or the optimizer.
    """
    if not all(hasattr(network, "model") for network in (actor, critic)):
        raise UsageError("rsl_rl_algorithm works on rsl_rl's models. Set actor.model and critic.model, or drop it.")
    stock = require("rsl_rl.algorithms", "rsl-rl").PPO
    arguments = dict(algorithm)
    cls = find_class(qualified(arguments.pop("class_name", "PPO")), stock)
    obs = TensorDict(nest(_zero_obs(actor.input_spec) | _zero_obs(critic.input_spec)), [2])
    storage = require("rsl_rl.storage", "rsl-rl").RolloutStorage(
        "rl", 2, 1, obs, [actor.model.distribution.output_dim], "cpu"
    )
    custom = cls(actor.model, critic.model, storage, **arguments)
    plain = stock(actor.model, critic.model, storage)
    changed = [name for name, x in vars(plain).items() if isinstance(x, int | float | str) and vars(custom)[name] != x]
    if changed or repr(custom.optimizer) != repr(plain.optimizer):
        raise UsageError(
            f"{cls.__name__}.__init__ sets its own {', '.join(changed) or 'optimizer'}. Move that into the agent "
            "config, or run your own script under `isaac-collect run`."
        )
