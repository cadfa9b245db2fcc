"""The lists of settings that `--help` and the manual show."""

from typing import Any

from isaac_collect.run.config.policy import PolicyConfig
from isaac_collect.run.config.schema import SETTINGS
from isaac_collect.utils.settings import REQUIRED, Setting, settings_in


def described_settings() -> dict[str, Setting]:
    """Returns every setting that has a help text, by dotted key. The `policy.*` keys follow `policy`."""
    settings = {}
    for key, spec in SETTINGS.items():
        settings[key] = spec
        if key == "policy":
            settings |= settings_in(PolicyConfig, "policy.")
    return {key: spec for key, spec in settings.items() if spec.meaning}


def help_lines() -> list[str]:
    return [f"  {as_typed(key, spec)}  # {spec.meaning.replace('`', '')}" for key, spec in described_settings().items()]


def as_typed(key: str, spec: Setting) -> str:
    """Returns `key=default`, as it would be typed."""
    if spec.section or isinstance(spec.default, dict):
        return f"{key}.<name>="
    if spec.default is REQUIRED:
        return f"{key}="
    return f"{key}={_as_text(spec.default)}"


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_text, value))}]"
    return "null" if value is None else str(value).lower()
