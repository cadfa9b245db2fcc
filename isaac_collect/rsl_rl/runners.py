"""Puts our `learn()` into rsl_rl's runner classes, and sees to it that no other loop runs in its place."""

import importlib
import json
import os
import sys
from collections.abc import Sequence
from functools import cache, wraps
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from isaac_collect.cli.hydra import hydra_state
from isaac_collect.cli.overrides import Overrides, resolved
from isaac_collect.cli.settings import check_keys
from isaac_collect.devices import world_size
from isaac_collect.errors import UsageError
from isaac_collect.interop.rsl_rl_checkpoint import installed_version
from isaac_collect.objects import replaced, require
from isaac_collect.process import showing_messages
from isaac_collect.rsl_rl import PREFIX
from isaac_collect.run.config import TrainConfig, keys_where, users_learners
from isaac_collect.tensors import dotted, flatten

_MAJOR_VERSIONS = (3, 5, 6)
_installed_settings: dict[str, Any] = {}
KEYS = keys_where(lambda about: about.prefix)


def install(*settings: str) -> None:
    """Give every runner of rsl_rl's our `learn()`, also classes that were imported or derived before this call.

    settings: words such as "resets.path=starts.csv", as after `python -m isaac_collect.rsl_rl`.
    """
    own = read_settings(settings)
    _installed_settings.clear()
    _installed_settings.update(own)
    patch(require("rsl_rl.runners", "rsl-rl"))


def patch(runners: Any) -> None:
    if runners.OnPolicyRunner.learn is not learn:
        _check_version()
        runners.OnPolicyRunner._configure_multi_gpu = _at_construction(runners.OnPolicyRunner._configure_multi_gpu)
        runners.OnPolicyRunner.learn = runners.DistillationRunner.learn = learn


@cache
def runner_class(name: str) -> type:
    _check_version()
    stock = getattr(require("rsl_rl.runners", "rsl-rl"), name)
    methods = {"learn": learn, "_configure_multi_gpu": _at_construction(stock._configure_multi_gpu)}
    return type(name, (stock,), methods | {"__module__": __package__})


def _check_version() -> None:
    version = installed_version()
    if version and version[0] not in _MAJOR_VERSIONS:
        raise UsageError(
            f"isaac_collect runs inside rsl_rl 3, 5 and 6, and this is {'.'.join(map(str, version))}. "
            "Install one of those, or use `isaac-collect train`."
        )


def learn(self: Any, num_learning_iterations: int, init_at_random_ep_len: bool = False) -> None:
    """rsl_rl's `learn`, with isaac_collect's collection and update."""
    about = json.loads(os.environ.get(PREFIX, "{}"))
    if about:
        Path(about["unused"]).unlink(missing_ok=True)
    with showing_messages():
        if getattr(self, "_isaac_collect", None) is None:
            settings = (
                about.get("settings", {}) | _installed_settings | read_settings(self.cfg.get("isaac_collect", ()))
            )
            # Imported late, since it brings torch's compiler along.
            self._isaac_collect = importlib.import_module("isaac_collect.rsl_rl.training").Training(self, settings)
        self._isaac_collect.learn(num_learning_iterations, init_at_random_ep_len)


def _at_construction(configure_multi_gpu: Any) -> Any:
    """Every runner's constructor calls that method."""

    def configure(self: Any) -> None:
        if type(self).learn is not learn:
            self.learn = _without_a_loop_of_its_own(self)
        if world_size() > 1 and str(self.device) == "cpu":
            _join_on_cpu(self)
        else:
            configure_multi_gpu(self)

    return configure


def _without_a_loop_of_its_own(runner: Any) -> Any:
    """A subclass's `learn` may do anything around `super().learn`. A loop of its own shows by asking for an action."""

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise UsageError(
            f"{sys._getframe(1).f_code.co_qualname} has a training loop of its own, which isaac_collect cannot "
            "replace. Call super().learn(), and move what the loop adds into save(), or into a class that derives from "
            "ic.PPO and is named with algorithm=module:Class."
        )

    @wraps(type(runner).learn)
    def guarded(*arguments: Any, **options: Any) -> Any:
        with replaced(runner.alg, "act", refuse):
            return type(runner).learn(runner, *arguments, **options)

    return guarded


def _join_on_cpu(runner: Any) -> None:
    """rsl_rl insists on a GPU for each rank."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    ranks = {"global_rank": dist.get_rank(), "local_rank": int(os.environ["LOCAL_RANK"]), "world_size": world_size()}
    vars(runner).update({f"gpu_{name}": value for name, value in ranks.items()}, is_distributed=True)
    runner.cfg["multi_gpu"] = runner.multi_gpu_cfg = ranks


def read_settings(words: Sequence[str]) -> dict[str, Any]:
    """Plain values, in which paths hold from any folder."""
    if isinstance(words, str) or not all(isinstance(word, str) for word in words):
        raise UsageError('Give isaac_collect\'s settings as a list of words, such as ["final_obs=early"].')
    given = Overrides.read(list(words))
    defaults = TrainConfig().to_dict()
    with hydra_state():
        check_keys(given, defaults)
        settings = resolved(given.merged())
    sections = users_learners(defaults | settings)
    for path in flatten(settings):
        if dotted(path) not in KEYS and path[0] not in (*KEYS, *sections):
            raise UsageError(
                f"{dotted(path)} is for your script or its agent config to set. Here you can set {', '.join(KEYS)}."
            )
    config_with(settings)
    return settings


def config_with(*layers: dict[str, Any]) -> TrainConfig:
    settings = TrainConfig().to_dict()
    for layer in layers:  # No value is resolved again, since a path may hold a `${`.
        settings |= {key: settings.get(key, {}) | x if isinstance(x, dict) else x for key, x in layer.items()}
    return TrainConfig.from_dict(settings)
