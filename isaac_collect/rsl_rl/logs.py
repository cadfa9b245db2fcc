"""Reports an iteration through the runner's own logger, in the form that its version of rsl_rl expects."""

import importlib
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from isaac_collect.utils.patching import replaced

RECENT_EPISODES = 100  # as in rsl_rl
# Our statistics' names, mapped to those in rsl_rl's loss dict.
_LOSSES = {f"{name}_loss": name for name in ("value", "surrogate", "symmetry", "behavior")} | {"rnd/loss": "rnd"}
# Our statistics that are left out of rsl_rl's loss dict.
_NOT_IN_RSL_RL = (
    *("learning_rate", "action_std", "kl", "clip_fraction", "first_ratio_error", "explained_variance"),
    *("grad_norm", "skipped_updates"),
)


@dataclass
class Report:
    """What one iteration has to log."""

    iterations: range  # all those of this call of `learn`
    iteration: int
    collect_time: float
    learn_time: float
    result: Any  # what rsl_rl's `update` would have returned
    action_std: float
    episodes: dict[str, list[float]]  # of the episodes that ended, under the names of rsl_rl 5's buffers
    terms: dict[str, float]  # the mean of each entry of the env's log
    images: Any  # from the env's log, by name. Only rsl_rl 6 takes them.
    rnd_weight: float | None = None

    def extras(self) -> list[dict[str, torch.Tensor]]:
        """Returns one log with the terms' means, in place of rsl_rl's list of each step's log."""
        if not self.terms:
            return []
        return [{name: torch.tensor([mean]) for name, mean in self.terms.items()}]


class Logs:
    """Logs through the `logger` of a runner of rsl_rl 3.2 to 5. Subclasses serve the other versions."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner

    @property
    def folder(self) -> str | None:
        """The folder for checkpoints, or None on a rank or in a run that saves nothing."""
        logger = self._runner.logger
        if logger.writer is None:
            return None
        return logger.log_dir

    def setting(self, name: str) -> int:
        return self._runner.cfg[name]

    def first_iteration(self) -> int:
        return self._runner.current_learning_iteration

    @contextmanager
    def continuing_in_rsl_rl(self, last: int) -> Iterator[None]:
        """Lets rsl_rl's `learn`, called in this context, continue after iteration `last` with the open writer."""
        self._runner.current_learning_iteration = last + 1
        with self._keep_writer_open():
            yield

    def _keep_writer_open(self) -> Any:
        logger = getattr(self._runner, "logger", None)
        if logger is None:
            return nullcontext()
        return replaced(logger, "init_logging_writer", lambda: None)

    def result_of(self, stats: dict[str, float]) -> Any:
        """Returns our statistics as rsl_rl's `update` would return them, with those of the user's own loss."""
        logged = [name for name in stats if name in _LOSSES or not (name in _NOT_IN_RSL_RL or "rnd/" in name)]
        return {_LOSSES.get(name, name): stats[name] for name in logged}

    def open(self) -> None:
        logger = self._runner.logger
        if hasattr(logger, "init_logging_writer"):  # Until rsl_rl 4, the logger's constructor opens the writer.
            logger.init_logging_writer()

    def write(self, report: Report) -> None:
        logger = self._runner.logger
        for name, values in report.episodes.items():
            getattr(logger, name).extend(values)
        self._log(
            report,
            loss_dict=report.result,
            learning_rate=self._runner.alg.learning_rate,
            action_std=torch.tensor(report.action_std),
            rnd_weight=report.rnd_weight,
        )

    def _log(self, report: Report, **rest: Any) -> None:
        """Calls the logger's `log` by keyword, as rsl_rl does."""
        logger = self._runner.logger
        logger.ep_extras[:] = report.extras()
        logger.log(
            it=report.iteration,
            start_it=report.iterations.start,
            total_it=report.iterations.stop,
            collect_time=report.collect_time,
            learn_time=report.learn_time,
            **rest,
        )

    def close(self, has_failed: bool) -> None:
        logger = self._runner.logger
        method = "abort_logging_writer" if has_failed else "stop_logging_writer"
        if logger.writer is not None and hasattr(logger, method):
            getattr(logger, method)()


