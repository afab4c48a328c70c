"""A reject that a setting would decide ends with that setting, as flags. The summary collects them again."""

import json
import shlex
import tomllib
from collections.abc import Mapping
from itertools import groupby
from typing import Any

_LEAD = " This builds it: "


def with_settings(cause: str, settings: Mapping[str, Any]) -> str:
    """Return a reject's message. `settings` has dotted keys of the recipe."""
    cause = cause.replace(_LEAD, _LEAD.lower())  # The cause may quote a row, whose text must not pass for settings.
    return f"{cause}{_LEAD}{as_flags(settings)}" if settings else cause


def as_flags(settings: Mapping[str, Any]) -> str:
    return " ".join(f"--set {_assignment(key, value)}" for key, value in settings.items())


def settings_text(message: str) -> str:
    """Return the end of a reject's message that gives its settings, which many rejects have in common."""
    return "".join(message.partition(_LEAD)[1:])


def settings_in(message: str) -> dict[str, Any]:
    """Return the settings that a reject's message ends with."""
    assignments = [word.partition("=") for word in shlex.split(message.partition(_LEAD)[2])[1::2]]
    return {key: flag_value(value) for key, _, value in assignments}


def grows(key: str, value: Any) -> bool:
    """Say whether a setting is a list of names, to which a reject only adds."""
    return isinstance(value, list) and not key.startswith("fields.")


def merged(settings: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` and `more`. A value that is set already stays, unless it grows."""
    result = dict(settings)
    for key, value in more.items():
        if grows(key, value):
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
    text = json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)


def as_toml(settings: dict[str, Any]) -> str:
    """Return dotted keys and their values as the text of a recipe."""
    entries = sorted((*key.rpartition(".")[::2], toml_value(value)) for key, value in settings.items())
    sections = []
    for section, own in groupby(entries, key=lambda entry: entry[0]):
        header = [f"[{section}]"] if section else []
        sections.append("\n".join([*header, *(f"{name} = {value}" for _, name, value in own)]))
    return "\n\n".join(sections)


def _assignment(key: str, value: Any) -> str:
    is_bare = isinstance(value, str) and value.replace(".", "_").isidentifier() and flag_value(value) == value
    return shlex.quote(f"{key}={value if is_bare else toml_value(value)}")
