"""Keeps rsl_rl's objects and our learners in step. Parameters are shared, and the rest is copied either way."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tensordict import TensorDict

from isaac_collect.interop.rsl_rl_algorithm import (
    check_parameters,
    optimizer_of_rnd,
    options_of,
    read_optimizer,
    read_rnd,
    steps_of,
    write_optimizer,
    write_rnd,
)
from isaac_collect.interop.rsl_rl_models import (
    is_frozen,
    models_of,
    read_normalizer,
    their_model,
    their_normalizer,
    write_normalizer,
)
from isaac_collect.policy.actor_critic import networks_of
from isaac_collect.policy.network import StockNetwork, in_eval_mode
from isaac_collect.run.trainer import Trainer
from isaac_collect.utils.objects import is_plain
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.ranks import share_rank_zeros
from isaac_collect.utils.rng import forked_rng

_FOLLOWED = ("training", "until", "obs_normalization")  # how the names of attributes end that freeze a normaliser


class SharedState:
    def __init__(self, algorithm: Any, trainer: Trainer, teacher: Any) -> None:
        self._theirs = algorithm
        self._trainer = trainer
        self._teachers = [] if teacher is None else [teacher.actor]
        networks = networks_of(trainer.policy)
        if teacher is not None:
            networks = {"student": trainer.policy.actor, "teacher": teacher.actor}
        self._actor = their_model(algorithm, next(iter(networks)))
        self._normalizers = {name: n.normalizer for name, n in networks.items() if n.normalizer is not None}
        self._mapped = [their_model(algorithm, name) for name, n in networks.items() if isinstance(n, StockNetwork)]
        self._structure = self._structure_now()
        self._numbers = [(vars(module), _numbers_of(module)) for model in self._mapped for module in model.modules()]
        self._optimizer = algorithm.optimizer  # the one whose moments we have
        self._rate = algorithm.optimizer.defaults["lr"]  # the last one that both sides agreed on
        self._groups: Any = None  # the optimizer's settings when we last took them
        self._is_ahead = False  # We have learned since the last `write`.
        self.is_lent = True  # The script's code has run since the last `read`, and may have loaded something.
        self._shown = ExitStack()

    def _structure_now(self) -> list[int]:
        models = models_of(self._theirs)
        layers = [module for model in self._mapped for module in model.modules()]
        return list(map(id, [*models, *layers, *(p for model in models for p in model.parameters())]))

    def models_have_changed(self) -> bool:
        """In what our networks were built from."""
        is_same = all(now.get(name) == x for now, before in self._numbers for name, x in before.items())
        return not is_same or self._structure_now() != self._structure

    def check(self) -> None:
        check_parameters(self._theirs.optimizer, self._trainer.policy, *self._teachers)

    def begin(self) -> None:
        """At the start of `learn`. rsl_rl 3 loads only the optimizer's rate, and its schedule then forgets it."""
        theirs = self._theirs
        rates = {group["lr"] for group in theirs.optimizer.param_groups}
        if self._is_adaptive() and theirs.learning_rate == self._rate and theirs.optimizer.state and len(rates) == 1:
            theirs.learning_rate = rates.pop()
        self.is_lent = True

    def share_rank_zeros(self) -> None:
        rnd = self._trainer.learners.get("rnd")
        share_rank_zeros(self._trainer.policy, *self._teachers, *([rnd.model] if rnd else []))
        self._is_ahead = True

    def read(self) -> None:
        """Take up what the script has changed."""
        theirs = self._theirs
        if self.is_lent or theirs.optimizer is not self._optimizer:
            self.write()
            self._read_state()
        self._read_rates()
        for name, ours in self._normalizers.items():
            ours.is_frozen = is_frozen(theirs, name, ours.count)

    def _read_state(self) -> None:
        theirs = self._theirs
        trainer = self._trainer
        parameters = dict(trainer.policy.named_parameters())
        self._optimizer = theirs.optimizer
        self._groups = None
        self.is_lent = False
        moments = read_optimizer(theirs.optimizer, parameters)
        trainer.algorithm.load_moments(moments)
        steps = steps_of(theirs.optimizer, parameters)
        trainer.algorithm.flat_optimizer.vary("extra_steps", {name: n - moments["step"] for name, n in steps.items()})
        for name, ours in self._normalizers.items():
            read_normalizer(ours, their_normalizer(theirs, name))
        rnd = trainer.learners.get("rnd")
        if rnd:
            read_rnd(rnd.model, theirs.rnd)
            rnd.load_moments(read_optimizer(optimizer_of_rnd(theirs), dict(theirs.rnd.named_parameters())))

    def _read_rates(self) -> None:
        """rsl_rl's adaptive schedule overwrites the rate of each group with the algorithm's own."""
        theirs = self._theirs
        algorithm = self._trainer.algorithm
        is_adaptive = self._is_adaptive()
        groups = [(group["lr"], group["weight_decay"]) for group in theirs.optimizer.param_groups]
        rate = float(theirs.learning_rate if is_adaptive else max(rate for rate, _ in groups))
        ranks = self._trainer.ranks
        if is_adaptive and ranks.world_size > 1:  # It goes by the first rank's.
            rate = float(ranks.sum(torch.full((), rate * ranks.is_main, dtype=torch.float64, device=ranks.device)))
        if rate != self._rate or self._groups is None:
            algorithm.learning_rate = self._rate = rate
        relative = [(1.0 if is_adaptive or not rate else float(own) / rate, decay) for own, decay in groups]
        if relative != self._groups:
            self._groups = relative
            parameters = dict(self._trainer.policy.named_parameters())
            factors, decays = zip(*relative)
            algorithm.flat_optimizer.vary("rate_factor", options_of(theirs.optimizer, parameters, factors))
            algorithm.flat_optimizer.vary("weight_decay", options_of(theirs.optimizer, parameters, decays))
        rnd = self._trainer.learners.get("rnd")
        if rnd:
            rnd.learning_rate = optimizer_of_rnd(theirs).param_groups[0]["lr"]

    def _is_adaptive(self) -> bool:
        return getattr(self._theirs, "schedule", None) == "adaptive" and self._theirs.desired_kl is not None

    def note_update(self, rate: float) -> None:
        self._is_ahead = True
        self._write_normalizers()  # The env's code may call the actor at any time.
        self._optimizer._opt_called = True  # torch's schedulers warn otherwise.
        if self._is_adaptive() or rate != self._rate:
            self._rate = self._theirs.learning_rate = rate
            for group, (factor, _) in zip(self._optimizer.param_groups, self._groups):
                group["lr"] = rate * factor

    def write(self) -> None:
        if not self._is_ahead:
            return
        self._is_ahead = False
        theirs = self._theirs
        trainer = self._trainer
        optimizer = trainer.algorithm.flat_optimizer
        parameters = dict(trainer.policy.named_parameters())
        write_optimizer(self._optimizer, parameters, optimizer.state_dict(), optimizer.varied("extra_steps"))
        self._write_normalizers()
        rnd = trainer.learners.get("rnd")
        if rnd:
            write_rnd(rnd.model, theirs.rnd)
            parameters = dict(theirs.rnd.named_parameters())
            write_optimizer(optimizer_of_rnd(theirs), parameters, rnd.flat_optimizer.state_dict())

    def _write_normalizers(self) -> None:
        for name, ours in self._normalizers.items():
            if name != "teacher":
                write_normalizer(ours, their_normalizer(self._theirs, name))

    def lend(self) -> None:
        """Before the script's code runs, or our learners are built anew."""
        self.write()
        self.is_lent = True

    @contextmanager
    def current_in_any_save(self) -> Iterator[None]:
        """Also in one that the env's code or a signal's handler asks for."""
        with self._optimizer.register_state_dict_pre_hook(lambda optimizer: self.write()):
            yield

    def show_distribution(self, obs: TensorDict) -> None:
        """Scripts log the deviation that the actor's last call has left behind."""
        self.hide_distribution()
        actor = self._actor
        is_version_3 = hasattr(self._theirs, "policy")
        owner, name = (actor, "distribution") if is_version_3 else (actor.distribution, "_distribution")
        self._shown.enter_context(replaced(owner, name, None))
        with torch.no_grad(), forked_rng(self._trainer.env.device), in_eval_mode(actor):
            if is_version_3:
                actor.act(obs)
            else:
                actor(obs, stochastic_output=True)
            actor.reset()

    def hide_distribution(self) -> None:
        """A graph that holds the model would take it for a change."""
        self._shown.close()


