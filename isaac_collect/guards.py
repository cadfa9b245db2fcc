"""The guards against bad numbers: NaN and infinity, spikes, and updates that diverge."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.policy.network import Network
from isaac_collect.utils.errors import DIVERGED, DivergenceError, NonFiniteError, check_choice
from isaac_collect.utils.tensors import Key, Leaves, dotted, finite

NONFINITE = ("skip", "raise")
_LARGEST = 1e19  # Anything larger counts as infinite: its square would overflow.
_LASTING_SHARE = 0.1
_LASTING_ROLLOUTS = 10
_LOGGED_IN_FULL = 10
_LOG_EVERY = 100
_OVERFLOW = 2**62  # This and the next are outputs of the actor.
_SUSPECT_OUTPUT = 10_000
_LEAST_SPIKE = 1000.0  # Smaller values always count, so that a rare reward is not taken for a fault.
_FACTOR = 100.0
_FEWEST_ENVS = 4
_ENVS_PER_SPIKE = 100
_SUSPECT_RATIO_ERROR = 0.3  # far beyond the rounding of TF32 and bf16
_SUSPECT_KL = 1.0  # a hundred times the usual target

log = logging.getLogger("isaac_collect")


def _is_finite(x: Tensor, leading: int = 1) -> Tensor:
    """Over all but the `leading` dimensions."""
    rows = x if x.dim() == leading + 1 else x.reshape(*x.shape[:leading], -1)
    return torch.linalg.vector_norm(rows if x.dtype == torch.float32 else rows.float(), dim=-1) < _LARGEST


def largest_output(params: Tensor) -> Tensor:
    """Of the actor, as a whole number. A logit of minus infinity only masks a choice."""
    return params.nan_to_num(_OVERFLOW, _OVERFLOW, 0.0).abs().amax().clamp(max=_OVERFLOW).long()


def _named(key: Key) -> str:
    return f"observation group {dotted(key)!r}"


class NonFiniteGuard:
    _not_captured = ("_sick_rollouts", "_reports", "dropped_steps")

    def __init__(self, env: Env, read: Iterable[Key], nonfinite: str, envs: Tensor | None = None) -> None:
        """`envs` are those of the first rows. The other rows are held out, and must not end the training."""
        check_choice("nonfinite", nonfinite, NONFINITE)
        self.keys = [key for key in read if env.spec.obs[key].dtype.is_floating_point]
        self.dropped_steps = 0  # in the last rollout
        self.of_learners: list[Key] = []  # groups that only a learner reads. They are checked once per rollout.
        self._others = [key for key, x in env.spec.obs.items() if x.dtype.is_floating_point and key not in self.keys]
        self._checked = [*map(_named, self.keys), "reward", *map(_named, self._others)]
        self._clean = torch.ones(len(self._checked), env.num_envs, dtype=torch.bool, device=env.device)
        self._zero = torch.zeros((), device=env.device)
        self._envs = torch.arange(env.num_envs, device=env.device) if envs is None else envs
        self._fatal = nonfinite == "raise"
        self._sick_rollouts = self._reports = 0

    def screen_into(self, obs: Leaves, into: Leaves) -> list[Tensor]:
        """Copy the observation with broken rows zeroed. Returns, for each of `keys`, which envs are finite."""
        finite = {key: _is_finite(obs[key]) for key in self.keys}
        for key, target in into.items():
            if key in finite:
                torch.where(finite[key].view(-1, *[1] * (target.dim() - 1)), obs[key], self._zero, out=target)
            else:
                target.copy_(obs[key])
        return list(finite.values())

    def screen_reward(self, reward: Tensor) -> tuple[Tensor, Tensor]:
        finite = reward.abs() < _LARGEST
        return torch.where(finite, reward, self._zero), finite

    def note(self, finite: Tensor) -> None:
        """Take which envs were finite [checks, N]: in each of `keys`, then in the reward."""
        self._clean[: len(finite)] &= finite

    def also_check(self, keys: Iterable[Key]) -> None:
        self.of_learners += [key for key in keys if key in self._others and key not in self.of_learners]

    def screen_learners_groups(self, obs: Leaves, valid: Tensor) -> Tensor:
        """`valid` [T, N], without the steps on which one of them is broken in `obs` [N, T, ...]."""
        for key in self.of_learners:
            finite = _is_finite(obs[key], 2)
            self._clean[len(self.keys) + 1 + self._others.index(key)] &= finite.all(1)
            valid = valid & finite.T
        return valid

    def check_added_reward(self, batch: TensorDict, source: str) -> None:
        """For a reward that the user's code has changed since the rollout. It costs a host read."""
        steps = batch["steps"]
        broken = steps["valid"] & ~(steps["reward"].abs() < _LARGEST)
        count = int(broken.sum())
        if count and (self._fatal or count > _LASTING_SHARE * broken.numel()):
            raise NonFiniteError(f"NaN or infinity in the reward of {count} steps, after {source}. Mend that code.")
        if count:
            steps["valid"].masked_fill_(broken, False)
            steps["reward"].masked_fill_(broken, 0.0)
            self.dropped_steps += count
            self._report(f"reward after {source}", count)

    def screen_slots(self, slots: Leaves, truncated: Tensor) -> Tensor:
        """Which steps [T, N] are not time-outs with a broken final observation."""
        all_finite = torch.ones_like(truncated)
        slot_of_step = truncated.cumsum(0) - 1
        for key, clean in zip(self.keys, self._clean):
            if key in slots:
                finite = _is_finite(slots[key], 2).gather(0, slot_of_step.clamp(0, len(slots[key]) - 1)) | ~truncated
                clean &= finite.all(0)
                all_finite = all_finite & finite
        return all_finite

    def screen_next_obs(self, next_obs: Leaves) -> Tensor:
        """Zero the broken rows of [N, T, ...]. Returns which steps have none."""
        all_finite = torch.ones_like(self._clean[0]).unsqueeze(1)
        for key, clean in zip(self.keys, self._clean):
            x = next_obs[key]
            finite = _is_finite(x, 2)
            x.masked_fill_(~finite.view(*finite.shape, *[1] * (x.dim() - 2)), 0.0)
            clean &= finite.all(1)
            all_finite = all_finite & finite
        return all_finite

    def summary(self) -> Tensor:
        """For each check, how many envs it broke in and the first of them. Starts the next count."""
        broken = (~self._clean[:, : len(self._envs)]).long()
        self._clean.fill_(True)
        return torch.stack([broken.sum(1), self._envs[broken.argmax(1)]], 1).flatten()

    @property
    def summary_size(self) -> int:
        return 2 * len(self._checked)

    def explain(self, summary: list[int], output: int = 0) -> str:
        """Where NaN or infinity was found, if anywhere. Raises if that is fatal."""
        found = "; ".join(
            f"{what} of env {first}" + (f" and {count - 1} more" if count > 1 else "")
            for what, count, first in zip(self._checked, summary[::2], summary[1::2])
            if count
        )
        if found and output >= _OVERFLOW:
            raise DivergenceError(f"The actor's output is NaN or infinite, although its input is finite. {DIVERGED}")
        if found and output >= _SUSPECT_OUTPUT:
            found += f". The actor's output reached {output:.0e}, so the cause may be a policy that has diverged"
        if found and self._fatal:
            raise NonFiniteError(
                f"NaN or infinity in the {found}. Mend the task, or skip such steps with nonfinite=skip."
            )
        return found

    def review(self, summary: list[int], dropped_steps: int, total_steps: int, output: int) -> None:
        self.dropped_steps = dropped_steps
        self._sick_rollouts = self._sick_rollouts + 1 if dropped_steps > _LASTING_SHARE * total_steps else 0
        found = self.explain(summary, output)
        if not found:
            return
        if self._sick_rollouts >= _LASTING_ROLLOUTS:
            raise NonFiniteError(
                f"NaN or infinity in the {found}. More than {_LASTING_SHARE:.0%} of the steps were lost in each of the "
                f"last {_LASTING_ROLLOUTS} rollouts. Make the task reset envs that blow up, or clip that observation."
            )
        self._report(found, dropped_steps)

    def _report(self, found: str, dropped_steps: int) -> None:
        self._reports += 1
        if self._reports <= _LOGGED_IN_FULL or self._reports % _LOG_EVERY == 0:
            log.warning("NaN or infinity in the %s. %d steps are left out of the update.", found, dropped_steps)


