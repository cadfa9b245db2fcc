"""Finds what a lab has changed in the parts of rsl_rl that our learner runs in place of."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn

from isaac_collect.interop.rsl_rl_algorithm import BYPASSED, optimizer_of_rnd, stock_class
from isaac_collect.interop.rsl_rl_models import models_of
from isaac_collect.rsl_rl.words import words_in
from isaac_collect.utils.imports import class_names, package_of

# By `digest_of`. Add one after the prefix's tests have passed under it.
RELEASES = {
    "b90ae4aef6a4a49c": "3.0.0",
    "5be5ecd6066ea3a4": "3.0.1",
    "cf0b360b40f39b35": "3.1.0",
    "8f416e6e3defb263": "3.1.1",
    "08bad9167bb655e7": "3.1.2",
    "ebf56ba018d8f825": "3.1.3",
    "5d214ef8d75e7b3d": "3.2.0",
    "ab6b74818193cbb5": "3.3.0",
    "027f254a94ce4bc7": "5.0.0",
    "e4062dc82aaf1bf5": "5.0.1",
    "de02528659a897cf": "5.1.0",
    "85509a7df5d13ea8": "5.2.0",
    "31340f0f6f79560f": "5.3.0",
    "7a0119e0257f7354": "5.4.0",
    "70ba7353f85aa161": "5.4.1",
    "eccd276ee9adf74a": "5.4.2",
    "8c24d52d7d32b241": "5.5.0",
    "67dbe3c5f67ece1f": "5.5.1",
    "9520a6a4888e60ec": "5.5.2",
    "664d127b090c21c5": "6.1.0",
}
_OF_MODULES = (
    *("check_nan", "find_nonfinite", "raise_if_nonfinite", "reduce_gradients_in_buckets"),
    *("split_and_pad_trajectories", "unpad_trajectories", "Normal", "Beta"),
)
_OF_DISTRIBUTIONS = ("__init__", "sample", "rsample", "log_prob", "entropy")
_NOT_TRAINING = ("__init__", "as_jit", "as_onnx", "init_weights", "load_state_dict")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OF_THE_ROLLOUT = {"storage", "transition", "intrinsic_rewards", "grad", "clip_grad_norm_"}
_OF_THE_LAST_ACTION = {"output_mean", "output_std", "action_mean", "action_std"}
_LOCALS_OF_LEARN = {"obs", "actions", "rewards", "dones", "extras", "cur_reward_sum", "cur_episode_length"}


def digest_of(package: Path) -> str:
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        digest.update(b"\n".join([name.encode(), *(package / name).read_bytes().splitlines()]))
    return digest.hexdigest()[:16]


@cache
def unknown_source() -> str | None:
    package = Path(sys.modules["rsl_rl"].__path__[0])
    if digest_of(package) in RELEASES:
        return None
    return f"the source in {package} is not that of a release that we know (3.0 to 3.3, 5.0 to 5.5.2, and 6.1)"


def is_library_code(code: Any) -> bool:
    """By where it was written, which `functools.wraps` does not hide. What is absent is stock too."""
    if code is None or isinstance(code, BuiltinFunctionType):
        return True
    if isinstance(code, type):
        return package_of(code.__module__) in ("rsl_rl", "torch")
    function = code.fget if isinstance(code, property) else getattr(code, "__func__", code)
    if not isinstance(function, FunctionType):
        return False
    module = function.__globals__
    is_of_a_library = package_of(module.get("__name__")) in ("rsl_rl", "torch", "isaac_collect")
    is_in_its_file = function.__code__.co_filename == module.get("__file__")
    return is_of_a_library and is_in_its_file and is_library_code(getattr(function, "__wrapped__", None))


def _member(thing: Any, name: str) -> Any:
    if isinstance(thing, type):
        return getattr(thing, name, None)
    own = getattr(thing, "__dict__", {})
    return own[name] if name in own else getattr(type(thing), name, None)


def _changed(thing: Any, names: Iterable[str]) -> Iterator[str]:
    owner = thing if isinstance(thing, type) else type(thing)
    for name in names:
        if not is_library_code(_member(thing, name)):
            yield f"{owner.__name__}.{name} is overridden or patched"


def _methods_of(kind: type) -> list[str]:
    """Those that rsl_rl gives that class for training."""
    bases = [base for base in kind.__mro__ if package_of(base.__module__) == "rsl_rl"]
    members = [(name, x) for base in bases for name, x in vars(base).items() if name not in _NOT_TRAINING]
    return [name for name, x in members if isinstance(x, property) or (callable(x) and not isinstance(x, type))]


class Inspection:
    """It is repeated in every iteration, since a script can patch at any time.

    is_ported: the user's own class stands in for the lab's subclass, and for its storage.
    """

    def __init__(self, runner: Any, is_ported: bool) -> None:
        self._runner = runner
        self._is_ported = is_ported
        self._harmless: dict[int, Any] = {}  # listeners, held so that no other takes their id

    def objection(self) -> str | None:
        """Why our learner cannot stand in for rsl_rl's."""
        return next(self._objections(), None)

    def has_wrapped_update(self) -> bool:
        return not self._is_ported and not is_library_code(_member(self._runner.alg, "update"))

    def listeners(self) -> dict[str, Any]:
        """The lab's code that we call in each iteration."""
        runner = self._runner
        found = {"the runner's log": _member(runner, "log")}
        found["the logger's log"] = _member(getattr(runner, "logger", None), "log")
        found |= {f"iteration callback {n}": x for n, x in enumerate(getattr(runner, "iteration_callbacks", ()), 1)}
        if not self._is_ported:
            found[f"{type(runner.alg).__name__}.update"] = _member(runner.alg, "update")
        return {name: code for name, code in found.items() if not is_library_code(code)}

    def _objections(self) -> Iterator[str]:
        algorithm = self._runner.alg
        yield from self._in_the_algorithm(algorithm)
        yield from _changed(getattr(self._runner, "logger", None), ["process_env_step"])
        yield from _in_optimizer(algorithm.optimizer)
        yield from _in_models(models_of(algorithm))
        yield from _in_extensions(algorithm)
        yield from _in_libraries()
        yield from self._in_listeners()

    def _in_the_algorithm(self, algorithm: Any) -> Iterator[str]:
        stock = stock_class(type(algorithm)) or object
        if stock.__name__ not in ("PPO", "Distillation"):
            yield f"the algorithm {type(algorithm).__name__} derives from neither rsl_rl's PPO nor its Distillation"
        if self._is_ported:
            names = (*BYPASSED, "update")
            yield from _changed(stock, names)
            yield from _changed(algorithm, vars(algorithm).keys() & names)
            return
        yield from _changed(algorithm, BYPASSED)
        if isinstance(getattr(type(algorithm), "learning_rate", None), property):
            yield f"{type(algorithm).__name__}.learning_rate is a property"
        storage = algorithm.storage
        if "RolloutStorage" not in class_names(storage) or not _methods_of(type(storage)):
            yield f"the algorithm's storage is a {type(storage).__name__}"
        yield from _changed(storage, _methods_of(type(storage)))

    def _in_listeners(self) -> Iterator[str]:
        runner = self._runner
        owners = [runner, runner.alg, getattr(runner, "logger", None)]
        lacking = {"the runner's log": _LOCALS_OF_LEARN, "the wrapper of the env's step": _OF_THE_LAST_ACTION}
        of_the_env = getattr(runner.env, "__dict__", {}).get("step")
        for name, code in (self.listeners() | {"the wrapper of the env's step": of_the_env}).items():
            if not is_library_code(code) and id(code) not in self._harmless:
                words = words_in(code, owners) & (_OF_THE_ROLLOUT | lacking.get(name, set()))
                if words:
                    yield f"{name} uses {' and '.join(sorted(words))}, which only rsl_rl's loop fills"
                self._harmless[id(code)] = code


