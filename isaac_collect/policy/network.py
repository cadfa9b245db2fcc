"""One network, actor or critic: our own layers, or a module that is run as it is."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.envs.base import as_groups
from isaac_collect.envs.spec import Field
from isaac_collect.policy import user_modules
from isaac_collect.policy.distributions import Distribution
from isaac_collect.policy.inputs import CNN, CNNConfig, InputSpec
from isaac_collect.policy.layers import (
    ACTIVATIONS,
    FORMULAS,
    Normalizer,
    ResidualMLP,
    ValueNormalizer,
    hidden_layers,
    mlp,
)
from isaac_collect.policy.rnn.cells import CELLS
from isaac_collect.policy.rnn.recurrent import Recurrent
from isaac_collect.policy.user_modules import Extras
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_flag, check_number, check_widths
from isaac_collect.utils.tensors import Key, Leaves, dotted, flatten, nest, screened, select


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    hidden_dims: Sequence[int]
    activation: str
    rnn: str | None
    rnn_hidden_dim: int
    rnn_num_layers: int
    normalize_obs: bool
    cnn: dict[str, Any] | None
    residual: bool = False
    normalizer: str = "rsl_rl"
    clip_obs: float | None = None
    rnn_layer_norm: bool = False
    rnn_after_mlp: bool = False

    def __post_init__(self) -> None:
        check_widths("hidden_dims", self.hidden_dims)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("rnn", self.rnn, (None, *CELLS))
        check_count("rnn_hidden_dim", self.rnn_hidden_dim)
        check_count("rnn_num_layers", self.rnn_num_layers)
        for name in ("normalize_obs", "residual", "rnn_layer_norm", "rnn_after_mlp"):
            check_flag(name, getattr(self, name))
        check_choice("normalizer", self.normalizer, FORMULAS)
        if self.clip_obs is not None:
            check_number("clip_obs", self.clip_obs, above=True)
        if self.residual and self.rnn and (self.rnn_layer_norm or self.rnn_after_mlp):
            raise UsageError("rnn_layer_norm and rnn_after_mlp need the plain MLP. Drop them, or drop residual.")
        for name in self.cnn or {}:
            check_choice("cnn setting", name, (f.name for f in fields(CNNConfig)))

    def beyond_rsl_rl(self) -> list[str]:
        """The settings in use for which only our own layers have a place."""
        names = "normalizer", "clip_obs", "rnn_layer_norm", "rnn_after_mlp"
        return [name for name in names if getattr(self, name) != getattr(NetworkConfig, name)]


class Network(nn.Module):
    """What the actor and the critic have in common. Inside, observations and memory are flat dicts."""

    has_user_code = True
    takes_nan: Collection[Key] = ()  # images in which NaN is legal, such as depth where nothing is in range

    def __init__(
        self, input_spec: InputSpec, normalize_obs: bool, distribution: Distribution | None, formula: str = "rsl_rl"
    ) -> None:
        super().__init__()
        self.input_spec = input_spec
        self.inputs = input_spec.fields
        self.vector_keys = [key for key in self.inputs if key not in input_spec.images]
        self.image_keys = list(input_spec.images)
        self.vector_dim = sum(map(input_spec.width, self.vector_keys))
        self.input_size = sum(map(input_spec.width, self.inputs))
        self.normalizer = Normalizer(self.vector_dim, formula) if normalize_obs and self.vector_keys else None
        self.value_normalizer: ValueNormalizer | None = None
        self.distribution: Any = distribution  # None for a critic
        self.output_dim = 1 if distribution is None else distribution.width
        self.recurrent = False

    @property
    def image_bytes(self) -> int:
        """Of one sample."""
        return sum(math.prod(self.inputs[key].shape) * self.inputs[key].dtype.itemsize for key in self.image_keys)

    def initial_memory(self, n: int) -> TensorDict:
        """The memory of `n` fresh episodes."""
        return TensorDict(nest(self.fresh_memory(n)), [n])

    def step(self, obs: Any, memory: TensorDict) -> tuple[Tensor, TensorDict]:
        """Raw observations [n, ...] -> the deterministic action, or the value [n]; and the new memory."""
        groups = as_groups(obs)
        for key, field in self.inputs.items():
            if not isinstance(groups.get(key), Tensor) or groups[key].shape[1:] != field.shape:
                shape = ", ".join(map(str, ("n", *field.shape)))
                raise UsageError(
                    f"This network reads the group {dotted(key)!r}. Pass it as a tensor [{shape}]. For sequences "
                    "[B, T, ...], use ic.unroll in place of step."
                )
        leaves = {} if memory is None else flatten(memory)
        if self.recurrent and not leaves:
            raise UsageError("This network has memory. Pass initial_memory(n) first, and then what step returns.")
        output, new_memory = self(groups, leaves)
        result = output.squeeze(-1) if self.distribution is None else self.distribution.mode(output)
        return result, TensorDict(nest(new_memory), [len(output)])

    def vector(self, obs: Leaves, raw: bool = False) -> Tensor:
        """All inputs but images, flattened and joined. Unless `raw`, choices are one-hot."""
        parts = []
        for key in self.vector_keys:
            x = obs[key]
            rank = len(self.inputs[key].shape)
            x = x if rank == 1 else x.reshape(*x.shape[: x.dim() - rank], -1)
            if key in self.input_spec.one_hot and not raw:
                pairs = zip(x.split(1, -1), self.inputs[key].choices)
                x = torch.cat([entry == torch.arange(c.start, c.stop, device=x.device) for entry, c in pairs], -1)
            parts.append(x.float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def update_normalizer(self, obs: Leaves, valid: Tensor, distributed: bool) -> None:
        """From a rollout's observations [N, T, ...]."""
        if self.normalizer is not None:
            self.normalizer.update(self.vector(obs), valid, distributed)

    def value_each(self, count: int) -> None:
        raise UsageError("Reward groups need a critic of our plain layers. Drop the critic's own module.")

    def normalize_value(self) -> ValueNormalizer:
        """A learner's choice, and not part of the architecture, so a state_dict that has one also brings it."""
        if self.value_normalizer is None:
            self.value_normalizer = ValueNormalizer().to(next(self.parameters()).device)
        return self.value_normalizer

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **options: Any) -> None:
        if f"{prefix}value_normalizer.mean" in state_dict:
            self.normalize_value()
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def in_reward_units(self, output: Tensor, clamp: bool = True) -> Tensor:
        if self.value_normalizer is None:
            return output
        return self.value_normalizer(output, clamp)

    def in_learned_units(self, value: Tensor) -> Tensor:
        """For differences between values: in standard deviations, if this critic normalises its values."""
        return value if self.value_normalizer is None else value / self.value_normalizer.std

    def screened(self, obs: Leaves) -> Leaves:
        """With zeros in place of NaN and infinity, but where this network gives them a meaning."""
        return screened(obs, self.takes_nan)

    def describe_input(self, place: int) -> str:
        """Which observation an entry of `vector` is."""
        for key in self.vector_keys:
            width = self.input_spec.width(key)
            if place < width:
                break
            place -= width
        return f"entry {place} of the observation group {dotted(key)!r}"

    def describe(self) -> str:
        stages = [", ".join(map(self.input_spec.describe, self.inputs))]
        if self.normalizer:
            stages.append("normaliser")
        stages += [*self._stages(), "the value" if self.distribution is None else self.distribution.describe()]
        return f"{' -> '.join(stages)}; {sum(p.numel() for p in self.parameters()):,} parameters"

    def _stages(self) -> list[str]:
        raise NotImplementedError

    def clear(self, memory: Leaves, is_init: Tensor) -> Leaves:
        fresh = self.fresh_memory(1) if memory else {}
        return {key: select(is_init, fresh[key], value) for key, value in memory.items()}

    def fresh_memory(self, n: int) -> Leaves:
        raise NotImplementedError

    def run(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
        """One step: observations [n, ...] -> the output [n, output_dim], the new memory, and any extra outputs."""
        raise NotImplementedError

    def forward(self, obs: Leaves, memory: Leaves | None = None) -> tuple[Tensor, Leaves]:
        if memory is None:
            raise UsageError(
                "A network is not called as in rsl_rl. Use action, memory = policy.actor.step(obs, memory)."
            )
        output, memory, _ = self.run(obs, memory)
        return self.in_reward_units(output), memory

    def act(self, obs: Leaves, memory: Leaves) -> tuple[Any, Leaves, Leaves]:
        """For the collector: what its distribution chooses from, the new memory, and the `stored_outputs`."""
        params, memory = self(obs, memory)
        return params, memory, {("action_params",): params}

    def stored_outputs(self) -> dict[Key, Field]:
        return {("action_params",): Field((self.distribution.width,), torch.float32)} if self.distribution.width else {}

    @torch.no_grad()
    def memory_by_step(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Leaves, Leaves]:
        """Runs sequences [B, T] again. Returns the memory before each step, and after it."""
        before = []
        after = []
        for t in range(is_init.shape[1]):
            before.append(self.clear(memory, is_init[:, t]))
            step_obs = {key: obs[key][:, t].clone() for key in self.inputs}  # A user's policy may write to it.
            _, memory, _ = self.act(step_obs, before[-1])
            after.append(memory)

        def stacked(memories: list[Leaves]) -> Leaves:
            return {key: torch.stack([each[key] for each in memories], 1) for key in before[0]}

        return stacked(before), stacked(after)

    def trace(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, list[Leaves]]:
        """Observations [K, B, ...] -> the outputs [K, B, output_dim], and the memory after each step."""
        outputs = []
        memories = []
        for t in range(len(is_init)):
            output, memory = self({key: obs[key][t] for key in self.inputs}, self.clear(memory, is_init[t]))
            outputs.append(output)
            memories.append(memory)
        return torch.stack(outputs), memories


class Layers(NamedTuple):
    """Ready-made, for a network that shares them with another one."""

    cnns: nn.ModuleList
    stem: nn.Module | None
    rnn: Recurrent | None
    mlp: nn.Module


class StockNetwork(Network):
    """Three stages, which a learner can run apart: `encode`, the recurrent layers `rnn`, and `decode`.

    encoder: the user's module, in place of the CNNs.
    head: builds the user's module from its two widths, in place of the MLP.
    side_input: the width of what the caller joins to the features before the MLP, such as an action.
    extra_features: the width of what a subclass adds in `features`.
    """

    cnns: Any
    stem: Any
    rnn: Recurrent | None
    mlp: Any

    def __init__(
        self,
        input_spec: InputSpec,
        config: NetworkConfig,
        distribution: Distribution | None,
        *,
        encoder: nn.Module | None = None,
        head: Callable[[int, int], nn.Module] | None = None,
        layers: Layers | None = None,
        side_input: int = 0,
        extra_features: int = 0,
        output_dim: int | None = None,
    ) -> None:
        super().__init__(input_spec, config.normalize_obs, distribution, config.normalizer)
        self.config = config
        self.output_dim = output_dim or self.output_dim
        self.has_user_code = encoder is not None or head is not None
        self.encoder = encoder
        self.head: nn.Module | None = None
        self._trunk_owner: tuple[StockNetwork, ...] = ()  # in a tuple, so that it is no submodule
        if layers is not None:
            self.cnns, self.stem, self.rnn, self.mlp = layers
        else:
            width = self._add_core(self._add_cnns() + extra_features) + side_input
            if head is None:
                self._add_mlp(width)
            else:
                self.head = head(width, self.output_dim)
        self.recurrent = self.rnn is not None

    @classmethod
    def on_the_trunk_of(cls, actor: Network, setting: str) -> "StockNetwork":
        """A critic that shares all of the actor but its last layer. Beside its actor, `unroll` runs that once."""
        if type(actor) is not StockNetwork or actor.has_user_code or actor.config.residual:
            raise UsageError(f"{setting} needs an actor of our plain layers. Set {setting}=false.")
        *trunk, last = actor.mlp
        layers = Layers(actor.cnns, actor.stem, actor.rnn, nn.Sequential(*trunk, nn.Linear(last.in_features, 1)))
        critic = cls(actor.input_spec, actor.config, None, layers=layers)
        critic.normalizer = actor.normalizer
        critic._trunk_owner = (actor,)
        return critic

    @property
    def trunk_owner(self) -> "StockNetwork | None":
        return self._trunk_owner[0] if self._trunk_owner else None

    def _add_cnns(self) -> int:
        """Each stage returns the width of its output."""
        if self.encoder is not None:
            self.cnns = nn.ModuleList()
            return user_modules.encoded_width(self, self.encoder)
        config = CNNConfig(**self.config.cnn or {})
        self.cnns = nn.ModuleList(CNN(image, config) for image in self.input_spec.images.values())
        return self.vector_dim + sum(cnn.output_dim for cnn in self.cnns)

    def _add_core(self, width: int) -> int:
        config = self.config
        self.stem = None
        self.rnn = None
        if not config.rnn:
            return width
        if config.rnn_after_mlp and config.hidden_dims:
            self.stem = nn.Sequential(*hidden_layers(width, config.hidden_dims, config.activation))
            width = config.hidden_dims[-1]
        self.rnn = Recurrent(config.rnn, width, config.rnn_hidden_dim, config.rnn_num_layers)
        return config.rnn_hidden_dim

    def _add_mlp(self, width: int) -> None:
        config = self.config
        hidden_dims = config.hidden_dims if self.stem is None else ()
        if config.residual:
            self.mlp = ResidualMLP(width, hidden_dims, self.output_dim)
        else:
            self.mlp = mlp(width, hidden_dims, self.output_dim, config.activation)
        if config.rnn and config.rnn_layer_norm:
            self.mlp = nn.Sequential(nn.LayerNorm(width), *self.mlp)
        if self.distribution is not None:
            linear_layers = [layer for layer in self.mlp.modules() if isinstance(layer, nn.Linear)]
            self.distribution.initialise(linear_layers[-1])

    def describe(self) -> str:
        return "the actor's trunk -> the value" if self._trunk_owner else super().describe()

    def _stages(self) -> list[str]:
        config = self.config
        first = [self._describe_encoder()] if self.encoder is not None or self.image_keys else []
        core = [f"{config.rnn.upper()} {[config.rnn_hidden_dim] * config.rnn_num_layers}"] if config.rnn else []
        if config.rnn and config.rnn_layer_norm:
            core.append("LayerNorm")
        kind = "residual blocks" if config.residual else config.activation
        last = f"MLP {list(config.hidden_dims)} ({kind})" if self.head is None else type(self.head).__name__
        return [*first, *core, last] if self.stem is None else [*first, last, *core]

    def _describe_encoder(self) -> str:
        if self.encoder is not None:
            return type(self.encoder).__name__
        if not isinstance(self.cnns[0], CNN):
            return "CNN"
        cnn = CNNConfig(**self.config.cnn or {})
        return f"CNN {list(cnn.output_channels)} (kernel {cnn.kernel_size}, stride {cnn.stride}, {cnn.activation})"

    def update_normalizer(self, obs: Leaves, valid: Tensor, distributed: bool) -> None:
        if self._trunk_owner:  # It does that.
            return
        obs = self._clipped(obs, self.inputs)
        super().update_normalizer(obs, valid, distributed)
        for key, cnn in zip(self.image_keys, self.cnns):
            if isinstance(cnn, CNN):
                cnn.update_batch_norm(obs[key].flatten(0, 1), distributed)

    def _clipped(self, obs: Leaves, keys: Iterable[Key]) -> Leaves:
        limit = self.config.clip_obs
        if limit is None:
            return obs
        return {key: obs[key].clamp(-limit, limit) if obs[key].is_floating_point() else obs[key] for key in keys}

    def fresh_memory(self, n: int) -> Leaves:
        return {} if self.rnn is None else self.rnn.fresh_memory(n)

    def clear(self, memory: Leaves, is_init: Tensor) -> Leaves:
        """Fresh memory is zero here, so no step needs to build it."""
        return {key: value.masked_fill(is_init.view(-1, 1, 1), 0.0) for key, value in memory.items()}

    def encode(self, obs: Leaves) -> tuple[Tensor, Extras]:
        if self.encoder is not None:
            return user_modules.encode(self, self.encoder, obs)
        parts = self.features(obs)
        features = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return features if self.stem is None else self.stem(features), {}

    def features(self, obs: Leaves) -> list[Tensor]:
        images = self._clipped(obs, self.image_keys)
        encoded = [cnn(images[key]) for key, cnn in zip(self.image_keys, self.cnns)]
        return [self.normalized(obs), *encoded] if self.vector_keys else encoded

    def normalized(self, obs: Leaves) -> Tensor:
        x = self.vector(self._clipped(obs, self.vector_keys))
        return x if self.normalizer is None else self.normalizer(x)

    def decode(self, features: Tensor) -> tuple[Tensor, Extras]:
        if self.head is not None:
            return user_modules.decode(self.head, features, self.output_dim)
        if features.dim() == 2:
            return self.mlp(features), {}
        return self.mlp(features.flatten(0, -2)).unflatten(0, features.shape[:-1]), {}

    def decode_with_owner(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The output of the trunk's owner, and this one's."""
        *trunk, last = self.mlp
        x = features.flatten(0, -2)
        for layer in trunk:
            x = layer(x)
        leading = features.shape[:-1]
        return self._trunk_owner[0].mlp[-1](x).unflatten(0, leading), last(x).unflatten(0, leading)

    def before_layers(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Leaves, Leaves]:
        """For a subclass, over all steps [T, B, ...] of an unroll: what `encode` reads, and the memory after that."""
        return obs, {}

    def value_each(self, count: int) -> None:
        """Give a critic that many outputs."""
        if self.has_user_code or self.config.residual or self._trunk_owner:
            raise UsageError("Reward groups need a critic of our plain layers, with a trunk of its own.")
        if count != self.output_dim:
            self.mlp[-1] = nn.Linear(self.mlp[-1].in_features, count)
            self.output_dim = count

    def run(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
        x, extras = self.encode(obs)
        if self.rnn is not None:
            x, memory = self.rnn(x, memory)
        output, more = self.decode(x)
        return output, memory, extras | more

    def trace(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, list[Leaves]]:
        assert self.rnn is not None
        x, memories = self.rnn.trace(self.encode(obs)[0], memory, is_init)
        return self.in_reward_units(self.decode(x)[0]), memories


class OpaqueNetwork(Network):
    """A module with `step(obs, memory) -> (output, memory[, extras])` and, if it has memory, `initial_memory(n)`.

    A subclass runs a module with another interface.
    """

    _attribute = "module"  # under which state dicts have its weights

    def __init__(
        self, input_spec: InputSpec, module: nn.Module, normalize_obs: bool, distribution: Distribution | None
    ) -> None:
        super().__init__(replace(input_spec, one_hot=()), normalize_obs, distribution)
        self.add_module(self._attribute, module)
        self.recurrent = bool(self.fresh_memory(1))

    def _stages(self) -> list[str]:
        name = type(getattr(self, self._attribute)).__name__
        return [f"{name} (with memory)" if self.recurrent else name]

    def fresh_memory(self, n: int) -> Leaves:
        module: Any = self.module
        return flatten(module.initial_memory(n)) if hasattr(module, "initial_memory") else {}

    def run(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
        return user_modules.step(self, self.module, obs, memory)


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
