"""A transform makes any number of rows of each row, and runs only when it is named."""

import json
import os
import py_compile

import pytest
from transformers import AutoTokenizer

import mmprep
from mmprep.errors import RowError, UsageError
from mmprep.executors.local import LocalExecutor
from mmprep.rows.records import TextRecord
from mmprep.sources.transform import read_transform, transformed
from tests.support.building import run_json
from tests.support.rows import chat
from tests.support.strict_text import StrictComparison

CONVERT = """
def to_chat(row):
    print("noise")
    if row["votes"] < 2:
        return None
    return [{"question": question, "answer": answer} for question, answer in row["pairs"]]
"""


def outputs(tmp_path, code, row='{"a": 1}'):
    (tmp_path / "convert.py").write_text(code)
    records = transformed(TextRecord(1, row), read_transform(f"{tmp_path}/convert.py:f"))
    return [json.loads(record.text) for record in records]


def test_a_generator_may_yield_one_dict_again_with_paths_and_numpy_values(tmp_path):
    code = """
import pathlib, numpy
def f(row):
    for number in numpy.arange(2):
        row.update(n=number, path=pathlib.Path("x.png"))
        yield row
"""
    assert outputs(tmp_path, code) == [{"a": 1, "n": 0, "path": "x.png"}, {"a": 1, "n": 1, "path": "x.png"}]


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("def f(row):\n    return row['b']", RowError, "f raised KeyError at convert.py:2: 'b'"),
        ("def f(row): raise SystemExit(3)", RowError, "SystemExit"),
        ("def f(row): return 'text'", RowError, "gave str where a row belongs"),
        ("def f(row): return {'answer': {1, 2}}", RowError, "of the type set"),
        ("def f(row):\n    while True: yield {}", RowError, "over 100,000 rows"),
        ("def f(row) pass", UsageError, "SyntaxError.*line 1"),
        ("import no_such_module", UsageError, "ModuleNotFoundError at convert.py:1"),
        ("def g(row): pass", UsageError, "no function named f"),
    ],
)
def test_a_fault_of_the_transform_is_named(tmp_path, code, error, words):
    with pytest.raises(error, match=words):
        outputs(tmp_path, code)


@pytest.mark.slow
def test_a_build_with_a_transform_and_its_reruns(build, tmp_path):
    (file := tmp_path / "convert.py").write_text(CONVERT)
    name = f"{file}:to_chat"
    rows = [{"votes": 3, "pairs": [["A?", "a"], ["B?", "b"]]}, *[{"votes": 0}] * 30]
    plain = build([chat("A?", "a"), chat("B?", "b")], out=tmp_path / "plain")
    ours = build(rows, transform=name, max_rejects=0.0)
    assert (build.last.rows, build.last.samples, build.last.left_out) == (31, 2, {"filtered": 30})
    assert all(ours.sample(number)["labels"].equal(plain.sample(number)["labels"]) for number in (0, 1))
    rerun = build.summary(transform=name)
    assert (rerun.samples_tokenized, rerun.packs_written) == (0, 0)
    findings = run_json("verify", build.out, "--reference", 2, "--transform", name)["reference"]
    assert [finding["verdict"] for finding in findings] == ["same", "same"]

    file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{CONVERT.replace('< 2', '< 0')}")
    with pytest.raises(UsageError, match=r"built with --transform .*convert\.py:to_chat"):
        build.summary()
    assert "Name it here too" in run_json("verify", build.out, "--reference", 2, code=2)["error"]
    assert not (tmp_path / "ran").exists()

    summary = build.summary(transform=name)
    assert summary.rejects == {"transform_error": 30} and "the transform changed" in summary.changes
    assert "train.jsonl:2: to_chat raised KeyError at convert.py:7" in summary.examples["transform_error"]


@pytest.mark.parametrize("row", ['[{"role": "user"}]', '["Hi", "Hello"]', '"text"', "3", "null"])
def test_a_transform_gets_any_json_value(row, tmp_path):
    assert outputs(tmp_path, "def f(row): return {'got': row}", row) == [{"got": json.loads(row)}]


def test_a_list_of_turns_is_one_row(tmp_path):
    row = chat("Hi", "Hello")
    assert outputs(tmp_path, "def f(turns): return turns", json.dumps(row["messages"])) == [row]
    assert outputs(tmp_path, "def f(turns): return [turns] * 2", json.dumps(row["messages"])) == [row] * 2


def test_bare_lists_of_turns_are_conversations(build, tmp_path):
    rows = [chat("A?", "a", "B?", "b"), chat("C?", "c")]
    plain = build(rows, out=tmp_path / "plain")
    build.manifest.write_text("\n".join([*(json.dumps(row["messages"]) for row in rows), "[1, 2]"]))
    bare = build()
    assert all(bare.sample(number)["labels"].equal(plain.sample(number)["labels"]) for number in (0, 1))
    assert "--transform" in build.last.examples["unknown_shape"]
    findings = StrictComparison(str(build.out), model=None, recipe_template=False).check(2)
    assert [finding.verdict for finding in findings] == ["same", "same"]


@pytest.mark.slow
def test_what_a_transform_imports_and_reads_is_seen(build, tmp_path):
    (tmp_path / "convert.py").write_text("""
import pathlib
def f(row):
    from rules.words import WORD
    return {"question": "Which?", "answer": WORD + pathlib.Path(__file__).with_name("end.txt").read_text()}
""")
    (tmp_path / "rules").mkdir()
    module, fingerprints = tmp_path / "rules/words.py", []
    for word, end in [("old", "."), ("new", "."), ("new", "!"), ("new", "!")]:
        module.write_text(f"WORD = {word!r}")
        os.utime(module, (5, 5))
        if word == "old":  # Python takes this bytecode for that of any source of the same size and time.
            py_compile.compile(str(module), invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        (tmp_path / "end.txt").write_text(end)
        build.executor = LocalExecutor(1)  # Each command starts its own workers.
        fingerprints.append(build([{}], transform=f"{tmp_path}/convert.py:f").fingerprint)
        assert f"{word}{end}" in AutoTokenizer.from_pretrained(build.checkpoint("qwen3_vl")).decode(
            mmprep.PackedDataset(build.out).sample(0)["input_ids"][0]
        )
    assert fingerprints[2] == fingerprints[3] and build.last.packs_written == 0
