"""The `params/agent.yaml` that Isaac Lab and mjlab write into a run's folder."""

import re
from pathlib import Path
from typing import Any

import yaml

from isaac_collect.errors import UsageError

_MOST_BYTES = 2**20


class _Loader(yaml.SafeLoader):
    """Also reads the two of Python's tags that such a file has. A function stays a name."""

    def construct_tuple(self, node: Any) -> list[Any]:
        return self.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_tuple)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[\d.]+[eE][-+]?\d+$"), None)  # a typed 1e-3
_Loader.add_multi_constructor("tag:yaml.org,2002:python/name:", lambda loader, name, node: name)


def is_agent_file(agent: object) -> bool:
    return str(agent).lower().endswith((".yaml", ".yml"))


def read_agent_file(path: str) -> dict[str, Any]:
    try:
        if Path(path).stat().st_size > _MOST_BYTES:
            raise UsageError(f"agent={path} is larger than 1 MiB. Name the params/agent.yaml of an rsl_rl run.")
        config = yaml.load(Path(path).read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read agent={path}: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("algorithm"), dict):
        raise UsageError(f"agent={path} has no algorithm section. Name the params/agent.yaml of an rsl_rl run.")
    return config
