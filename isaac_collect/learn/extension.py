"""The hooks through which an option joins a learner's update."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict
from torch import Tensor

from isaac_collect.learn.minibatches import Minibatch, Minibatches
from isaac_collect.learn.update import Statistics

if TYPE_CHECKING:
    from isaac_collect.learn.learner import Learner

Entries = dict[str, Tensor]  # what `prepare` returns


class Extension:
    """An option of a learner, kept off its plain path. The hooks are called in this order."""

    measured: tuple[str, ...] = ()  # entries whose count, sum and sum of squares over all ranks reach `take_in`

    def before_update(self, batch: TensorDict) -> None:
        """Outside the graphs."""

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        return entries

    def take_in(self, moments: Tensor) -> None:
        pass

    def rescale(self, minibatches: Minibatches) -> None:
        pass

    def outputs(self, minibatch: Minibatch) -> dict[str, Any]:
        """More outputs of networks, for the next two hooks."""
        return {}

    def revise_terms(self, minibatch: Minibatch, outputs: dict[str, Any], terms: Statistics) -> Statistics:
        """The loss's terms, with one number for each sample."""
        return terms

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        """The whole loss, and more statistics."""
        return loss, {}

    def after_update(self, batch: TensorDict) -> None:
        """Outside the graphs."""

    def statistics(self) -> Statistics:
        return {}

    def after_read(self, stats: dict[str, float]) -> None:
        """With the update's statistics, on the host."""

    def learners(self) -> list["Learner"]:
        """Those that it drives."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """Entries for the learner's own."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    def take_over(self, state: Mapping[str, Any]) -> None:
        pass
