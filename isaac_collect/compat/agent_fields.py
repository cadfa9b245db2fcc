"""Reading another library's config, so that each field is honoured or refused by name."""

import dataclasses
from collections.abc import Collection
from typing import Any

from isaac_collect.errors import UsageError
from isaac_collect.policy.rsl_rl_config import qualified

_MISSING = type(dataclasses.MISSING)  # Configs hold copies of MISSING, so `is` does not find it.


def plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if not isinstance(item, _MISSING)}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def renamed(source: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {ours: source[theirs] for theirs, ours in names.items() if source.get(theirs) not in (None, {})}


def unsupported(what: str) -> UsageError:
    return UsageError(
        f"The task's agent config needs {what}, which isaac_collect lacks. Run your own script under "
        "`python -m isaac_collect.rsl_rl`, pick another config with agent=<name>, or use agent=none and set policy.* "
        "and ppo.* yourself."
    )


def is_stock(config: dict[str, Any], *known: str) -> bool:
    module, _, name = qualified(config.get("class_name", known[0])).rpartition(":")
    return name in known and module.partition(".")[0] in ("", "rsl_rl")


def check_stock(config: dict[str, Any], *known: str) -> None:
    name = config.get("class_name", known[0])
    if not is_stock(config, *known):
        raise unsupported(f"the custom class {name}")


def check_fields(part: str, config: dict[str, Any], known: Collection[str]) -> None:
    """A field that is None, False or empty switches nothing on."""
    for name, value in config.items():
        if name not in (*known, "class_name") and value is not False and value not in (None, "", [], {}):
            raise unsupported(f"the setting {part}{name}")
