"""One network, actor or critic: normaliser and CNNs, then an optional RNN, then an MLP. Or the user's own module."""

import copy
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.envs.spec import as_groups
from isaac_collect.errors import UsageError, check_choice, check_count, check_flag
from isaac_collect.policy.distributions import Distribution
from isaac_collect.policy.layers import ACTIVATIONS, CNN, CNNConfig, mlp
from isaac_collect.policy.normalizer import Normalizer
from isaac_collect.policy.reading import Reading
from isaac_collect.policy.rnn.cells import CELLS
from isaac_collect.policy.rnn.recurrent import Recurrent
from isaac_collect.tensors import Leaves, dotted, flatten, nest, select


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    hidden_dims: Sequence[int]
    activation: str
    rnn: str | None
    rnn_hidden_dim: int
    rnn_num_layers: int
    normalize_obs: bool
    cnn: dict[str, Any] | None

    def __post_init__(self) -> None:
        if not isinstance(self.hidden_dims, list | tuple):
            raise UsageError(f"hidden_dims={self.hidden_dims!r} is not valid. Set it to a list, such as [64,64].")
        for width in self.hidden_dims:
            check_count("hidden_dims", width)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("rnn", self.rnn, (None, *CELLS))
        check_count("rnn_hidden_dim", self.rnn_hidden_dim)
        check_count("rnn_num_layers", self.rnn_num_layers)
        check_flag("normalize_obs", self.normalize_obs)
        for name in self.cnn or {}:
            check_choice("cnn setting", name, (f.name for f in fields(CNNConfig)))


