"""What a run asks of a learner. A class that does not derive from `Algorithm` gets the same defaults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, ClassVar

from tensordict import TensorDict
from torch import Tensor

from isaac_collect.graphs.executor import Executor
from isaac_collect.utils.settings import Config, defaults_of

Settings = dict[str, Any]  # as config.yaml holds them

METHODS = ("update", "state_dict", "load_state_dict")  # all that a learner must have


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a run must give a learner. Set it as the class member `needs`.

    critic: the policy has a critic, and the batch has values.
    rewards: it learns from the reward, so time-outs matter, and so do reward models.
    next_obs: the batch has `next_obs`, unless final_obs is "early" or "off". See the manual on time-outs.
    teacher: the run's `teacher=` is passed to its constructor, as a policy.
    groups: the observation groups that it reads beside the policy's. Steps with NaN in them are left out.
    """

    critic: bool = True
    rewards: bool = True
    next_obs: bool = False
    teacher: bool = False
    groups: tuple[str, ...] = ()


class Algorithm:
    """A run builds it as `Class(policy, fake_batch, execution=, compile=, seed=, **its settings)`."""

    Config: ClassVar[Any] = Config  # the dataclass of its settings
    defaults: ClassVar[Any] = {}  # settings of the run, above the task's and below the user's
    needs: ClassVar[Needs] = Needs()
    is_stock: ClassVar[bool] = False  # one of our own classes, and not a subclass of one
    StockConfig: ClassVar[Any] = Config  # the `Config` of the nearest such class
    about_critics: ClassVar[str] = ""  # advice for a user who sets the policy's critic, if it needs none
    keys_of_each_rank: ClassVar[tuple[str, ...]] = ("generator", "memory")  # entries of its state in which ranks differ
    # Settings that are also state. On a resume the saved value wins, unless the user gives another.
    adjustable: ClassVar[tuple[str, ...]] = ("learning_rate", "entropy_coef")

    def __init_subclass__(cls, stock: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.is_stock = stock
        if stock:
            cls.StockConfig = cls.Config

    def update(self, batch: TensorDict) -> dict[str, float]:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def capture(self) -> None:
        """Capture the graphs ahead of the first update."""

    def executors(self) -> list[Executor]:
        return []

    def take_over(self, state: Mapping[str, Any]) -> None:
        """For `init_from=`: what the other run's learner has trained, as far as it fits."""

    def check_weights(self, weights: Mapping[str, Tensor], resuming: bool) -> None:
        """Raise if the run cannot go on from a policy with these weights."""

    @classmethod
    def needs_teacher(cls, settings: Settings) -> bool:
        """For a class whose settings decide that."""
        return cls.needs.teacher

    @classmethod
    def defaults_for_task(cls, below: Settings, chosen: Callable[[str, Any], Any]) -> Settings:
        """`defaults`, for a class that works them out. `chosen(key, default)` is what the user has set."""
        return cls.defaults if isinstance(cls.defaults, dict) else {}

    @classmethod
    def settings_to_inherit(cls, stored: Settings, state: Mapping[str, Any], user: Settings) -> Settings:
        """Of its settings in the run that `init_from=` names. `state` is its state there. `user` is what is typed."""
        return stored

    @classmethod
    def defaults_for_weights(cls, weights: Any, chosen: Settings) -> Settings:
        """Its own settings, when it starts from trained weights."""
        return {}

    @classmethod
    def learners_for_run(cls, settings: Settings, run: Settings) -> tuple[Settings, dict[str, tuple[type, Settings]]]:
        """Its constructor's settings, and by name any further learners that they ask for."""
        return settings, {}

    @classmethod
    def check_run(cls, settings: Settings, run: Settings) -> None:
        """What can be checked before a simulator takes its time to start."""


def as_algorithm(kind: Any) -> type[Algorithm]:
    """The class itself, or else a stand-in with those of the optional class members that it has."""
    if isinstance(kind, type) and issubclass(kind, Algorithm):
        return kind
    config = getattr(kind, "Config", None)
    members = {"Config": config if is_dataclass(config) else Config, "defaults": getattr(kind, "defaults", {})}
    return type("Described", (Algorithm,), members | {"needs": needs_of(kind)})


def stock_keys(learner: Any) -> list[str]:
    """The entries of its state that our own class writes. `take_over` picks from those, and the rest are the user's."""
    stock: Any = next((kind for kind in type(learner).__mro__ if vars(kind).get("is_stock")), None)
    return list(stock.state_dict(learner)) if stock else []


def needs_of(kind: Any) -> Needs:
    needs = getattr(kind, "needs", None)
    return needs if isinstance(needs, Needs) else Needs()


def config_class_of(kind: type[Algorithm]) -> Any:
    """What our constructor builds. A subclass's `Config` may extend ours, or stand apart for its own arguments."""
    stock = kind.StockConfig
    if isinstance(kind.Config, type) and issubclass(kind.Config, stock):
        return kind.Config
    return stock


def declared_defaults(kind: type[Algorithm]) -> tuple[Settings, Settings]:
    """From a subclass's own `Config`: the settings that it adds, and those of ours whose default it changes."""
    own = defaults_of(kind.Config) if is_dataclass(kind.Config) else {}
    stock = defaults_of(kind.StockConfig)
    added = {name: value for name, value in own.items() if name not in stock}
    changed = {name: value for name, value in own.items() if name in stock and value != stock[name]}
    return added, changed
