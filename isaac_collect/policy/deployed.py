"""The actor as an export sees it, and the check that an export matches it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from isaac_collect.policy.network import BuiltinNetwork, Network
from isaac_collect.tensors import Leaves, flatten, nest

CHECKED_STEPS = 100


class Deployed(nn.Module):
    """(obs, images..., memory..., [time_step]) -> (actions, memory..., [the reference motion]), for one robot."""

    def __init__(self, actor: Network, motion: dict[str, Tensor]) -> None:
        super().__init__()
        self.actor, self.motion_names = actor, list(motion)
        self.fresh = {key: x.detach() for key, x in actor.fresh_memory(1).items()}
        self.layers_first = isinstance(actor, BuiltinNetwork)  # [layers, 1, hidden], as torch's RNNs have it
        self.obs_names = ["obs"] * bool(actor.vector_keys) + ["_".join(key) for key in actor.image_keys]
        self.memory_names = ["_".join(key) for key in self.fresh]
        for name, frames in motion.items():
            self.register_buffer(name, frames)

    def pack_obs(self, obs: Leaves) -> list[Tensor]:
        vector = [self.actor.vector(obs, raw=True)] if self.actor.vector_keys else []
        return vector + [obs[key] for key in self.actor.image_keys]

    def pack_memory(self, memory: Leaves) -> list[Tensor]:
        return [memory[key].transpose(0, 1) if self.layers_first else memory[key] for key in self.fresh]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        actor, rest, obs = self.actor, list(inputs), {}
        if actor.vector_keys:
            shapes = [torch.Size(actor.inputs[key].shape) for key in actor.vector_keys]
            parts = rest.pop(0).split([shape.numel() for shape in shapes], 1)
            obs = {key: part.reshape(-1, *shape) for key, part, shape in zip(actor.vector_keys, parts, shapes)}
        obs |= {key: rest.pop(0) for key in actor.image_keys}
        memory = {key: rest.pop(0).transpose(0, 1) if self.layers_first else rest.pop(0) for key in self.fresh}
        params, memory = actor(obs, memory)
        motion = [getattr(self, name) for name in self.motion_names]
        frames = [x[rest[0].long().squeeze(-1).clamp(max=len(x) - 1)] for x in motion]
        return actor.distribution.mode(params), *self.pack_memory(memory), *frames

    def example(self) -> list[Tensor]:
        inputs = self.pack_obs(self._plausible_obs(torch.Generator())) + self.pack_memory(self.fresh)
        return [x.contiguous().clone() for x in inputs] + [torch.zeros(1, 1)] * bool(self.motion_names)

    def largest_error(self, step: Callable[[list[Tensor], list[Tensor]], list[Tensor]]) -> float:
        """`step(obs, memory)` returns the export's action and new memory.

        Each step starts from the policy's memory, since a sound recurrent policy can magnify rounding without bound.
        """
        actor, generator = self.actor, torch.Generator().manual_seed(0)
        memory, errors = actor.initial_memory(1), []
        for _ in range(CHECKED_STEPS):
            obs = self._plausible_obs(generator)
            found = step(self.pack_obs(obs), [x.contiguous() for x in self.pack_memory(flatten(memory))])
            action, memory = actor.step(nest(obs), memory)
            for x, expected in zip(found, [action, *self.pack_memory(flatten(memory))]):
                errors.append((x - expected).abs().max() / expected.abs().max().clamp(min=1))
        return float(torch.stack(errors).max())

    def _plausible_obs(self, generator: torch.Generator) -> Leaves:
        """Like those of training. The normaliser would magnify any others, and their rounding."""
        actor, obs = self.actor, {}
        vector = torch.randn(1, actor.vector_dim, generator=generator)
        if actor.normalizer is not None:
            vector = actor.normalizer.mean + vector * actor.normalizer.var.sqrt()
        parts = dict(zip(actor.vector_keys, vector.split([actor.reading.width(key) for key in actor.vector_keys], 1)))
        for key, field in actor.inputs.items():
            x = torch.randn(1, *field.shape, generator=generator)
            if key in actor.reading.one_hot:
                picks = [c[int(torch.randint(len(c), (), generator=generator))] for c in field.choices]
                obs[key] = torch.tensor(picks).view_as(x)
            elif key in parts:
                obs[key] = parts[key].view_as(x)
            else:
                obs[key] = (255 * x.sigmoid()).to(torch.uint8) if field.dtype == torch.uint8 else x
        return obs
