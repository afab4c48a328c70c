"""A fast tokenizer that is wrong is planted in the workers. No id of its making may be published."""

import os
from itertools import islice

import pytest
from transformers import AutoTokenizer

import mmprep
from tests.support.building import run
from tests.support.prose import passages
from tests.support.reference import trained_texts
from tests.support.rows import chat, write_rows

# This wraps the real library. It notes each text that it is given, and changes a word in those that have a mark.
PLANTED = """
import importlib, os, sys

sys.path.remove(os.path.dirname(__file__))
planted = sys.modules.pop("fastokens")
real = importlib.import_module("fastokens")
sys.modules["fastokens"] = planted
log = open(os.environ["PLANTED_LOG"], "ab", buffering=0)


class Tokenizer:
    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def from_json_str(cls, definition):
        return cls(real.Tokenizer.from_json_str(definition))

    def encode_batch_flat(self, texts):
        log.write(b"row\\n" if "zebra" in texts[0] else b"probe\\n")
        wrong = [text.replace(*os.environ["PLANTED_WORDS"].split(",")) for text in texts]
        return self.inner.encode_batch_flat(wrong)
"""
ROWS = 2500


@pytest.fixture(scope="module")
def texts():
    """They hold no control token, and are enough for a worker to take up the fast tokenizer."""
    plain = (text for text in passages(150) if "<" not in text and len(text) < 600)
    return [f"A zebra: {text}" for text in islice(plain, ROWS)]


@pytest.fixture
def planted(build, tmp_path):
    """Return a function that builds while the fast tokenizer reads `word` as `mistaken`."""
    (tmp_path / "planted").mkdir()
    (tmp_path / "planted/fastokens.py").write_text(PLANTED)

    def pack(word, mistaken, *flags, workers=1, **options):
        (log := tmp_path / "log").write_text("")
        variables = {"PYTHONPATH": tmp_path / "planted", "PLANTED_LOG": log, "PLANTED_WORDS": f"{word},{mistaken}"}
        variables["XDG_CACHE_HOME"] = tmp_path / "cache"
        done = run(*build.command("--workers", workers, *flags, **options), env=os.environ | variables)
        return "does not agree" in " ".join(done.stderr.split()), log.read_text().split()

    return pack


def write_chats(build, answers):
    write_rows(build.manifest, [chat(f"Question {number}?", answer) for number, answer in enumerate(answers)])


def assert_chats_are_right(build, answers, out=None):
    tokenizer, dataset = (
        AutoTokenizer.from_pretrained(build.checkpoint("qwen3_vl")),
        mmprep.PackedDataset(out or build.out),
    )
    assert len(dataset.samples) == len(answers)
    for number, answer in enumerate(answers):
        text = f"<|im_start|>user\nQuestion {number}?<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
        sample = dataset.sample(number)
        assert sample["input_ids"][0].tolist() == tokenizer(text).input_ids
        assert trained_texts(tokenizer, sample["labels"]) == [f"{answer}<|im_end|>"]


def test_one_that_is_right_is_used_and_gives_the_same_ids_and_labels(planted, build, texts):
    write_chats(build, texts)
    was_caught, given = planted("zebra", "zebra")
    assert not was_caught and given.count("row") > ROWS // 2
    assert_chats_are_right(build, texts)


@pytest.mark.slow
def test_one_that_is_wrong_on_a_probe_is_never_given_a_row(planted, build, texts):
    write_chats(build, texts)
    _, given = planted("it's", "its'")
    assert "probe" in given and "row" not in given
    assert_chats_are_right(build, texts)


def test_one_that_is_wrong_only_on_late_rows_is_dropped_with_all_that_it_made(planted, build, texts, tmp_path):
    """The wrong word has as many bytes, and most rows that hold it are not among those that are compared."""
    answers = [text + " An okapi." * (number > 2000) for number, text in enumerate(texts)]
    write_chats(build, answers)
    was_caught, given = planted("okapi", "tapir")
    assert was_caught and given.count("row") > 500
    assert_chats_are_right(build, answers)

    # The machine remembers it for another folder, and the folder on another machine.
    assert planted("okapi", "tapir", out=tmp_path / "other") == (False, [])
    (tmp_path / "cache").rename(tmp_path / "gone")
    write_chats(build, answers[::-1])
    assert planted("okapi", "tapir", "--force") == (False, [])


@pytest.mark.slow
def test_what_it_made_in_an_earlier_build_is_dropped_too(planted, build, texts):
    answers = [*texts[:-1], "A zebra, and one okapi."]
    write_chats(build, answers)
    assert not planted("okapi", "tapir")[0]
    with pytest.raises(AssertionError):  # A sample cannot find every fault.
        assert_chats_are_right(build, answers)
    write_chats(build, answers := answers + [f"{text} An okapi." for text in texts])
    assert planted("okapi", "tapir")[0]
    assert_chats_are_right(build, answers)


@pytest.mark.slow
def test_one_row_with_a_character_that_it_gets_wrong_is_enough(planted, build, texts):
    answers = [*texts[:-1], "A zebra is ꙮ."]
    write_chats(build, answers)
    assert planted("ꙮ", "ꙭ")[0]
    assert_chats_are_right(build, answers)


@pytest.mark.slow
def test_documents_on_two_workers(planted, build, texts):
    documents = [f"{number}. " + "\n".join(texts[number % 200 :: 200]) + " An okapi." for number in range(4000)]
    write_rows(build.manifest, [{"text": text} for text in documents])
    assert planted("okapi", "tapir", "--set", "task=pretrain", workers=2)[0]
    tokenizer, dataset = AutoTokenizer.from_pretrained(build.checkpoint("qwen3_vl")), mmprep.PackedDataset(build.out)
    for number in range(0, len(documents), 20):
        assert (
            dataset.sample(number)["input_ids"][0].tolist() == tokenizer(f"{documents[number]}<|endoftext|>").input_ids
        )
