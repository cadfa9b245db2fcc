"""ONNX and TorchScript, with the names and shapes of rsl_rl's exports. Each is checked before it is kept."""

import copy
import io
import logging
import os
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isaac_collect.envs.wrap import wrap
from isaac_collect.graphs.executor import uncompiled
from isaac_collect.policy.actor_critic import ActorCritic, is_policy
from isaac_collect.policy.network import Network, StockNetwork
from isaac_collect.run.migrations import describes_other_inputs
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import require
from isaac_collect.utils.tensors import Leaves, dotted, flatten, nest

_TOLERANCE = 1e-4  # for `Deployed.largest_error`
_OPSET = 18
_IR_VERSION = 8  # The lowest IR version for this opset. onnxruntime reads both from 1.14 on.
CHECKED_STEPS = 100

_JIT: Any = torch.jit  # torch 2.16 has dropped its functions. They are called only where it has them.


class Deployed(nn.Module):
    """An actor as a function of flat tensors, for one robot.

    (obs [1, D], images..., memory..., [time_step]) -> (actions [1, A], memory..., [the reference motion])

    `motion` is empty unless the task tracks a motion clip. It then holds the clip's arrays [frames, ...] by name, and
    the outputs end with their frame at `time_step`.
    """

    def __init__(self, actor: Network, motion: dict[str, Tensor]) -> None:
        super().__init__()
        self.actor = actor
        self.motion_names = list(motion)
        self.fresh = {key: x.detach() for key, x in actor.fresh_memory(1).items()}  # as an episode starts
        self.layers_first = isinstance(actor, StockNetwork)  # [layers, 1, hidden], as torch's RNNs have it
        self.obs_names = ["obs"] if actor.vector_keys else []
        self.obs_names += ["_".join(key) for key in actor.image_keys]
        self.memory_names = ["_".join(key) for key in self.fresh]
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
        obs |= {key: rest.pop(0) for key in actor.image_keys}
        memory = {key: self._swap_layout(rest.pop(0)) for key in self.fresh}
        params, memory = actor(obs, memory)
        motion = [getattr(self, name) for name in self.motion_names]
        frames = [x[rest[0].long().squeeze(-1).clamp(max=len(x) - 1)] for x in motion]
        return actor.distribution.mode(params), *self.pack_memory(memory), *frames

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
            for x, expected in zip(found, [action, *self.pack_memory(flatten(memory))]):
                errors.append((x - expected).abs().max() / expected.abs().max().clamp(min=1))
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
                obs[key] = parts[key].view_as(x)
            elif field.dtype == torch.uint8:
                obs[key] = (255 * x.sigmoid()).to(torch.uint8)
            else:
                obs[key] = x
        return obs


def export(policy: ActorCritic, folder: str | os.PathLike, env: Any = None) -> list[Path]:
    """Write the actor to `folder`, as `isaac-collect export` does, and return the files.

    env: gives the metadata for a robot. A policy from `load_policy` has that already.
    """
    if not is_policy(policy):
        raise UsageError("export takes a policy. For a run's, pass ic.load_policy(run_dir).")
    deployment = getattr(policy, "deployment", {})
    if env is not None:
        deployment = wrap(env).deployment(policy.actor.vector_keys)
    folder = Path(folder).expanduser()
    lines = export_policy(policy, folder, deployment)
    for line in lines:
        if not line.startswith("Wrote"):
            warnings.warn(line, stacklevel=2)
    return [folder / name for name, line in zip(("policy.onnx", "policy.pt"), lines) if line.startswith("Wrote")]


def export_policy(policy: ActorCritic, folder: Path, deployment: dict[str, Any]) -> list[str]:
    """Write policy.onnx, and policy.pt where torch still has TorchScript. Returns a line about each."""
    actor = copy.deepcopy(policy.actor).cpu().eval().requires_grad_(False)
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(), uncompiled():
        warnings.simplefilter("ignore")  # Both exporters warn about their own internals.
        lines = [_keep_if_right(folder / "policy.onnx", lambda path: _export_onnx(actor, path, deployment))]
        if not hasattr(torch.jit, "script"):
            return [*lines, "No policy.pt: this version of torch has no TorchScript."]
        if actor.recurrent and (actor.image_keys or not isinstance(actor, StockNetwork)):
            return [*lines, "No policy.pt: rsl_rl's TorchScript has no form for custom memory, or memory with images."]
        return [*lines, _keep_if_right(folder / "policy.pt", lambda path: _export_torchscript(actor, path))]