def spike_limit(x: Tensor) -> Tensor:
    """For x [N, T]: a hundred times the size that all but a few envs stay within. With too few envs, steps stand in."""
    size = finite(x).abs()
    reach = size.amax(1) if len(size) >= _FEWEST_ENVS else size.flatten()
    usual = reach.topk(min(len(reach), 2 + len(reach) // _ENVS_PER_SPIKE)).values[-1]
    return (_FACTOR * usual).clamp(min=_LEAST_SPIKE)


def is_sound(x: Tensor) -> Tensor:
    """Which steps of x [N, T, ...] are finite and have no spike."""
    if not x.is_floating_point():
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    size = torch.linalg.vector_norm(x.reshape(*x.shape[:2], -1), torch.inf, -1)
    return size <= spike_limit(size)


def without_spikes(x: Tensor) -> Tensor:
    """x [N, T], with each spike cut down to the limit."""
    limit = spike_limit(x)
    return x.clamp(-limit, limit)


def _is_of_a_learner(name: str, statistic: str) -> bool:
    return name.rpartition("/")[2] == statistic and not name.startswith("env/")


def took_no_step(stats: Mapping[str, float]) -> bool:
    """Whether some learner has skipped every gradient step of its update."""
    return any(math.isnan(norm) for name, norm in stats.items() if _is_of_a_learner(name, "grad_norm"))


def signs_of_divergence(stats: Mapping[str, float]) -> str | None:
    skipped = sum(count for name, count in stats.items() if _is_of_a_learner(name, "skipped_updates"))
    if skipped:
        return f"{skipped:.0f} gradient steps were skipped, since the loss or its gradient is not finite"
    if not stats.get("kl", 0.0) < _SUSPECT_KL:
        return f"One update moved the policy by a KL of {stats['kl']:.3g}"
    if math.isfinite(stats.get("value_loss", 0.0)):
        return None
    return "The value loss is not finite"


class DivergenceWarnings:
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
        sign = signs_of_divergence(stats)
        if sign and self._is_due("divergence"):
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
