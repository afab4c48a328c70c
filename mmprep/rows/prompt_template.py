"""`prompt.template`: rewrites a row's last question. The row's text is only ever a value in it."""

from functools import cache
from typing import Any

from jinja2 import Template, TemplateSyntaxError, Undefined, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mmprep.codes import Reason
from mmprep.errors import RowError, UsageError
from mmprep.io.types import Kind
from mmprep.rows.parsed import MediaRef
from mmprep.rows.row import Row
from mmprep.rows.turns import DraftTurn, Slot

_MISSING = "missing fields"  # a key of the context that no template can spell


@pass_context
def _note_missing(context: Context, value: Any) -> Any:
    if isinstance(value, Undefined) and value._undefined_name is not None:
        context[_MISSING].append(value._undefined_name)
    return value


@cache
def compile_prompt_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"], finalize=_note_missing)
    try:
        return environment.from_string(source.strip())
    except TemplateSyntaxError as error:
        raise UsageError(f"prompt.template, line {error.lineno}: {error.message} Fix the template.") from error


@cache
def _fields_named(source: str) -> frozenset[str]:
    """Return the dotted paths that a template reads, whether as `meta.hint`, `row.meta.hint` or `row["hint"]`."""

    def path_of(node: nodes.Node) -> str | None:
        if isinstance(node, nodes.Name):
            return node.name
        if isinstance(node, nodes.Getattr | nodes.Getitem) and (holder := path_of(node.node)):
            key = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
            return f"{holder}.{key}" if isinstance(key, str) and not hasattr(dict, key) else holder
        return None

    def paths(node: nodes.Node) -> list[str]:
        path = path_of(node)
        return [path] if path else [each for child in node.iter_child_nodes() for each in paths(child)]

    tree = compile_prompt_template(source).environment.parse(source)
    return frozenset(path.removeprefix("row.") for path in paths(tree))


def apply_prompt_template(source: str, row: Row, turns: list[DraftTurn], listed: dict[Kind, list[MediaRef]]) -> None:
    """The template sees the question as text, so inline media becomes a tag and joins `listed`."""
    place = next((place for place in reversed(range(len(turns))) if turns[place].role == "user"), None)
    if place is None:
        raise RowError(Reason.TEMPLATE_ERROR, "prompt.template needs a user turn, and the row has none. Add one.")
    earlier = "".join(
        _as_text(part)
        for turn in turns[:place]
        if turn.role != "assistant"
        for part in turn.parts
        if not isinstance(part, MediaRef)
    )
    content = ""
    for part in turns[place].parts:
        if isinstance(part, MediaRef):
            listed[part.kind].insert((earlier + content).count(_as_text(part)), part)
        content += _as_text(part)
    template = compile_prompt_template(source)
    fields = {key: value for key, value in row.values.items() if value is not None}
    for path in _fields_named(source):
        row.note_read(path)
    missing: list[str] = []
    try:
        text = template.render(fields | {"row": fields, "content": content, "problem": content, _MISSING: missing})
        text.encode()
    except Exception as error:  # The user's template may fail in any way on the user's row.
        raise RowError(
            Reason.TEMPLATE_ERROR, f"prompt.template fails on this row ({error}). Fix the row or the template."
        ) from error
    if missing:
        fix = f'Add it, or write {{{{ {missing[0]} | default("") }}}} if it is optional'
        raise RowError(Reason.TEMPLATE_ERROR, f"prompt.template prints {missing[0]!r}, which the row lacks. {fix}.")
    turns[place].parts = [text]


def _as_text(part: str | Slot | MediaRef) -> str:
    if isinstance(part, Slot) and part.index is not None:
        return f"<{part.kind}{part.index + 1}>"
    return part if isinstance(part, str) else f"<{part.kind}>"
