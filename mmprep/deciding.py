"""A reject that a setting would decide ends with that setting, as flags. The summary collects them again."""

import json
import shlex
import tomllib
from collections.abc import Mapping
from typing import Any

_LEAD = " This builds it: "


def with_settings(cause: str, settings: Mapping[str, Any]) -> str:
    """Return a reject's message. `settings` has dotted keys of the recipe."""
    cause = cause.replace(_LEAD, _LEAD.lower())  # The cause may quote a row, whose text must not pass for settings.
    flags = " ".join(f"--set {_assignment(key, value)}" for key, value in settings.items())
    return f"{cause}{_LEAD}{flags}" if flags else cause


def settings_in(message: str) -> dict[str, Any]:
    """Return the settings that a reject's message ends with."""
    assignments = [word.partition("=") for word in shlex.split(message.partition(_LEAD)[2])[1::2]]
    return {key: flag_value(value) for key, _, value in assignments}


def merged(settings: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` and `more`. A list of names grows, and any other value that is set already stays."""
    result = dict(settings)
    for key, value in more.items():
        if isinstance(value, list) and not key.startswith("fields."):
            result[key] = list(dict.fromkeys([*result.get(key, ()), *value]))
        else:
            result.setdefault(key, value)
    return result


def flag_value(text: str) -> Any:
    """Return what `--set KEY=text` assigns: a value of TOML if the text is one, else the text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def toml_value(value: Any) -> str:
    """Write text, a number, a flag or a list of them as TOML does, which is as JSON does."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _assignment(key: str, value: Any) -> str:
    is_bare = isinstance(value, str) and value.replace(".", "_").isidentifier() and flag_value(value) == value
    return shlex.quote(f"{key}={value if is_bare else toml_value(value)}")
