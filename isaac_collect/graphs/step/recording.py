"""One real call, watched, and the variant that does it again."""

import gc
import inspect
import traceback
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

import torch

from isaac_collect.graphs.rules import unfused
from isaac_collect.graphs.step.device.graph import Graph, Shared
from isaac_collect.graphs.step.device.nodes import compile_function
from isaac_collect.graphs.step.device.tape import Progress, Tape
from isaac_collect.graphs.step.device.torch_calls import TorchCalls
from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python.effects import Effects
from isaac_collect.graphs.step.python.guards import Guards, Line
from isaac_collect.graphs.step.python.history import History
from isaac_collect.graphs.step.python.numbers import Numbers
from isaac_collect.graphs.step.python.tracer import Tracer
from isaac_collect.utils.devices import uses_tf32


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]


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

    terms: the names of the task's terms, by the id of the object that stands for each. They only serve messages.
    done: what a replay has run of this call already.
    """

    def __init__(self, call: Call, shared: Shared, history: History, terms: Mapping[int, str], done: Progress) -> None:
        self.proof = proof = Proof(inspect.getfile(shared.backend.library))
        self.modes = torch_modes()
        self.guards = guards = Guards(proof, history, shared.backend.device, shared.backend.library)
        self.tape = Tape(proof, guards, shared.backend.device, done)
        numbers = Numbers(proof, guards, self.tape)
        torch_calls = TorchCalls(proof, guards, self.tape, numbers, shared.uploads)
        tracer = Tracer(proof, guards, numbers, torch_calls, terms)
        guards.check(f"{guards.constant(torch_modes)}() == {guards.constant(self.modes)}", "torch's mode")
        if torch._C._is_any_autocast_enabled():
            proof.refuse("runs under autocast")
        gc_was_enabled = gc.isenabled()
        gc.disable()  # A finalizer would look like a part of the call.
        self.result = None
        try:
            with unfused(), torch_calls:
                self.result = tracer.run(*call)
            if proof.refusal is None:
                self.effects = Effects(tracer, self.tape, self.result)
                guards.finish()
        finally:
            self.result = tracer.remove_symbols(self.result)
            if gc_was_enabled:
                gc.enable()


class Variant:
    """One recorded path through a function.

    `start` is a generator function. It checks the guards, and yields the tensors and numbers that the graph takes.
    Sent the graph's outputs, it makes the call's writes to Python's objects, and yields its result.
    """

    def __init__(self, recording: Recording, shared: Shared) -> None:
        guards = recording.guards
        self.guards = guards.lines
        self.constants = recording.effects.constants
        self.outputs = recording.effects.outputs
        self.graph = Graph(recording.tape, self.outputs, recording.modes, shared)
        self.calls = 0  # how often it has been chosen
        self.replays = 0  # how often it has run to its end
        self.fixed_origins = guards.fixed_origins
        used = {slot.name for node in recording.tape.nodes for slot in node.slots}
        self.tensor_names = [name for name in guards.tensor_inputs if name in used]
        self.origins = [guards.origins[name] for name in self.tensor_names]
        tensors = ", ".join(guards.tensor_inputs[name] for name in self.tensor_names)
        numbers = ", ".join(f"{name!r}: {name}" for name in guards.counters if name in used)
        body = [*(line.source for line in guards.lines), f"new = yield [{tensors}], {{{numbers}}}"]
        self.start: Callable[[Any, tuple, dict], Generator[Any, Any, None]] = compile_function(
            ["function", "args", "kwargs"], [*body, *recording.effects.lines], dict(guards.namespace)
        )

    def failed_guard(self, error: Exception) -> Line:
        """Returns the guard at which `start` has raised this error."""
        frames = traceback.walk_tb(error.__traceback__)
        number = next(number for frame, number in frames if frame.f_code is self.start.__code__)
        return self.guards[min(number - 2, len(self.guards) - 1)]
