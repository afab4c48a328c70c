"""A chat template is compiled as transformers compiles it. This is imported late, since Jinja is slow to import."""

import datetime
import json
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mmprep.errors import UsageError

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _GenerationTag(Extension):
    """A `{% generation %}` block is written between the two `block_marks`, which are empty in a plain render."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (nodes.Output([nodes.Name(f"mmprep_block_{side}", "load")]) for side in ("start", "end"))
        return nodes.Scope([opening, *body, closing])


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look `message.role` up as a key at once. The sandbox gets there by way of an exception, which is slow."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def make_globals(self, d: Any) -> dict[str, Any]:
        """Return a plain dict. Every render copies the globals, which is slow for Jinja's chain of them."""
        return {**self.globals, **(d or {})}


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@lru_cache(8)
def compile_chat_template(source: str, date: datetime.date | None = None) -> jinja2.Template:
    """Compile a template, for which the time is always the start of `date`."""
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    if date is not None:
        environment.globals["strftime_now"] = lambda pattern: date.strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"The chat template, line {error.lineno}: {error.message} Fix the template.") from error
