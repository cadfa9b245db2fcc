"""Hooks rsl_rl's runner classes, and chooses whose `learn()` runs."""

import importlib
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

import torch.distributed as dist

from isaac_collect import __version__
from isaac_collect.learn.algorithm import Settings
from isaac_collect.rsl_rl import on_the_env, settings, stock
from isaac_collect.rsl_rl.handover import (
    UPDATE_OVERRIDE,
    HandOver,
    objection_from_error,
    objection_on_any_rank,
    ranks_of,
)
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import CaptureError, UsageError
from isaac_collect.utils.imports import require
from isaac_collect.utils.patching import hooked, replaced
from isaac_collect.utils.process import showing_messages
from isaac_collect.utils.ranks import world_size
from isaac_collect.utils.rng import global_streams, load_global_streams

log = logging.getLogger("isaac_collect")


def install(*words: str) -> None:
    """Hook every runner of rsl_rl's, also classes that were imported or derived before this call.

    words: settings such as "resets.path=starts.csv", as after `isaac-collect run`.
    """
    settings.install(words)
    patch(require("rsl_rl.runners", "rsl-rl"))


def patch(runners: Any) -> None:
    """Hooks the runner classes in the module `rsl_rl.runners`, in place."""
    for name in ("OnPolicyRunner", "DistillationRunner"):
        cls = getattr(runners, name, None)
        if cls is not None:
            for method, hook in _hooks_for(cls).items():
                setattr(cls, method, hook)


@cache
def runner_class(name: str) -> type:
    """Returns a hooked subclass of rsl_rl's runner class of that name."""
    cls = getattr(require("rsl_rl.runners", "rsl-rl"), name)
    return type(name, (cls,), _hooks_for(cls) | {"__module__": __package__})


def _hooks_for(cls: type) -> dict[str, Any]:
    """Returns replacements, by name, for the methods of a runner class that are not hooked yet."""
    divert_updates(sys.modules.get("rsl_rl.algorithms"))
    wrappers: dict[str, Callable[..., Any]] = {
        "__init__": _init_hook,
        "learn": _learn_hook,
        "_configure_multi_gpu": _multi_gpu_hook,
    }
    hooks = {}
    for name, wrapper in wrappers.items():
        method = getattr(cls, name, None)
        if method is not None and not _is_hooked(method):
            hooks[name] = _make_hook(wrapper, method)
    return hooks


def _make_hook(wrapper: Callable[..., Any], method: Any) -> Any:
    """Returns a method that calls `wrapper(method, self, ...)` in place of `method`."""

    @wraps(method)
    def hook(self: Any, *arguments: Any, **options: Any) -> Any:
        return wrapper(method, self, *arguments, **options)

    return hook


def _is_hooked(method: Any) -> bool:
    """Whether `method` is one of our hooks. `wraps` copies a function's name and module, but not its globals."""
    return getattr(method, "__globals__", None) is globals()


def divert_updates(algorithms: Any) -> None:
    """Hooks `update` of PPO and Distillation. It runs early, so that a user's wrapper of `update` wraps the hook."""
    if stock.unknown_source():
        return
    for name in ("PPO", "Distillation"):
        cls = getattr(algorithms, name)
        if stock.is_library_code(cls.update) and not _is_hooked(cls.update):
            cls.update = _make_hook(_update_hook, cls.update)


def _update_hook(update: Any, algorithm: Any) -> Any:
    """Runs our update while the algorithm carries one, and otherwise the stock `update`."""
    return vars(algorithm).get(UPDATE_OVERRIDE, partial(update, algorithm))()


def _init_hook(construct: Any, runner: Any, *arguments: Any, **options: Any) -> None:
    """Constructs the runner, and wraps its `learn` if a subclass overrides that."""
    on_the_env.note_runner()
    construct(runner, *arguments, **options)
    if not _is_hooked(type(runner).learn) and "learn" not in vars(runner):
        runner.learn = wraps(runner.learn)(partial(_choice_of(runner).run_overridden_learn))


def _learn_hook(learn: Any, runner: Any, *arguments: Any, **options: Any) -> Any:
    return _choice_of(runner).learn(learn, *arguments, **options)


def _multi_gpu_hook(configure: Any, runner: Any) -> None:
    """Joins ranks on the CPU through gloo, since rsl_rl insists on a GPU for each rank."""
    if world_size() == 1 or str(runner.device) != "cpu":
        return configure(runner)
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    ranks = {"global_rank": dist.get_rank(), "local_rank": int(os.environ["LOCAL_RANK"]), "world_size": world_size()}
    vars(runner).update({f"gpu_{name}": value for name, value in ranks.items()}, is_distributed=True)
    runner.cfg["multi_gpu"] = runner.multi_gpu_cfg = ranks


def _choice_of(runner: Any) -> "LearnerChoice":
    """Returns the runner's `LearnerChoice`, which is made on first use."""
    if "_isaac_collect" not in vars(runner):
        runner._isaac_collect = LearnerChoice(runner)
    return runner._isaac_collect


