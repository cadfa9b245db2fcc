"""What a new run's learners get from the run that `init_from=` names."""

import logging
from typing import Any

from isaac_collect.algorithms.sac import SAC
from isaac_collect.errors import UsageError
from isaac_collect.learn.learner import Learner
from isaac_collect.tensors import dotted, flatten
from isaac_collect.training.config import OBJECTIVE, TrainConfig, section_of
from isaac_collect.training.init_from import OurCheckpoint, run_of

# The entries of our own learners' states. `take_over` picks from those, and the rest are a subclass's.
_OURS = {"optimizer", "optimizers", "generator", "memory", "model", "entropy_coef", "updates", "progress"}
_OURS |= {"critic", "teacher"}

log = logging.getLogger("isaac_collect")


def take_over(learners: dict[str, Any], config: TrainConfig, base: Any) -> None:
    algorithm = learners[section_of(config.algorithm)]
    if isinstance(algorithm, Learner) and (moments := base.optimizer_state()):
        algorithm.load_moments(moments)
    states = base.learner_states() if isinstance(base, OurCheckpoint) else {}
    for name, learner in learners.items():
        if hasattr(learner, "take_over"):
            section = next(iter(states), name) if learner is algorithm else name  # Its class may be another.
            learner.take_over(states.get(section, {}))
        if name in states:
            _load_the_users_part(name, learner, states[name])
    trained = ", ".join(name for name in learners if name in states)
    log.info("The weights are from %s%s.", config.init_from, f", with the state of {trained}" * bool(trained))
    if kept := _settings_in_common(config):
        log.info("As in that run: %s", " ".join(kept))


def _load_the_users_part(name: str, learner: Any, saved: dict[str, Any]) -> None:
    ours = _OURS if isinstance(learner, Learner | SAC) else ()
    if theirs := {key: value for key, value in saved.items() if key not in ours}:
        try:
            learner.load_state_dict(dict(learner.state_dict()) | theirs)
        except (RuntimeError, KeyError) as error:
            raise UsageError(
                f"The base run's {name} does not fit this one. Keep the settings that shape it, or give its class "
                f"another name to start it anew.\n{error}"
            ) from error


def _settings_in_common(config: TrainConfig) -> list[str]:
    """Of those that define the objective, and are not our defaults."""
    run = run_of(str(config.init_from))
    before = flatten(run.read_config()) if run else {}
    defaults = flatten(TrainConfig().to_dict())
    sections = (*OBJECTIVE, section_of(config.algorithm), *config.learners)
    now = {key: value for key, value in flatten(config.to_dict()).items() if key[0] in sections}
    return [f"{dotted(key)}={x}" for key, x in now.items() if x != defaults.get(key) and x == before.get(key)]
