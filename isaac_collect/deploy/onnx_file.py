"""Writes policy.onnx, with the names and shapes of rsl_rl's exports."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isaac_collect.deploy.model import Deployed
from isaac_collect.utils.imports import require

_OPSET = 18
_IR_VERSION = 8  # The lowest IR version for this opset. onnxruntime reads both from 1.14 on.


def write_onnx(model: Deployed, path: Path, metadata: dict[str, str]) -> float:
    """Write the file, and return its largest error."""
    onnx, runtime, _ = (require(name, "export") for name in ("onnx", "onnxruntime", "onnxscript"))
    inputs = [*model.obs_names, *(f"{name}_in" for name in model.memory_names)]
    if model.motion_names:
        inputs.append("time_step")
    outputs = ["actions", *(f"{name}_out" for name in model.memory_names), *model.motion_names]
    if model.has_estimate:
        outputs.append("estimate")
    example = model.example()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    options: dict[str, Any] = {"opset_version": _OPSET, "dynamo": True, "external_data": False, "verbose": False}
    torch.onnx.export(model, tuple(example), str(path), input_names=inputs, output_names=outputs, **options)

    saved = onnx.load(str(path))
    _strip_notes(saved)
    saved.ir_version = _IR_VERSION
    if not model.actor.vector_keys:  # rsl_rl's has an empty `obs` even so. Its default value makes it optional.
        saved.graph.input.insert(0, onnx.helper.make_tensor_value_info("obs", onnx.TensorProto.FLOAT, [1, 0]))
        saved.graph.initializer.append(onnx.numpy_helper.from_array(torch.zeros(1, 0).numpy(), "obs"))
    onnx.helper.set_model_props(saved, metadata)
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