class Network(nn.Module):
    """What the actor and the critic have in common. Inside, observations and memory are flat dicts."""

    def __init__(self, reading: Reading, normalize_obs: bool, distribution: Distribution | None) -> None:
        super().__init__()
        self.reading, self.inputs = reading, reading.fields
        self.vector_keys = [key for key in self.inputs if key not in reading.images]
        self.image_keys = list(reading.images)
        self.vector_dim = sum(map(reading.width, self.vector_keys))
        self.input_size = sum(map(reading.width, self.inputs))
        self.normalizer = Normalizer(self.vector_dim) if normalize_obs and self.vector_keys else None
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
                raise UsageError(f"This network reads the group {dotted(key)!r}. Pass it as a tensor [{shape}].")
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
            x, rank = obs[key], len(self.inputs[key].shape)
            x = x if rank == 1 else x.reshape(*x.shape[: x.dim() - rank], -1)
            if key in self.reading.one_hot and not raw:
                pairs = zip(x.split(1, -1), self.inputs[key].choices)
                x = torch.cat([entry == torch.arange(c.start, c.stop, device=x.device) for entry, c in pairs], -1)
            parts.append(x.float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def describe_input(self, place: int) -> str:
        """Which observation an entry of `vector` is."""
        for key in self.vector_keys:
            if place < (width := self.reading.width(key)):
                break
            place -= width
        return f"entry {place} of the observation group {dotted(key)!r}"

    def describe(self) -> str:
        stages = [", ".join(map(self.reading.describe, self.inputs))] + ["normaliser"] * bool(self.normalizer)
        stages += [*self._stages(), "the value" if self.distribution is None else self.distribution.describe()]
        return f"{' -> '.join(stages)}; {sum(p.numel() for p in self.parameters()):,} parameters"

    def _stages(self) -> list[str]:
        raise NotImplementedError

    def clear(self, memory: Leaves, is_init: Tensor) -> Leaves:
        fresh = self.fresh_memory(1) if memory else {}
        return {key: select(is_init, fresh[key], value) for key, value in memory.items()}

    def fresh_memory(self, n: int) -> Leaves:
        raise NotImplementedError

    def trace(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, list[Leaves]]:
        """Observations [K, B, ...] -> the outputs [K, B, output_dim], and the memory after each step."""
        outputs, memories = [], []
        for t in range(len(is_init)):
            output, memory = self({key: obs[key][t] for key in self.inputs}, self.clear(memory, is_init[t]))
            outputs.append(output)
            memories.append(memory)
        return torch.stack(outputs), memories


class BuiltinNetwork(Network):
    def __init__(self, reading: Reading, config: NetworkConfig, distribution: Distribution | None) -> None:
        super().__init__(reading, config.normalize_obs, distribution)
        self.config = config
        self.cnns = nn.ModuleList(CNN(image, CNNConfig(**config.cnn or {})) for image in reading.images.values())
        width = self.vector_dim + sum(cnn.output_dim for cnn in self.cnns if isinstance(cnn, CNN))
        self.rnn = None
        if config.rnn:
            self.rnn = Recurrent(config.rnn, width, config.rnn_hidden_dim, config.rnn_num_layers)
            self.recurrent, width = True, config.rnn_hidden_dim
        self.mlp = mlp(width, config.hidden_dims, self.output_dim, config.activation)
        if distribution is not None:
            distribution.initialise(self.mlp[-1])  # type: ignore[arg-type]

    def _stages(self) -> list[str]:
        config, cnn = self.config, CNNConfig(**self.config.cnn or {})
        stages = {
            f"CNN {list(cnn.output_channels)} (kernel {cnn.kernel_size}, stride {cnn.stride}, {cnn.activation})": (
                self.image_keys
            ),
            f"{str(config.rnn).upper()} {[config.rnn_hidden_dim] * config.rnn_num_layers}": config.rnn,
            f"MLP {list(config.hidden_dims)} ({config.activation})": True,
        }
        return [stage for stage, present in stages.items() if present]

    def fresh_memory(self, n: int) -> Leaves:
        return {} if self.rnn is None else self.rnn.fresh_memory(n)

    def clear(self, memory: Leaves, is_init: Tensor) -> Leaves:
        """Fresh memory is zero here, so no step needs to build it."""
        return {key: value.masked_fill(is_init.view(-1, 1, 1), 0.0) for key, value in memory.items()}

    def encode(self, obs: Leaves) -> Tensor:
        parts = [cnn(obs[key]) for key, cnn in zip(self.image_keys, self.cnns)]
        if self.vector_keys:
            x = self.vector(obs)
            parts.insert(0, x if self.normalizer is None else self.normalizer(x))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def forward(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves]:
        x = self.encode(obs)
        if self.rnn is not None:
            x, memory = self.rnn(x, memory)
        return self.mlp(x), memory

    def trace(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, list[Leaves]]:
        assert self.rnn is not None
        x, memories = self.rnn.trace(self.encode(obs), memory, is_init)
        return self.mlp(x), memories


class UserNetwork(Network):
    """A module with `step(obs, memory) -> (output, memory)` and, if it has memory, `initial_memory(n)`."""

    def __init__(
        self, reading: Reading, module: nn.Module, normalize_obs: bool, distribution: Distribution | None
    ) -> None:
        super().__init__(reading, normalize_obs, distribution)
        if not callable(getattr(module, "step", None)):
            raise UsageError(f"{type(module).__name__} needs a method step(obs, memory) -> (output, memory).")
        self.module: Any = module
        self.recurrent = bool(self.fresh_memory(1))

    def _stages(self) -> list[str]:
        return [type(self.module).__name__ + " (with memory)" * self.recurrent]

    @torch.no_grad()
    def initialise_std(self) -> None:
        """Make a state-dependent deviation start at `init_std`, by finding the layer that outputs it."""
        gaussian, device = self.distribution, next(self.module.parameters(), torch.empty(0)).device
        obs = {key: field.zeros(2, device=device) + 1 for key, field in self.inputs.items()}
        for layer in reversed([m for m in self.module.modules() if isinstance(m, nn.Linear) and m.bias is not None]):
            if layer.out_features in (gaussian.size, gaussian.width):
                before = {name: x.clone() for name, x in layer.state_dict().items()}
                gaussian.initialise(layer)
                raw = copy.deepcopy(self).to(device)(obs, self.fresh_memory(2))[0][:, gaussian.size :]
                if torch.allclose(raw, torch.full_like(raw, gaussian.initial)):
                    return
                layer.load_state_dict(before)
        warnings.warn(
            f"init_std has no effect: no Linear layer of {type(self.module).__name__} outputs the deviation directly. "
            "Set its starting value in your network.",
            stacklevel=4,
        )

    def fresh_memory(self, n: int) -> Leaves:
        return flatten(self.module.initial_memory(n)) if hasattr(self.module, "initial_memory") else {}

    def forward(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves]:
        obs = {key: obs[key] for key in self.inputs}
        n = len(next(iter(obs.values())))
        if self.normalizer is not None:
            widths = [math.prod(self.inputs[key].shape) for key in self.vector_keys]
            parts = self.normalizer(self.vector(obs)).split(widths, -1)
            obs |= {key: part.reshape(obs[key].shape) for key, part in zip(self.vector_keys, parts)}
        obs |= {key: obs[key].reshape(n, *image.shape) for key, image in self.reading.images.items()}
        result, name = self.module.step(nest(obs), TensorDict(nest(memory), [n])), type(self.module).__name__
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(f"{name}.step must return (output, memory), also if it has no memory.")
        output, new_memory = result[0], {} if result[1] is None else flatten(result[1])
        if output.shape[:1] != (n,) or output.numel() != n * self.output_dim:
            raise UsageError(f"{name}.step returned shape {list(output.shape)}. Return [{n}, {self.output_dim}].")
        if {key: x.shape for key, x in new_memory.items()} != {key: x.shape for key, x in memory.items()}:
            raise UsageError(f"{name}.step must return memory with the keys and shapes of initial_memory(n).")
        return output.reshape(n, self.output_dim), new_memory
