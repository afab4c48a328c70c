"""A slice that is read at its place has the rows that streaming the whole file gives."""

import csv
import io
import json
import random

import pytest

from mmprep.io.signatures import Signature, signature_if_file
from mmprep.sources.reading import ManifestSlice, SliceLost, placed_slices, slices_of


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("mmprep.sources.formats.json_array.BLOCK_CHARACTERS", 333)


def rows_and_text(kind, draw):
    answers = ["".join(draw.choices('xé漢😀",]\n\u2028', k=draw.choice([1, 9, 400]))) for _ in range(120)]
    rows = [{"question": f"q{number}", "answer": f"a{answer}"} for number, answer in enumerate(answers)]
    if kind == "jsonl":
        ends = ["\n", "\r\n", "\r", "\n\n \n", "\n\ufeff"]
        return rows, "".join(json.dumps(row, ensure_ascii=False) + draw.choice(ends) for row in rows).rstrip()
    if kind == "json":  # two arrays, and bare objects between them
        values = [rows[:50], *rows[50:70], rows[70:]]
        return rows, "\r\n".join(json.dumps(value, ensure_ascii=False, indent=1) for value in values)
    writer = csv.DictWriter(text := io.StringIO(), ["question", "answer"])
    writer.writeheader()
    writer.writerows(rows)
    return rows, text.getvalue()


def at_places(path, max_rows):
    signature = signature_if_file(str(path))
    name, slices = placed_slices(str(path), signature, max_rows)
    assert all(piece.content is None for piece in slices)
    return [ManifestSlice(str(path), name, piece, None, signature) for piece in slices]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
def test_every_slice_is_found_at_its_place(kind, encoding, tmp_path):
    rows, text = rows_and_text(kind, random.Random(encoding))
    (path := tmp_path / f"a.{kind}").write_bytes(text.encode(encoding))
    for max_rows in (1, 7):
        placed, streamed = at_places(path, max_rows), list(slices_of(str(path), max_rows))
        records = [record for piece in placed for record in piece.records()]
        assert [dict(record.fields()) for record in records] == rows
        assert records == [record for piece in streamed for record in piece.records()]
        assert [piece.slice.digest for piece in placed] == [piece.slice.digest for piece in streamed]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
def test_a_file_in_another_encoding_is_streamed(kind, encoding, tmp_path):
    rows, text = rows_and_text(kind, random.Random(encoding))
    (path := tmp_path / f"a.{kind}").write_bytes(text.encode(encoding))
    assert placed_slices(str(path), signature_if_file(str(path)), 7) is None
    assert [dict(record.fields()) for piece in slices_of(str(path), 7) for record in piece.records()] == rows


def test_broken_and_overlong_lines_keep_their_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("mmprep.rows.records.MAX_ROW_CHARACTERS", 200)
    (path := tmp_path / "a.jsonl").write_bytes((b'{"a": 1}\n\xff\xe6\r\n' + b"x" * 9000 + b"\r\n") * 5)
    records = [record for piece in at_places(path, 2) for record in piece.records()]
    assert [(each.line, each.text) for each in records] == list(enumerate(['{"a": 1}', "\udcff\udce6", ""] * 5, 1))


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
@pytest.mark.parametrize("change", ["edited", "shifted", "cut short", "deleted"])
def test_other_rows_never_pass_for_a_slice(kind, change, tmp_path):
    _, text = rows_and_text(kind, random.Random(0))
    (path := tmp_path / f"a.{kind}").write_bytes(data := text.encode())
    last = at_places(path, 7)[-1]
    changed = {"edited": data.replace(b"q119", b"q911"), "shifted": data.replace(b"q1", b"q"), "cut short": data[:99]}
    path.write_bytes(changed[change]) if change in changed else path.unlink()
    with pytest.raises(SliceLost):
        last.records()


def test_only_a_mark_that_follows_the_content_is_relied_on():
    etags = ['"9b2cf535f27731c974343645a3985328-3"', "0x8DB3F0A2", "CKih16GjycICEAE=", "1703581200123456"]
    assert all(Signature(b"", 1, mark).is_reliable for mark in etags)
    times = ["", "1703581200", "1703581200.0", "2023-12-26 09:00:00+00:00"]
    assert not any(Signature(b"", 1, mark).is_reliable for mark in times)
