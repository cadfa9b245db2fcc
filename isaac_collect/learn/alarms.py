"""Reads an update's statistics from the device, and warns if they show that it went wrong."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from isaac_collect.errors import DIVERGED
from isaac_collect.policy.network import Network

_SUSPECT_RATIO_ERROR = 0.3  # far beyond the rounding of TF32 and bf16
_SUSPECT_KL = 1.0  # a hundred times the usual target

log = logging.getLogger("isaac_collect")


def _is_of_a_learner(name: str, statistic: str) -> bool:
    return name.rpartition("/")[2] == statistic and not name.startswith("env/")


def took_no_step(stats: Mapping[str, float]) -> bool:
    """Whether some learner has skipped every gradient step of its update."""
    return any(math.isnan(norm) for name, norm in stats.items() if _is_of_a_learner(name, "grad_norm"))


def signs_of_divergence(stats: Mapping[str, float]) -> str | None:
    if skipped := sum(count for name, count in stats.items() if _is_of_a_learner(name, "skipped_updates")):
        return f"{skipped:.0f} gradient steps were skipped, since the loss or its gradient is not finite"
    if not stats.get("kl", 0.0) < _SUSPECT_KL:
        return f"One update moved the policy by a KL of {stats['kl']:.3g}"
    return None if math.isfinite(stats.get("value_loss", 0.0)) else "The value loss is not finite"


class Alarms:
    """Each kind is logged on its first, second, fourth, eighth... occurrence."""

    _not_captured = ("_counts",)

    def __init__(self, networks: Sequence[Network]) -> None:
        self._networks = [network for network in networks if network.normalizer is not None]
        self._counts = Counter[str]()

    def read(self, statistics: Mapping[str, Tensor], learning_rate: Tensor) -> dict[str, float]:
        """One host read, which also fetches the size and the place of each normaliser's worst outlier."""
        worst = [x.float() for n in self._networks if n.normalizer for x in n.normalizer.outliers.max(0)]
        values = torch.cat([learning_rate, torch.stack([*statistics.values(), *worst])]).tolist()
        stats = dict(zip(["learning_rate", *statistics], values))
        self._review(stats, values[1 + len(statistics) :])
        return stats

    def _review(self, stats: Mapping[str, float], outliers: list[float]) -> None:
        if stats.get("first_ratio_error", 0.0) > _SUSPECT_RATIO_ERROR and self._is_due("ratio"):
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
