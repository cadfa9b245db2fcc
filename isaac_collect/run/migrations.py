"""Brings what older releases have stored up to date."""

from typing import Any

from isaac_collect.run.checkpoints import Checkpoint
from isaac_collect.run.config.schema import snake_case


def _from_format_1(old: Checkpoint) -> Checkpoint:
    """It had only PPO. Its optimizer's moments get their names when they are loaded, from the policy's order."""
    checkpoint = dict(old)
    ppo = checkpoint.pop("ppo")
    settings = checkpoint.pop("ppo_settings")
    ranks = [
        {"collector": own["collector"], "rng": own["rng"], "learners": {"ppo": {"generator": own["shuffle"]}}}
        for own in old["ranks"]
    ]
    return checkpoint | {
        "format": 2,
        "learners": {"ppo": ppo | {"optimizer": ppo["optimizer"] | {"kind": settings["optimizer"]}}},
        "learner_settings": {"ppo": settings},
        "ranks": ranks,
    }


def migrated_config(config: dict[str, Any]) -> dict[str, Any]:
    """A stored run's settings, in today's spelling."""
    config = dict(config)
    if config.get("logger") == "both":
        config["logger"] = ["wandb", "tensorboard"]
    if config.get("keep_checkpoints", "all") is None:
        config["keep_checkpoints"] = "all"
    validation = config.get("validation") or {}
    if validation.get("fraction") is not None:  # The rows that it has held out must stay the same.
        config["validation"] = {"by": "rows"} | validation
    if _has_own_amp(config) and "my_amp" not in config:
        config |= {"my_amp": config.get("amp", {}), "amp": {}}
    return config


def _has_own_amp(config: dict[str, Any]) -> bool:
    """A user's class of that name had the section and the state that are now only ours."""
    names = [config.get("algorithm"), *(config.get("reward_models") or ())]
    return any(snake_case(str(name)) == "amp" for name in names)


def with_learners_renamed(checkpoint: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    if not _has_own_amp(config) or "my_amp" in checkpoint["learners"]:
        return checkpoint

    def renamed(by_section: dict[str, Any]) -> dict[str, Any]:
        return {"my_amp" if section == "amp" else section: x for section, x in by_section.items()}

    ranks = [own | {"learners": renamed(own["learners"])} for own in checkpoint["ranks"]]
    return (
        checkpoint | {name: renamed(checkpoint[name]) for name in ("learners", "learner_settings")} | {"ranks": ranks}
    )
