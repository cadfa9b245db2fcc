"""Converts an skrl config for PPO or AMP to our settings."""

import math
from typing import Any

from isaac_collect.interop.agent_file import Section

_ACTIVATIONS = ("relu", "elu", "tanh", "sigmoid", "selu", "softplus")
_ACTOR_CLASSES = ("GaussianMixin", "CategoricalMixin", "MultiCategoricalMixin")  # The action space tells which we need.
_SAME_NAMES = (  # AMP's settings that we call as skrl does
    "discriminator_logit_regularization_scale",
    *("discriminator_gradient_penalty_scale", "discriminator_weight_decay_scale"),
)
_NO_EFFECT = (
    "experiment",
    "discriminator_loss_scale",  # The discriminator has its own optimizer here, and Adam ignores a loss's scale.
    "amp_batch_size",  # We draw all reference rows at the start.
    "time_limit_bootstrap",  # skrl bootstraps either way: when it is off, from the next episode's first observation.
)


def convert(agent_config: dict[str, Any], user: dict[str, Any]) -> dict[str, Any]:
    """Returns our settings for an skrl config. Unlike the other converters, it needs nothing from `user`."""
    top = Section(agent_config)
    agent = top.part("agent")
    models = top.part("models")
    trainer = top.part("trainer")
    is_amp = agent.choice("class", "PPO", "AMP") == "AMP"
    agent.ignore(*_NO_EFFECT)
    trainer.ignore("environment_info", "close_environment_at_exit", "disable_progressbar", "headless")
    trainer.choice("class", "SequentialTrainer")
    allowed = [True] if is_amp else [True, False]
    is_separate = models.choice("separate", *allowed)
    # `choice` refuses all but the listed values, so a bare call asserts that a feature we lack is off.
    for name in ("random_timesteps", "learning_starts", "kl_threshold"):
        agent.choice(name, 0)
    _memory_size(top, "memory")  # only to check the section, since `rollouts` gives our size
    steps = agent.count("rollouts")
    clip = agent.number("ratio_clip")
    optimizer = {
        "num_learning_epochs": agent.count("learning_epochs"),
        "num_mini_batches": agent.count("mini_batches"),
        "learning_rate": agent.number("learning_rate"),
        "max_grad_norm": agent.number("grad_norm_clip") or None,
    }
    ppo = {
        "gamma": agent.number("discount_factor"),
        "lam": agent.number("gae_lambda" if "gae_lambda" in agent else "lambda"),
        "clip_param": clip,
        "use_clipped_value_loss": _clips_values(agent, clip),
        "reward_scale": agent.number("rewards_shaper_scale", 1.0),
        "entropy_coef": agent.number("entropy_loss_scale"),
        "value_loss_coef": agent.number("value_loss_scale"),
        "normalize_value": _is_scaled(agent, "value"),
        "joint_grad_norm": True,
    }
    actor = models.part("policy")
    networks = {"actor": _network(actor, "ACTIONS"), "critic": _network(models.part("value"), "ONE")}
    if not is_separate and networks["actor"] != networks["critic"]:
        raise models.refusal("separate", False)
    layers = networks if is_separate else networks["actor"] | {"share_trunk": True}
    policy = _noise(actor) | {
        **layers,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "normalize_obs": _is_scaled(agent, "observation", "state"),
        "normalizer": "skrl",
    }
    settings = {
        "seed": top.take("seed", 0),
        "num_steps_per_env": steps,
        "iterations": math.ceil(trainer.number("timesteps") / steps),
        "stagger": False,
        "policy": policy,
        "ppo": optimizer | ppo | _schedule(agent),
    }
    if is_amp:
        discriminator = _network(models.part("discriminator"), "ONE")
        settings |= {"extras": ["amp_obs"], "amp": optimizer | _amp(top, agent) | discriminator}
    top.finish()
    return settings


def _clips_values(agent: Section, clip: float) -> bool:
    """Whether the value loss is clipped. skrl 1 needs both fields, and skrl 2 goes by `value_clip` alone."""
    if agent.take("clip_predicted_values", True):
        return bool(agent.choice("value_clip", clip, 0))
    agent.ignore("value_clip")
    return False


def _schedule(agent: Section) -> dict[str, Any]:
    options = agent.part("learning_rate_scheduler_kwargs")
    if agent.choice("learning_rate_scheduler", None, "KLAdaptiveLR") is None:
        options.ignore("kl_threshold")
        return {"schedule": "fixed"}
    return {"schedule": "rl_games_standard", "desired_kl": options.number("kl_threshold", 0.008)}


def _amp(top: Section, agent: Section) -> dict[str, Any]:
    if "style_reward_weight" in agent:  # skrl 1 multiplies two numbers.
        style = agent.number("style_reward_weight") * agent.number("discriminator_reward_scale", 2.0)
    else:
        style = agent.number("style_reward_scale")
    task_scale_field = "task_reward_weight" if "task_reward_weight" in agent else "task_reward_scale"
    return {name: agent.number(name) for name in _SAME_NAMES} | {
        "task_reward_scale": agent.number(task_scale_field),
        "style_reward_scale": style,
        "motions": "env",
        "normalize_obs": _is_scaled(agent, "amp_observation", "amp_state"),
        "discriminator_batch_size": agent.take("discriminator_batch_size"),
        "num_reference_rows": _memory_size(top, "motion_dataset"),
        "replay_buffer_capacity": _memory_size(top, "reply_buffer"),  # skrl's spelling
    }


def _is_scaled(agent: Section, *names: str) -> bool:
    """Whether one of the named inputs has a running normaliser. A second name is that of skrl 1."""
    preprocessors = [agent.choice(f"{name}_preprocessor", None, "RunningStandardScaler") for name in names]
    return any(preprocessors)


def _memory_size(top: Section, name: str) -> int:
    memory = top.part(name)
    memory.choice("class", "RandomMemory")
    return memory.take("memory_size", -1)


def _network(model: Section, output: str) -> dict[str, Any]:
    """Returns a model's layers and activation. `output` is skrl's word for its size: "ACTIONS" or "ONE"."""
    if output == "ACTIONS":
        model.choice("class", *_ACTOR_CLASSES)
    else:
        model.choice("class", "DeterministicMixin")
    model.choice("unnormalized_log_prob", True)
    model.choice("output", output)
    stages = model.take("network")
    if not isinstance(stages, list) or len(stages) != 1:
        raise model.refusal("network", stages)
    stage = model.part("network", stages[0])
    stage.ignore("name")
    stage.choice("input", "OBSERVATIONS", "STATES")  # skrl 1 calls observations states.
    return {"hidden_dims": stage.take("layers"), "activation": stage.choice("activations", *_ACTIVATIONS)}


def _noise(actor: Section) -> dict[str, Any]:
    limits = [math.exp(actor.number(name, default)) for name, default in (("min_log_std", -20), ("max_log_std", 2))]
    settings: dict[str, Any] = {
        "init_std": math.exp(actor.number("initial_log_std", 0)),
        "std_type": "log",
        "learn_std": not actor.take("fixed_log_std", False),
    }
    if actor.take("clip_log_std", True):
        settings["std_range"] = limits
    return settings
