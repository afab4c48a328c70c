"""MkDocs calls this for each page.

It replaces a line such as `<!-- generated: commands -->` with text from the code.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
import typer

from mmprep import codes
from mmprep.cli.commands import app
from mmprep.config.recipe import Recipe, SourceSettings
from mmprep.dataset.codecs.registry import stores
from mmprep.pipeline.summary import Summary
from mmprep.tasks.registry import TASKS

ROOT = Path(__file__).parent.parent
_FIELD = re.compile(r"^(?:    # (?P<above>.*)\n)?    (?P<name>\w+): .*?(?:  # (?P<beside>.*))?$", re.MULTILINE)


def on_page_markdown(markdown: str, **_: Any) -> str:
    def generated(marker: re.Match[str]) -> str:
        name, *arguments = marker[1].split()
        return _GENERATORS[name](*arguments)

    return re.sub(r"^<!-- generated: (.+) -->$", generated, markdown, flags=re.MULTILINE)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _comments(struct: type) -> dict[str, str]:
    """Return the comment beside or above each field of a class."""
    return {
        found["name"]: found["beside"] or found["above"] or "" for found in _FIELD.finditer(inspect.getsource(struct))
    }


def _settings() -> str:
    sections = {field.name: field.type for field in msgspec.structs.fields(Recipe) if _is_section(field.type)}
    parts = [_section("General", Recipe, ""), _section("[[sources]]", SourceSettings, "")]
    return "\n\n".join(parts + [_section(f"[{name}]", struct, f"{name}.") for name, struct in sections.items()])


def _is_section(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, msgspec.Struct)


def _section(title: str, struct: type[msgspec.Struct], prefix: str) -> str:
    meanings, rows = _comments(struct), []
    registered = {"task": list(TASKS), "decode.store": stores()}
    for field, about in zip(msgspec.structs.fields(struct), msgspec.inspect.type_info(struct).fields, strict=True):
        if _is_section(field.type) or field.name == "sources":
            continue
        key, kinds = prefix + field.name, getattr(about.type, "types", [about.type])
        if not meanings[field.name]:
            raise ValueError(f"The setting {key} has no comment in mmprep/config/recipe.py. Say what it means.")
        choices = registered.get(key) or [word for kind in kinds for word in getattr(kind, "values", ())]
        listed = f" One of {', '.join(f'`{word}`' for word in choices)}." if choices else ""
        rows.append([f"`{key}`", _default(field), meanings[field.name] + listed])
    return f"## {title}\n\n{struct.__doc__}\n\n{_table(['Key', 'Default', 'Meaning'], rows)}"


def _default(field: msgspec.structs.FieldInfo) -> str:
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return "unset" if value is None else f"`{json.dumps(value)}`"


def _commands() -> str:
    parts, first_with_flags = [], {}
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"mmprep {name}")
        records = (parameter.get_help_record(context) for parameter in command.params)
        flags = _table(
            ["Argument", "Meaning"], ([f"`{flag}`", meaning.replace("[", "\\[")] for flag, meaning in records)
        )
        if (first := first_with_flags.setdefault(flags, name)) != name:
            flags = f"It takes the arguments of [`{first}`](#{first})."
        parts.append(f"## {name}\n\n{command.help}\n\n```text\n{command.get_usage(context)}\n```\n\n{flags}")
    return "\n\n".join(parts)


def _codes(name: str) -> str:
    return _table(["Code", "Meaning"], ([f"`{code}`", code.meaning] for code in getattr(codes, name)))


def _summary() -> str:
    return _table(["Field", "Notes"], ([f"`{name}`", comment] for name, comment in _comments(Summary).items()))


def _file(name: str) -> str:
    """Return a page that lies at the repository's root, with its links as they lead from within the manual."""
    return (
        (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
    )


_GENERATORS: dict[str, Callable[..., str]] = {
    "codes": _codes,
    "commands": _commands,
    "file": _file,
    "settings": _settings,
    "summary": _summary,
}
