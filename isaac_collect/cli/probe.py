"""Measures a trainer's iteration part by part, for `profile`.

A part is a piece of the simulator's step, such as the physics or a reward term. Every rollout starts from the same
state and seed, so the plain step and the one with graphs meet the same resets, commands and pushes.
"""

import copy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.utils._python_dispatch import _disable_current_modes

from isaac_collect.cli.meter import Cost, Meter
from isaac_collect.run.assembly import executors_of
from isaac_collect.run.trainer import Trainer
from isaac_collect.sims.step_graphs import StepGraphs
from isaac_collect.sims.step_hooks import PartHooks, call_with_terms
from isaac_collect.sims.step_parts import Part, physics_parts, spread_timers, step_parts
from isaac_collect.sims.warp_launches import announcing_warps_work
from isaac_collect.utils.devices import synchronize
from isaac_collect.utils.objects import innermost
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.rng import global_streams, load_global_streams

# Names under which the meter books costs, beside the simulator's own parts. They are also the report's labels.
OTHER = "the rest of the step"
COLLECTOR = "the collector"
UPDATE = "the update"
_MAX_WARM_UP_ROLLOUTS = 12  # A path that a rollout takes once is recorded, audited and captured within seven.
_TIMED_ROLLOUTS = 3  # The host's time is that of the quickest, since other work can only add to it.


class Measured(NamedTuple):
    """The costs of one iteration."""

    meter: Meter
    steps: int
    seconds: float | None  # only on a GPU
    host_seconds: float  # in the simulator's steps, without the physics and the ops of emulated graphs

    def cost(self, name: str) -> Cost | None:
        """Returns the cost of a part with the parts within it, or None if it was never entered by itself."""
        costs = [cost for part, cost in self.meter.costs.items() if f"{part}/".startswith(f"{name}/")]
        return sum(costs, Cost()) if costs else None

    @property
    def simulator_cost(self) -> Cost:
        return sum((x for part, x in self.meter.costs.items() if part not in (COLLECTOR, UPDATE)), Cost())


