"""A record is parsed by its task, and every key of it is accounted for."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.media_fields import renames_for
from mmprep.rows.parsed import ParsedRow
from mmprep.rows.records import Record, ValueRecord
from mmprep.rows.row import Inference, Row, row_group, row_id
from mmprep.rows.settings import ParseSettings
from mmprep.rows.suggestions import settings_that_build
from mmprep.rows.unused.base import Reading, quoted
from mmprep.rows.unused.media import refuse_unused_media
from mmprep.rows.unused.rules import judge, unused_keys
from mmprep.tasks.invariants import check_parsed
from mmprep.tasks.registry import TASKS

_MAY_LACK_A_FIELD = (Reason.UNKNOWN_SHAPE, Reason.NOTHING_TO_TRAIN, Reason.BAD_PAIR)


@dataclass
class RowAccount:
    """This is all that is known of a row once it is read. A rejected one has an `error`, and as much as was found."""

    id: str | None = None
    parsed: ParsedRow[Any] | None = None
    group: str = ""
    extras: dict[str, Any] | None = None
    unused_fields: tuple[str, ...] = ()
    is_held_out: bool = False  # whether the row says so itself
    inferences: tuple[Inference, ...] = ()
    error: RowError | None = None


def account_for(record: Record, settings: ParseSettings) -> RowAccount:
    """Parse a record. Where other settings would save it, the reject gives all of them, once they are seen to."""
    account, is_from_table = RowAccount(), isinstance(record, ValueRecord)
    try:
        values = record.fields()
    except RowError as error:
        return RowAccount(error=error)
    settings = _with_media_columns(record, settings)

    def parse_with(changes: dict[str, Any]) -> None:
        _fill(RowAccount(), values, settings.changed(changes), is_from_table)

    try:
        _fill(account, values, settings, is_from_table)
    except RowError as error:
        changes = settings_that_build(values, error, TASKS[settings.task].field_names, parse_with)
        account.error = RowError(error.reason, error.cause, changes)
    return account


def parse_record(record: Record, settings: ParseSettings) -> ParsedRow[Any]:
    """Return what the task makes of a record that a build has accepted, or raise `RowError`."""
    account = RowAccount()
    return _fill(account, record.fields(), _with_media_columns(record, settings), isinstance(record, ValueRecord))


def _with_media_columns(record: Record, settings: ParseSettings) -> ParseSettings:
    if not isinstance(record, ValueRecord) or not record.media_columns:
        return settings
    known = TASKS[settings.task].field_names
    more = renames_for(record.media_columns, record.values, settings.fields, plain=settings.plain_fields, known=known)
    return replace(settings, fields=more | settings.fields) if more else settings


def _fill(account: RowAccount, values: dict[str, Any], settings: ParseSettings, is_from_table: bool) -> ParsedRow[Any]:
    """Read the row, and again with each thing that its unused keys turn out to mean. Each uses up a key, so it ends."""
    while True:
        row = Row(
            values, settings.fields, settings.plain_fields, is_from_table=is_from_table, inferences=account.inferences
        )
        result = _read_once(account, row, settings)
        if not isinstance(result, Inference):
            return result
        account.inferences += (result,)


def _read_once(account: RowAccount, row: Row, settings: ParseSettings) -> ParsedRow[Any] | Inference:
    task = TASKS[settings.task]
    is_trained = not task.ends_with_generation_prompt
    account.id, account.is_held_out = row_id(row), bool(row.take_if_named("is_held_out"))
    try:
        parsed = task.parse(row, settings)
    except RowError as error:
        failed = Reading(row, None, settings, task.content_type, is_trained)
        if error.reason in _MAY_LACK_A_FIELD and (inference := judge(row.unused_fields(), failed)):
            return inference
        raise
    group = row_group(row, settings.group_by)
    unused_fields = row.unused_fields()
    account.unused_fields = unused_keys(unused_fields) if unused_fields else ()
    if unused_fields:
        reading = Reading(row, parsed, settings, task.content_type, is_trained)
        if inference := judge(unused_fields, reading):
            return inference
        refuse_unused_media(unused_fields, reading)
    check_parsed(parsed, row, settings, is_trained=is_trained)
    for inference in account.inferences:
        if not row.has_used(inference):
            cause = f"{inference.statement}, and this kind of row has no place for that"
            fix = f"If it is only data, add {quoted(inference.paths, ', ')} to rows.plain_fields"
            raise RowError(Reason.UNUSED_FIELD, f"{cause}. {fix}.", {"rows.plain_fields": list(inference.paths)})
        parsed.assumed = [*parsed.assumed, inference.statement]
    account.parsed, account.group, account.extras = parsed, group, row.extras()
    return parsed
