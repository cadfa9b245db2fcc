"""Our metrics under rsl_rl's names, so that charts of both overlay."""

from collections.abc import Mapping

_NAMES = {
    "episode_return": ["Train/mean_reward"],
    "episode_length": ["Train/mean_episode_length"],
    "value_loss": ["Loss/value", "Loss/value_function"],  # the second until rsl_rl 3
    "surrogate_loss": ["Loss/surrogate"],
    "entropy": ["Loss/entropy"],
    "symmetry_loss": ["Loss/symmetry"],
    "behavior_loss": ["Loss/behavior"],
    "critic_loss": ["Loss/critic"],
    "actor_loss": ["Loss/actor"],
    "alpha": ["Model/alpha"],
    "rnd/loss": ["Loss/rnd"],
    "rnd/weight": ["Rnd/weight"],
    "learning_rate": ["Loss/learning_rate"],
    "action_std": ["Policy/mean_std", "Policy/mean_noise_std"],  # the second until rsl_rl 4
    "steps_per_second": ["Perf/total_fps"],
    "seconds/update": ["Perf/learning_time"],
}


def under_rsl_rls_names(metrics: Mapping[str, float]) -> dict[str, float]:
    renamed = {theirs: metrics[ours] for ours, names in _NAMES.items() if ours in metrics for theirs in names}
    for name, value in metrics.items():
        if (term := name.removeprefix("env/")) != name:
            renamed[term if "/" in term else f"Episode/{term}"] = value
    collecting = [x for name, x in metrics.items() if name.startswith("seconds/") and name != "seconds/update"]
    return renamed | {"Perf/collection_time": sum(collecting)}
