"""An agent config in YAML: one of rl_games or skrl, or the `params/agent.yaml` in an rsl_rl run's folder."""

import re
from pathlib import Path
from typing import Any

import yaml

from isaac_collect.compat import agent_config, rl_games_config, skrl_config
from isaac_collect.errors import UsageError

_MOST_BYTES = 2**20
# by the section that marks each library's configs
_CONVERTERS = {"algorithm": agent_config.convert, "params": rl_games_config.convert, "models": skrl_config.convert}


class _Loader(yaml.SafeLoader):
    """Also reads Python's tags that such a file has. A function or an object stays a name."""

    def construct_tuple(self, node: Any) -> list[Any]:
        return self.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_tuple)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[\d.]+[eE][-+]?\d+$"), None)  # a typed 1e-3
_Loader.add_multi_constructor("tag:yaml.org,2002:python/name:", lambda loader, name, node: name)
_Loader.add_multi_constructor("tag:yaml.org,2002:python/object", lambda loader, name, node: f"<object{name}>")


def is_agent_file(agent: object) -> bool:
    return str(agent).lower().endswith((".yaml", ".yml"))


def read_agent_file(path: str) -> dict[str, Any]:
    try:
        if Path(path).stat().st_size > _MOST_BYTES:
            raise UsageError(f"agent={path} is larger than 1 MiB. Name an agent config.")
        config = yaml.load(Path(path).read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read agent={path}: {error}") from error
    if not isinstance(config, dict) or not any(isinstance(config.get(name), dict) for name in _CONVERTERS):
        raise UsageError(
            f"agent={path} has no algorithm section. Name the params/agent.yaml of an rsl_rl run, or a config of "
            "rl_games (with `params`) or skrl (with `models`)."
        )
    return config


def convert_any(config: Any, user: dict[str, Any]) -> dict[str, Any]:
    """`user` are the user's own settings, with the run's `num_envs` and `device`."""
    sections = config if isinstance(config, dict) else ()
    return _CONVERTERS[next((name for name in _CONVERTERS if name in sections), "algorithm")](config, user)