def _keep_if_right(path: Path, write: Callable[[Path], float]) -> str:
    """Keep the file only if its error, which `write` returns, is within the tolerance. Return a line about it."""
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
    return f"Wrote {path}. Over {CHECKED_STEPS} steps it matches the policy to {error:.1e}."


def _export_onnx(actor: Network, path: Path, deployment: dict[str, Any]) -> float:
    onnx, runtime, _ = (require(name, "export") for name in ("onnx", "onnxruntime", "onnxscript"))
    model = Deployed(actor, deployment.get("motion", {})).eval()
    inputs = [*model.obs_names, *(f"{name}_in" for name in model.memory_names)]
    if model.motion_names:
        inputs.append("time_step")
    outputs = ["actions", *(f"{name}_out" for name in model.memory_names), *model.motion_names]
    example = model.example()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    options: dict[str, Any] = {"opset_version": _OPSET, "dynamo": True, "external_data": False, "verbose": False}
    torch.onnx.export(model, tuple(example), str(path), input_names=inputs, output_names=outputs, **options)

    saved = onnx.load(str(path))
    _strip_notes(saved)
    saved.ir_version = _IR_VERSION
    if not actor.vector_keys:  # rsl_rl's has an empty `obs` even so. Its default value makes it optional.
        saved.graph.input.insert(0, onnx.helper.make_tensor_value_info("obs", onnx.TensorProto.FLOAT, [1, 0]))
        saved.graph.initializer.append(onnx.numpy_helper.from_array(torch.zeros(1, 0).numpy(), "obs"))
    onnx.helper.set_model_props(saved, _metadata(actor, deployment))
    onnx.save(saved, str(path))
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def step(obs: list[Tensor], memory: list[Tensor]) -> list[Tensor]:
        tensors = [*obs, *memory, *example[len(obs) + len(memory) :]]
        return list(map(torch.from_numpy, session.run(None, {name: x.numpy() for name, x in zip(inputs, tensors)})))

    return model.largest_error(step)


def _strip_notes(message: Any) -> None:
    """Remove the exporter's notes. They hold stack traces with this machine's paths, and need a newer IR version."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            children = [value] if hasattr(value, "ListFields") else value  # one message, or a repeated field
            for inner in children:
                _strip_notes(inner)


def _metadata(actor: Network, deployment: dict[str, Any]) -> dict[str, str]:
    """Return the texts that the ONNX file carries for a robot's code. `deployment` is from `Env.deployment`."""
    metadata = {"obs_groups": ",".join(map(dotted, actor.inputs)), **deployment.get("metadata", {})}
    if describes_other_inputs(deployment, actor.vector_keys):
        metadata = {name: text for name, text in metadata.items() if not name.startswith("observation_")}
    if deployment.get("clip_actions") is not None:
        metadata["clip_actions"] = str(deployment["clip_actions"])
    return metadata


def _export_torchscript(actor: Network, path: Path) -> float:
    """Write a module like rsl_rl's: `module(obs)` keeps its memory inside, and `module.reset()` clears it."""
    model = Deployed(actor, {})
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
        action, *memory = self.model(obs, *self.unpack(list(states)))
        return action, *self.pack(memory)


class _ImagesAsList(torch.nn.Module):
    """Takes the images as one list, as rsl_rl's TorchScript form does."""

    def __init__(self, model: Deployed) -> None:
        super().__init__()
        self.model = model

    def forward(self, vector: Tensor, images: list[Tensor]) -> tuple[Tensor, ...]:
        if self.model.actor.vector_keys:
            return self.model(vector, *images)
        return self.model(*images)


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

    def forward(self, obs: Tensor) -> Tensor:
        actions = self.traced(obs.reshape(-1, obs.shape[-1]))[0]
        return actions.reshape(obs.shape[:-1] + actions.shape[1:])

    def reset(self) -> None:
        pass


class WithImages(Stateless):
    def forward(self, obs: Tensor, images: list[Tensor]) -> Tensor:  # type: ignore[override]
        return self.traced(obs, images)[0]


class WithHidden(Stateless):
    hidden_state: Tensor

    def forward(self, obs: Tensor) -> Tensor:
        action, h = self.traced(obs, self.hidden_state)
        self.hidden_state.copy_(h)
        return action

    def reset(self) -> None:
        self.hidden_state.zero_()


class WithHiddenAndCell(WithHidden):
    cell_state: Tensor

    def forward(self, obs: Tensor) -> Tensor:
        action, h, c = self.traced(obs, self.hidden_state, self.cell_state)
        self.hidden_state.copy_(h)
        self.cell_state.copy_(c)
        return action

    def reset(self) -> None:
        self.hidden_state.zero_()
        self.cell_state.zero_()