def _numbers_of(module: torch.nn.Module) -> dict[str, Any]:
    own = vars(module).items()
    return {name: copy.copy(x) for name, x in own if is_plain(x) and not name.endswith(_FOLLOWED)}


class UnusedStorage:
    """rsl_rl's room for a rollout, which nothing fills. It takes no memory until someone reaches for it."""

    def __init__(self, storage: Any) -> None:
        self.is_wanted = False
        self.on_use: Callable[[], None] = lambda: None
        self._storage = storage
        self._kind = type(storage)
        self._attributes = vars(storage)
        stored = self._attributes.get("observations")
        if isinstance(stored, TensorDict):
            storage.observations = stored.apply(lambda x: x.new_zeros(()).expand(x.shape))

        def attribute(storage: Any, name: str) -> Any:
            if not name.startswith("__") or name == "__reduce_ex__":
                self.is_wanted = True
                self.restore()
                self.on_use()
            return object.__getattribute__(storage, name)

        storage.__class__ = type(self._kind.__name__, (self._kind,), {"__getattribute__": attribute})

    @torch.inference_mode(False)
    def restore(self) -> None:
        if type(self._storage) is not self._kind:
            self._storage.__class__ = self._kind
            stored = self._attributes.get("observations")
            if isinstance(stored, TensorDict):
                self._attributes["observations"] = stored.apply(lambda x: x.new_zeros(x.shape))
