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
    model_of,
    models_of,
    normalizer_of,
    read_normalizer,
    write_normalizer,
)
from isaac_collect.policy.actor_critic import networks_of
from isaac_collect.policy.network import StockNetwork, in_eval_mode
from isaac_collect.run.trainer import Trainer
from isaac_collect.utils.objects import is_plain
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.ranks import broadcast_from_main
from isaac_collect.utils.rng import forked_rng

# Attributes whose names end like this freeze a normaliser. `read` follows them, so they may change.
_FREEZING_SUFFIXES = ("training", "until", "obs_normalization")


class SharedState:
    """Syncs the optimizer's state, the learning rates, the normalisers and RND between rsl_rl's algorithm and ours.

    `read` copies from rsl_rl's objects, and `write` copies to them.
    """

    def __init__(self, algorithm: Any, trainer: Trainer, teacher: Any) -> None:
        self._rsl_algorithm = algorithm
        self._trainer = trainer
        self._teachers = [] if teacher is None else [teacher.actor]
        if teacher is None:
            networks = networks_of(trainer.policy)
        else:
            networks = {"student": trainer.policy.actor, "teacher": teacher.actor}
        self._actor = model_of(algorithm, next(iter(networks)))
        self._normalizers = {name: n.normalizer for name, n in networks.items() if n.normalizer is not None}
        # rsl_rl's models that our own layers stand in for, on the same parameters. Any other model runs as it is.
        self._mapped_models = [model_of(algorithm, name) for name, n in networks.items() if isinstance(n, StockNetwork)]
        self._structure = self._module_and_parameter_ids()
        modules = [module for model in self._mapped_models for module in model.modules()]
        self._plain_attributes = [(vars(module), _plain_attributes_of(module)) for module in modules]
        self._optimizer = algorithm.optimizer  # the one whose moments we have
        self._rate = algorithm.optimizer.defaults["lr"]  # the last one that both sides agreed on
        self._group_options: Any = None  # each group's (rate factor, weight decay) when last read
        self._has_unwritten_updates = False  # whether we have learned since the last `write`
        self.may_have_changed = True  # The script's code has run since the last `read`, and may have loaded something.
        self._distribution_patch = ExitStack()

    def _module_and_parameter_ids(self) -> list[int]:
        models = models_of(self._rsl_algorithm)
        layers = [module for model in self._mapped_models for module in model.modules()]
        return list(map(id, [*models, *layers, *(p for model in models for p in model.parameters())]))

    def models_have_changed(self) -> bool:
        """Whether the script has changed a module, a parameter or an attribute that our networks were built from."""
        is_same = all(now.get(name) == x for now, before in self._plain_attributes for name, x in before.items())
        return not is_same or self._module_and_parameter_ids() != self._structure

    def check(self) -> None:
        """Raises unless rsl_rl's optimizer holds exactly the trainable parameters."""
        check_parameters(self._rsl_algorithm.optimizer, self._trainer.policy, *self._teachers)

    def begin(self) -> None:
        """Starts a call of `learn`, and restores a loaded learning rate.

        rsl_rl 3 loads only the optimizer's rate, which its adaptive schedule would overwrite with the algorithm's.
        """
        rsl_algorithm = self._rsl_algorithm
        rates = {group["lr"] for group in rsl_algorithm.optimizer.param_groups}
        is_scheduled = self._is_adaptive() and rsl_algorithm.learning_rate == self._rate
        if is_scheduled and rsl_algorithm.optimizer.state and len(rates) == 1:
            rsl_algorithm.learning_rate = rates.pop()
        self.may_have_changed = True

    def broadcast_from_main(self) -> None:
        """Broadcasts the first rank's policy, teacher and RND model to all ranks."""
        modules = [self._trainer.policy, *self._teachers]
        rnd = self._trainer.learners.get("rnd")
        if rnd:
            modules.append(rnd.model)
        broadcast_from_main(*modules)
        self._has_unwritten_updates = True

    def read(self) -> None:
        """Copies what the script may have changed in rsl_rl's objects into our learners."""
        rsl_algorithm = self._rsl_algorithm
        if self.may_have_changed or rsl_algorithm.optimizer is not self._optimizer:
            self.write()
            self._read_state()
        self._read_rates()
        for name, normalizer in self._normalizers.items():
            normalizer.is_frozen = is_frozen(rsl_algorithm, name, normalizer.count)

    def _read_state(self) -> None:
        """Copies the optimizer's moments, the normalisers and RND's state from rsl_rl."""
        rsl_algorithm = self._rsl_algorithm
        trainer = self._trainer
        parameters = dict(trainer.policy.named_parameters())
        self._optimizer = rsl_algorithm.optimizer
        self._group_options = None
        self.may_have_changed = False
        moments = read_optimizer(rsl_algorithm.optimizer, parameters)
        trainer.algorithm.load_moments(moments)
        # torch counts Adam's steps per parameter. Ours has one count, and an offset for each parameter.
        steps = steps_of(rsl_algorithm.optimizer, parameters)
        trainer.algorithm.flat_optimizer.vary("extra_steps", {name: n - moments["step"] for name, n in steps.items()})
        for name, normalizer in self._normalizers.items():
            read_normalizer(normalizer, normalizer_of(rsl_algorithm, name))
        rnd = trainer.learners.get("rnd")
        if rnd:
            read_rnd(rnd.model, rsl_algorithm.rnd)
            rnd.load_moments(
                read_optimizer(optimizer_of_rnd(rsl_algorithm), dict(rsl_algorithm.rnd.named_parameters()))
            )

    def _read_rates(self) -> None:
        """Copies the learning rate, and each parameter group's rate factor and weight decay, from rsl_rl."""
        rsl_algorithm = self._rsl_algorithm
        algorithm = self._trainer.algorithm
        is_adaptive = self._is_adaptive()
        groups = [(group["lr"], group["weight_decay"]) for group in rsl_algorithm.optimizer.param_groups]
        if is_adaptive:  # That schedule overwrites the rate of each group with the algorithm's.
            rate = float(rsl_algorithm.learning_rate)
        else:
            group_rates = [group_rate for group_rate, _ in groups]
            rate = float(max(group_rates))
        ranks = self._trainer.ranks
        if is_adaptive and ranks.world_size > 1:  # rsl_rl goes by the first rank's rate.
            rate = float(ranks.sum(torch.full((), rate * ranks.is_main, dtype=torch.float64, device=ranks.device)))
        if rate != self._rate or self._group_options is None:
            algorithm.learning_rate = self._rate = rate
        if is_adaptive or not rate:
            relative = [(1.0, decay) for _, decay in groups]
        else:
            relative = [(float(group_rate) / rate, decay) for group_rate, decay in groups]
        if relative != self._group_options:
            self._group_options = relative
            parameters = dict(self._trainer.policy.named_parameters())
            factors, decays = zip(*relative)
            algorithm.flat_optimizer.vary("rate_factor", options_of(rsl_algorithm.optimizer, parameters, factors))
            algorithm.flat_optimizer.vary("weight_decay", options_of(rsl_algorithm.optimizer, parameters, decays))
        rnd = self._trainer.learners.get("rnd")
        if rnd:
            rnd.learning_rate = optimizer_of_rnd(rsl_algorithm).param_groups[0]["lr"]

    def _is_adaptive(self) -> bool:
        return (
            getattr(self._rsl_algorithm, "schedule", None) == "adaptive" and self._rsl_algorithm.desired_kl is not None
        )

    def note_update(self, rate: float) -> None:
        """Writes the normalisers and the learning rate after an update. The rest waits for `write`."""
        self._has_unwritten_updates = True
        self._write_normalizers()  # The env's code may call the actor at any time.
        self._optimizer._opt_called = True  # torch's schedulers warn otherwise.
        if self._is_adaptive() or rate != self._rate:
            self._rate = self._rsl_algorithm.learning_rate = rate
            for group, (factor, _) in zip(self._optimizer.param_groups, self._group_options):
                group["lr"] = rate * factor

    def write(self) -> None:
        """Copies the optimizer's moments, the normalisers and RND's state to rsl_rl, if they have changed."""
        if not self._has_unwritten_updates:
            return
        self._has_unwritten_updates = False
        rsl_algorithm = self._rsl_algorithm
        trainer = self._trainer
        optimizer = trainer.algorithm.flat_optimizer
        parameters = dict(trainer.policy.named_parameters())
        write_optimizer(self._optimizer, parameters, optimizer.state_dict(), optimizer.varied("extra_steps"))
        self._write_normalizers()
        rnd = trainer.learners.get("rnd")
        if rnd:
            write_rnd(rnd.model, rsl_algorithm.rnd)
            parameters = dict(rsl_algorithm.rnd.named_parameters())
            write_optimizer(optimizer_of_rnd(rsl_algorithm), parameters, rnd.flat_optimizer.state_dict())

    def _write_normalizers(self) -> None:
        for name, normalizer in self._normalizers.items():
            if name != "teacher":
                write_normalizer(normalizer, normalizer_of(self._rsl_algorithm, name))

    def sync_to_rsl_rl(self) -> None:
        """Brings rsl_rl's objects up to date, before the script's code runs or our learners are built anew."""
        self.write()
        self.may_have_changed = True

    @contextmanager
    def syncing_before_saves(self) -> Iterator[None]:
        """Calls `write` before any save in this context, also one that the env's code or a signal handler asks for."""
        with self._optimizer.register_state_dict_pre_hook(lambda optimizer: self.write()):
            yield

    def show_distribution(self, obs: TensorDict) -> None:
        """Runs rsl_rl's actor once, since scripts log the action std that its last call has left behind."""
        self.hide_distribution()
        actor = self._actor
        is_version_3 = hasattr(self._rsl_algorithm, "policy")
        if is_version_3:
            owner, name = actor, "distribution"
        else:
            owner, name = actor.distribution, "_distribution"
        self._distribution_patch.enter_context(replaced(owner, name, None))
        with torch.no_grad(), forked_rng(self._trainer.env.device), in_eval_mode(actor):
            if is_version_3:
                actor.act(obs)
            else:
                actor(obs, stochastic_output=True)
            actor.reset()

    def hide_distribution(self) -> None:
        """Undoes `show_distribution`. Otherwise a graph that holds the model would count as stale."""
        self._distribution_patch.close()


