"""A task's registered rsl_rl agent config, as our settings."""

import dataclasses
from typing import Any

from isaac_collect.errors import UsageError
from isaac_collect.learn.config import PPOConfig

_RUNNER = {
    "num_steps_per_env": "num_steps_per_env",
    "max_iterations": "iterations",
    "seed": "seed",
    "save_interval": "save_interval",
    "clip_actions": "clip_actions",
}
_NETWORK = {"hidden_dims": "hidden_dims", "activation": "activation", "obs_normalization": "normalize_obs"}
_RNN = {"rnn_type": "rnn", "rnn_hidden_dim": "rnn_hidden_dim", "rnn_num_layers": "rnn_num_layers"}
_OLD_NOISE = {"init_noise_std": "init_std", "noise_std_type": "std_type", "state_dependent_std": "state_dependent_std"}
_NOISE = {name: name for name in ("init_std", "std_type", "std_range")}
DROPPABLE = {"symmetry_cfg": "symmetry", "rnd_cfg": "RND (random network distillation)"}
_MISSING = type(dataclasses.MISSING)  # Configs hold copies of MISSING, so `is` does not find it.


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if not isinstance(item, _MISSING)}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _renamed(source: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {ours: source[theirs] for theirs, ours in names.items() if source.get(theirs) is not None}


def _unsupported(what: str) -> UsageError:
    return UsageError(
        f"The task's agent config needs {what}, which isaac_collect lacks. Pick another config with agent=<name>, "
        "or use agent=none and set policy.* and ppo.* yourself."
    )


def _check_class(config: dict[str, Any], *known: str) -> None:
    name = config.get("class_name", known[0])
    if name not in known:
        raise _unsupported(f"distillation ({name})" if "Distillation" in str(name) else f"the custom class {name}")


def convert(agent_config: Any, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """`overrides` are the user's ppo.* settings: ppo.symmetry_cfg=null or ppo.rnd_cfg=null drops that part."""
    agent = _plain(agent_config)
    algorithm = agent.get("algorithm", {})
    _check_class(agent, "OnPolicyRunner")
    _check_class(algorithm, "PPO")
    for name, what in DROPPABLE.items():
        if algorithm.get(name) is not None and (overrides or {}).get(name, True) is not None:
            raise UsageError(
                f"The task's agent config uses {what} ({name}), which isaac_collect lacks. To train without it, "
                f"add ppo.{name}=null."
            )
    ppo = {name: value for name, value in algorithm.items() if name in PPOConfig.__dataclass_fields__}
    for name in (
        algorithm.keys() - ppo.keys() - {"class_name", "share_cnn_encoders", "grad_reduce_bucket_mb", *DROPPABLE}
    ):
        raise _unsupported(f"the setting algorithm.{name}")
    if ppo.get("desired_kl", 0) is None:
        ppo["schedule"] = "fixed"

    is_old = "policy" in agent and "actor" not in agent
    policy = _from_old_layout(agent) if is_old else _from_new_layout(agent)
    groups = {"actor" if key == "policy" else key: names for key, names in (agent.get("obs_groups") or {}).items()}
    if groups := {role: groups[role] for role in ("actor", "critic") if role in groups}:
        policy["obs_groups"] = groups
    if algorithm.get("share_cnn_encoders"):
        policy["share_cnn"], policy["critic"]["cnn"] = True, policy["actor"].get("cnn")
    return _renamed(agent, _RUNNER) | {
        "stagger": agent.get("init_at_random_ep_len", True),
        "policy": policy,
        "ppo": ppo,
    }


def _from_new_layout(agent: dict[str, Any]) -> dict[str, Any]:
    policy = {}
    for role in ("actor", "critic"):
        model = agent.get(role, {})
        _check_class(model, "MLPModel", "RNNModel", "CNNModel")
        policy[role] = _renamed(model, _NETWORK) | (_renamed(model, _RNN) if model.get("rnn_type") else {})
        if cnn := model.get("cnn_cfg"):
            if all(isinstance(value, dict) for value in cnn.values()):
                if any(value != next(iter(cnn.values())) for value in cnn.values()):
                    raise _unsupported("a different cnn_cfg for each image")
                cnn = next(iter(cnn.values()))
            policy[role]["cnn"] = {name: value for name, value in cnn.items() if name != "flatten"}
    noise = agent.get("actor", {}).get("distribution_cfg")
    if not noise:
        return policy | _renamed(agent.get("actor", {}), _OLD_NOISE)
    _check_class(noise, "GaussianDistribution", "HeteroscedasticGaussianDistribution")
    if noise.get("learn_std") is False:
        raise _unsupported("a fixed standard deviation (learn_std=False)")
    return policy | _renamed(noise, _NOISE) | {"state_dependent_std": "Hetero" in noise.get("class_name", "")}


def _from_old_layout(agent: dict[str, Any]) -> dict[str, Any]:
    old = agent["policy"]
    _check_class(old, "ActorCritic", "ActorCriticRecurrent")
    policy = _renamed(old, _OLD_NOISE)
    for role in ("actor", "critic"):
        names = {
            f"{role}_hidden_dims": "hidden_dims",
            "activation": "activation",
            f"{role}_obs_normalization": "normalize_obs",
        }
        policy[role] = _renamed(agent, {"empirical_normalization": "normalize_obs"}) | _renamed(old, names | _RNN)
    return policy
