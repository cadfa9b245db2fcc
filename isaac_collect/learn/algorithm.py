"""The interface between a run and its learners.

A user's learner need not derive from `Algorithm`. `as_algorithm` describes such a class, and `wrap_learner` wraps its
instance, so a run sees only one shape.
"""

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
    """The base class of all that a run updates: its algorithm, reward models and extra learners.

    A run builds it as `Class(policy, fake_batch, execution=, compile=, seed=, **its settings)`. The class members say
    what it needs and which defaults the run gets.
    """

    Config: ClassVar[Any] = Config  # the dataclass of its settings
    defaults: ClassVar[Any] = {}  # settings of the run, which override the task's and yield to the user's
    needs: ClassVar[Needs] = Needs()
    is_stock: ClassVar[bool] = False  # True for this library's classes, and False for users' subclasses
    StockConfig: ClassVar[Any] = Config  # the `Config` of the nearest stock class
    critic_advice: ClassVar[str] = ""  # advice for a user who sets the policy's critic, if it needs none
    per_rank_keys: ClassVar[tuple[str, ...]] = ("generator", "memory")  # entries of its state in which ranks differ
    # Settings that are also state. On a resume the saved value wins, unless the user gives another.
    adjustable: ClassVar[tuple[str, ...]] = ("learning_rate", "entropy_coef")
    advances_policy = True  # Its update moves `policy.version` and the normalisers. False on extra learners.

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
        """Return the executors that run its graphs."""
        return []

    def take_over(self, state: Mapping[str, Any]) -> None:
        """For `init_from=`: load what the named run's learner has trained, as far as it fits."""

    def load_moments(self, optimizer_state: Mapping[str, Any]) -> bool:
        """For `init_from=`: load the moments of the policy's optimizer, and return whether they were taken."""
        return False

    def check_weights(self, weights: Mapping[str, Tensor], resuming: bool) -> None:
        """Raise if the run cannot go on from a policy with these weights."""

    @classmethod
    def needs_teacher(cls, settings: Settings) -> bool:
        """Return whether the constructor takes the run's teacher. Override it if the settings decide that."""
        return cls.needs.teacher

    @classmethod
    def defaults_for_task(cls, below: Settings, chosen: Callable[[str, Any], Any]) -> Settings:
        """Return `defaults`. Override it to compute them.

        `below` is the settings that they override, and `chosen(key, default)` is what the user has set.
        """
        if isinstance(cls.defaults, dict):
            return cls.defaults
        return {}

    @classmethod
    def settings_to_inherit(cls, stored: Settings, state: Mapping[str, Any], user: Settings) -> Settings:
        """Return those of its `stored` settings in the run that `init_from=` names which a new run keeps.

        `state` is its state in that run, and `user` is what the user has typed.
        """
        return stored

    @classmethod
    def defaults_for_weights(cls, weights: Any, chosen: Settings) -> Settings:
        """Return the defaults of its settings for a run that starts from trained weights.

        `weights` is a `NativeCheckpoint` or an `RslRlCheckpoint`.
        """
        return {}

    @classmethod
    def learners_for_run(cls, settings: Settings, run: Settings) -> tuple[Settings, dict[str, tuple[type, Settings]]]:
        """Return its constructor's settings, and by name any further learners that they ask for."""
        return settings, {}

    @classmethod
    def check_run(cls, settings: Settings, run: Settings) -> None:
        """Raise for whatever can be found wrong before a simulator takes its time to start."""


class PlainLearner(Algorithm):
    """Wraps a user's learner that does not derive from `Algorithm`, and supplies the optional methods that it lacks."""

    def __init__(self, learner: Any) -> None:
        self.learner = learner

    def update(self, batch: TensorDict) -> dict[str, float]:
        return self.learner.update(batch)

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.learner.load_state_dict(state)

    def capture(self) -> None:
        if hasattr(self.learner, "capture"):
            self.learner.capture()

    def executors(self) -> list[Executor]:
        if hasattr(self.learner, "executors"):
            return self.learner.executors()
        return []

    def take_over(self, state: Mapping[str, Any]) -> None:
        if hasattr(self.learner, "take_over"):
            self.learner.take_over(state)


def wrap_learner(learner: Any) -> Algorithm:
    """Return any learner as an `Algorithm`."""
    return learner if isinstance(learner, Algorithm) else PlainLearner(learner)


def unwrap_learner(learner: Algorithm) -> Any:
    """Return the object that `wrap_learner` was given."""
    return learner.learner if isinstance(learner, PlainLearner) else learner


def is_reward_model(learner: Algorithm) -> bool:
    """Return whether the learner has a method `reward(batch)`, whose result a run adds to the env's reward."""
    return hasattr(unwrap_learner(learner), "reward")


def adjustable_attributes(learner: Algorithm) -> list[str]:
    """Return the names in `adjustable` that the learner has as attributes."""
    return [name for name in learner.adjustable if hasattr(unwrap_learner(learner), name)]


def stock_keys(learner: Algorithm) -> list[str]:
    """Return the keys of the learner's state that its stock base class writes.

    `take_over` picks from those. All other keys are the user's.
    """
    for base in type(learner).__mro__:
        if issubclass(base, Algorithm) and vars(base).get("is_stock"):
            return list(base.state_dict(learner))
    return []


def as_algorithm(learner_class: Any) -> type[Algorithm]:
    """Return a subclass of `Algorithm` as it is. For a plain class, return one with its optional class members."""
    if isinstance(learner_class, type) and issubclass(learner_class, Algorithm):
        return learner_class
    config = getattr(learner_class, "Config", None)
    members = {
        "Config": config if is_dataclass(config) else Config,
        "defaults": getattr(learner_class, "defaults", {}),
        "needs": needs_of(learner_class),
    }
    return type("Described", (Algorithm,), members)


def needs_of(learner: Any) -> Needs:
    """Return the `needs` of a learner or its class, or else the default ones."""
    needs = getattr(learner, "needs", None)
    return needs if isinstance(needs, Needs) else Needs()


def config_class_of(algorithm: type[Algorithm]) -> Any:
    """Return the config class that the stock constructor builds.

    A subclass's `Config` may extend the stock one, or stand apart and describe only the subclass's arguments.
    """
    stock = algorithm.StockConfig
    if isinstance(algorithm.Config, type) and issubclass(algorithm.Config, stock):
        return algorithm.Config
    return stock


def declared_defaults(algorithm: type[Algorithm]) -> tuple[Settings, Settings]:
    """Return the settings that a subclass's `Config` adds, and the stock settings whose default it changes."""
    declared = defaults_of(algorithm.Config) if is_dataclass(algorithm.Config) else {}
    stock = defaults_of(algorithm.StockConfig)
    added = {name: value for name, value in declared.items() if name not in stock}
    changed = {name: value for name, value in declared.items() if name in stock and value != stock[name]}
    return added, changed
