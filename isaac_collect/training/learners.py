"""From a config to its learners: the algorithm first, and then any reward models."""

import inspect
import io
import warnings
from typing import Any

import torch
from tensordict import TensorDict

from isaac_collect.algorithms.amp import AMP, AMPConfig
from isaac_collect.algorithms.ppo_config import PPOConfig
from isaac_collect.algorithms.rnd import RND
from isaac_collect.errors import UsageError, import_callable
from isaac_collect.learn.mirror import SymmetryConfig, find_mirror_function
from isaac_collect.policy.rsl_rl_config import qualified
from isaac_collect.resets.motions import read_clips
from isaac_collect.training.config import ALGORITHMS, TrainConfig, section_of

_METHODS = ("update", "state_dict", "load_state_dict")
_SHARED_WITH_RND = ("num_learning_epochs", "num_mini_batches")


def learner_class(name: str, *more_methods: str) -> Any:
    kind = ALGORITHMS.get(name) or import_callable("algorithm", name)
    if missing := [method for method in (*_METHODS, *more_methods) if not hasattr(kind, method)]:
        raise UsageError(f"{name} is no learner: it lacks {', '.join(missing)}. Add that, or derive from ic.Learner.")
    return kind


def has_graphs(learner: Any) -> bool:
    return hasattr(learner, "capture") and hasattr(learner, "executors")


def family_of(algorithm: str) -> str | None:
    """The built-in algorithm that it is, or derives from."""
    kind = learner_class(algorithm)
    return next((name for name, base in ALGORITHMS.items() if isinstance(kind, type) and issubclass(kind, base)), None)


def learner_settings(config: TrainConfig) -> dict[str, dict[str, Any]]:
    """By section. A class that derives from PPO also gets `ppo.*`, and likewise for the other algorithms."""
    own = section_of(config.algorithm)
    sections: dict[str, Any] = {own: {}}
    if config.uses_amp:  # First of the reward models, since it scales the task's reward and should not scale theirs.
        sections["amp"] = config.amp
    sections |= {section_of(name): {} for name in config.reward_models} | config.learners
    if family := family_of(config.algorithm):
        # Options that are off are not passed, since a subclass may have an argument of such a name.
        unset = [name for name in PPOConfig.OPTIONS if getattr(config, family).get(name) == getattr(PPOConfig, name)]
        sections[own] = {name: x for name, x in getattr(config, family).items() if name not in unset} | sections[own]
    if family == "ppo" and (rnd := sections[own].pop("rnd_cfg", None)) is not None:
        sections["rnd"] = {name: sections[own][name] for name in _SHARED_WITH_RND} | rnd
    if family == "ppo" and "linear" in (x.get("schedule") for x in (config.ppo, config.ppo.get("critic_cfg") or {})):
        sections[own]["decay_iterations"] = sections[own].get("decay_iterations") or max(config.iterations, 1)
    return sections


def check_learners(config: TrainConfig) -> None:
    """Before a simulator takes its time to start."""
    learner_class(config.algorithm)
    for name in config.reward_models:
        learner_class(name, "reward")
    for key, function in {"ppo.extra_loss": config.ppo.get("extra_loss"), "postproc": config.postproc}.items():
        if function is not None:
            import_callable(key, function)
    if (family := family_of(config.algorithm)) and (symmetry := getattr(config, family).get("symmetry_cfg")):
        find_mirror_function(SymmetryConfig.from_settings(symmetry).data_augmentation_func)
    if config.uses_amp and not (amp := AMPConfig.from_settings(config.amp)).is_from_env:
        read_clips(amp.motions, amp.fields, amp.clips)
    if family == "sac" and config.iterations:
        steps = config.iterations * config.num_steps_per_env * config.num_envs
        warm_up = config.sac["num_warmup_transitions"]
        if steps < warm_up:
            warnings.warn(
                f"The run ends after {steps:,} steps, and SAC learns only after {warm_up:,}. Raise iterations, or "
                "lower sac.num_warmup_transitions.",
                stacklevel=1,
            )


def build_learners(config: TrainConfig, policy: Any, fake_batch: TensorDict, seed: int, teacher: Any) -> dict[str, Any]:
    learners, own = {}, section_of(config.algorithm)
    kinds: dict[str, Any] = {"rnd": RND, "amp": AMP}
    kinds |= {section_of(name): learner_class(name) for name in (config.algorithm, *config.reward_models)}
    for section, given in learner_settings(config).items():
        kind = kinds[section]
        settings = {"execution": config.execution, "compile": config.compile, "seed": seed} | given
        if extra_loss := settings.pop("extra_loss", None):
            settings["extra_loss"] = import_callable("ppo.extra_loss", extra_loss)
        if section == own:
            settings |= {"use_mixed_precision": True} if config.precision == "bf16" else {}
            if config.rnn_kernel != "auto" and family_of(config.algorithm) != "sac":
                settings["rnn_kernel"] = config.rnn_kernel
            settings |= {} if teacher is None else {"teacher": teacher}
        try:
            inspect.signature(kind).bind(policy, fake_batch, **settings)
        except TypeError as error:
            raise UsageError(
                f"{qualified(kind)} is called with the policy, the fake batch and {', '.join(settings)}, but: {error}. "
                f"Mend its arguments, or the {section}.* settings."
            ) from error
        learners[section] = learner = kind(policy, fake_batch, **settings)
        if has_graphs(learner):
            learner.capture()
        if not kind.__module__.startswith("isaac_collect."):
            _check_state_loads(qualified(kind), learner.state_dict())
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
