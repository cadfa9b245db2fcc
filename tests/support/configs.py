"""Configs and checkpoints as other libraries write them."""

import re

from support import ScriptedEnv


def scripted(num_envs, device):
    return ScriptedEnv.random(num_envs, device=device)


def to_old_layout(saved):
    """As rsl_rl 3 names things."""
    state = {}
    for role in ("actor", "critic"):
        renames = {
            "^mlp": role,
            r"^rnn\.": f"memory_{role[0]}.",
            "^obs_n": f"{role}_obs_n",
            "^distribution.std_param": "std",
        }
        for name, value in saved[f"{role}_state_dict"].items():
            state[next(re.sub(old, new, name) for old, new in renames.items() if re.match(old, name))] = value
    return {"model_state_dict": state, "iter": 2, "infos": None}


def skrl_config():
    def model(kind, output, layers):
        network = [{"name": "net", "input": "OBSERVATIONS", "layers": layers, "activations": "elu"}]
        return {"class": kind, "output": output, "network": network}

    scalers = {f"{name}_preprocessor": "RunningStandardScaler" for name in ("observation", "value", "amp_observation")}
    memories = {"memory": -1, "motion_dataset": 64, "reply_buffer": 70}
    agent = {
        **{"class": "AMP", "rollouts": 5, "learning_epochs": 1, "mini_batches": 1, "discount_factor": 0.9},
        **{"gae_lambda": 0.8, "learning_rate": 1e-3, "grad_norm_clip": 0.0, "ratio_clip": 0.3, "value_clip": 0.3},
        **{"entropy_loss_scale": 0.0, "value_loss_scale": 2.0, "discriminator_loss_scale": 3.0, "amp_batch_size": 32},
        **{"task_reward_scale": 0.3, "style_reward_scale": 1.7, "discriminator_batch_size": 20},
        "discriminator_logit_regularization_scale": 0.11,
        "discriminator_gradient_penalty_scale": 0.7,
        "discriminator_weight_decay_scale": 0.013,
    }
    return {
        "seed": 1,
        "models": {
            "separate": True,
            "policy": model("GaussianMixin", "ACTIONS", [4]) | {"initial_log_std": -1.5, "fixed_log_std": True},
            "value": model("DeterministicMixin", "ONE", [4]),
            "discriminator": model("DeterministicMixin", "ONE", [7, 5]),
        },
        **{name: {"class": "RandomMemory", "memory_size": size} for name, size in memories.items()},
        "agent": agent | scalers | {"experiment": {"write_interval": 0, "checkpoint_interval": 0}},
        "trainer": {"class": "SequentialTrainer", "timesteps": 10, "close_environment_at_exit": False},
    }
