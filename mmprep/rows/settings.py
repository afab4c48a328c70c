"""Parsing a row depends on these settings, and on no others."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.io.types import Kind
from mmprep.rows.media_entries import KINDS


class ParseSettings(Struct, frozen=True, kw_only=True):
    """A worker is given this struct in place of the recipe, and the hash of all of it is the read stage's cache key."""

    task: str
    fields: dict[str, str | tuple[str, ...]]
    plain_fields: tuple[str, ...]
    group_by: str | None
    template: str | None
    placeholders: str
    media_tags: tuple[str, ...]
    plain_tags: tuple[str, ...]
    custom_tags: dict[Kind, str]  # where a recipe's placeholder is not "<image>" and so on
    train_on: str
    enable_thinking: bool | None
    has_plain_boxes: bool
    preprocessed: str
    with_audio: bool
    language: str | None
    caption_lines: str | None
    multiline_cells: bool
    windows_key: str
    caption_key: str
    caption_questions: tuple[str, ...]  # none for the default
    caption_seed: int  # 0 where there is nothing to draw, so that another seed does not parse the rows again

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        tags: dict[Kind, str] = {kind: getattr(recipe.composed, f"{kind}_placeholder") for kind in KINDS}
        asked = recipe.prompt.caption_question
        questions = (asked,) if isinstance(asked, str) else asked or ()
        return cls(
            task=recipe.task,
            fields=recipe.fields,
            plain_fields=recipe.rows.plain_fields,
            group_by=recipe.bucket.group_by,
            template=recipe.prompt.template,
            placeholders=recipe.prompt.placeholders,
            media_tags=recipe.prompt.media_tags,
            plain_tags=recipe.prompt.plain_tags,
            custom_tags={kind: tag for kind, tag in tags.items() if tag != f"<{kind}>"},
            train_on=recipe.prompt.train_on,
            enable_thinking=recipe.prompt.enable_thinking,
            has_plain_boxes=recipe.prompt.box_format == "plain",
            preprocessed=recipe.video.preprocessed,
            with_audio=recipe.video.with_audio,
            language=recipe.audio.language,
            caption_lines=recipe.rows.caption_lines,
            multiline_cells=recipe.rows.multiline_cells,
            windows_key=recipe.clips.windows_key,
            caption_key=recipe.clips.caption_key,
            caption_questions=questions,
            caption_seed=recipe.seed if len(questions) > 1 else 0,
        )

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return these settings with some keys of the recipe set. Those of later stages are passed over."""
        own: dict[str, Any] = {"fields": dict(self.fields)}
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            if section == "fields":
                own["fields"][name] = value
            elif name in self.__struct_fields__:
                own[name] = (*getattr(self, name), *value) if isinstance(value, list) else value
        return replace(self, **own)


def check_parse_settings(recipe: Recipe, *, known_fields: Collection[str], task_fields: Collection[str]) -> None:
    """Raise `UsageError` for a mistake that would otherwise reject every row."""
    known_fields = ["id", *known_fields]
    for name, theirs in recipe.fields.items():
        if not isinstance(theirs, str) and name not in [f"{kind}s" for kind in KINDS]:
            raise UsageError(f"fields.{name} is a list. Only fields.images, .videos and .audios take several fields.")
        if name not in known_fields:
            nearest = difflib.get_close_matches(name, known_fields, n=1, cutoff=0)[0]
            raise UsageError(
                f"fields.{name} is not a field that is read. Did you mean fields.{nearest}? "
                'Our name goes on the left, and the manifest\'s on the right: fields.messages = "dialog". '
                f'The task "{recipe.task}" reads: {", ".join(sorted({"id", *task_fields}))}.'
            )
    if recipe.prompt.template is not None:
        from mmprep.rows.prompt_template import compile_prompt_template  # Jinja is slow to import.

        compile_prompt_template(recipe.prompt.template)
