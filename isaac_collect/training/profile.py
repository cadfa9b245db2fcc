"""The profiler: what each part of a step costs, without step graphs and with them."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

from isaac_collect.envs.sims.internals import replaced
from isaac_collect.envs.sims.step_graphs import StepGraphs, describe, graph_step, innermost
from isaac_collect.envs.sims.step_hooks import call_with
from isaac_collect.envs.sims.step_parts import Part, check_has_managers, parts_of, plain_parts_of, terms_of
from isaac_collect.errors import UsageError
from isaac_collect.graphs.cuda import synchronize
from isaac_collect.graphs.meter import Meter
from isaac_collect.training.assembly import open_task
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.learners import has_graphs
from isaac_collect.training.profile_table import COLLECTOR, OTHER, UPDATE, Measured, profile_text
from isaac_collect.training.ranks import join_ranks
from isaac_collect.training.trainer import Trainer

_WARM_UP_STEPS = 24  # Recordings and the first audits are over by then.


def profile(config: TrainConfig) -> None:
    with join_ranks(config.device) as ranks:
        if ranks.world_size > 1:
            raise UsageError("profile measures one process. Start it without torchrun.")
        with open_task(replace(config, step_graphs=False), ranks) as (env, dataset):
            trainer = Trainer(config, ranks, env, dataset)
            try:
                check_has_managers(innermost(env))
            except UsageError as error:
                obstacle = str(error).partition(". Drop")[0].partition(". Install")[0]
                print(profile_text(_Probe(trainer, has_parts=False).measure(), None, {}, f"{obstacle}."))
                return
            plain = _Probe(trainer).measure()
            graphs = graph_step(env, "auto" if env.device.type == "cuda" else "emulated", config.compile)
            try:
                replayed = _Probe(trainer, graphs).measure()
                notes = {name: describe(region) for name, region in graphs.regions.items() if not region.variants}
            finally:
                graphs.remove()
            print(profile_text(plain, replayed, notes))


class _Probe:
    """It counts in one iteration. On a GPU it times the parts of a second one, and a third one as a whole."""

    def __init__(self, trainer: Trainer, graphs: StepGraphs | None = None, has_parts: bool = True) -> None:
        self._trainer = trainer
        self._graphs = graphs
        self._has_parts = has_parts
        self._simulator = innermost(trainer.env)
        self._meter = Meter(trainer.env.device)

    def measure(self) -> Measured:
        trainer = self._trainer
        steps = trainer.config.num_steps_per_env
        for _ in range(math.ceil(_WARM_UP_STEPS / steps)):
            trainer.learn_from(trainer.collector.collect())
        with self._meter:
            self._iteration_in_parts()
        seconds = None
        if trainer.env.device.type == "cuda":
            self._meter.is_timing = True
            self._iteration_in_parts()
            started = time.perf_counter()
            trainer.learn_from(trainer.collector.collect())
            synchronize(trainer.env.device)
            seconds = time.perf_counter() - started
        return Measured(self._meter, steps, seconds)

    def _iteration_in_parts(self) -> None:
        trainer = self._trainer
        with self._hooks(), self._counting_graphs(COLLECTOR, [trainer.collector.executor]):
            batch = self._meter.within(COLLECTOR, trainer.collector.collect)
        executors = [x for learner in trainer.learners.values() if has_graphs(learner) for x in learner.executors()]
        with self._counting_graphs(UPDATE, executors):
            self._meter.within(UPDATE, trainer.learn_from, batch)

    @contextmanager
    def _counting_graphs(self, part: str, executors: list[Any]) -> Iterator[None]:
        """The meter cannot see those of CUDA."""
        graphs = [graph for x in executors if x.mode == "cuda_graph" for graph in x.graphs.values()]
        before = sum(graph.launches for graph in graphs)
        yield
        self._meter.within(part, self._meter.launch, sum(graph.launches for graph in graphs) - before)

    def _hooks(self) -> AbstractContextManager[Any]:
        if self._trainer.env.capturable:  # Its step is a part of the collector's graph.
            return nullcontext()
        hooks = ExitStack()
        hooks.enter_context(replaced(self._simulator, "step", partial(self._step, self._simulator.step)))
        if warp := sys.modules.get("warp"):
            hooks.enter_context(replaced(warp, "launch", partial(self._launch_in_warp, warp.launch)))
            hooks.enter_context(replaced(warp, "to_torch", _disable_current_modes()(warp.to_torch)))  # It is a view.
        if self._graphs:
            hooks.enter_context(replaced(self._graphs, "run", partial(self._run_in_graphs, self._graphs.run)))
        return hooks

    def _step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        parts = [*plain_parts_of(self._simulator)] if self._has_parts else []
        if self._has_parts and not self._graphs:
            parts += parts_of(self._simulator)
        return self._meter.within(OTHER, call_with, parts, self._run, step, *args, **kwargs)

    def _run(self, part: Part, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if part.name == "physics":  # On a GPU, each call is one graph.
            self._meter.within(part.name, self._meter.launch)
        terms = terms_of(self._simulator, part)
        return self._meter.within(self._label(part), call_with, terms, self._run, function, *args, **kwargs)

    def _run_in_graphs(self, run: Any, part: Part, /, *args: Any, **kwargs: Any) -> Any:
        assert self._graphs is not None
        before = self._graphs.replays(part)
        result = self._meter.within(self._label(part), run, part, *args, **kwargs)
        self._meter.within(self._label(part), self._meter.launch, self._graphs.replays(part) - before)
        return result

    def _label(self, part: Part) -> str:
        return "resets" if self._meter.part == "resets" else part.name

    def _launch_in_warp(self, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._meter.launch(self._meter.part != "physics")
        return launch(*args, **kwargs)
