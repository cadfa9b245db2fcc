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

NONFINITE = ("skip", "raise")  # the choices of the setting `nonfinite`
_LARGEST_FINITE = 1e19  # Anything larger counts as infinite: its square would overflow.
# Training stops once more than this share of the steps is lost in each of this many rollouts in a row.
_LASTING_SHARE = 0.1
_LASTING_ROLLOUTS = 10
_LOGGED_IN_FULL = 10  # The first warnings are all logged,
_LOG_EVERY = 100  # and then one in so many.
_OVERFLOW = 2**62  # stands for an actor's output that is NaN or infinite
_SUSPECT_OUTPUT = 10_000  # An actor's output of this size hints at divergence.
_LEAST_SPIKE = 1000.0  # A smaller value is never a spike, so that a rare reward is not taken for a fault.
_SPIKE_FACTOR = 100.0  # A spike is a value more than so many times the usual size: see `spike_limit`.
_FEWEST_ENVS = 4  # Fewer envs are too few to compare with each other.
_ENVS_PER_SPIKE = 100  # One env, and one more in so many, may have spikes without raising the usual size.
_SUSPECT_RATIO_ERROR = 0.3  # PPO's ratio starts at 1, and TF32 or bf16 rounding moves it far less than this.
_SUSPECT_KL = 1.0  # a hundred times the usual target

log = logging.getLogger("isaac_collect")


def _is_finite(x: Tensor, leading: int = 1) -> Tensor:
    """Returns which rows of `x` are finite. A row is all but the `leading` dimensions."""
    if x.dim() != leading + 1:
        x = x.reshape(*x.shape[:leading], -1)
    if x.dtype != torch.float32:
        x = x.float()
    return torch.linalg.vector_norm(x, dim=-1) < _LARGEST_FINITE


def largest_output(params: Tensor) -> Tensor:
    """Returns the size of the actor's largest output, as a whole number. A logit of -inf only masks a choice."""
    return params.nan_to_num(_OVERFLOW, _OVERFLOW, 0.0).abs().amax().clamp(max=_OVERFLOW).long()


def _group_name(key: Key) -> str:
    return f"observation group {dotted(key)!r}"


