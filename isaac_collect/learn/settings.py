"""The base of the dataclasses that hold an algorithm's settings."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

from isaac_collect.errors import UsageError, check_choice


@dataclass(frozen=True, kw_only=True)
class Settings:
    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        what = f"{cls.__name__.removesuffix('Config')} setting"
        if not isinstance(settings, Mapping):
            raise UsageError(f"{settings!r} is not a group of {what}s. Give each one by its name.")
        for name in settings:
            check_choice(what, name, (f.name for f in fields(cls)))
        for f in fields(cls):
            if f.default is MISSING and f.default_factory is MISSING and settings.get(f.name) is None:
                raise UsageError(f"The {what} {f.name} has no default. Give it a value.")
        return cls(**settings)
