"""From a learner's name, such as `my_module:MyClass`, to its class and to the settings that the class takes.

A learner's section is the top-level key of its settings, such as `ppo` or `my_class`.
"""

import inspect
import re
from dataclasses import fields, is_dataclass
from typing import Any

from isaac_collect.algorithms import ALGORITHMS
from isaac_collect.learn.algorithm import METHODS, Settings, as_algorithm, declared_defaults
from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.imports import import_callable
from isaac_collect.utils.settings import Setting, build, settings_in


def learner_class(name: str, *more_methods: str) -> Any:
    """Returns the built-in algorithm of that name, or imports `module:Class`. It must have a learner's methods."""
    cls = ALGORITHMS.get(name) or import_callable("algorithm", name)
    missing = [method for method in (*METHODS, *more_methods) if not hasattr(cls, method)]
    if missing:
        raise UsageError(f"{name} is no learner: it lacks {', '.join(missing)}. Add that, or derive from ic.Learner.")
    return cls


def family_of(algorithm: str) -> str | None:
    """Returns the name of the built-in algorithm that `algorithm` is, or derives from."""
    cls = as_algorithm(learner_class(algorithm))
    return next((name for name, base in ALGORITHMS.items() if issubclass(cls, base)), None)


def snake_case(learner: str) -> str:
    """Returns `my_class` for `my_module:MyClass`."""
    name = re.split(r"[:.]", learner)[-1]
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def settings_of_learner(cls: Any) -> dict[str, Setting]:
    """Returns the settings of a class's `Config`, and those of the built-in learner that it derives from."""
    algorithm = as_algorithm(cls)
    declared = settings_in(algorithm.Config) if is_dataclass(algorithm.Config) else {}
    return settings_in(algorithm.StockConfig) | declared


def added_settings(algorithm: str) -> set[str]:
    """Returns the names of the settings that a class takes beyond the built-in algorithm that it derives from."""

    def names_of(cls: Any) -> set[str]:
        return {*inspect.signature(cls).parameters, *settings_of_learner(cls)}

    family = family_of(algorithm)
    if not family:
        return set()
    return names_of(learner_class(algorithm)) - names_of(ALGORITHMS[family])


def complete_section(section: str, cls: Any, chosen: Settings, has_family_section: bool) -> Settings:
    """Returns a user's learner's checked settings, with the defaults of its `Config`.

    A run stores the defaults too, so that a later change of one cannot change the run.
    has_family_section: the built-in defaults that the class changes are in the built-in algorithm's section.
    """
    algorithm = as_algorithm(cls)
    known = settings_of_learner(cls)
    added, changed = declared_defaults(algorithm)
    defaults = added if has_family_section else added | changed
    settings = defaults | chosen
    settings |= {name: known[name].in_stored_form(value) for name, value in settings.items() if name in known}
    if is_dataclass(algorithm.Config) and algorithm.Config is not algorithm.StockConfig:
        for name in settings:
            check_choice("key", f"{section}.{name}", (f"{section}.{key}" for key in known))
        declared = [field.name for field in fields(algorithm.Config)]
        build(algorithm.Config, {name: value for name, value in settings.items() if name in declared})
    return settings
