"""The networks in an rsl_rl agent config, as the settings of our policy."""

from typing import Any

from isaac_collect.compat.agent_fields import check_fields, check_stock, is_stock, renamed, unsupported
from isaac_collect.policy.protocol import ROLES
from isaac_collect.policy.rsl_rl_config import qualified

NETWORK = {"hidden_dims": "hidden_dims", "activation": "activation", "obs_normalization": "normalize_obs"}
RNN = {"rnn_type": "rnn", "rnn_hidden_dim": "rnn_hidden_dim", "rnn_num_layers": "rnn_num_layers"}
OLD_NOISE = {"init_noise_std": "init_std", "noise_std_type": "std_type", "state_dependent_std": "state_dependent_std"}
NOISE = {name: name for name in ("init_std", "std_type", "std_range", "learn_std", "action_range")}
_RNN_CLASSES = ("RNNModel", "ActorCriticRecurrent")
_DISTRIBUTIONS = ("GaussianDistribution", "HeteroscedasticGaussianDistribution", "BetaDistribution")


def policy_of(agent: dict[str, Any], as_classes: bool = False) -> dict[str, Any]:
    return _from_old_layout(agent) if _is_old(agent, "actor") else _from_new_layout(agent, as_classes)


def actor_of(agent: dict[str, Any], name: str) -> dict[str, Any]:
    """`name` is student or teacher."""
    if not _is_old(agent, name):
        return policy_of({"actor": agent.get(name, {})}) | {"critic": False}
    old, other = agent["policy"], "teacher" if name == "student" else "student"
    check_stock(old, "StudentTeacher", "StudentTeacherRecurrent")
    has_memory = "Recurrent" in old["class_name"] and (name == "student" or old.get("teacher_recurrent"))
    dropped = (other, "teacher_recurrent", *["rnn_"] * (not has_memory))
    own = {key.replace(name, "actor"): x for key, x in old.items() if not key.startswith(dropped)}
    own["class_name"] = "ActorCriticRecurrent" if has_memory else "ActorCritic"
    return policy_of({"policy": own}) | {"critic": False}


def _is_old(agent: dict[str, Any], name: str) -> bool:
    """Until rsl_rl 4, one config describes both networks."""
    return bool(agent.get("policy") and not agent.get(name))


def _rnn(model: dict[str, Any]) -> dict[str, Any]:
    kind = model.get("rnn_type") or ("lstm" if model.get("class_name") in _RNN_CLASSES else None)
    return renamed(model, RNN) | {"rnn": kind.lower()} if kind else {}


def _cnn(cnn: dict[str, Any]) -> dict[str, Any]:
    if all(isinstance(value, dict) for value in cnn.values()):
        if any(value != next(iter(cnn.values())) for value in cnn.values()):
            raise unsupported("a different cnn_cfg for each image")
        cnn = next(iter(cnn.values()))
    if not cnn.get("flatten", True):
        raise unsupported("a CNN whose output is not flattened")
    return {"stride": 1} | {name: value for name, value in cnn.items() if name != "flatten"}  # rsl_rl's default


def _needs_its_class(model: dict[str, Any]) -> bool:
    is_known = is_stock(model.get("distribution_cfg") or {}, *_DISTRIBUTIONS)
    return not (is_known and is_stock(model, "MLPModel", "RNNModel", "CNNModel")) or bool(model.get("network_cfg"))


def _for_its_class(model: dict[str, Any]) -> dict[str, Any]:
    """What is left of a model's config beside the fields that have become our own settings."""
    ours = (*NETWORK, *RNN, *OLD_NOISE, "stochastic")
    own = {"class_name": "MLPModel"} | {name: x for name, x in model.items() if name not in ours and x is not None}
    return own | {"class_name": qualified(own["class_name"])}


def _from_new_layout(agent: dict[str, Any], as_classes: bool) -> dict[str, Any]:
    policy: dict[str, Any] = {}
    shares_cnn = agent.get("algorithm", {}).get("share_cnn_encoders")
    as_classes |= bool(shares_cnn) and any(_needs_its_class(agent.get(role, {})) for role in ROLES)
    for role in ROLES:
        model = agent.get(role, {})
        policy[role] = renamed(model, NETWORK) | _rnn(model)
        if as_classes or _needs_its_class(model):
            policy[role]["model"], policy["image_channels"] = _for_its_class(model), "first"
            continue
        check_fields(f"{role}.", model, (*NETWORK, *RNN, *OLD_NOISE, "cnn_cfg", "distribution_cfg", "stochastic"))
        if model.get("cnn_cfg"):
            policy[role]["cnn"], policy["image_channels"] = _cnn(model["cnn_cfg"]), "first"
    noise = agent.get("actor", {}).get("distribution_cfg")
    if not noise:
        old = renamed(agent.get("actor", {}), OLD_NOISE)
        return policy | {name: x for name, x in old.items() if x is not False}
    if "model" in policy["actor"]:
        return policy
    check_fields("actor.distribution_cfg.", noise, NOISE)
    if "Beta" in noise.get("class_name", ""):
        return policy | renamed(noise, NOISE) | {"distribution": "beta"}
    return policy | renamed(noise, NOISE) | {"state_dependent_std": "Hetero" in noise.get("class_name", "")}


def _from_old_layout(agent: dict[str, Any]) -> dict[str, Any]:
    old = agent["policy"]
    check_stock(old, "ActorCritic", "ActorCriticRecurrent")
    per_role = [f"{role}_{name}" for role in ROLES for name in ("hidden_dims", "obs_normalization")]
    check_fields("policy.", old, (*OLD_NOISE, *RNN, *per_role, "activation", "rnn_hidden_size"))
    old = renamed(old, {"rnn_hidden_size": "rnn_hidden_dim"}) | old  # its name before rsl_rl 2.3
    policy = renamed(old, OLD_NOISE)
    for role in ROLES:
        names = {
            f"{role}_hidden_dims": "hidden_dims",
            "activation": "activation",
            f"{role}_obs_normalization": "normalize_obs",
        }
        policy[role] = renamed(agent, {"empirical_normalization": "normalize_obs"}) | renamed(old, names) | _rnn(old)
    return policy
