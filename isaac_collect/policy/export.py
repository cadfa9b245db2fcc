"""ONNX and TorchScript, with the names and shapes of Isaac Lab's exports. Each is checked before it is kept."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isaac_collect.errors import UsageError, require
from isaac_collect.graphs.compiler import uncompiled
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.policy.network import BuiltinNetwork, Network
from isaac_collect.policy.torchscript import Stateless, WithHidden, WithHiddenAndCell
from isaac_collect.tensors import Leaves, dotted, nest

_CHECKED_STEPS, _TOLERANCE, _OPSET = 100, 1e-4, 18


class _Deployed(nn.Module):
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
        vector = [self.actor.vector(obs)] if self.actor.vector_keys else []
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


def export_policy(policy: ActorCritic, folder: Path, deployment: dict[str, Any]) -> list[str]:
    """Write policy.onnx, and policy.pt where torch still has TorchScript. Returns a line about each."""
    actor = copy.deepcopy(policy.actor).cpu().eval().requires_grad_(False)
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(), uncompiled():
        warnings.simplefilter("ignore")  # Both exporters warn about their own internals.
        lines = [_keep_if_right(folder / "policy.onnx", lambda path: _export_onnx(actor, path, deployment))]
        if not hasattr(torch.jit, "script"):
            return [*lines, "No policy.pt: this version of torch has no TorchScript."]
        if (actor.recurrent and not isinstance(actor, BuiltinNetwork)) or actor.image_keys:
            return [*lines, "No policy.pt: Isaac Lab's TorchScript form has no place for images or custom memory."]
        return [*lines, _keep_if_right(folder / "policy.pt", lambda path: _export_torchscript(actor, path))]


def _keep_if_right(path: Path, write: Callable[[Path], float]) -> str:
    partial = path.with_name(f".partial{path.suffix}")
    try:
        error = write(partial)
        if not error <= _TOLERANCE:
            raise UsageError(
                f"{path.name} differs from the policy by {error:.2g}, so it was not kept. "
                "Remove Python state and randomness from the network."
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return f"Wrote {path}. Over {_CHECKED_STEPS} steps it matches the policy to {error:.1e}."


def _random_obs(actor: Network, generator: torch.Generator) -> Leaves:
    obs = {}
    for key, field in actor.inputs.items():
        x = torch.randn(1, *field.shape, generator=generator)
        obs[key] = (255 * x.sigmoid()).to(torch.uint8) if field.dtype == torch.uint8 else x
    return obs


def _largest_error(model: _Deployed, act: Callable[[list[Tensor]], Tensor]) -> float:
    actor, generator = model.actor, torch.Generator().manual_seed(0)
    memory, errors = actor.initial_memory(1), []
    for _ in range(_CHECKED_STEPS):
        obs = _random_obs(actor, generator)
        expected, memory = actor.step(nest(obs), memory)
        errors.append(((act(model.pack_obs(obs)) - expected).abs() / expected.abs().clamp(min=1)).max())
    return float(torch.stack(errors).max())


def _example(model: _Deployed) -> list[Tensor]:
    inputs = model.pack_obs(_random_obs(model.actor, torch.Generator())) + model.pack_memory(model.fresh)
    return [x.contiguous().clone() for x in inputs] + [torch.zeros(1, 1)] * bool(model.motion_names)


def _export_onnx(actor: Network, path: Path, deployment: dict[str, Any]) -> float:
    onnx, runtime, _ = (require(name, "export") for name in ("onnx", "onnxruntime", "onnxscript"))
    model = _Deployed(actor, deployment.get("motion", {})).eval()
    inputs = [
        *model.obs_names,
        *(f"{name}_in" for name in model.memory_names),
        *["time_step"] * bool(model.motion_names),
    ]
    outputs = ["actions", *(f"{name}_out" for name in model.memory_names), *model.motion_names]
    example = _example(model)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    options: dict[str, Any] = {"opset_version": _OPSET, "dynamo": True, "external_data": False, "verbose": False}
    torch.onnx.export(model, tuple(example), str(path), input_names=inputs, output_names=outputs, **options)

    graph = onnx.load(str(path))
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with paths of the machine that exported
    metadata = {"obs_groups": ",".join(map(dotted, actor.inputs)), **deployment.get("metadata", {})}
    if deployment.get("clip_actions") is not None:
        metadata["clip_actions"] = str(deployment["clip_actions"])
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, str(path))

    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    carried = [x.numpy() for x in example[len(model.obs_names) :]]

    def act(obs: Sequence[Tensor]) -> Tensor:
        action, *rest = session.run(None, dict(zip(inputs, [*(x.numpy() for x in obs), *carried])))
        carried[: len(model.memory_names)] = rest[: len(model.memory_names)]
        return torch.from_numpy(action)

    return _largest_error(model, act)


def _export_torchscript(actor: Network, path: Path) -> float:
    """Like Isaac Lab's: `module(obs)` keeps its memory inside, and `module.reset()` clears it."""
    model = _Deployed(actor, {})
    example = _example(model)
    kind = (Stateless, WithHidden, WithHiddenAndCell)[len(model.memory_names)]
    torch.jit.export(kind.reset)
    module = kind(torch.jit.trace(model, tuple(example)))
    for name, state in zip(("hidden_state", "cell_state"), example[1:]):
        module.register_buffer(name, state)
    torch.jit.script(module).save(str(path))
    loaded = torch.jit.load(str(path))
    return _largest_error(model, lambda obs: loaded(*obs))
