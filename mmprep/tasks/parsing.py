"""A record is parsed by its task, and every key of it is accounted for."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.inputs.records import Record, ValueRecord
from mmprep.manifest.conditions import Made
from mmprep.manifest.mapping import suggested_fields
from mmprep.manifest.media_columns import renames_for
from mmprep.manifest.parsed import ParsedRow
from mmprep.manifest.row import Renames, Row, row_group, row_id
from mmprep.manifest.settings import ParseSettings
from mmprep.manifest.unused import judge_meanings, refuse_unused_media, unused_keys
from mmprep.tasks.registry import TASKS


@dataclass
class RowAccount:
    """This is all that is known of a row once it is read. A rejected one has an `error`, and as much as was found."""

    id: str | None = None
    parsed: ParsedRow[Any] | None = None
    group: str = ""
    extras: dict[str, Any] | None = None
    unused_fields: tuple[str, ...] = ()
    is_held_out: bool = False  # whether the row says so itself
    error: RowError | None = None


def account_for(record: Record, settings: ParseSettings) -> RowAccount:
    """Parse a record. Where other names for its fields would save it, the reject's message gives them."""
    account, is_from_table = RowAccount(), isinstance(record, ValueRecord)
    try:
        values = record.fields()
    except RowError as error:
        return RowAccount(error=error)
    settings = _with_media_columns(record, settings)

    def parse_with(renames: Renames) -> None:
        _fill(RowAccount(), values, replace(settings, fields={**settings.fields, **renames}), is_from_table)

    try:
        _fill(account, values, settings, is_from_table)
    except RowError as error:
        fields = suggested_fields(values, error, TASKS[settings.task].field_names, parse_with)
        account.error = RowError(error.reason, error.cause, fields or error.settings)
    return account


def parse_record(record: Record, settings: ParseSettings) -> ParsedRow[Any]:
    """Return what the task makes of a record that a build has accepted, or raise `RowError`."""
    settings = _with_media_columns(record, settings)
    row = Row(record.fields(), settings.fields, settings.plain_fields, is_from_table=isinstance(record, ValueRecord))
    return TASKS[settings.task].parse(row, settings)


def _with_media_columns(record: Record, settings: ParseSettings) -> ParseSettings:
    if not isinstance(record, ValueRecord) or not record.media_columns:
        return settings
    known = TASKS[settings.task].field_names
    more = renames_for(record.media_columns, record.values, settings.fields, plain=settings.plain_fields, known=known)
    return replace(settings, fields=more | settings.fields) if more else settings


def _fill(account: RowAccount, values: dict[str, Any], settings: ParseSettings, is_from_table: bool) -> None:
    task = TASKS[settings.task]
    row = Row(values, settings.fields, settings.plain_fields, is_from_table=is_from_table)
    is_trained = not task.ends_with_generation_prompt
    account.id = row_id(row)
    try:
        parsed = task.parse(row, settings)
    except RowError as error:
        if error.reason in (Reason.UNKNOWN_SHAPE, Reason.NOTHING_TO_TRAIN):
            judge_meanings(row.leftovers(), Made(row, None, is_trained))  # It may know the real cause.
        raise
    parsed.warnings += row.warnings
    group = row_group(row, settings.group_by)
    if leftovers := row.leftovers():
        account.unused_fields = unused_keys(leftovers)
        made = Made(row, parsed, is_trained)
        parsed.warnings += judge_meanings(leftovers, made)
        refuse_unused_media(leftovers, made)
    account.parsed, account.group, account.extras = parsed, group, row.extras()
