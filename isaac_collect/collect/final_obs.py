"""Decides how time-outs are bootstrapped, from what was asked for and what the env can give."""

import warnings

from isaac_collect.envs.base import Env
from isaac_collect.errors import UsageError

FINAL_OBS = ("bootstrap", "early", "auto", "all", "off")
_LONG_EPISODE = 100  # From this time limit on, "early" leaves out at most one sample in a hundred.


def choose_final_obs(wanted: str, env: Env, needed_by_resets: bool) -> str:
    if env.no_final_obs is None:
        chosen = _automatic(env, needed_by_resets) if wanted == "auto" else wanted
    else:
        chosen = _without_final_obs(wanted, env.no_final_obs, needed_by_resets)
    if wanted == "early" and env.time_limit == 1 and not env.finite_horizon:
        raise UsageError('Every step is a time-out, so final_obs="early" leaves nothing to learn from. Use "auto".')
    return chosen


def _automatic(env: Env, needed_by_resets: bool) -> str:
    saves_time = env.final_obs_is_costly and not needed_by_resets and not env.finite_horizon
    return "early" if saves_time and (env.time_limit or 0) >= _LONG_EPISODE else "bootstrap"


def _without_final_obs(wanted: str, reason: str, needed_by_resets: bool) -> str:
    if wanted == "all":
        raise UsageError(f'{reason} So final_obs="all" is not possible. Use final_obs="early".')
    if needed_by_resets:
        warnings.warn(f'{reason} So ended["obs"] is the observation before the last step.', stacklevel=5)
    if wanted == "bootstrap":
        warnings.warn(
            f'{reason} This task leaves the step of each time-out out of learning, as with final_obs="early", unless '
            "its reward is special.",
            stacklevel=5,
        )
    return "off" if wanted == "off" else "early"


def report_missing(chosen: str, env: Env) -> None:
    problem = 'The env ended an episode without extras["final_obs"], the observation before the reset.'
    if chosen == "all" or not env.final_obs_is_optional:
        raise UsageError(
            f'{problem} Add it, or use final_obs="early", which needs none. final_obs="off" bootstraps as rsl_rl does.'
        )
    warnings.warn(
        f"{problem} The step of such a time-out is left out of learning, unless its reward is special.", stacklevel=1
    )
