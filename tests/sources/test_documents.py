"""Each text or Markdown file is a document, whether it is named, matched by a glob or in a folder."""

import json

import pytest

from mmprep.errors import UsageError
from mmprep.sources.discovery.finding import find
from tests.sources.test_folders import folder, put  # noqa: F401
from tests.sources.test_speech_lists import rows
from tests.support.archives import samples_of

DOCUMENTS = {
    "a.txt": "[Chapter 1]\n\nIt rained.\n",
    "b.md": '[![badge](a.png)](b)\n\n    {"a": 1}\n',
    "c.txt": "Images, text, and more\nare what this page is about.",
    "d.txt": "1984 was a year\n1985 was another\n",
    "deep/the_turing_test.txt": "{Braces} | and bars\n",
}


def test_a_folder_a_glob_and_a_file(folder):  # noqa: F811
    put(folder, DOCUMENTS | {"README.md": "About these", "figure.png": "", "settings.json": '{"a": 1}'})
    assert rows(folder) == [{"id": name, "text": text} for name, text in DOCUMENTS.items()]
    assert [row["text"] for row in rows(f"{folder}/?.*")] == list(DOCUMENTS.values())[:4]
    assert rows(f"{folder}/b.md") == [{"id": "b.md", "text": DOCUMENTS["b.md"]}]


def test_encodings(tmp_path):
    put(tmp_path, {"a.txt": "Füchse\r\n".encode("utf-16"), "b.txt": "\ufeffFüchse\n", "c.txt": b"F\xfcchse"})
    for name in (tmp_path, tmp_path / "*.txt"):
        assert [row["text"] if isinstance(row, dict) else row.reason for row in rows(name)] == [
            *["Füchse\n"] * 2,
            "bad_encoding",
        ]


def test_rows_in_a_txt_file_stay_rows(tmp_path):
    row = {"question": "Why?", "answer": "So."}
    put(tmp_path, {"a.txt": json.dumps(row), "b.txt": json.dumps([row]), "c.txt": "Foxes\nquestion,answer\nWhy?,So."})
    assert rows(tmp_path / "*.txt") == [row] * 3


@pytest.mark.parametrize(
    "names", [["wiki.train.txt", "wiki.test.txt"], ["a.txt", "valid.txt"], ["a.txt", "test/b.txt"]]
)
def test_held_out_documents_are_not_swept_in(tmp_path, names):
    put(tmp_path, names)
    with pytest.raises(UsageError, match="held-out"):
        find(str(tmp_path))


@pytest.mark.parametrize(
    "files", [["train/a.txt", "val/b.txt", "test/c.txt"], ["train.txt", "val.txt", "test.txt", "README.md"]]
)
def test_splits_of_documents(tmp_path, files):
    put(tmp_path, dict.fromkeys(files, "---\nlicense: mit\n---\n"))
    assert [manifest.split for manifest in find(str(tmp_path)).manifests] == ["train", "validation"]


@pytest.mark.slow
def test_documents_give_the_samples_of_rows_and_a_rerun_sees_a_change(build, tmp_path):
    put(books := tmp_path / "books", DOCUMENTS)
    for edit in ({}, {"a.txt": "[Chapter 1]\n\nIt snowed.\n"}):
        put(books, edit)
        as_rows = [{"text": text} for text in (DOCUMENTS | edit).values()]
        expected = samples_of(build(as_rows, task="pretrain", out=tmp_path / "rows"))
        assert samples_of(build(manifests=[books], task="pretrain")) == expected
        alone = build(manifests=[books / "a.txt"], task="pretrain", out=tmp_path / "alone")
        assert samples_of(alone) == {1: expected[1]}
