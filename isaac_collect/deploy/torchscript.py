"""Writes policy.pt, a TorchScript module with the interface of rsl_rl's exports."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isaac_collect.deploy.model import Deployed
from isaac_collect.policy.network import Network

_JIT: Any = torch.jit  # torch 2.16 has dropped its functions. They are called only where it has them.


def write_torchscript(model: Deployed, path: Path) -> float:
    """Write a module like rsl_rl's: `module(obs)` keeps its memory inside, and `module.reset()` clears it."""
    actor = model.actor
    example = model.example()
    fitted = _WithAtMostTwoStates(model)
    states = fitted.pack(example[len(model.obs_names) :])
    names = ("hidden_state", "cell_state")[: len(states)]
    module_class = WithImages if actor.image_keys else (Stateless, WithHidden, WithHiddenAndCell)[len(names)]
    torch.jit.export(module_class.reset)
    if actor.image_keys:
        module = module_class(_JIT.trace(_ImagesAsList(model), _vector_and_images(actor, example)))
    else:
        module = module_class(_JIT.trace(fitted, (example[0], *states)))
    for name, state in zip(names, states):
        module.register_buffer(name, state)
    _save_without_sources(_JIT.script(module), path)
    loaded = _JIT.load(str(path))

    def step(obs: list[Tensor], memory: list[Tensor]) -> list[Tensor]:
        for name, state in zip(names, fitted.pack(memory)):
            getattr(loaded, name).copy_(state)
        action = loaded(*(_vector_and_images(actor, obs) if actor.image_keys else obs))
        return [action, *fitted.unpack([getattr(loaded, name) for name in names])]

    return model.largest_error(step)


class _WithAtMostTwoStates(nn.Module):
    """Joins more than two states, such as an estimator's and the actor's, into one. rsl_rl's form has room for two."""

    def __init__(self, model: Deployed) -> None:
        super().__init__()
        self.model = model
        self._shapes = [x.shape for x in model.example()[len(model.obs_names) :]]
        self._joins = len(self._shapes) > 2

    def pack(self, memory: list[Tensor]) -> list[Tensor]:
        if not self._joins:
            return memory
        return [torch.cat([x.flatten() for x in memory])]

    def unpack(self, states: list[Tensor]) -> list[Tensor]:
        if not self._joins:
            return states
        parts = states[0].split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes)]

    def forward(self, obs: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        action, memory, estimate = _split(self.model, self.model(obs, *self.unpack(list(states))))
        return action, *self.pack(memory), estimate


class _ImagesAsList(torch.nn.Module):
    """Takes the images as one list, as rsl_rl's TorchScript form does."""

    def __init__(self, model: Deployed) -> None:
        super().__init__()
        self.model = model

    def forward(self, vector: Tensor, images: list[Tensor]) -> tuple[Tensor, ...]:
        inputs = [vector, *images] if self.model.actor.vector_keys else images
        action, _, estimate = _split(self.model, self.model(*inputs))
        return action, estimate


def _split(model: Deployed, outputs: tuple[Tensor, ...]) -> tuple[Tensor, list[Tensor], Tensor]:
    """Return a model's action, its memory, and its estimate, which is empty if it has no estimator."""
    action, *rest = outputs
    if model.has_estimate:
        return action, rest[:-1], rest[-1]
    return action, rest, action.new_zeros(0, dtype=torch.float32)


def _vector_and_images(actor: Network, obs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    if actor.vector_keys:
        return obs[0], obs[1:]
    return torch.zeros(1, 0), obs


def _save_without_sources(module: Any, path: Path) -> None:
    """Save a module without its debug records, which hold source code and this machine's paths.

    No runtime needs them.
    """
    content = io.BytesIO()
    _JIT.save(module, content)
    with zipfile.ZipFile(content) as whole, zipfile.ZipFile(path, "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))


class Stateless(nn.Module):
    """Gives a traced policy the interface of rsl_rl's TorchScript exports. The subclasses add images or memory."""

    def __init__(self, traced: Any) -> None:
        super().__init__()
        self.traced = traced
        self.estimate = torch.zeros(0)  # the estimator's prediction on the last step

    def forward(self, obs: Tensor) -> Tensor:
        actions, self.estimate = self.traced(obs.reshape(-1, obs.shape[-1]))
        return actions.reshape(obs.shape[:-1] + actions.shape[1:])

    def reset(self) -> None:
        pass


class WithImages(Stateless):
    def forward(self, obs: Tensor, images: list[Tensor]) -> Tensor:  # type: ignore[override]
        actions, self.estimate = self.traced(obs, images)
        return actions


class WithHidden(Stateless):
    hidden_state: Tensor

    def forward(self, obs: Tensor) -> Tensor:
        action, h, self.estimate = self.traced(obs, self.hidden_state)
        self.hidden_state.copy_(h)
        return action

    def reset(self) -> None:
        self.hidden_state.zero_()


class WithHiddenAndCell(WithHidden):
    cell_state: Tensor

    def forward(self, obs: Tensor) -> Tensor:
        action, h, c, self.estimate = self.traced(obs, self.hidden_state, self.cell_state)
        self.hidden_state.copy_(h)
        self.cell_state.copy_(c)
        return action

    def reset(self) -> None:
        self.hidden_state.zero_()
        self.cell_state.zero_()
