"""One call on a tape, and how it is written as source.

A "check" is a node whose result must be as recorded. It is how a tape holds a branch such as `if len(env_ids) > 0`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from isaac_collect.graphs.step.proof import Place
from isaac_collect.graphs.step.python.guards import layout
from isaac_collect.graphs.step.python.trusted import TENSORS, is_constant
from isaac_collect.graphs.step.symbols import Slot, leaves

REPLAY_FILE = "<a replay of isaac_collect>"  # the generated source's file name, as tracebacks show it


class Missed(Exception):
    """Raised by a check whose result is not as recorded. The line of its traceback tells which one."""


class Described:
    """The base of a constant whose `repr` says all that a replay does with it."""

    host_cost = 4  # A library's launch takes its Python about as long as so many of torch's.


@dataclass
class Behaviour:
    """What a node's call was seen to do. A recording that skips the call takes this over."""

    cuts: bool  # It runs as it is, between two graphs.
    launches: int = 0
    writes: bool = False
    writes_an_input: bool = False  # It writes to an older tensor that is not fixed.
    makes_tensors: bool = False
    result_type: type = type(None)
    returned_input: int | None = None  # which of its tensors it gave back, as `x.add_(1)` and `x.contiguous()` do
    placeholder: Callable[[], Any] = type(None)  # makes what stands for a skipped result that nothing needs any more


@dataclass
class Node:
    """A call whose arguments hold slots and constants. Its result is the variable `name`."""

    name: str
    function: Callable[..., Any]
    args: tuple
    kwargs: dict
    place: Place
    behaviour: Behaviour = field(init=False)
    is_check: bool = False
    expected: Any = None

    def __post_init__(self) -> None:
        self.slots: list[Slot] = leaves((self.args, self.kwargs), Slot)
        self.text = self.call_source(describe)  # the same for the same call in any recording

    @property
    def counts(self) -> frozenset[str] | None:
        """The counts that its arguments follow from, or None if they are the same in every replay."""
        counts = [slot.counts for slot in self.slots if slot.counts is not None]
        return frozenset().union(*counts) if counts else None

    @property
    def host_cost(self) -> int:
        """What the plain call costs the host, in launches of torch's."""
        return self.function.host_cost if isinstance(self.function, Described) else self.behaviour.launches

    def call_source(self, name_of: Callable[[Any], str]) -> str:
        """Returns the call as source. `name_of` gives the name of a slot or a constant."""
        arguments = [_expression(x, name_of) for x in self.args]
        arguments += [f"{keyword}={_expression(x, name_of)}" for keyword, x in self.kwargs.items()]
        return f"{name_of(self.function)}({', '.join(arguments)})"

    def check_source(self, name_of: Callable[[Any], str]) -> str:
        return f"if {name_of(Slot(self.name))} != {name_of(self.expected)}: raise Missed"


def position_among(result: Any, *inputs: Any) -> int | None:
    """Returns which of its inputs a call has given back. That may follow from a count, so a tape checks it."""
    return next((i for i, x in enumerate(inputs) if x is result), None)


def _expression(tree: Any, name_of: Callable[[Any], str]) -> str:
    if type(tree) is slice:
        return f"slice{_expression((tree.start, tree.stop, tree.step), name_of)}"
    if type(tree) not in (tuple, list):
        return name_of(tree)
    elements = "".join(f"{_expression(x, name_of)}, " for x in tree)
    return f"[{elements}]" if type(tree) is list else f"({elements})"


def describe(value: Any) -> str:
    """Returns a text that is the same for values that can stand for each other in a replay."""
    if type(value) is Slot:
        return value.name
    if type(value) in TENSORS:
        return str(layout(value))
    if is_constant(value) or issubclass(type(value), Described):
        return repr(value)
    return f"<{id(value)}>"


def compile_function(parameters: list[str], lines: list[str], namespace: dict[str, Any]) -> Any:
    """Returns a function with this body. Line `i` of the body is line `i + 2` of a traceback."""
    source = "\n    ".join([f"def replay({', '.join(parameters)}):", *lines])
    namespace["Missed"] = Missed
    exec(compile(source, REPLAY_FILE, "exec"), namespace)
    return namespace.pop("replay")
