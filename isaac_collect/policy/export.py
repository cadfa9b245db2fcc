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
from torch import Tensor

from isaac_collect.envs.sims.deployment import describe_deployment
from isaac_collect.envs.wrap import wrap
from isaac_collect.errors import UsageError, require
from isaac_collect.graphs.compiler import uncompiled
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.policy.deployed import CHECKED_STEPS, Deployed
from isaac_collect.policy.network import BuiltinNetwork, Network
from isaac_collect.policy.protocol import is_policy
from isaac_collect.policy.torchscript import Stateless, WithHidden, WithHiddenAndCell, WithImages
from isaac_collect.tensors import dotted

_TOLERANCE = 1e-4
_OPSET, _IR_VERSION = 18, 8  # The lowest IR version for this opset. onnxruntime reads both from 1.14 on.


def export(policy: ActorCritic, folder: str | os.PathLike, env: Any = None) -> list[Path]:
    """Write the actor to `folder`, as `isaac-collect export` does, and return the files.

    env: gives the metadata for a robot. A policy from `load_policy` has that already.
    """
    if not is_policy(policy):
        raise UsageError("export takes a policy. For a run's, pass ic.load_policy(run_dir).")
    deployment = (
        getattr(policy, "deployment", {}) if env is None else describe_deployment(wrap(env), policy.actor.vector_keys)
    )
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
        if actor.recurrent and (actor.image_keys or not isinstance(actor, BuiltinNetwork)):
            return [*lines, "No policy.pt: rsl_rl's TorchScript has no form for custom memory, or memory with images."]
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
    return f"Wrote {path}. Over {CHECKED_STEPS} steps it matches the policy to {error:.1e}."


def _export_onnx(actor: Network, path: Path, deployment: dict[str, Any]) -> float:
    onnx, runtime, _ = (require(name, "export") for name in ("onnx", "onnxruntime", "onnxscript"))
    model = Deployed(actor, deployment.get("motion", {})).eval()
    inputs = [
        *model.obs_names,
        *(f"{name}_in" for name in model.memory_names),
        *["time_step"] * bool(model.motion_names),
    ]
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
        given = [*obs, *memory, *example[len(obs) + len(memory) :]]
        return list(map(torch.from_numpy, session.run(None, {name: x.numpy() for name, x in zip(inputs, given)})))

    return model.largest_error(step)


def _strip_notes(message: Any) -> None:
    """The exporter's notes hold stack traces, with paths of this machine. They also need a newer IR version."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _strip_notes(inner)


def _metadata(actor: Network, deployment: dict[str, Any]) -> dict[str, str]:
    metadata = {"obs_groups": ",".join(map(dotted, actor.inputs)), **deployment.get("metadata", {})}
    if not deployment.get("describes_the_actor") and actor.vector_keys != [("actor",)]:
        # A checkpoint without that mark describes the group `actor`, whatever its policy reads.
        metadata = {name: text for name, text in metadata.items() if not name.startswith("observation_")}
    if deployment.get("clip_actions") is not None:
        metadata["clip_actions"] = str(deployment["clip_actions"])
    return metadata


def _export_torchscript(actor: Network, path: Path) -> float:
    """Like rsl_rl's: `module(obs)` keeps its memory inside, and `module.reset()` clears it."""
    model = Deployed(actor, {})
    example, names = model.example(), ("hidden_state", "cell_state")[: len(model.memory_names)]
    kind = WithImages if actor.image_keys else (Stateless, WithHidden, WithHiddenAndCell)[len(names)]
    torch.jit.export(kind.reset)
    if actor.image_keys:
        module = kind(torch.jit.trace(_ImagesAsList(model), _vector_and_images(actor, example)))
    else:
        module = kind(torch.jit.trace(model, tuple(example)))
    for name, state in zip(names, example[1:]):
        module.register_buffer(name, state)
    _save_without_sources(torch.jit.script(module), path)
    loaded = torch.jit.load(str(path))

    def step(obs: list[Tensor], memory: list[Tensor]) -> list[Tensor]:
        for name, state in zip(names, memory):
            getattr(loaded, name).copy_(state)
        action = loaded(*(_vector_and_images(actor, obs) if actor.image_keys else obs))
        return [action, *(getattr(loaded, name) for name in names)]

    return model.largest_error(step)


class _ImagesAsList(torch.nn.Module):
    def __init__(self, model: Deployed) -> None:
        super().__init__()
        self.model = model

    def forward(self, vector: Tensor, images: list[Tensor]) -> tuple[Tensor, ...]:
        return self.model(*[vector] * bool(self.model.actor.vector_keys), *images)


def _vector_and_images(actor: Network, obs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    return (obs[0], obs[1:]) if actor.vector_keys else (torch.zeros(1, 0), obs)


def _save_without_sources(module: Any, path: Path) -> None:
    """The debug records hold source code and paths of this machine, and no runtime needs them."""
    content = io.BytesIO()
    torch.jit.save(module, content)
    with zipfile.ZipFile(content) as whole, zipfile.ZipFile(path, "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))
