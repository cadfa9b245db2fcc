"""The actor as a function of flat tensors, which both exporters trace, and the check of an export against it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from isaac_collect.policy.estimator import EstimatingActor
from isaac_collect.policy.network import Network, StockNetwork
from isaac_collect.utils.tensors import Leaves, flatten, nest

CHECKED_STEPS = 100


class Deployed(nn.Module):
    """An actor as a function of flat tensors, for one robot.

    (obs [1, D], images..., memory..., [time_step]) -> (actions [1, A], memory..., [the motion], [estimate])

    `motion` is empty unless the task tracks a motion clip. It then holds the clip's arrays [frames, ...] by name, and
    the outputs have their frame at `time_step`. `bounds` are the lowest and the highest action that ran in training.
    """

    lowest: Tensor
    highest: Tensor

    def __init__(self, actor: Network, motion: dict[str, Tensor], bounds: list | None) -> None:
        super().__init__()
        self.actor = actor
        self.motion_names = list(motion)
        self.fresh = {key: x.detach() for key, x in actor.fresh_memory(1).items()}  # as an episode starts
        self.layers_first = isinstance(actor, StockNetwork)  # [layers, 1, hidden], as torch's RNNs have it
        self.obs_names = ["obs"] if actor.vector_keys else []
        self.obs_names += ["_".join(key) for key in actor.image_keys]
        self.memory_names = ["_".join(key) for key in self.fresh]
        self.has_estimate = isinstance(actor, EstimatingActor)
        self.is_clipped = bounds is not None
        for name, bound in zip(("lowest", "highest"), bounds or ()):
            self.register_buffer(name, torch.tensor(bound, dtype=torch.float32))
        for name, frames in motion.items():
            self.register_buffer(name, frames)

    def pack_obs(self, obs: Leaves) -> list[Tensor]:
        """Return the export's observations: all but the images as one vector, not normalised, then each image."""
        vector = [self.actor.vector(obs, raw=True)] if self.actor.vector_keys else []
        return vector + [obs[key] for key in self.actor.image_keys]

    def pack_memory(self, memory: Leaves) -> list[Tensor]:
        return [self._swap_layout(memory[key]) for key in self.fresh]

    def _swap_layout(self, state: Tensor) -> Tensor:
        """Convert a state between the policy's [1, layers, hidden] and the export's layout, in either direction."""
        return state.transpose(0, 1) if self.layers_first else state

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        actor = self.actor
        rest = list(inputs)
        obs = {}
        if actor.vector_keys:
            shapes = [torch.Size(actor.inputs[key].shape) for key in actor.vector_keys]
            parts = rest.pop(0).split([shape.numel() for shape in shapes], 1)
            obs = {key: part.reshape(-1, *shape) for key, part, shape in zip(actor.vector_keys, parts, shapes)}
        if actor.distribution.width == 0:  # A user's plain policy gets each group in the env's own dtype.
            obs = {key: x.to(actor.inputs[key].dtype) for key, x in obs.items()}
        obs |= {key: rest.pop(0) for key in actor.image_keys}
        memory = {key: self._swap_layout(rest.pop(0)) for key in self.fresh}
        estimate = self._estimate(obs, memory)
        params, memory = actor(obs, memory)
        motion = [getattr(self, name) for name in self.motion_names]
        frames = [x[rest[0].long().squeeze(-1).clamp(max=len(x) - 1)] for x in motion]
        return self._clipped(actor.distribution.mode(params)), *self.pack_memory(memory), *frames, *estimate

    def _estimate(self, obs: Leaves, memory: Leaves) -> list[Tensor]:
        """Return the estimator's prediction in its target's units, or nothing for an actor without one."""
        return [self.actor.prediction(obs, memory)] if isinstance(self.actor, EstimatingActor) else []

    def _clipped(self, action: Tensor) -> Tensor:
        if not self.is_clipped:
            return action
        return torch.minimum(torch.maximum(action, self.lowest), self.highest)

    def example(self) -> list[Tensor]:
        inputs = self.pack_obs(self._plausible_obs(torch.Generator())) + self.pack_memory(self.fresh)
        if self.motion_names:
            inputs.append(torch.zeros(1, 1))  # the time step
        return [x.contiguous().clone() for x in inputs]

    def largest_error(self, step: Callable[[list[Tensor], list[Tensor]], list[Tensor]]) -> float:
        """Return the export's largest relative error. `step(obs, memory)` returns its action and new memory.

        Each step starts from the policy's memory, since a sound recurrent policy can magnify rounding without bound.
        """
        actor = self.actor
        generator = torch.Generator().manual_seed(0)
        memory = actor.initial_memory(1)
        errors = []
        for _ in range(CHECKED_STEPS):
            obs = self._plausible_obs(generator)
            found = step(self.pack_obs(obs), [x.contiguous() for x in self.pack_memory(flatten(memory))])
            action, memory = actor.step(nest(obs), memory)
            for x, expected in zip(found, [self._clipped(action), *self.pack_memory(flatten(memory))]):
                errors.append((x.double() - expected.double()).abs().max() / expected.double().abs().max().clamp(min=1))
        return float(torch.stack(errors).max())

    def _plausible_obs(self, generator: torch.Generator) -> Leaves:
        """Return random observations like those of training. The normaliser would magnify others' rounding."""
        actor = self.actor
        obs = {}
        vector = torch.randn(1, actor.vector_dim, generator=generator)
        if actor.normalizer is not None:
            vector = actor.normalizer.mean + vector * actor.normalizer.var.sqrt()
        parts = dict(
            zip(actor.vector_keys, vector.split([actor.input_spec.width(key) for key in actor.vector_keys], 1))
        )
        for key, field in actor.inputs.items():
            x = torch.randn(1, *field.shape, generator=generator)
            if key in actor.input_spec.one_hot:
                picks = [c[int(torch.randint(len(c), (), generator=generator))] for c in field.choices]
                obs[key] = torch.tensor(picks).view_as(x)
            elif key in parts:
                obs[key] = parts[key].view_as(x).to(field.dtype if actor.distribution.width == 0 else x.dtype)
            elif field.dtype == torch.uint8:
                obs[key] = (255 * x.sigmoid()).to(torch.uint8)
            else:
                obs[key] = x
        return obs