class Version6Logs(Logs):
    """Logs for rsl_rl 6, whose `update` returns losses and statistics, and whose runner has iteration callbacks."""

    # rsl_rl 5's buffers, mapped to their keys in the logger's `step_buffers`.
    _BUFFERS = {
        "rewbuffer": "Training/mean_reward",
        "erewbuffer": "Rnd/mean_extrinsic_reward",
        "irewbuffer": "Rnd/mean_intrinsic_reward",
    }

    def first_iteration(self) -> int:
        last = self._runner.current_learning_iteration
        return 0 if last is None else last + 1

    def continuing_in_rsl_rl(self, last: int) -> Any:
        return self._keep_writer_open()

    def result_of(self, stats: dict[str, float]) -> Any:
        losses = super().result_of(stats)
        if "entropy" in losses:
            losses["entropy"] = -losses["entropy"]
        other_stats = {
            "Optimizer/learning_rate": self._runner.alg.learning_rate,
            "Model/mean_policy_std": stats["action_std"],
        }
        if "rnd/weight" in stats:
            other_stats["Rnd/rnd_weight"] = stats["rnd/weight"]
        return losses, other_stats

    def write(self, report: Report) -> None:
        runner = self._runner
        logger = self._runner.logger
        logger.length_buffer.extend(report.episodes["lenbuffer"])
        logger.images.update(report.images)
        for buffer, name in self._BUFFERS.items():
            if buffer in report.episodes:
                logger.step_buffers.setdefault(name, deque(maxlen=RECENT_EPISODES)).extend(report.episodes[buffer])
        losses, stats = report.result
        for callback in runner.iteration_callbacks:
            callback(runner, report.iteration, losses, stats)
        self._log(report, loss_dict=losses, stats_dict=stats)


class Version3Logs(Logs):
    """Logs for rsl_rl 3.0 and 3.1, whose runner logs from the local variables of its `learn`."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._buffers: defaultdict[str, deque] = defaultdict(lambda: deque(maxlen=RECENT_EPISODES))

    @property
    def folder(self) -> str | None:
        return None if self._runner.disable_logs else self._runner.log_dir

    def setting(self, name: str) -> int:
        return getattr(self._runner, name)

    def result_of(self, stats: dict[str, float]) -> Any:
        return {"value_function" if name == "value" else name: x for name, x in super().result_of(stats).items()}

    def open(self) -> None:
        runner = self._runner
        runner._prepare_logging_writer()
        if self.folder is not None:
            paths = importlib.import_module("rsl_rl.utils").store_code_state(self.folder, runner.git_status_repos)
            if runner.logger_type in ("wandb", "neptune"):
                for path in paths:
                    runner.writer.save_file(path)

    def write(self, report: Report) -> None:
        for name, values in report.episodes.items():
            self._buffers[name].extend(values)
        variables = {
            "it": report.iteration,
            "start_iter": report.iterations.start,
            "tot_iter": report.iterations.stop,
            "num_learning_iterations": len(report.iterations),
            "collection_time": report.collect_time,
            "learn_time": report.learn_time,
            "loss_dict": report.result,
            "ep_infos": report.extras(),
        }
        if report.rnd_weight is not None:
            self._runner.alg.rnd.weight = report.rnd_weight
        if self.folder is not None:
            # `log` reads the std from `policy.distribution`. That is put back, or the graphs would count as stale.
            std = torch.tensor([report.action_std])
            with replaced(self._runner.alg.policy, "distribution", torch.distributions.Normal(0, std, False)):
                self._runner.log(variables | self._buffers)

    def close(self, has_failed: bool) -> None:
        pass


def logs_of(runner: Any) -> Logs:
    """Returns the `Logs` for the runner's version of rsl_rl."""
    if not hasattr(runner, "logger"):
        return Version3Logs(runner)
    if hasattr(runner.logger, "step_buffers"):
        return Version6Logs(runner)
    return Logs(runner)
