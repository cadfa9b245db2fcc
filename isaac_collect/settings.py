"""The bases of the dataclasses that hold an algorithm's settings."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

from isaac_collect.errors import UsageError, check_choice, check_count, check_flag, check_number
from isaac_collect.learn.update import OPTIMIZERS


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


@dataclass(frozen=True, kw_only=True)
class LearnerConfig(Settings):
    num_learning_epochs: int = 5
    num_mini_batches: int = 4
    learning_rate: float = 1e-3
    max_grad_norm: float | None = 1.0
    joint_grad_norm: bool = False  # clip the gradient as a whole, and not the actor's and the critic's apart
    optimizer: str = "adam"
    use_mixed_precision: bool = False  # bf16 matmuls in the update
    sequence_length: int | None = None  # steps through which a recurrent gradient flows. None is the whole rollout.

    OPTIONS = frozenset({"sequence_length"})  # A user's subclass may have attributes or arguments of these names.

    def __post_init__(self) -> None:
        check_count("num_learning_epochs", self.num_learning_epochs)
        check_count("num_mini_batches", self.num_mini_batches)
        check_count("sequence_length", 1 if self.sequence_length is None else self.sequence_length)
        check_number("learning_rate", self.learning_rate)
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, above=True)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_flag("joint_grad_norm", self.joint_grad_norm)
        check_flag("use_mixed_precision", self.use_mixed_precision)
