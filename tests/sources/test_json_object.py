"""A JSON file that is one object gives the rows that it holds, or is one row itself."""

import json

import pytest

from mmprep.sources.reading import read_records
from tests.support.rows import chat

ROWS = [{"question": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(3000)]


def rows_of(text, folder):
    (path := folder / "rows.json").write_text(text)
    return [(record.line, record.fields()) for record in read_records(str(path))]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("count", [2, len(ROWS)])
def test_the_rows_within_an_object(indent, count, tmp_path):
    rows = ROWS[:count]
    by_id = {f"q{number}": row for number, row in enumerate(rows)}
    with_ids = [{"id": key} | row for key, row in by_id.items()]
    for whole, expected in (
        ({"data": rows}, rows),
        ({"system": "Add.", "annotations": rows}, [{"system": "Add."} | row for row in rows]),
        (by_id, with_ids),
        ({"data": by_id}, with_ids),
    ):
        assert rows_of(json.dumps(whole, indent=indent), tmp_path) == list(enumerate(expected, 1))


@pytest.mark.parametrize(
    "row",
    [
        {"data": chat("a", "b")["messages"]},
        {"image": "a.png", "data": ROWS},
        {"chosen": {"content": "a"}, "rejected": {"content": "b"}},
        {"data": ROWS, "annotations": ROWS},
    ],
)
def test_an_object_that_may_be_a_row_stays_one(row, tmp_path):
    assert rows_of(json.dumps(row, indent=2), tmp_path) == [(1, row)]


def test_lines_of_json_stay_rows_however_long_they_are(tmp_path):
    row = {"data": ROWS}
    assert rows_of(f"{json.dumps(row)}\n" * 2, tmp_path) == [(1, row), (2, row)]
