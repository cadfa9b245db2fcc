"""Warnings about an update that went wrong."""

import logging
import math
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from isaac_collect.errors import DIVERGED
from isaac_collect.policy.actor_critic import ActorCritic

_SUSPECT_RATIO_ERROR = 0.3  # far beyond the rounding of TF32 and bf16
_SUSPECT_KL = 1.0  # a hundred times the usual target

log = logging.getLogger("isaac_collect")


def signs_of_divergence(stats: Mapping[str, float]) -> str | None:
    if stats["skipped_updates"]:
        return (
            f"{stats['skipped_updates']:.0f} gradient steps were skipped, since the loss or its gradient is not finite"
        )
    if not stats["kl"] < _SUSPECT_KL:
        return f"One update moved the policy by a KL of {stats['kl']:.3g}"
    return None if math.isfinite(stats["value_loss"]) else "The value loss is not finite"


class Alarms:
    """Each kind is logged on its first, second, fourth, eighth... occurrence."""

    _not_captured = ("_counts",)

    def __init__(self, policy: ActorCritic) -> None:
        self._networks = [network for network in (policy.actor, policy.critic) if network.normalizer is not None]
        self._counts = Counter[str]()

    def outliers(self) -> list[Tensor]:
        """For each normaliser, the size and the place of its worst outlier. They travel with the statistics."""
        return [torch.stack(network.normalizer.outliers.max(0)) for network in self._networks if network.normalizer]

    def review(self, stats: Mapping[str, float], outliers: list[float]) -> None:
        if stats["first_ratio_error"] > _SUSPECT_RATIO_ERROR and self._is_due("ratio"):
            log.warning(
                "Acting and learning disagree (first_ratio_error %.2g). The batch is old or from another policy, or "
                "the network has dropout or batch norm.",
                stats["first_ratio_error"],
            )
        if (sign := signs_of_divergence(stats)) and self._is_due("divergence"):
            log.warning("%s. %s", sign, DIVERGED)
        found = [entry for entry in zip(self._networks, outliers[::2], outliers[1::2]) if entry[1]]
        if found and self._is_due("outlier"):
            network, size, place = found[0]
            log.warning(
                "A reading of %s lay %.3g from the other envs'. The normaliser took it as less extreme. "
                "If the task has a fault there, clip that term.",
                network.describe_input(int(place)),
                size,
            )

    def _is_due(self, kind: str) -> bool:
        self._counts[kind] += 1
        return self._counts[kind].bit_count() == 1
