"""One network, actor or critic: `StockNetwork` has the built-in layers, and `OpaqueNetwork` runs a module as it is."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.envs.base import as_groups
from isaac_collect.envs.spec import Field
from isaac_collect.policy import user_modules
from isaac_collect.policy.distributions import Distribution
from isaac_collect.policy.inputs import CNN, InputSpec
from isaac_collect.policy.layers import Normalizer, ValueNormalizer, as_vector
from isaac_collect.policy.network_config import Layers, NetworkConfig
from isaac_collect.policy.rnn.recurrent import Recurrent
from isaac_collect.policy.user_modules import Extras
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves, dotted, flatten, nest, screened, select


class Network(nn.Module):
    """The base class of actors and critics.

    Inside, observations and memory (the hidden state) are `Leaves`: flat dicts whose keys are tuples of names.
    `is_init` marks an episode's first step, before which memory is cleared.
    """

    has_user_code = True  # If so, shortcuts that are only safe for the built-in layers are off.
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
        """The size of one sample's images."""
        return sum(math.prod(self.inputs[key].shape) * self.inputs[key].dtype.itemsize for key in self.image_keys)

    def initial_memory(self, n: int) -> TensorDict:
        """Returns the memory of `n` fresh episodes."""
        return TensorDict(nest(self.fresh_memory(n)), [n])

    def step(self, obs: Any, memory: TensorDict) -> tuple[Tensor, TensorDict]:
        """Returns the deterministic action, or the value [n], and the new memory, for raw observations [n, ...]."""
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
        """Returns all inputs but images, flattened and joined: [..., vector_dim]. Unless `raw`, choices are one-hot."""
        return as_vector(obs, self.vector_keys, self.inputs, one_hot=() if raw else self.input_spec.one_hot)

    def update_normalizer(self, obs: Leaves, valid: Tensor, distributed: bool) -> None:
        """Updates the running statistics from a rollout's observations [N, T, ...]."""
        if self.normalizer is not None:
            self.normalizer.update(self.vector(obs), valid, distributed)

    def set_num_value_outputs(self, count: int) -> None:
        raise UsageError("Reward groups need a critic of our plain layers. Drop the critic's own module.")

    def normalize_value(self) -> ValueNormalizer:
        """Turns on value normalisation. A learner calls this, and so does loading a state_dict that has one."""
        if self.value_normalizer is None:
            self.value_normalizer = ValueNormalizer().to(next(self.parameters()).device)
        return self.value_normalizer

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **options: Any) -> None:
        if f"{prefix}value_normalizer.mean" in state_dict:
            self.normalize_value()
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def in_reward_units(self, output: Tensor, clamp: bool = True) -> Tensor:
        """Undoes any value normalisation of a critic's output. `clamp` first limits it to five deviations."""
        if self.value_normalizer is None:
            return output
        return self.value_normalizer(output, clamp)

    def in_learned_units(self, value: Tensor) -> Tensor:
        """Converts a difference between values to standard deviations, if this critic normalises its values."""
        if self.value_normalizer is None:
            return value
        return value / self.value_normalizer.std

    def screened(self, obs: Leaves) -> Leaves:
        """Returns `obs` with zeros in place of NaN and infinity, except where this network gives them a meaning."""
        return screened(obs, self.takes_nan)

    def describe_input(self, index: int) -> str:
        """Names the observation at an index of `vector`."""
        for key in self.vector_keys:
            width = self.input_spec.width(key)
            if index < width:
                break
            index -= width
        return f"entry {index} of the observation group {dotted(key)!r}"

    def describe(self) -> str:
        stages = [", ".join(map(self.input_spec.describe, self.inputs))]
        if self.normalizer:
            stages.append("normaliser")
        stages += [*self._stages(), "the value" if self.distribution is None else self.distribution.describe()]
        return f"{' -> '.join(stages)}; {sum(p.numel() for p in self.parameters()):,} parameters"

    def _stages(self) -> list[str]:
        """Returns the names of the layers between the input and the output, for `describe`."""
        raise NotImplementedError

    def clear(self, memory: Leaves, is_init: Tensor) -> Leaves:
        """Returns the memory with fresh rows where `is_init` [n] is set."""
        if not memory:
            return {}
        fresh = self.fresh_memory(1)
        return {key: select(is_init, fresh[key], value) for key, value in memory.items()}

    def fresh_memory(self, n: int) -> Leaves:
        """Returns the memory of `n` fresh episodes, which is empty if the network has none."""
        raise NotImplementedError

    def run(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
        """Takes one step on observations [n, ...]. Returns the output [n, output_dim], the new memory and extras."""
        raise NotImplementedError

    def forward(self, obs: Leaves, memory: Leaves | None = None) -> tuple[Tensor, Leaves]:
        if memory is None:
            raise UsageError(
                "A network is not called as in rsl_rl. Use action, memory = policy.actor.step(obs, memory)."
            )
        output, memory, _ = self.run(obs, memory)
        return self.in_reward_units(output), memory

    def act(self, obs: Leaves, memory: Leaves) -> tuple[Any, Leaves, Leaves]:
        """Takes the collector's step. Returns the distribution's parameters, the new memory and `stored_outputs`."""
        params, memory = self(obs, memory)
        return params, memory, {("action_params",): params}

    def stored_outputs(self) -> dict[Key, Field]:
        """Returns the fields that the batch stores for each step of this actor."""
        if not self.distribution.width:
            return {}
        return {("action_params",): Field((self.distribution.width,), torch.float32)}

    @torch.no_grad()
    def memory_by_step(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> Leaves:
        """Runs sequences [B, T] again, and returns the memory before each step."""
        before = []
        for t in range(is_init.shape[1]):
            before.append(self.clear(memory, is_init[:, t]))
            step_obs = {key: obs[key][:, t].clone() for key in self.inputs}  # A user's policy may write to it.
            _, memory, _ = self.act(step_obs, before[-1])
        return {key: torch.stack([step[key] for step in before], 1) for key in before[0]}

    def trace(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, list[Leaves]]:
        """Returns the outputs [K, B, output_dim] for observations [K, B, ...], and the memory after each step."""
        outputs = []
        memories = []
        for t in range(len(is_init)):
            output, memory = self({key: obs[key][t] for key in self.inputs}, self.clear(memory, is_init[t]))
            outputs.append(output)
            memories.append(memory)
        return torch.stack(outputs), memories


class StockNetwork(Network):
    """A network of built-in layers, in three stages that a learner can run apart: `encode`, `rnn` and `decode`.

    encoder: the user's module, in place of the CNNs.
    head: builds the user's module from its two widths, in place of the MLP.
    layers: another network's layers, to share in place of new ones.
    side_input: the width of what the caller joins to the features before the MLP, such as an action.
    extra_features: the width of what a subclass adds in `features`.
    """

    cnns: Any
    stem: Any  # the MLP in front of the RNN, with `rnn_after_mlp`, or None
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
            self.stem, self.rnn, width = config.build_rnn(self._add_cnns() + extra_features)
            if head is None:
                self.mlp = config.build_mlp(width + side_input, self.output_dim, distribution)
            else:
                self.head = head(width + side_input, self.output_dim)
        self.recurrent = self.rnn is not None

    @classmethod
    def from_actor_trunk(cls, actor: Network, setting: str) -> "StockNetwork":
        """Returns a critic that shares all of the actor but its last layer. `unroll` runs that trunk only once."""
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
        """The actor whose layers this critic shares, if it comes from `from_actor_trunk`."""
        return self._trunk_owner[0] if self._trunk_owner else None

    def _add_cnns(self) -> int:
        """Adds a CNN for each image, unless the user has an encoder. Returns the width of the features."""
        if self.encoder is not None:
            self.cnns = nn.ModuleList()
            return user_modules.encoded_width(self.encoder, self.input_spec, self.normalizer)
        config = self.config.cnn_config()
        self.cnns = nn.ModuleList(CNN(image, config) for image in self.input_spec.images.values())
        return self.vector_dim + sum(cnn.output_dim for cnn in self.cnns)

    def describe(self) -> str:
        return "the actor's trunk -> the value" if self._trunk_owner else super().describe()

    def _stages(self) -> list[str]:
        stages = []
        if self.encoder is not None:
            stages.append(type(self.encoder).__name__)
        elif self.image_keys:
            stages.append(self.config.cnn_config().describe() if isinstance(self.cnns[0], CNN) else "CNN")
        mlp = self.config.describe_mlp() if self.head is None else type(self.head).__name__
        if self.stem is None:
            return [*stages, *self.config.describe_rnn(), mlp]
        return [*stages, mlp, *self.config.describe_rnn()]

    def update_normalizer(self, obs: Leaves, valid: Tensor, distributed: bool) -> None:
        if self._trunk_owner:  # The actor updates the statistics that they share.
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
        """Zeroes the memory where `is_init` is set, so that no step needs to build fresh memory."""
        return {key: value.masked_fill(is_init.view(-1, 1, 1), 0.0) for key, value in memory.items()}

    def encode(self, obs: Leaves) -> tuple[Tensor, Extras]:
        """Returns the RNN's input [..., width] for raw observations, and the encoder's extra outputs."""
        if self.encoder is not None:
            return user_modules.encode(self.encoder, self.input_spec, self.normalizer, obs)
        parts = self.features(obs)
        features = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        if self.stem is not None:
            features = self.stem(features)
        return features, {}

    def features(self, obs: Leaves) -> list[Tensor]:
        """Returns the parts that `encode` joins: the normalised vector, then each image's features."""
        images = self._clipped(obs, self.image_keys)
        encoded = [cnn(images[key]) for key, cnn in zip(self.image_keys, self.cnns)]
        if not self.vector_keys:
            return encoded
        return [self.normalized(obs), *encoded]

    def normalized(self, obs: Leaves) -> Tensor:
        x = self.vector(self._clipped(obs, self.vector_keys))
        return x if self.normalizer is None else self.normalizer(x)

    def decode(self, features: Tensor) -> tuple[Tensor, Extras]:
        """Returns the output [..., output_dim] for the RNN's output, and the head's extra outputs."""
        if self.head is not None:
            return user_modules.decode(self.head, features, self.output_dim)
        if features.dim() == 2:
            return self.mlp(features), {}
        return self.mlp(features.flatten(0, -2)).unflatten(0, features.shape[:-1]), {}

    def decode_with_owner(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the shared trunk once. Returns the output of the trunk's owner, and this network's."""
        *trunk, last = self.mlp
        x = features.flatten(0, -2)
        for layer in trunk:
            x = layer(x)
        leading = features.shape[:-1]
        return self._trunk_owner[0].mlp[-1](x).unflatten(0, leading), last(x).unflatten(0, leading)

    def before_layers(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Leaves, Leaves]:
        """A hook before `encode` in an unroll [T, B, ...]. Returns the observations, and any memory of its own."""
        return obs, {}

    def set_num_value_outputs(self, count: int) -> None:
        """Gives a critic `count` outputs, one for each reward group."""
        if self.has_user_code or self.config.residual or self._trunk_owner:
            raise UsageError("Reward groups need a critic of our plain layers, with a trunk of its own.")
        if count != self.output_dim:
            self.mlp[-1] = nn.Linear(self.mlp[-1].in_features, count)
            self.output_dim = count

    def run(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
        x, extras = self.encode(obs)
        if self.rnn is not None:
            x, memory = self.rnn(x, memory)
        output, head_extras = self.decode(x)
        return output, memory, extras | head_extras

    def trace(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, list[Leaves]]:
        assert self.rnn is not None
        x, memories = self.rnn.trace(self.encode(obs)[0], memory, is_init)
        return self.in_reward_units(self.decode(x)[0]), memories


class OpaqueNetwork(Network):
    """A network that runs a user's module as it is. A subclass runs a module with another interface.

    The module has `step(obs, memory) -> (output, memory[, extras])` and, if it has memory, `initial_memory(n)`.
    """

    _attribute = "module"  # the key of the module's weights in a state_dict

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
        return user_modules.step(self.module, self.input_spec, self.normalizer, obs, memory, self.output_dim)


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Puts `module` in eval mode, and afterwards restores the mode of each of its submodules."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
