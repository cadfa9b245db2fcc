"""Finds what a user has changed in the parts of rsl_rl that our learner replaces. Unchanged code is called stock."""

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
from isaac_collect.rsl_rl.words import reachable_names
from isaac_collect.utils.imports import class_names, package_of

# The known releases of rsl_rl, by `digest_of`. Add one after the prefix's tests have passed under it.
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
# Helpers that rsl_rl's modules hold as globals, and that a script may patch there.
_MODULE_GLOBALS = (
    *("check_nan", "find_nonfinite", "raise_if_nonfinite", "reduce_gradients_in_buckets"),
    *("split_and_pad_trajectories", "unpad_trajectories", "Normal", "Beta"),
)
_DISTRIBUTION_METHODS = ("__init__", "sample", "rsample", "log_prob", "entropy")
_NON_TRAINING_METHODS = ("__init__", "as_jit", "as_onnx", "init_weights", "load_state_dict")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Names of what only rsl_rl's loop fills. User code that reads one of them cannot run under our learner.
_ROLLOUT_NAMES = {"storage", "transition", "intrinsic_rewards", "grad", "clip_grad_norm_"}
# Attributes that rsl_rl's loop sets when it acts. A wrapper of the env's step may read them.
_LAST_ACTION_NAMES = {"output_mean", "output_std", "action_mean", "action_std"}
# Locals of rsl_rl 3's `learn` that it passes to the runner's `log`, and that we do not.
_LOCALS_OF_LEARN = {"obs", "actions", "rewards", "dones", "extras", "cur_reward_sum", "cur_episode_length"}


def digest_of(package: Path) -> str:
    """Returns a hash of a package's Python source, whatever its line endings."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        digest.update(b"\n".join([name.encode(), *(package / name).read_bytes().splitlines()]))
    return digest.hexdigest()[:16]


@cache
def unknown_source() -> str | None:
    """Returns an objection if the installed rsl_rl is none of the known releases."""
    package = Path(sys.modules["rsl_rl"].__path__[0])
    if digest_of(package) in RELEASES:
        return None
    return f"the source in {package} is not that of a release that we know (3.0 to 3.3, 5.0 to 5.5.2, and 6.1)"


def is_library_code(code: Any) -> bool:
    """Whether a function or class is a library's, by where it was written, which `functools.wraps` does not hide.

    None, for a member that is absent, counts as stock too.
    """
    if code is None or isinstance(code, BuiltinFunctionType):
        return True
    if isinstance(code, type):
        return package_of(code.__module__) in ("rsl_rl", "torch")
    function = code.fget if isinstance(code, property) else getattr(code, "__func__", code)  # unwraps a method
    if not isinstance(function, FunctionType):
        return False
    module = function.__globals__
    is_from_library = package_of(module.get("__name__")) in ("rsl_rl", "torch", "isaac_collect")
    is_in_its_file = function.__code__.co_filename == module.get("__file__")
    return is_from_library and is_in_its_file and is_library_code(getattr(function, "__wrapped__", None))


def _member(obj: Any, name: str) -> Any:
    """Returns a member of an object or class without binding or evaluating it, or None."""
    if isinstance(obj, type):
        return getattr(obj, name, None)
    attributes = getattr(obj, "__dict__", {})
    if name in attributes:
        return attributes[name]
    return getattr(type(obj), name, None)


def _patched_members(obj: Any, names: Iterable[str]) -> Iterator[str]:
    """Yields an objection for each of the named members that is not stock."""
    owner = obj if isinstance(obj, type) else type(obj)
    for name in names:
        if not is_library_code(_member(obj, name)):
            yield f"{owner.__name__}.{name} is overridden or patched"


def _training_methods(cls: type) -> list[str]:
    """Returns the names of the methods and properties that rsl_rl gives a class for training."""
    bases = [base for base in cls.__mro__ if package_of(base.__module__) == "rsl_rl"]
    members = [(name, x) for base in bases for name, x in vars(base).items() if name not in _NON_TRAINING_METHODS]
    return [name for name, x in members if isinstance(x, property) or (callable(x) and not isinstance(x, type))]


class Inspection:
    """Looks for changes to a runner that our learner would skip.

    It is repeated in every iteration, since a script can patch at any time.

    is_ported: `algorithm=module:Class` names a port, which is the user's subclass of rsl_rl's algorithm rewritten on
        our learner. It stands in for that subclass and its storage.
    """

    def __init__(self, runner: Any, is_ported: bool) -> None:
        self._runner = runner
        self._is_ported = is_ported
        self._harmless: dict[int, Any] = {}  # listeners already checked, held so that no other takes their id

    def objection(self) -> str | None:
        """Returns the first reason why our learner cannot stand in for rsl_rl's, or None."""
        return next(self._objections(), None)

    def has_wrapped_update(self) -> bool:
        """Whether the user has wrapped or overridden the algorithm's `update`."""
        return not self._is_ported and not is_library_code(_member(self._runner.alg, "update"))

    def listeners(self) -> dict[str, Any]:
        """Returns the user's functions that we call in each iteration, by the names that messages use."""
        runner = self._runner
        found = {"the runner's log": _member(runner, "log")}
        found["the logger's log"] = _member(getattr(runner, "logger", None), "log")
        found |= {f"iteration callback {n}": x for n, x in enumerate(getattr(runner, "iteration_callbacks", ()), 1)}
        if not self._is_ported:
            found[f"{type(runner.alg).__name__}.update"] = _member(runner.alg, "update")
        return {name: code for name, code in found.items() if not is_library_code(code)}

    def _objections(self) -> Iterator[str]:
        algorithm = self._runner.alg
        yield from self._algorithm_objections(algorithm)
        yield from _patched_members(getattr(self._runner, "logger", None), ["process_env_step"])
        yield from _optimizer_objections(algorithm.optimizer)
        yield from _model_objections(models_of(algorithm))
        yield from _extension_objections(algorithm)
        yield from _library_objections()
        yield from self._listener_objections()

    def _algorithm_objections(self, algorithm: Any) -> Iterator[str]:
        stock = stock_class(type(algorithm)) or object
        if stock.__name__ not in ("PPO", "Distillation"):
            yield f"the algorithm {type(algorithm).__name__} derives from neither rsl_rl's PPO nor its Distillation"
        if self._is_ported:
            names = (*BYPASSED, "update")
            yield from _patched_members(stock, names)
            yield from _patched_members(algorithm, vars(algorithm).keys() & names)
            return
        yield from _patched_members(algorithm, BYPASSED)
        if isinstance(getattr(type(algorithm), "learning_rate", None), property):
            yield f"{type(algorithm).__name__}.learning_rate is a property"
        storage = algorithm.storage
        if "RolloutStorage" not in class_names(storage) or not _training_methods(type(storage)):
            yield f"the algorithm's storage is a {type(storage).__name__}"
        yield from _patched_members(storage, _training_methods(type(storage)))

    def _listener_objections(self) -> Iterator[str]:
        """Yields an objection for each listener, or wrapper of the env's step, that reads what we do not fill."""
        runner = self._runner
        owners = [runner, runner.alg, getattr(runner, "logger", None)]
        lacking = {"the runner's log": _LOCALS_OF_LEARN, "the wrapper of the env's step": _LAST_ACTION_NAMES}
        step_wrapper = getattr(runner.env, "__dict__", {}).get("step")
        functions = self.listeners() | {"the wrapper of the env's step": step_wrapper}
        for name, code in functions.items():
            if not is_library_code(code) and id(code) not in self._harmless:
                used = reachable_names(code, owners) & (_ROLLOUT_NAMES | lacking.get(name, set()))
                if used:
                    yield f"{name} uses {' and '.join(sorted(used))}, which only rsl_rl's loop fills"
                self._harmless[id(code)] = code


