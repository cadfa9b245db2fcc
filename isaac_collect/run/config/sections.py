"""The groups of settings within `TrainConfig`: `resets.*`, `validation.*` and `wandb.*`."""

from dataclasses import dataclass
from typing import Any

from isaac_collect.resets.dataset import SPLITS
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import COLLECTING, FRACTION, LEARNING, Config, Kind, count, one_of, setting


@dataclass(frozen=True, kw_only=True)
class ResetsConfig(Config):
    """The `resets.*` settings: the dataset of start states, one in each row, and how its rows are drawn."""

    path: Any = setting(None, "A file of start states, or a list of them.", kind=Kind.PATHS)
    order: str = setting("shuffle", "Or `sequential`, `uniform`, `weighted` or `failures`.", read_by=COLLECTING)
    fields: Any = setting(None, "The fields to use, as `[names]` or as `{name:[columns]}`.", merged=False)
    weights: str | None = setting(
        None, "For `weighted`, the field that holds the weights.", kind=Kind.TEXT, read_by=COLLECTING
    )
    floor: float = setting(
        0.1, "For `failures`, the share of draws that is spread evenly over all rows.", read_by=COLLECTING
    )
    success: list[str] | None = setting(
        None,
        "For `failures`, the termination terms that mean success. By default `success`.",
        kind=Kind.LIST,
        read_by=COLLECTING,
    )
    apply: str | None = setting(
        None, "A `module:function` that writes the rest of a row into the simulator, or `motion_frame`.", code=True
    )
    states: str = setting("initial", "With `all`, every state of a recorder file is a row.")
    quaternions: str | None = setting(None, "The order in the file, `xyzw` or `wxyz`. By default the simulator's.")
    decimal: str | None = setting(None, "The decimal mark of a CSV file, `.` or `,`.", kind=Kind.TEXT)
    storage: str = setting("auto", "Whether the rows stay on the `device` or on the `host`.", read_by=COLLECTING)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.success and self.order != "failures":
            raise UsageError("resets.success is only used by resets.order=failures. Set that order, or drop it.")


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(Config):
    """The `validation.*` settings: the start states that are held out from training, and the envs that play them."""

    path: Any = setting(
        None,
        "A file of held-out rows, read as `resets.path` is.",
        kind=Kind.PATHS,
        training_only=True,
        read_by=(*LEARNING, "evaluate", "compare"),
    )
    fraction: float | None = setting(
        None,
        "Or the share of `resets.path` to hold out.",
        check=FRACTION,
        training_only=True,
        read_by=(*LEARNING, "evaluate", "compare"),
    )
    by: str = setting(
        "episodes",
        "That share is made of whole episodes or clips where the rows have them, or with `rows` of single rows.",
        check=one_of(SPLITS),
        training_only=True,
        read_by=(*LEARNING, "evaluate", "compare"),
    )
    num_envs: int | None = setting(
        None, "How many of the envs play them. By default one in sixteen.", check=count(), training_only=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is not None and self.fraction is not None:
            raise UsageError("validation.path and validation.fraction exclude each other. Set one of them to null.")
        if self.num_envs is not None and not self.is_on:
            raise UsageError("validation.num_envs needs held-out rows. Add validation.path= or validation.fraction=.")

    @property
    def is_on(self) -> bool:
        return self.path is not None or self.fraction is not None


@dataclass(frozen=True, kw_only=True)
class WandbConfig(Config):
    """The `wandb.*` settings."""

    project: str = setting("isaac-collect", "The project.", kind=Kind.TEXT)
    entity: str | None = setting(None, "The user or the team.", kind=Kind.TEXT)
    name: str | None = setting(None, "By default the run folder's name, or a sweep job's overrides.", kind=Kind.TEXT)
    group: str | None = setting(None, "By default the sweep's folder.", kind=Kind.TEXT)
    mode: str | None = setting(None, "`online`, `offline` or `disabled`.")
