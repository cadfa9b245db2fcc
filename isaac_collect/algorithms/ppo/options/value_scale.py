"""The scale of the critic's values: `normalize_value`, and a guard against spikes."""

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.guards import is_finite_and_not_outlier, without_spikes
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.minibatches import Minibatches
from isaac_collect.policy.layers import ValueNormalizer
from isaac_collect.utils.tensors import select


class SpikeGuard(Extension):
    """Keeps a spike out of the values' running scale, and out of the moments of an optimizer without a gradient clip.

    A spike is a value far beyond those of nearly all envs. See `spike_limit` in `guards.py`.
    """

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        entries["valid"] = entries["valid"] & is_finite_and_not_outlier(batch["steps", "value"])
        if "value_target" in entries:
            entries["value_target"] = self._bounded(entries["value_target"])
        return entries

    def _bounded(self, value_target: Tensor) -> Tensor:
        """Clamps a spike to the most extreme of the other envs' targets, so it still draws the critic its way."""
        is_ordinary = is_finite_and_not_outlier(value_target).all(1)
        limit = select(is_ordinary, value_target.abs(), 0.0).amax()
        cut_down = without_spikes(value_target.flatten(1)).view_as(value_target)  # for when every env has a spike
        return torch.where(is_ordinary.any(), value_target.clamp(-limit, limit), cut_down)


class RestatedValues(Extension):
    """Fits the old values and the targets to the updated running scale, by `ValueNormalizer.restated`."""

    def __init__(self, normalizer: ValueNormalizer) -> None:
        self._normalizer = normalizer

    def rescale(self, minibatches: Minibatches) -> None:
        columns = [minibatches.column("old_value"), minibatches.column("value_target")]
        for column, restated in zip(columns, self._normalizer.restated(*columns)):
            column.copy_(restated)


class NormalizedValues(RestatedValues):
    """Updates the running scale of the critic's values, and then puts the old values and the targets into it."""

    measured = ("old_value", "value_target")

    def update_running_stats(self, moments: Tensor) -> None:
        self._normalizer.update(*moments)
