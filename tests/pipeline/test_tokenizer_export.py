"""A machine exports each tokenizer once."""

import shutil

import pytest
from transformers import AutoTokenizer

from mmprep.pipeline import tokenizer_setup
from tests.support.rows import chat

ROWS = [chat("What is a zyzzyva?", "A weevil.")]


@pytest.fixture
def exports(tmp_path, monkeypatch):
    """Give the test a new machine, and return the list of the exports that it starts."""
    started, start_module = [], tokenizer_setup.start_module

    def start(*arguments, **options):
        started.append(arguments)
        return start_module(*arguments, **options)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tokenizer_setup, "start_module", start)
    return started


def test_a_new_folder_takes_the_machines_copy_unless_that_is_damaged(exports, build, tmp_path):
    first = build(ROWS)
    assert build(ROWS, out=tmp_path / "second").fingerprint == first.fingerprint and len(exports) == 1

    (copy,) = (tmp_path / "cache/mmprep/tokenizers").glob("??/*")
    copy.write_bytes(copy.read_bytes().replace(b"What", b"Whit"))
    assert build(ROWS, out=tmp_path / "third").fingerprint == first.fingerprint and len(exports) == 2


def test_a_tokenizer_that_was_changed_is_exported_again(build, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    build(ROWS, model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["zyzzyva"])
    tokenizer.save_pretrained(model)
    ids = build(ROWS, model, out=tmp_path / "second").sample(0)["input_ids"]
    assert tokenizer.convert_tokens_to_ids("zyzzyva") in ids


def test_a_cache_that_cannot_be_written_costs_only_time(exports, build, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder belongs")
    assert len(build(ROWS).samples) == len(exports) == 1