class NonFiniteGuard:
    """Finds NaN and infinity in observations and rewards, and reports where they came from.

    The `screen_*` methods and `note` run on the device, within the graphs. The host reads their `summary` once per
    rollout, and `review` then warns or raises. There is one check for each group in `keys`, one for the reward, and
    one for each other floating-point group. "Broken" means NaN, infinite, or as large as `_LARGEST_FINITE`.

    read: the groups that the networks read. They are checked on every step.
    envs: the env id of each training row. The rows after those are validation envs, which must not end the training.
    """

    _not_captured = ("_lossy_rollouts", "_reports", "dropped_steps")  # what a graph's fingerprint skips

    def __init__(self, env: Env, read: Iterable[Key], nonfinite: str, envs: Tensor | None = None) -> None:
        check_choice("nonfinite", nonfinite, NONFINITE)
        self.keys = [key for key in read if env.spec.obs[key].dtype.is_floating_point]
        self.dropped_steps = 0  # in the last rollout
        self.learner_keys: list[Key] = []  # groups that only a learner reads. They are checked once per rollout.
        self._other_keys = [
            key for key, x in env.spec.obs.items() if x.dtype.is_floating_point and key not in self.keys
        ]
        self._check_names = [*map(_group_name, self.keys), "reward", *map(_group_name, self._other_keys)]
        # [checks, N]: whether each env has passed each check since the last `summary`
        self._is_clean = torch.ones(len(self._check_names), env.num_envs, dtype=torch.bool, device=env.device)
        self._zero = torch.zeros((), device=env.device)
        self._envs = torch.arange(env.num_envs, device=env.device) if envs is None else envs
        self._fatal = nonfinite == "raise"
        self._lossy_rollouts = 0  # in a row
        self._reports = 0

    def screen_into(self, obs: Leaves, into: Leaves) -> list[Tensor]:
        """Copies the observation with broken rows zeroed. Returns, for each of `keys`, which envs [N] are finite."""
        finite = {key: _is_finite(obs[key]) for key in self.keys}
        for key, target in into.items():
            if key in finite:
                torch.where(finite[key].view(-1, *[1] * (target.dim() - 1)), obs[key], self._zero, out=target)
            else:
                target.copy_(obs[key])
        return list(finite.values())

    def screen_reward(self, reward: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the reward with broken values zeroed, and which values are finite."""
        finite = reward.abs() < _LARGEST_FINITE
        return torch.where(finite, reward, self._zero), finite

    def note(self, finite: Tensor) -> None:
        """Records which envs were finite [checks, N]: in each of `keys`, then in the reward."""
        self._is_clean[: len(finite)] &= finite

    def also_check(self, keys: Iterable[Key]) -> None:
        """Adds groups that a learner reads to the checks."""
        self.learner_keys += [key for key in keys if key in self._other_keys and key not in self.learner_keys]

    def screen_learner_groups(self, obs: Leaves, valid: Tensor) -> Tensor:
        """Returns `valid` [T, N] without the steps on which one of `learner_keys` is broken in `obs` [N, T, ...]."""
        for key in self.learner_keys:
            finite = _is_finite(obs[key], 2)
            self._is_clean[len(self.keys) + 1 + self._other_keys.index(key)] &= finite.all(1)
            valid = valid & finite.T
        return valid

    def check_added_reward(self, batch: TensorDict, source: str) -> None:
        """Checks a reward that the user's code has changed since the rollout. It costs a host read."""
        steps = batch["steps"]
        broken = steps["valid"] & ~(steps["reward"].abs() < _LARGEST_FINITE)
        count = int(broken.sum())
        if not count:
            return
        if self._fatal or count > _LASTING_SHARE * broken.numel():
            raise NonFiniteError(f"NaN or infinity in the reward of {count} steps, after {source}. Mend that code.")
        steps["valid"].masked_fill_(broken, False)
        steps["reward"].masked_fill_(broken, 0.0)
        self.dropped_steps += count
        self._report(f"reward after {source}", count)

    def screen_final_obs(self, slots: Leaves, truncated: Tensor) -> Tensor:
        """Returns which steps [T, N] are not time-outs with a broken final observation in `slots` [slots, N, ...].

        Slot s of an env holds the final observation of its s-th time-out in the rollout.
        """
        all_finite = torch.ones_like(truncated)
        slot_of_step = truncated.cumsum(0) - 1
        for key, clean in zip(self.keys, self._is_clean):
            if key in slots:
                finite = _is_finite(slots[key], 2).gather(0, slot_of_step.clamp(0, len(slots[key]) - 1)) | ~truncated
                clean &= finite.all(0)
                all_finite = all_finite & finite
        return all_finite

    def screen_next_obs(self, next_obs: Leaves) -> Tensor:
        """Zeroes the broken rows of `next_obs` [N, T, ...]. Returns which steps [N, T] have none."""
        all_finite = torch.ones_like(self._is_clean[0]).unsqueeze(1)
        for key, clean in zip(self.keys, self._is_clean):
            x = next_obs[key]
            finite = _is_finite(x, 2)
            x.masked_fill_(~finite.view(*finite.shape, *[1] * (x.dim() - 2)), 0.0)
            clean &= finite.all(1)
            all_finite = all_finite & finite
        return all_finite

    def summary(self) -> Tensor:
        """Returns, for each check, how many envs failed it and the first of them. It starts the next count."""
        broken = (~self._is_clean[:, : len(self._envs)]).long()
        self._is_clean.fill_(True)
        return torch.stack([broken.sum(1), self._envs[broken.argmax(1)]], 1).flatten()

    @property
    def summary_size(self) -> int:
        return 2 * len(self._check_names)

    def explain(self, summary: list[int], output: int = 0) -> str:
        """Returns where NaN or infinity was found, or "" if nowhere. Raises if that is fatal.

        `output` is the actor's `largest_output`, which tells a diverged policy from a faulty task.
        """
        places = []
        for name, count, first_env in zip(self._check_names, summary[::2], summary[1::2]):
            if count == 1:
                places.append(f"{name} of env {first_env}")
            elif count > 1:
                places.append(f"{name} of env {first_env} and {count - 1} more")
        if not places:
            return ""
        found = "; ".join(places)
        if output >= _OVERFLOW:
            raise DivergenceError(f"The actor's output is NaN or infinite, although its input is finite. {DIVERGED}")
        if output >= _SUSPECT_OUTPUT:
            found += f". The actor's output reached {output:.0e}, so the cause may be a policy that has diverged"
        if self._fatal:
            raise NonFiniteError(
                f"NaN or infinity in the {found}. Mend the task, or skip such steps with nonfinite=skip."
            )
        return found

    def review(self, summary: list[int], dropped_steps: int, total_steps: int, output: int) -> None:
        """Warns of what a rollout's `summary` shows. Raises if it is fatal, or if too many steps keep being lost."""
        self.dropped_steps = dropped_steps
        if dropped_steps > _LASTING_SHARE * total_steps:
            self._lossy_rollouts += 1
        else:
            self._lossy_rollouts = 0
        found = self.explain(summary, output)
        if not found:
            return
        if self._lossy_rollouts >= _LASTING_ROLLOUTS:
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
    """Returns the size above which a value of x [N, T] is a spike.

    That is a hundred times the size that all but a few envs stay within. With too few envs, steps stand in for them.
    """
    size = finite(x).abs()
    peaks = size.amax(1) if len(size) >= _FEWEST_ENVS else size.flatten()
    usual = peaks.topk(min(len(peaks), 2 + len(peaks) // _ENVS_PER_SPIKE)).values[-1]
    return (_SPIKE_FACTOR * usual).clamp(min=_LEAST_SPIKE)


def is_finite_and_not_outlier(x: Tensor) -> Tensor:
    """Returns which steps [N, T] of x [N, T, ...] are finite and have no spike."""
    if not x.is_floating_point():
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    size = torch.linalg.vector_norm(x.reshape(*x.shape[:2], -1), torch.inf, -1)
    return size <= spike_limit(size)


def without_spikes(x: Tensor) -> Tensor:
    """Returns x [N, T] with each spike cut down to the limit."""
    limit = spike_limit(x)
    return x.clamp(-limit, limit)


def _is_learner_statistic(name: str, statistic: str) -> bool:
    return name.rpartition("/")[2] == statistic and not name.startswith("env/")


def skipped_every_step(stats: Mapping[str, float]) -> bool:
    """Whether some learner has skipped every gradient step of its update."""
    return any(math.isnan(norm) for name, norm in stats.items() if _is_learner_statistic(name, "grad_norm"))


def signs_of_divergence(stats: Mapping[str, float]) -> str | None:
    """Returns a sentence on what in an update's statistics suggests divergence, or None."""
    skipped = sum(count for name, count in stats.items() if _is_learner_statistic(name, "skipped_updates"))
    if skipped:
        return f"{skipped:.0f} gradient steps were skipped, since the loss or its gradient is not finite"
    if not stats.get("kl", 0.0) < _SUSPECT_KL:
        return f"One update moved the policy by a KL of {stats['kl']:.3g}"
    if math.isfinite(stats.get("value_loss", 0.0)):
        return None
    return "The value loss is not finite"


class DivergenceWarnings:
    """Reads a learner's statistics, and warns of signs that training has gone wrong.

    Each kind of warning is logged on its first, second, fourth, eighth... occurrence.
    """

    _not_captured = ("_counts",)

    def __init__(self, networks: Sequence[Network]) -> None:
        self._networks = [network for network in networks if network.normalizer is not None]
        self._counts = Counter[str]()

    def read(self, statistics: Mapping[str, Tensor], learning_rate: Tensor) -> dict[str, float]:
        """Returns the statistics as numbers. The same host read fetches each normaliser's worst outlier."""
        worst: list[Tensor] = []
        for network in self._networks:
            if network.normalizer:
                size, place = network.normalizer.outliers.max(0)
                worst += [size.float(), place.float()]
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
                "A reading of %s lay far from the other envs', by %.3g in its own units. The normaliser took it as "
                "less extreme. If the task has a fault there, clip that term.",
                network.describe_input(int(place)),
                size,
            )

    def _is_due(self, warning: str) -> bool:
        """Counts an occurrence of a warning. Returns whether the count is a power of two."""
        self._counts[warning] += 1
        return self._counts[warning].bit_count() == 1
