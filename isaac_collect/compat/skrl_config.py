"""An skrl config for AMP, as our settings."""

import math
from typing import Any

from isaac_collect.compat.agent_fields import Section

_ACTIVATIONS = ("relu", "elu", "tanh", "sigmoid", "selu", "softplus")
_SAME_NAMES = (
    *("task_reward_scale", "style_reward_scale", "discriminator_logit_regularization_scale"),
    *("discriminator_gradient_penalty_scale", "discriminator_weight_decay_scale"),
)
_NO_EFFECT = (
    "experiment",
    "discriminator_loss_scale",  # Adam cancels it.
    "amp_batch_size",  # We draw all reference rows at the start.
    "clip_predicted_values",  # skrl 2 goes by `value_clip` alone.
    "time_limit_bootstrap",  # skrl bootstraps either way: when it is off, from the next episode's first observation.
)


def convert(agent_config: dict[str, Any], user: dict[str, Any]) -> dict[str, Any]:
    top = Section(agent_config)
    agent, models, trainer = top.part("agent"), top.part("models"), top.part("trainer")
    if (kind := agent.take("class")) != "AMP":
        raise agent.refusal("class", kind)
    agent.ignore(*_NO_EFFECT)
    trainer.ignore("environment_info", "close_environment_at_exit", "disable_progressbar")
    trainer.choice("class", "SequentialTrainer")
    models.choice("separate", True)
    for name in ("random_timesteps", "learning_starts"):
        agent.choice(name, 0)
    _memory_size(top, "memory")
    steps, clip = agent.count("rollouts"), agent.number("ratio_clip")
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
        "use_clipped_value_loss": bool(agent.choice("value_clip", clip, 0)),
        "entropy_coef": agent.number("entropy_loss_scale"),
        "value_loss_coef": agent.number("value_loss_scale"),
        "normalize_value": _is_scaled(agent, "value"),
        "schedule": "fixed",
        "joint_grad_norm": True,
    }
    amp = {name: agent.number(name) for name in _SAME_NAMES} | {
        "motions": "env",
        "normalize_obs": _is_scaled(agent, "amp_observation"),
        "discriminator_batch_size": agent.take("discriminator_batch_size"),
        "num_reference_rows": _memory_size(top, "motion_dataset"),
        "replay_buffer_capacity": _memory_size(top, "reply_buffer"),
    }
    actor = models.part("policy")
    policy = _noise(actor) | {
        "actor": _network(actor, "GaussianMixin", "ACTIONS"),
        "critic": _network(models.part("value"), "DeterministicMixin", "ONE"),
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "normalize_obs": _is_scaled(agent, "observation"),
        "normalizer": "skrl",
    }
    settings = {
        "seed": top.take("seed", 0),
        "num_steps_per_env": steps,
        "iterations": math.ceil(trainer.number("timesteps") / steps),
        "stagger": False,
        "extras": ["amp_obs"],
        "policy": policy,
        "ppo": optimizer | ppo,
        "amp": optimizer | amp | _network(models.part("discriminator"), "DeterministicMixin", "ONE"),
    }
    top.finish()
    return settings


def _is_scaled(agent: Section, name: str) -> bool:
    return agent.choice(f"{name}_preprocessor", None, "RunningStandardScaler") is not None


def _memory_size(top: Section, name: str) -> int:
    memory = top.part(name)
    memory.choice("class", "RandomMemory")
    return memory.take("memory_size", -1)


def _network(model: Section, kind: str, output: str) -> dict[str, Any]:
    model.choice("class", kind)
    model.choice("output", output)
    if not isinstance(stages := model.take("network"), list) or len(stages) != 1:
        raise model.refusal("network", stages)
    stage = model.part("network", stages[0])
    stage.ignore("name")
    stage.choice("input", "OBSERVATIONS", "STATES")  # skrl 1 calls observations states.
    return {"hidden_dims": stage.take("layers"), "activation": stage.choice("activations", *_ACTIVATIONS)}


def _noise(actor: Section) -> dict[str, Any]:
    limits = [math.exp(actor.number(name, default)) for name, default in (("min_log_std", -20), ("max_log_std", 2))]
    return {
        "init_std": math.exp(actor.number("initial_log_std", 0)),
        "std_type": "log",
        "learn_std": not actor.take("fixed_log_std", False),
    } | ({"std_range": limits} if actor.take("clip_log_std", True) else {})
