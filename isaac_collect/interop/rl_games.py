"""Converts an rl_games config for PPO with continuous actions to our settings. Defaults are those of rl_games 1.6.5."""

import math
from dataclasses import MISSING
from typing import Any

from isaac_collect.interop.agent_file import Section
from isaac_collect.utils.errors import check_count

_ACTIVATIONS = ("elu", "relu", "tanh", "sigmoid", "selu", "swish", "gelu", "softplus", "None")
_ENDLESS = 1_000_000  # the iterations of a run that has no limit
# Where and how rl_games runs, logs, plays and stops early. `num_actors` is overwritten by Isaac Lab's script.
_BOOKKEEPING = (
    *("name", "full_experiment_name", "train_dir", "env_name", "env_config", "num_actors", "device", "device_name"),
    *("multi_gpu", "print_stats", "use_diagnostics", "games_to_track", "save_best_after", "score_to_win", "player"),
    *("network_path", "log_path", "vecenv_type", "bptt_length", "steps_to_track"),
    *("torch_compile", "seq_len"),  # rl_games itself ignores `seq_len`.
)


def convert(agent: dict[str, Any], user: dict[str, Any]) -> dict[str, Any]:
    """Returns our settings for an rl_games config. `user` has the user's settings, with `num_envs` and `device`."""
    top = Section(agent)
    Section(top.take("pbt", {}), "pbt.").choice("enabled", False)  # Population-based training must be off.
    params = top.part("params")
    params.part("algo").choice("name", "a2c_continuous")
    params.part("model").choice("name", "continuous_a2c_logstd")
    params.ignore("player", "load_checkpoint", "load_path", "torch_threads")  # `load_*` come from a resumed run.
    config = params.part("config")
    env = params.part("env")
    config.ignore(*_BOOKKEEPING)
    config.choice("ppo", True)

    horizon = config.count("horizon_length")
    steps = user.get("num_steps_per_env", horizon)
    check_count("num_steps_per_env", steps)
    shape = (user["num_envs"], steps)
    ppo = _ppo(config)
    ppo |= _optimizer(config, shape) | {"sequence_length": _sequence_length(config, steps)}
    policy = _policy(params.part("network"), config, env)
    if "central_value_config" in config:  # rl_games' name for a separate critic, with its own optimizer
        central = config.part("central_value_config")
        policy |= {"critic": _network(central.part("network"), central), "share_trunk": False}
        policy["auxiliary_value"] = config.take("use_experimental_cv", True)
        ppo["critic_cfg"] = _optimizer(central, shape) | _critic_schedule(central)
        ppo["critic_cfg"]["use_mixed_precision"] = central.take("mixed_precision", False) and _is_gpu(user)
    else:  # rl_games then reads no privileged state.
        policy["obs_groups"]["critic"] = policy["obs_groups"]["actor"]
    clip, stretch = _actions(config, env)
    policy |= stretch
    settings = {
        "seed": params.count("seed", 0, least=0),
        "num_steps_per_env": horizon,
        "iterations": _iterations(config, user["num_envs"] * steps),
        "precision": "bf16" if config.take("mixed_precision", False) and _is_gpu(user) else "fp32",
        "clip_actions": clip,
        "finite_horizon": None if config.take("value_bootstrap", True) else True,
        "stagger": False,
        "policy": policy,
        "ppo": ppo,
    }
    interval = config.take("save_frequency", 0)
    if interval:
        settings["save_interval"] = interval
    top.finish()
    return settings


def _iterations(config: Section, steps_per_iteration: int) -> int:
    """Returns the iterations until the first limit is met. In rl_games, epochs are iterations and frames env steps."""
    limits = config.number("max_epochs", -1), config.number("max_frames", -1) / steps_per_iteration
    return math.ceil(min((limit for limit in limits if limit > 0), default=_ENDLESS))


def _sequence_length(config: Section, steps: int) -> int:
    """Returns the config's sequence length, or the next that divides the rollout, which the user may have changed."""
    wanted = config.count("seq_length", 4)
    return next(length for length in range(min(wanted, steps), steps + 1) if steps % length == 0)


def _is_gpu(user: dict[str, Any]) -> bool:
    """Whether the run is on a GPU, the only place where rl_games mixes precision."""
    return user["device"].startswith("cuda")


def _ppo(config: Section) -> dict[str, Any]:
    is_bound = config.choice("bound_loss_type", "bound", "regularisation") == "bound"
    schedule = config.choice("lr_schedule", "fixed", "adaptive", "linear", "None", "none", "constant", "identity")
    if schedule == "adaptive":
        schedule = "rl_games_" + config.choice("schedule_type", "legacy", "standard")
    elif schedule != "linear":
        schedule = "fixed"
    config.ignore("schedule_type")
    return {
        "gamma": config.number("gamma"),
        "lam": config.number("tau"),  # rl_games' name for GAE's lambda
        "entropy_coef": config.number("entropy_coef"),
        "value_loss_coef": 0.5 * config.number("critic_coef"),  # rl_games halves its value loss.
        "bounds_loss_coef": config.number("bounds_loss_coef", 0.0),
        "soft_bound": 1.1 if is_bound else 0.0,  # rl_games penalizes mean actions beyond 1.1.
        "smooth_clip": config.take("use_smooth_clamp", False),
        "reward_scale": config.part("reward_shaper").number("scale_value", 1.0),
        "normalize_advantage": config.take("normalize_advantage"),
        "normalize_value": config.take("normalize_value", False),
        "schedule": schedule,
        "desired_kl": config.number("kl_threshold", 0.008),
        "joint_grad_norm": True,
    }


