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
from isaac_collect.rsl_rl.handover import OUR_UPDATE, HandOver, cannot_follow, of_any_rank, ranks_of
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
    for name in ("OnPolicyRunner", "DistillationRunner"):
        kind = getattr(runners, name, None)
        if kind is not None:
            for method, hook in _hooks_for(kind).items():
                setattr(kind, method, hook)


@cache
def runner_class(name: str) -> type:
    kind = getattr(require("rsl_rl.runners", "rsl-rl"), name)
    return type(name, (kind,), _hooks_for(kind) | {"__module__": __package__})


def _hooks_for(kind: type) -> dict[str, Any]:
    divert_updates(sys.modules.get("rsl_rl.algorithms"))
    hooks = {}
    for name, around in {"__init__": _construct, "learn": _learn, "_configure_multi_gpu": _join_ranks}.items():
        method = getattr(kind, name, None)
        if method is not None and not _is_hooked(method):
            hooks[name] = _calling(around, method)
    return hooks


def _calling(around: Callable[..., Any], method: Any) -> Any:
    @wraps(method)
    def hook(self: Any, *arguments: Any, **options: Any) -> Any:
        return around(method, self, *arguments, **options)

    return hook


def _is_hooked(method: Any) -> bool:
    return getattr(method, "__globals__", None) is globals()


def divert_updates(algorithms: Any) -> None:
    """Early, so that a lab's wrapper of `update` finds ours within."""
    for name in () if stock.unknown_source() else ("PPO", "Distillation"):
        kind = getattr(algorithms, name)
        if stock.is_library_code(kind.update) and not _is_hooked(kind.update):
            kind.update = _calling(_update, kind.update)


def _update(update: Any, algorithm: Any) -> Any:
    return vars(algorithm).get(OUR_UPDATE, partial(update, algorithm))()


def _construct(construct: Any, runner: Any, *arguments: Any, **options: Any) -> None:
    on_the_env.note_runner()
    construct(runner, *arguments, **options)
    if not _is_hooked(type(runner).learn) and "learn" not in vars(runner):
        runner.learn = wraps(runner.learn)(partial(_choice_of(runner).learn_of_a_subclass))


def _learn(learn: Any, runner: Any, *arguments: Any, **options: Any) -> Any:
    return _choice_of(runner).learn(learn, *arguments, **options)


def _join_ranks(configure: Any, runner: Any) -> None:
    """rsl_rl insists on a GPU for each rank."""
    if world_size() == 1 or str(runner.device) != "cpu":
        return configure(runner)
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    ranks = {"global_rank": dist.get_rank(), "local_rank": int(os.environ["LOCAL_RANK"]), "world_size": world_size()}
    vars(runner).update({f"gpu_{name}": value for name, value in ranks.items()}, is_distributed=True)
    runner.cfg["multi_gpu"] = runner.multi_gpu_cfg = ranks


def _choice_of(runner: Any) -> "Choice":
    if "_isaac_collect" not in vars(runner):
        runner._isaac_collect = Choice(runner)
    return runner._isaac_collect


class Choice:
    """Lives as long as its runner. Once that has learned with rsl_rl's code, it keeps to it."""

    def __init__(self, runner: Any) -> None:
        self.training: Any = None
        self.is_theirs = False
        self._runner = runner
        self._is_learning = False
        self._watch = ExitStack()

    def learn(self, their_learn: Any, *arguments: Any, **options: Any) -> Any:
        runner = self._runner
        if self._is_learning:  # One of rsl_rl's runners calls another's.
            return their_learn(runner, *arguments, **options)
        self._watch.close()
        given = settings.of_the_runner(runner)
        settings.mark_as_used()
        with replaced(self, "_is_learning", True):
            if not self.is_theirs:
                self._choose(their_learn, given)
            if self.is_theirs:
                on_the_env.equip_for_runner(runner.env, given, restarts=True)
                return their_learn(runner, *arguments, **options)
            try:
                with showing_messages():
                    return self.training.learn(*arguments, **options)
            except HandOver as hand_over:
                reason = str(hand_over)
            with self.training.going_on() as remaining:
                self._leave_to_them(reason, given, "the rest of this")
                on_the_env.equip_for_runner(runner.env, given, restarts=False)
                return their_learn(runner, remaining)

    def _choose(self, their_learn: Any, given: Settings) -> None:
        runner = self._runner
        is_ported = ":" in given.get("algorithm", "")
        if given.get("learn") == "theirs":
            return self._leave_to_them("you have set learn=theirs", given)
        if stock.unknown_source() and not is_ported:
            return self._leave_to_them(str(stock.unknown_source()), given)
        ranks = ranks_of(runner)
        changed = (
            stock.Inspection(runner, is_ported).objection()
            if stock.is_library_code(their_learn)
            else "learn is patched"
        )
        objection = of_any_rank(changed, ranks) or of_any_rank(self._prepare_ours(given, is_ported), ranks)
        if objection:
            self._leave_to_them(objection, given)

    def _prepare_ours(self, given: Settings, is_ported: bool) -> str | None:
        """Returns what our learner cannot do, if anything."""
        on_the_env.take_off()  # Our collector does that itself.
        if self.training and self.training.given == given and self.training.fits():
            return None
        self._drop_ours()
        device = resolve_device(self._runner.device)
        streams = global_streams(device)
        # Imported late, since it brings torch's compiler along.
        kind = importlib.import_module("isaac_collect.rsl_rl.training").Training
        try:
            with showing_messages():
                self.training = kind(self._runner, given, is_ported)
        except (UsageError, CaptureError) as error:
            if given.get("learn") == "ours" or is_ported:
                raise
            load_global_streams(streams, device)
            return cannot_follow(error)
        return None

    def _drop_ours(self) -> None:
        if self.training:
            self.training.close()
        self.training = None

    def _leave_to_them(self, reason: str, given: Settings, what: str = "this") -> None:
        # It only does without final observations, which rsl_rl does too.
        is_waived = given.get("final_obs") == "early" and given.get("learn", "auto") == "auto"
        settings.check_need_no_learner(given | {"final_obs": "off"} if is_waived else given, reason)
        self._drop_ours()
        self.is_theirs = True
        sentences = [f"isaac_collect {__version__} leaves {what} learn() to rsl_rl, since {reason}."]
        if settings.of_the_env(given):
            sentences.append(f"The env gets {' and '.join(settings.of_the_env(given))}.")
        if is_waived:
            sentences.append("Time-outs are bootstrapped as rsl_rl does it, and not by final_obs=early.")
        if os.environ.get("RANK", "0") == "0":
            with showing_messages():
                log.info("%s", " ".join(sentences))

    def learn_of_a_subclass(self, /, *arguments: Any, **options: Any) -> Any:
        """It may do anything around `super().learn`. A loop of its own shows by asking for an update."""
        runner = self._runner
        learn = type(runner).learn
        given = settings.of_the_runner(runner)
        if self.training is None:
            on_the_env.equip_for_runner(runner.env, given, restarts=True)

        def update(their_update: Any, /, *arguments: Any, **options: Any) -> Any:
            self._watch.close()
            settings.mark_as_used()
            self._leave_to_them(f"{learn.__qualname__} has a training loop of its own", given)
            on_the_env.equip_for_runner(runner.env, given, restarts=False)
            return their_update(*arguments, **options)

        with self._watch:
            if not self.is_theirs and hasattr(runner.alg, "update"):
                self._watch.enter_context(hooked(runner.alg, "update", update))
            return learn(runner, *arguments, **options)
