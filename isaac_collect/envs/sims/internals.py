"""Reads a simulator's private names. One that is missing is an error, since a default would give wrong results."""

import importlib.metadata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from isaac_collect.errors import UsageError

_TESTED = {"isaaclab": ("3.0", "2.3"), "mjlab": ("1.6",)}
_SOURCE_INSTALLS = {("isaaclab", "0.54"): "2.3"}  # what 2.3.2 calls itself there
_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


def internal(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        tested = "; ".join(f"{package} {' or '.join(versions)}" for package, versions in _TESTED.items())
        raise UsageError(
            f"{type(owner).__name__} has no {name}, which isaac_collect needs. This version of the simulator may have "
            f"renamed it. Use one that has been tested ({tested}), or upgrade isaac_collect."
        )
    return getattr(owner, name)


def series_of(package: str) -> tuple[str, str]:
    """Its version, and the first two numbers of the release that this is."""
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        version = "of unknown version"
    series = ".".join(version.split(".")[:2])
    return version, _SOURCE_INSTALLS.get((package, series), series)


def warn_if_untested(package: str) -> None:
    version, series = series_of(package)
    if series not in _TESTED[package]:
        warnings.warn(
            f"{package} {version} is untested: isaac_collect knows the internals of {' and '.join(_TESTED[package])}. "
            "Final observations, reset inputs and saved curricula depend on them.",
            stacklevel=2,
        )