def _optimizer(config: Section, shape: tuple[int, int]) -> dict[str, Any]:
    """Returns the settings of an update. A minibatch keeps its size when the user changes the number of envs."""
    num_envs, steps = shape
    max_norm = config.number("grad_norm", 1.0)
    per_env = config.count("minibatch_size_per_env", 0, least=0)
    default_size = per_env * num_envs if per_env else MISSING  # Without it, the field is required.
    size = config.count("minibatch_size", default_size)
    config.choice("weight_decay", 0)
    config.choice("zero_rnn_on_done", True)
    return {
        "learning_rate": config.number("learning_rate"),
        "num_learning_epochs": config.count("mini_epochs"),
        "num_mini_batches": max(1, round(num_envs * steps / size)),
        "max_grad_norm": max_norm if config.take("truncate_grads", False) else None,
        "clip_param": config.number("e_clip", 0.2),
        "use_clipped_value_loss": config.take("clip_value"),
    }


def _critic_schedule(central: Section) -> dict[str, Any]:
    """Returns the critic's schedule. A critic has no KL, so rl_games keeps its rate fixed under `adaptive`."""
    central.ignore("kl_threshold", "schedule_type")
    return {"schedule": "linear" if central.take("lr_schedule", None) == "linear" else "fixed"}


def _actions(config: Section, env: Section) -> tuple[float | None, dict[str, Any]]:
    """Returns our `clip_actions` and the policy's settings.

    The `clip_actions` of rl_games stretches [-1, 1] to the env's space.
    """
    limit = env.number("clip_actions", math.inf)  # Isaac Lab's wrapper makes that the space.
    if not config.take("clip_actions", True) or limit == 1:
        return _finite_or_none(limit), {}
    if math.isfinite(limit):
        return limit, {"distribution": "stretched", "action_range": [-limit, limit]}
    return 1.0, {"distribution": "stretched"}


def _finite_or_none(limit: float) -> float | None:
    return limit if math.isfinite(limit) else None


def _policy(network: Section, config: Section, env: Section) -> dict[str, Any]:
    space = network.part("space").part("continuous")
    for name in ("mu_activation", "sigma_activation"):
        space.choice(name, "None")
    _check_default(space.part("mu_init"))
    sigma = space.part("sigma_init")
    is_shared = space.take("fixed_sigma")
    sigma.choice("name", "const_initializer")
    # `fixed_sigma` means one learned std for all states. Without it, `val` sets a layer's weights, and must be zero.
    log_std = sigma.number("val", 0) if is_shared else sigma.choice("val", 0)
    groups = env.part("obs_groups")
    limit = env.number("clip_observations", math.inf)
    env.choice("concate_obs_groups", True)
    obs_groups = {"actor": groups.take("obs", ["policy"]), "critic": groups.take("states", None)}
    layers = _network(network, config)
    return (
        layers
        | _cnn(network, layers["normalize_obs"])
        | {
            "share_trunk": not network.take("separate", False),
            "obs_groups": {role: names for role, names in obs_groups.items() if names},
            "clip_obs": _finite_or_none(limit),
            "normalizer": "rl_games",
            "init_std": math.exp(log_std),
            "std_type": "log",
            "state_dependent_std": not is_shared,
        }
    )


def _network(network: Section, config: Section) -> dict[str, Any]:
    network.choice("name", "actor_critic")
    network.ignore("central_value")
    layers = network.part("mlp")
    _check_plain(layers)
    settings = {
        "hidden_dims": layers.take("units"),
        "activation": layers.choice("activation", *_ACTIVATIONS).replace("None", "identity"),
        "normalize_obs": config.take("normalize_input"),
        "rnn": None,
    }
    if "rnn" not in network:
        return settings
    rnn = network.part("rnn")
    comes_first = rnn.take("before_mlp", False)
    rnn.ignore("zero_rnn_on_done")  # rl_games does not read it here.
    if comes_first:
        rnn.ignore("concat_input")  # rl_games reads it only for an RNN after the MLP.
    return settings | {
        "rnn": rnn.choice("name", "lstm", "gru"),
        "rnn_hidden_dim": rnn.take("units"),
        "rnn_num_layers": rnn.take("layers"),
        "rnn_layer_norm": rnn.take("layer_norm", False),
        "rnn_after_mlp": not comes_first,
    }


def _check_plain(layers: Section) -> None:
    """Raises unless the layers have rl_games' default initializer."""
    _check_default(layers.part("initializer"))
    layers.ignore("regularizer")  # rl_games never reads it.


def _check_default(initializer: Section) -> None:
    initializer.choice("name", "default")
    initializer.ignore("scale", "gain")  # The default takes no arguments.


def _cnn(network: Section, normalizes: bool) -> dict[str, Any]:
    if "cnn" not in network:
        return {}
    cnn = network.part("cnn")
    if normalizes:  # Our normaliser leaves images as they are.
        raise network.refusal("cnn with normalize_input", True)
    _check_plain(cnn)
    cnn.choice("type", "conv2d")
    convs = [cnn.part("convs", conv) for conv in cnn.take("convs")]
    for conv in convs:
        conv.choice("padding", 0)
    names = {"output_channels": "filters", "kernel_size": "kernel_size", "stride": "strides"}
    layers = {setting: [conv.take(field) for conv in convs] for setting, field in names.items()}
    return {
        "cnn": layers | {"activation": cnn.choice("activation", *_ACTIVATIONS).replace("None", "identity")},
        "image_channels": "last" if cnn.take("permute_input", True) else "first",
    }