def _plain_attributes_of(module: torch.nn.Module) -> dict[str, Any]:
    """Returns copies of a module's plain attributes, without those that freeze a normaliser."""
    attributes = vars(module).items()
    return {name: copy.copy(x) for name, x in attributes if is_plain(x) and not name.endswith(_FREEZING_SUFFIXES)}


class UnusedStorage:
    """Frees the observations in rsl_rl's rollout storage, which nothing fills, and notices any access to that storage.

    An access restores the storage, sets `was_accessed` and calls `on_use`.
    """

    def __init__(self, storage: Any) -> None:
        self.was_accessed = False
        self.on_use: Callable[[], None] = lambda: None
        self._storage = storage
        self._storage_class = type(storage)
        self._attributes = vars(storage)
        stored = self._attributes.get("observations")
        if isinstance(stored, TensorDict):
            # One expanded zero keeps the shapes, and takes no memory.
            storage.observations = stored.apply(lambda x: x.new_zeros(()).expand(x.shape))

        def notice_access(storage: Any, name: str) -> Any:
            if not name.startswith("__") or name == "__reduce_ex__":  # A copy or a pickle counts as an access.
                self.was_accessed = True
                self.restore()
                self.on_use()
            return object.__getattribute__(storage, name)

        # Python looks `__getattribute__` up on the class, so the storage gets a subclass of its own.
        storage.__class__ = type(
            self._storage_class.__name__, (self._storage_class,), {"__getattribute__": notice_access}
        )

    @torch.inference_mode(False)
    def restore(self) -> None:
        """Gives the storage its class and its memory back."""
        if type(self._storage) is not self._storage_class:
            self._storage.__class__ = self._storage_class
            stored = self._attributes.get("observations")
            if isinstance(stored, TensorDict):
                self._attributes["observations"] = stored.apply(lambda x: x.new_zeros(x.shape))
