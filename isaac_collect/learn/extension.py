"""The hooks through which an option joins a learner's update."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from isaac_collect.learn.minibatches import Minibatch, Minibatches
from isaac_collect.learn.update import Statistics

Entries = dict[str, Tensor]  # what `prepare` returns


class Extension:
    """An option of a learner, kept off its plain path.

    An update calls the hooks from `before_update` to `after_read` in this order. Those from `prepare` to `add_loss` run
    inside the graphs. The last three of them run for each minibatch, and it is the algorithm's loss that calls them.
    """

    measured: tuple[str, ...] = ()  # the entries whose moments reach `update_running_stats`

    def before_update(self, batch: TensorDict) -> None:
        """Runs before the update, outside the graphs."""

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        """Returns the entries [N, T, ...] for the minibatches, with any changes and additions."""
        return entries

    def update_running_stats(self, moments: Tensor) -> None:
        """Receives the count, sum and sum of squares of each measured entry over all ranks, [len(measured), 3]."""

    def rescale(self, minibatches: Minibatches) -> None:
        """Changes entries in place, through `minibatches.column`, before they are standardised."""

    def outputs(self, minibatch: Minibatch) -> dict[str, Any]:
        """Returns more outputs of networks, for the next two hooks."""
        return {}

    def revise_terms(self, minibatch: Minibatch, outputs: dict[str, Any], terms: Statistics) -> Statistics:
        """Returns the loss's terms, each with one number per sample."""
        return terms

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        """Returns the whole loss, and more statistics."""
        return loss, {}

    def after_update(self, batch: TensorDict) -> None:
        """Runs after the last gradient step, outside the graphs."""

    def statistics(self) -> Statistics:
        """Returns statistics of the update, still on the device."""
        return {}

    def after_read(self, stats: dict[str, float]) -> None:
        """Receives the update's statistics on the host, and may change them."""

    def state_dict(self) -> dict[str, Any]:
        """Returns entries to add to the learner's state."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads those entries from the learner's whole state."""

    def take_over(self, state: Mapping[str, Any]) -> None:
        """Loads what fits from the state of another run's learner, for `init_from=`."""