def _in_optimizer(optimizer: Any) -> Iterator[str]:
    yield from _changed(optimizer, ("step", "zero_grad"))
    of_torch = vars(sys.modules["torch.optim.optimizer"])
    for when in ("pre", "post"):
        hooks = [*getattr(optimizer, f"_optimizer_step_{when}_hooks", {}).values()]
        hooks += of_torch[f"_global_optimizer_{when}_hooks"].values()
        if any(getattr(hook, "__name__", "") != "isaac_collect_watch" for hook in hooks):
            yield "the optimizer has a hook"


def _in_models(models: Iterable[nn.Module]) -> Iterator[str]:
    """A subclass runs as it is, and so is no objection."""
    kinds = set()
    for model in models:
        if not getattr(model, "is_recurrent", True):
            yield from _changed(model, ["reset"])  # It would clear a state that we know nothing of.
        for module in model.modules():
            kinds.add(type(module))
            own = vars(module)
            shadowing = [name for name, x in own.items() if callable(x) and hasattr(type(module), name)]
            yield from _changed(module, shadowing)
            if any(own[name] for name in _MODULE_HOOKS):
                yield f"a {type(module).__name__} in {type(model).__name__} has a hook"
            for name, parameter in own["_parameters"].items():
                if parameter is not None and (parameter._backward_hooks or parameter._post_accumulate_grad_hooks):
                    yield f"{type(module).__name__}.{name} has a hook on its gradient"
    for base in {base for kind in kinds for base in kind.__mro__ if is_library_code(base)}:
        yield from _changed(base, [*_methods_of(base), "forward"])


def _in_extensions(algorithm: Any) -> Iterator[str]:
    symmetry = getattr(algorithm, "symmetry", None)
    yield from _changed(symmetry, _methods_of(type(symmetry)))
    rnd = getattr(algorithm, "rnd", None)
    if rnd is None:
        return
    yield from _in_optimizer(optimizer_of_rnd(algorithm))
    yield from _in_models([rnd])
    yield from _changed(rnd, ["weight_scheduler"])
    for module in rnd.modules():
        yield from _changed(module, _methods_of(type(module)))


def _in_libraries() -> Iterator[str]:
    for module in _modules_of_rsl_rl():
        for name in _OF_MODULES:
            if not is_library_code(module.get(name)):
                yield f"{module['__name__']}.{name} is patched"
    if not is_library_code(nn.utils.clip_grad_norm_):
        yield "torch's clip_grad_norm_ is patched"
    yield from _changed(torch.Tensor, ["backward"])
    for kind in (torch.distributions.Normal, torch.distributions.Beta):
        yield from _changed(kind, _OF_DISTRIBUTIONS)
    if any(getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS):
        yield "torch has a hook on all modules"


@cache
def _modules_of_rsl_rl() -> list[dict[str, Any]]:
    return [vars(module) for name, module in list(sys.modules.items()) if name.startswith("rsl_rl.")]