class LearnerChoice:
    """Chooses whether a runner's `learn` runs our trainer or rsl_rl's loop.

    It lives as long as its runner. A runner that has once learned with rsl_rl's loop keeps to it.
    """

    def __init__(self, runner: Any) -> None:
        self.training: Any = None  # a `Training`, while our trainer learns
        self.uses_rsl_rl_loop = False
        self._runner = runner
        self._is_learning = False
        self._update_watch = ExitStack()  # holds the hook that `run_overridden_learn` puts on `update`

    def learn(self, stock_learn: Any, *arguments: Any, **options: Any) -> Any:
        """Runs one call of the runner's `learn`. After a `HandOver`, `stock_learn` runs the remaining iterations."""
        runner = self._runner
        if self._is_learning:  # One of rsl_rl's runners calls another's.
            return stock_learn(runner, *arguments, **options)
        self._update_watch.close()
        run_settings = settings.of_the_runner(runner)
        settings.mark_as_used()
        with replaced(self, "_is_learning", True):
            if not self.uses_rsl_rl_loop:
                self._choose(stock_learn, run_settings)
            if self.uses_rsl_rl_loop:
                on_the_env.equip_for_runner(runner.env, run_settings, restarts=True)
                return stock_learn(runner, *arguments, **options)
            try:
                with showing_messages():
                    return self.training.learn(*arguments, **options)
            except HandOver as hand_over:
                reason = str(hand_over)
            with self.training.continuing_in_rsl_rl() as remaining:
                self._fall_back_to_rsl_rl(reason, run_settings, "the rest of this")
                on_the_env.equip_for_runner(runner.env, run_settings, restarts=False)
                return stock_learn(runner, remaining)

    def _choose(self, stock_learn: Any, run_settings: Settings) -> None:
        """Prepares our training, or falls back to rsl_rl if any rank has an objection."""
        runner = self._runner
        # A port is the user's algorithm rewritten on our learner, named by `algorithm=module:Class`.
        is_ported = ":" in run_settings.get("algorithm", "")
        if run_settings.get("learn") == "theirs":
            self._fall_back_to_rsl_rl("you have set learn=theirs", run_settings)
            return
        if stock.unknown_source() and not is_ported:
            self._fall_back_to_rsl_rl(str(stock.unknown_source()), run_settings)
            return
        ranks = ranks_of(runner)
        if stock.is_library_code(stock_learn):
            objection = stock.Inspection(runner, is_ported).objection()
        else:
            objection = "learn is patched"
        objection = objection_on_any_rank(objection, ranks)
        if not objection:
            objection = objection_on_any_rank(self._prepare_training(run_settings, is_ported), ranks)
        if objection:
            self._fall_back_to_rsl_rl(objection, run_settings)

    def _prepare_training(self, run_settings: Settings, is_ported: bool) -> str | None:
        """Builds the `Training`, unless the last one still fits. Returns what our learner cannot do, if anything."""
        on_the_env.remove_equipment()  # Our collector sets the env up itself.
        if self.training and self.training.given == run_settings and self.training.fits():
            return None
        self._close_training()
        device = resolve_device(self._runner.device)
        # Put back on failure, so that rsl_rl draws the same random numbers as without this attempt.
        streams = global_streams(device)
        # Imported late, since it brings torch's compiler along.
        training_class = importlib.import_module("isaac_collect.rsl_rl.training").Training
        try:
            with showing_messages():
                self.training = training_class(self._runner, run_settings, is_ported)
        except (UsageError, CaptureError) as error:
            if run_settings.get("learn") == "ours" or is_ported:
                raise
            load_global_streams(streams, device)
            return objection_from_error(error)
        return None

    def _close_training(self) -> None:
        if self.training:
            self.training.close()
        self.training = None

    def _fall_back_to_rsl_rl(self, reason: str, run_settings: Settings, what: str = "this") -> None:
        """Leaves learning to rsl_rl for good, and logs why. Raises if a setting needs our learner."""
        # Dropping final_obs=early only does without final observations, as rsl_rl always does.
        is_waived = run_settings.get("final_obs") == "early" and run_settings.get("learn", "auto") == "auto"
        required = run_settings
        if is_waived:
            required = run_settings | {"final_obs": "off"}
        settings.check_need_no_learner(required, reason)
        self._close_training()
        self.uses_rsl_rl_loop = True
        sentences = [f"isaac_collect {__version__} leaves {what} learn() to rsl_rl, since {reason}."]
        if settings.of_the_env(run_settings):
            sentences.append(f"The env gets {' and '.join(settings.of_the_env(run_settings))}.")
        if is_waived:
            sentences.append("Time-outs are bootstrapped as rsl_rl does it, and not by final_obs=early.")
        if os.environ.get("RANK", "0") == "0":
            with showing_messages():
                log.info("%s", " ".join(sentences))

    def run_overridden_learn(self, /, *arguments: Any, **options: Any) -> Any:
        """Runs a subclass's `learn`, which may do anything around `super().learn`.

        If it calls the algorithm's `update` before `super().learn`, it has its own training loop, and rsl_rl learns.
        """
        runner = self._runner
        learn = type(runner).learn
        run_settings = settings.of_the_runner(runner)
        if self.training is None:
            on_the_env.equip_for_runner(runner.env, run_settings, restarts=True)

        def update(stock_update: Any, /, *arguments: Any, **options: Any) -> Any:
            self._update_watch.close()
            settings.mark_as_used()
            self._fall_back_to_rsl_rl(f"{learn.__qualname__} has a training loop of its own", run_settings)
            on_the_env.equip_for_runner(runner.env, run_settings, restarts=False)
            return stock_update(*arguments, **options)

        with self._update_watch:
            if not self.uses_rsl_rl_loop and hasattr(runner.alg, "update"):
                self._update_watch.enter_context(hooked(runner.alg, "update", update))
            return learn(runner, *arguments, **options)
