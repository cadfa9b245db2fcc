"""Keeps rsl_rl's objects and our learners in step. Parameters are shared, and the rest is copied either way."""

from typing import Any

from isaac_collect.compat import rsl_rl_extensions
from isaac_collect.compat.rsl_rl_algorithm import check_parameters, read_optimizer, write_optimizer
from isaac_collect.compat.rsl_rl_models import SharedNetwork
from isaac_collect.policy.protocol import networks_of
from isaac_collect.training.trainer import Trainer


class SharedState:
    def __init__(self, algorithm: Any, trainer: Trainer, teacher: Any) -> None:
        self._theirs, self._trainer, self._teachers = algorithm, trainer, [] if teacher is None else [teacher.actor]
        self._rate = algorithm.optimizer.defaults["lr"]  # the last one that both sides agreed on

    def read(self) -> None:
        """What `load` may have changed."""
        theirs, trainer = self._theirs, self._trainer
        check_parameters(theirs.optimizer, trainer.policy, *self._teachers)
        trainer.algorithm.load_moments(read_optimizer(theirs.optimizer, dict(trainer.policy.named_parameters())))
        trainer.algorithm.learning_rate = rate = self._their_rate()
        self.write_rate(rate)
        for network in (*networks_of(trainer.policy).values(), *self._teachers):
            if isinstance(network, SharedNetwork):
                network.read_normalizer()
        if rnd := trainer.learners.get("rnd"):
            optimizer = rsl_rl_extensions.optimizer_of_rnd(theirs)
            rsl_rl_extensions.read_rnd(rnd.model, theirs.rnd)
            rnd.load_moments(read_optimizer(optimizer, dict(theirs.rnd.named_parameters())))
            rnd.learning_rate = optimizer.param_groups[0]["lr"]

    def write(self) -> None:
        theirs, trainer = self._theirs, self._trainer
        moments = trainer.algorithm.state_dict()["optimizer"]
        write_optimizer(theirs.optimizer, dict(trainer.policy.named_parameters()), moments)
        for network in networks_of(trainer.policy).values():
            if isinstance(network, SharedNetwork):
                network.write_normalizer()
        if rnd := trainer.learners.get("rnd"):
            optimizer = rsl_rl_extensions.optimizer_of_rnd(theirs)
            rsl_rl_extensions.write_rnd(rnd.model, theirs.rnd)
            write_optimizer(optimizer, dict(theirs.rnd.named_parameters()), rnd.state_dict()["optimizer"])

    def read_rate(self) -> None:
        if (rate := self._their_rate()) != self._rate:
            self._trainer.algorithm.learning_rate = rate

    def write_rate(self, rate: float) -> None:
        self._rate = self._theirs.learning_rate = rate
        for group in self._theirs.optimizer.param_groups:
            group["lr"] = rate

    def _their_rate(self) -> float:
        """rsl_rl has it twice. Its adaptive schedule goes by the attribute, which older versions do not load."""
        theirs = self._theirs
        is_adaptive = getattr(theirs, "schedule", None) == "adaptive" and theirs.desired_kl is not None
        is_set = is_adaptive and theirs.learning_rate != self._rate
        return float(theirs.learning_rate if is_set else theirs.optimizer.param_groups[0]["lr"])
