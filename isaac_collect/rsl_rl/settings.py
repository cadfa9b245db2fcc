"""Our own settings, for a run whose other settings belong to rsl_rl."""

from collections.abc import Sequence
from typing import Any

from isaac_collect.cli.composition import hydra_state
from isaac_collect.cli.layers import Given, resolved
from isaac_collect.cli.settings import check_keys
from isaac_collect.errors import UsageError
from isaac_collect.tensors import dotted, flatten
from isaac_collect.training.config import TrainConfig, learner_sections

KEYS = (
    *("resets", "final_obs", "truncation_wins", "nonfinite", "execution", "compile", "rnn_kernel", "precision"),
    *("step_graphs", "postproc", "algorithm", "ppo.extra_loss"),
)


def read_settings(words: Sequence[str]) -> dict[str, Any]:
    """Plain values, in which paths hold from any folder."""
    if isinstance(words, str) or not all(isinstance(word, str) for word in words):
        raise UsageError('Give isaac_collect\'s settings as a list of words, such as ["final_obs=early"].')
    given, defaults = Given.read(list(words)), TrainConfig().to_dict()
    with hydra_state():
        check_keys(given, defaults)
        settings = resolved(given.merged())
    sections = learner_sections(defaults | settings)
    for path in flatten(settings):
        if dotted(path) not in KEYS and path[0] not in (*KEYS, *sections):
            raise UsageError(
                f"{dotted(path)} is for your script or its agent config to set. Here you can set {', '.join(KEYS)}."
            )
    config_with(settings)
    return settings


def config_with(*layers: dict[str, Any]) -> TrainConfig:
    settings = TrainConfig().to_dict()
    for layer in layers:  # No value is resolved again, since a path may hold a `${`.
        settings |= {key: settings.get(key, {}) | x if isinstance(x, dict) else x for key, x in layer.items()}
    return TrainConfig.from_dict(settings)
