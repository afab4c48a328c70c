"""A record is parsed by its task, and every field of it is accounted for."""

from typing import Any

from mmprep.inputs.records import Record
from mmprep.manifest.parsed import ParsedRow
from mmprep.manifest.row import Row
from mmprep.manifest.settings import ParseSettings
from mmprep.tasks.registry import TASKS


def parse_record(record: Record, settings: ParseSettings) -> ParsedRow[Any]:
    """Return what the task makes of a record, or raise `RowError`."""
    return TASKS[settings.task].parse(Row(record.fields(), settings.fields), settings)
