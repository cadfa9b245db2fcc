"""One real call, watched, and the program that does its Python side again."""

import gc
import traceback
from collections.abc import Callable, Generator, Mapping
from typing import Any

import torch

from isaac_collect.graphs.rules import unfused
from isaac_collect.graphs.step.device.tape import Tape, TensorMethods
from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python.effects import Effects
from isaac_collect.graphs.step.python.guards import Line
from isaac_collect.graphs.step.python.tracer import Tracer
from isaac_collect.utils.devices import uses_tf32

_FILE = "<a replay of isaac_collect>"  # the generated source's file name, as tracebacks show it


def torch_modes() -> tuple:
    """Returns the global settings that change what an op does."""
    return (
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        uses_tf32(),
        torch._C._is_any_autocast_enabled(),
    )


class Recording:
    """Makes one real call, and holds its `result`, `tape`, `guards`, `effects` and `proof`.

    `terms` names the task's terms, by the id of the object that stands for each. It only serves messages.
    """

    def __init__(
        self, function: Callable[..., Any], args: tuple, kwargs: dict, device: torch.device, terms: Mapping[int, str]
    ) -> None:
        self.proof = proof = Proof()
        self.tape = Tape(proof, device)
        tracer = Tracer(proof, terms)
        self.guards = guards = tracer.guards
        guards.check(f"{guards.constant(torch_modes)}() == {guards.constant(torch_modes())}", "torch's mode")
        if torch._C._is_any_autocast_enabled():
            proof.refuse("runs under autocast")
        gc_was_enabled = gc.isenabled()
        gc.disable()  # A finalizer would look like a part of the call.
        try:
            with unfused(), TensorMethods(proof, self.tape), self.tape:
                self.result = tracer.run(function, args, kwargs)
        finally:
            if gc_was_enabled:
                gc.enable()
        self.effects = Effects(tracer, self.tape, None if proof.refusal else self.result)
        guards.finish()


class Program:
    """The guards and effects of a recording, compiled into the generator function `start`.

    `start` checks the guards, and yields the tensors that were read. Sent the graph's outputs, it yields the result.
    """

    def __init__(self, recording: Recording) -> None:
        guards = recording.guards
        self.guards = guards.lines
        tensors = ", ".join(guards.tensors)
        body = [*(line.source for line in guards.lines), f"new = yield [{tensors}]", *recording.effects.lines]
        source = "def start(function, args, kwargs):\n    " + "\n    ".join(body)
        namespace = dict(guards.namespace)
        exec(compile(source, _FILE, "exec"), namespace)
        self.start: Callable[[Any, tuple, dict], Generator[Any, Any, None]] = namespace["start"]

    def failed_guard(self, error: Exception) -> Line:
        """Returns the guard at which `start` has raised this error."""
        number = next(
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == _FILE
        )
        return self.guards[number - 2]  # The first guard is on line 2, after the `def`.