class Probe:
    """Counts launches and waits in one iteration. On a GPU it times the parts of a second one, and a third as a whole.

    `has_parts` is false for an env that step graphs do not support, whose step is then measured as one.
    """

    def __init__(self, trainer: Trainer, has_parts: bool) -> None:
        self._trainer = trainer
        self._has_parts = has_parts
        self._simulator = innermost(trainer.env)
        self._meter = Meter(trainer.env.device)
        self._graphs: StepGraphs | None = None
        self._books_parts = False  # While it is false, the hooks only time the host.
        self._host_seconds = 0.0
        trainer.learn_from(trainer.collector.collect())  # captures the collector's and the update's graphs
        self._is_first_step = False
        self._start = copy.deepcopy((trainer.policy.state_dict(), trainer.collector.state_dict()))
        self._streams = global_streams(trainer.env.device)

    def measure(self, graphs: StepGraphs | None = None) -> Measured:
        self._graphs = graphs
        self._meter = meter = Meter(self._trainer.env.device)
        steps = self._trainer.config.num_steps_per_env
        seconds = None
        with self._hooks():
            if graphs:
                self._warm_up(graphs)
            host_seconds = min(self._time_rollout() for _ in range(_TIMED_ROLLOUTS))
            self._restart()
            with meter:
                self._iteration_in_parts()
            if self._trainer.env.device.type == "cuda":
                self._restart()
                meter.is_timing = True
                self._iteration_in_parts()
                seconds = self._time_iteration()
        return Measured(meter, steps, seconds, host_seconds)

    def _warm_up(self, graphs: StepGraphs) -> None:
        """Repeats the rollout until it needs nothing new. After that, no capture or audit falls into a measurement."""
        states = []
        for _ in range(_MAX_WARM_UP_ROLLOUTS):
            self._time_rollout()
            states.append((graphs.backend.num_graphs, [x.counts["recordings"] for x in graphs.regions.values()]))
            if states[-3:] == [states[-1]] * 3:
                break
        graphs.backend.is_frozen = True

    def _restart(self) -> None:
        """Puts the policy, the generators and the env where they were for every other rollout."""
        if not self._has_parts:
            return
        trainer = self._trainer
        weights, collector = copy.deepcopy(self._start)
        trainer.policy.load_state_dict(weights)
        trainer.collector.load_state_dict(collector)
        load_global_streams(self._streams, trainer.env.device)
        self._is_first_step = True

    def _time_rollout(self) -> float:
        self._restart()
        self._host_seconds = 0.0
        self._trainer.collector.collect()
        return self._host_seconds

    def _time_iteration(self) -> float:
        trainer = self._trainer
        self._restart()
        synchronize(trainer.env.device)
        started = time.perf_counter()
        trainer.learn_from(trainer.collector.collect())
        synchronize(trainer.env.device)
        return time.perf_counter() - started

    def _iteration_in_parts(self) -> None:
        trainer = self._trainer
        executors = [x for learner in trainer.learners.values() for x in executors_of(learner)]
        with replaced(self, "_books_parts", True):
            with self._counting_graphs(COLLECTOR, [trainer.collector.executor]):
                batch = self._meter.within(COLLECTOR, trainer.collector.collect)
            with self._counting_graphs(UPDATE, executors):
                self._meter.within(UPDATE, trainer.learn_from, batch)

    @contextmanager
    def _counting_graphs(self, part: str, executors: list[Any]) -> Iterator[None]:
        """Counts the replays of the executors' CUDA graphs as launches of `part`, since the meter cannot see them."""
        graphs = [graph for x in executors if x.mode == "cuda_graph" for graph in x.graphs.values()]
        before = sum(graph.launches for graph in graphs)
        yield
        self._meter.within(part, self._meter.launch, sum(graph.launches for graph in graphs) - before)

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        """Patches the simulator's step, Warp and the step graphs, so that the meter knows which part runs."""
        with ExitStack() as stack:
            if not self._trainer.env.capturable:  # Such a step is a part of the collector's graph.
                parts = physics_parts(self._simulator) if self._has_parts else []
                if self._has_parts and not self._graphs:
                    parts += step_parts(self._simulator)
                hooks = PartHooks(parts, self._run)
                hooks.are_on = True
                stack.callback(hooks.remove_all)
                stack.enter_context(replaced(self._simulator, "step", partial(self._step, self._simulator.step)))
            if "warp" in sys.modules:
                stack.enter_context(announcing_warps_work())
            if self._graphs:
                stack.enter_context(replaced(self._graphs, "run", partial(self._run_in_graphs, self._graphs.run)))
                stack.enter_context(replaced(self._graphs.backend, "launch", self._launch_graph))
            yield

    def _step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_first_step:
            self._is_first_step = False
            with _disable_current_modes():
                spread_timers(self._simulator)
        started = time.thread_time()
        result = self._meter.within(OTHER, step, *args, **kwargs)
        self._host_seconds += time.thread_time() - started
        return result

    def _run(self, part: Part, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs one part of the step, and books its cost, and that of each of its terms, under their names."""
        is_in_a_step = self._meter.part not in ("", COLLECTOR, UPDATE)
        if part.name == "physics" and is_in_a_step:  # On a GPU, each call is one graph.
            return self._meter.within(part.name, self._launch_graph, partial(function, *args, **kwargs))
        if not self._books_parts or not is_in_a_step:
            return function(*args, **kwargs)
        name = part.name_of_call(args, kwargs)
        terms = part.terms(name)
        return self._meter.within(self._label(name), call_with_terms, terms, self._run, function, *args, **kwargs)

    def _run_in_graphs(self, run: Any, part: Part, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._books_parts:
            return run(part, function, *args, **kwargs)
        label = self._label(part.name_of_call(args, kwargs))
        return self._meter.within(label, run, part, function, *args, **kwargs)

    def _label(self, name: str) -> str:
        """Returns the name to book a part under. All that runs within a reset counts as the reset."""
        if self._meter.part.startswith("resets") and not name.startswith("resets"):
            return f"resets/{name.replace('events/reset', 'events')}"
        return name

    def _launch_graph(self, launch: Callable[[], Any]) -> Any:
        """Counts one launch. On a CPU it stands for the device's work, and so its time is not the host's."""
        self._meter.launch(self._books_parts)
        started = time.thread_time()
        with _disable_current_modes():
            result = launch()
        if self._trainer.env.device.type != "cuda":
            self._host_seconds -= time.thread_time() - started
        return result