def _optimizer_objections(optimizer: Any) -> Iterator[str]:
    yield from _patched_members(optimizer, ("step", "zero_grad"))
    torch_globals = vars(sys.modules["torch.optim.optimizer"])
    for when in ("pre", "post"):
        hooks = [*getattr(optimizer, f"_optimizer_step_{when}_hooks", {}).values()]
        hooks += torch_globals[f"_global_optimizer_{when}_hooks"].values()
        if any(getattr(hook, "__name__", "") != "isaac_collect_watch" for hook in hooks):
            yield "the optimizer has a hook"


def _model_objections(models: Iterable[nn.Module]) -> Iterator[str]:
    """Yields the hooks and patches on the models. A subclass runs as it is, and so is no objection."""
    classes = set()
    for model in models:
        if not getattr(model, "is_recurrent", True):
            yield from _patched_members(model, ["reset"])  # It would clear a state that we know nothing of.
        for module in model.modules():
            classes.add(type(module))
            attributes = vars(module)
            shadowing = [name for name, x in attributes.items() if callable(x) and hasattr(type(module), name)]
            yield from _patched_members(module, shadowing)
            if any(attributes[name] for name in _MODULE_HOOKS):
                yield f"a {type(module).__name__} in {type(model).__name__} has a hook"
            for name, parameter in attributes["_parameters"].items():
                if parameter is not None and (parameter._backward_hooks or parameter._post_accumulate_grad_hooks):
                    yield f"{type(module).__name__}.{name} has a hook on its gradient"
    for base in {base for cls in classes for base in cls.__mro__ if is_library_code(base)}:
        yield from _patched_members(base, [*_training_methods(base), "forward"])


def _extension_objections(algorithm: Any) -> Iterator[str]:
    """Yields the changes to symmetry and RND."""
    symmetry = getattr(algorithm, "symmetry", None)
    yield from _patched_members(symmetry, _training_methods(type(symmetry)))
    rnd = getattr(algorithm, "rnd", None)
    if rnd is None:
        return
    yield from _optimizer_objections(optimizer_of_rnd(algorithm))
    yield from _model_objections([rnd])
    yield from _patched_members(rnd, ["weight_scheduler"])
    for module in rnd.modules():
        yield from _patched_members(module, _training_methods(type(module)))


def _library_objections() -> Iterator[str]:
    """Yields the patches on rsl_rl's modules and on torch."""
    for module in _rsl_rl_namespaces():
        for name in _MODULE_GLOBALS:
            if not is_library_code(module.get(name)):
                yield f"{module['__name__']}.{name} is patched"
    if not is_library_code(nn.utils.clip_grad_norm_):
        yield "torch's clip_grad_norm_ is patched"
    yield from _patched_members(torch.Tensor, ["backward"])
    for cls in (torch.distributions.Normal, torch.distributions.Beta):
        yield from _patched_members(cls, _DISTRIBUTION_METHODS)
    if any(getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS):
        yield "torch has a hook on all modules"


@cache
def _rsl_rl_namespaces() -> list[dict[str, Any]]:
    return [vars(module) for name, module in list(sys.modules.items()) if name.startswith("rsl_rl.")]
