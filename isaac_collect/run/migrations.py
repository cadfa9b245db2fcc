"""Reads what older releases have stored. The rest of run/ knows only the current format.

An older checkpoint is not yet a `Checkpoint`, so the functions here take plain mappings.
`checkpoints.py` defines section, score and yardstick.
"""

from collections.abc import Mapping, Sized
from typing import Any

from isaac_collect.learn.algorithm import Algorithm, stock_keys
from isaac_collect.run.config.schema import snake_case

Stored = Mapping[str, Any]


def migrated_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored run's settings in the current spelling."""
    config = dict(config)
    if config.get("logger") == "both":
        config["logger"] = ["wandb", "tensorboard"]
    if config.get("keep_checkpoints", "all") is None:
        config["keep_checkpoints"] = "all"
    validation = config.get("validation") or {}
    if validation.get("fraction") is not None:  # The rows that it has held out must stay the same.
        config["validation"] = {"by": "rows"} | validation
    if _has_user_class_named_amp(config) and "my_amp" not in config:
        config |= {"my_amp": config.get("amp", {}), "amp": {}}
    return config


def migrated_checkpoint(checkpoint: Stored) -> Any:
    """Return a checkpoint in the current format."""
    if checkpoint["format"] == 1:
        return _from_format_1(checkpoint)
    return checkpoint


def _from_format_1(old: Stored) -> dict[str, Any]:
    """Format 1 had only PPO. Its optimizer's moments get their names when they are loaded, from the policy's order."""
    checkpoint = dict(old)
    ppo = checkpoint.pop("ppo")
    settings = checkpoint.pop("ppo_settings")
    ranks = [
        {"collector": rank["collector"], "rng": rank["rng"], "learners": {"ppo": {"generator": rank["shuffle"]}}}
        for rank in old["ranks"]
    ]
    return checkpoint | {
        "format": 2,
        "learners": {"ppo": ppo | {"optimizer": ppo["optimizer"] | {"kind": settings["optimizer"]}}},
        "learner_settings": {"ppo": settings},
        "ranks": ranks,
    }


def with_learners_renamed(checkpoint: Stored, config: Stored) -> Any:
    """Return the checkpoint, with the state of a user's class called AMP moved to the section `my_amp`."""
    if not _has_user_class_named_amp(config) or "my_amp" in checkpoint["learners"]:
        return checkpoint

    def renamed(by_section: dict[str, Any]) -> dict[str, Any]:
        return {"my_amp" if section == "amp" else section: x for section, x in by_section.items()}

    return {
        **checkpoint,
        "learners": renamed(checkpoint["learners"]),
        "learner_settings": renamed(checkpoint["learner_settings"]),
        "ranks": [rank | {"learners": renamed(rank["learners"])} for rank in checkpoint["ranks"]],
    }


def _has_user_class_named_amp(config: Stored) -> bool:
    """In older releases such a class had the section `amp`, which belongs to the stock AMP."""
    names = [config.get("algorithm"), *(config.get("reward_models") or ())]
    return any(snake_case(str(name)) == "amp" for name in names)


def saved_score(checkpoint: Stored) -> str:
    """Return the metric that the checkpoint's best return is of. Older releases had only one."""
    return checkpoint["progress"].get("score", "episode_return")


def saved_yardstick(checkpoint: Stored) -> dict[str, str]:
    """Return the parts of the yardstick that the checkpoint has. Older releases saved fewer, or none."""
    return checkpoint["progress"].get("yardstick", {})


def add_missing_yardstick(checkpoint: Stored, scored_settings: str) -> None:
    """Give a checkpoint without a yardstick the part that its run's config tells."""
    checkpoint["progress"].setdefault("yardstick", {"settings": scored_settings})


def saved_teacher_weights(checkpoint: Stored) -> Any:
    """Return the weights of the teacher's actor. Older releases kept them only in the algorithm's state, if at all."""
    return checkpoint.get("teacher") or next(iter(checkpoint["learners"].values())).get("teacher", {})


def saved_stock_keys(checkpoint: Stored, section: str, saved: Stored, learner: Algorithm) -> set[str]:
    """Return the keys of `saved`, the state in that section, which a stock class wrote.

    Older releases did not note them. Under a stock base class, only a key that `learner` has too is then the user's.
    """
    if "stock_keys" in checkpoint:
        return set(checkpoint["stock_keys"][section])
    if stock_keys(learner):
        return saved.keys() - learner.state_dict().keys()
    return set()


def redone_iterations_without_counter(dropped_lines: Sized) -> int:
    """Return how many iterations have run more than once. Older runs have only the lines that were set aside."""
    return len(dropped_lines)


def describes_other_inputs(deployment: Stored, vector_keys: list[tuple[str, ...]]) -> bool:
    """Return whether the metadata describes observations that the actor does not read.

    Older releases left no mark, and described the group `actor` whatever the policy read.
    """
    return not deployment.get("describes_the_actor") and vector_keys != [("actor",)]
