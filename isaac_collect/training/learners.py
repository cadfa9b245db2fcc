"""From a config to its learners: the algorithm first, and then any reward models."""

import inspect
import io
from typing import Any

import torch
from tensordict import TensorDict

from isaac_collect.algorithms.ppo import PPO
from isaac_collect.errors import UsageError, import_callable
from isaac_collect.learn.learner import Learner
from isaac_collect.training.config import TrainConfig, section_of

_BUILT_IN = {"ppo": PPO}
_METHODS = ("update", "state_dict", "load_state_dict")


def learner_class(name: str, *more_methods: str) -> Any:
    kind = _BUILT_IN.get(name) or import_callable("algorithm", name)
    if missing := [method for method in (*_METHODS, *more_methods) if not hasattr(kind, method)]:
        raise UsageError(f"{name} is no learner: it lacks {', '.join(missing)}. Add that, or derive from ic.Learner.")
    return kind


def is_ppo(name: str) -> bool:
    return issubclass(learner_class(name), PPO)


def learner_settings(config: TrainConfig) -> dict[str, dict[str, Any]]:
    """By section. A class that derives from PPO also gets `ppo.*`."""
    sections: dict[str, Any] = {
        section_of(name): {} for name in (config.algorithm, *config.reward_models)
    } | config.learners
    if is_ppo(config.algorithm):
        sections[section_of(config.algorithm)] = config.ppo | sections[section_of(config.algorithm)]
    return sections


def check_learners(config: TrainConfig) -> None:
    """Before a simulator takes its time to start."""
    learner_class(config.algorithm)
    for name in config.reward_models:
        learner_class(name, "reward")
    for key, function in {"ppo.extra_loss": config.ppo.get("extra_loss"), "postproc": config.postproc}.items():
        if function is not None:
            import_callable(key, function)


def build_learners(config: TrainConfig, policy: Any, fake_batch: TensorDict, seed: int) -> dict[str, Any]:
    learners, sections = {}, learner_settings(config)
    for name in (config.algorithm, *config.reward_models):
        kind, section = learner_class(name), section_of(name)
        settings = {"execution": config.execution, "compile": config.compile, "seed": seed} | sections[section]
        if extra_loss := settings.pop("extra_loss", None):
            settings["extra_loss"] = import_callable("ppo.extra_loss", extra_loss)
        if name == config.algorithm:
            settings |= {"use_mixed_precision": True} if config.precision == "bf16" else {}
            settings |= {"rnn_kernel": config.rnn_kernel} if config.rnn_kernel != "auto" else {}
        try:
            inspect.signature(kind).bind(policy, fake_batch, **settings)
        except TypeError as error:
            raise UsageError(
                f"{name} is called with the policy, the fake batch and {', '.join(settings)}, but: {error}. "
                f"Mend its arguments, or the {section}.* settings."
            ) from error
        learners[section] = learner = kind(policy, fake_batch, **settings)
        if isinstance(learner, Learner):
            learner.capture()
        if name not in _BUILT_IN:
            _check_state_loads(name, learner.state_dict())
    return learners


def _check_state_loads(name: str, state: Any) -> None:
    """Now, and not when the run is to be resumed."""
    try:
        torch.save(dict(state), content := io.BytesIO())
        torch.load(io.BytesIO(content.getvalue()), weights_only=True)
    except Exception as error:
        raise UsageError(
            f"A checkpoint cannot hold the state_dict() of {name}. Return a dict of tensors, numbers, text and lists."
        ) from error
