"""`prompt.template`: rewrites a row's last question. The row's text is only ever a value in it."""

from functools import cache

from jinja2 import Template, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mmprep.errors import RowError, UsageError
from mmprep.manifest.media_entries import KINDS
from mmprep.manifest.row import Row
from mmprep.manifest.sample import MediaRef
from mmprep.manifest.turns import DraftTurn
from mmprep.media.types import Kind


@cache
def compile_prompt_template(source: str) -> Template:
    try:
        return ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"]).from_string(source.strip())
    except TemplateSyntaxError as error:
        raise UsageError(f"prompt.template, line {error.lineno}: {error.message} Mend the template.") from error


def apply_prompt_template(source: str, row: Row, turns: list[DraftTurn], listed: dict[Kind, list[MediaRef]]) -> None:
    """The template sees the question as text, so media given inline becomes a tag and joins `listed`."""
    turn = next((turn for turn in reversed(turns) if turn.role == "user"), None)
    if turn is None:
        raise RowError("template_error", "prompt.template needs a user turn, and the row has none. Add one.")
    content = "".join(part if isinstance(part, str) else f"<{part.kind}>" for part in turn.parts)
    for kind in KINDS:
        listed[kind] += [part for part in turn.parts if isinstance(part, MediaRef) and part.kind == kind]
    template = compile_prompt_template(source)
    fields = {key: value for key, value in row.values.items() if value is not None}
    try:
        text = template.render(fields | {"row": fields, "content": content, "problem": content})
        text.encode()
    except Exception as error:  # The user's template may fail in any way on the user's row.
        raise RowError(
            "template_error", f"prompt.template fails on this row ({error}). Mend the row or the template."
        ) from error
    turn.parts = [text]
