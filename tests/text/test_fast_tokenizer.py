"""The fast tokenizer against the `tokenizers` library."""

import json
import random
from itertools import islice

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from mmprep.text.fast_tokenizer import FastTokenizer
from mmprep.text.tokenized import WithLengths
from tests.support import real_checkpoints
from tests.support.checkpoints import SMOLVLM, VOCABULARY
from tests.support.prose import paragraphs

PIECES = [
    *(" ", "  ", "\n", "\r\n", "\t", "\xa0", "\u2003", "\u200d", "'s", "'LL", "The", " cat", "1", "2024", "0.5", "!?"),
    *("é", "e\u0301", "ß", "Ω", "й", "漢字", "かな", "한", "ก่", "क्षि", "مرحبا", "😀", "👨‍👩‍👧", "<", "|>", "▁", "_"),
]


def generated(count, added_tokens):
    """Yield strings of awkward pieces, of added tokens, and of any characters at all."""
    draw = random.Random(0)

    def piece():
        if (kind := draw.random()) < 0.75:
            return draw.choice(PIECES) * draw.choice([1, 1, 1, 2, 9])
        if kind < 0.85:
            return draw.choice(added_tokens)
        return chr(draw.choice([draw.randrange(128), draw.randrange(0xD800), draw.randrange(0xE000, 0x20000)]))

    for _ in range(count):
        yield "".join(piece() for _ in range(draw.randrange(1, 10)))


def like_gemma():
    """Its spaces become ▁, no rule cuts its words, and a character that it lacks is written as bytes."""
    tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    trainer = trainers.BpeTrainer(vocab_size=2000, special_tokens=["<eos>", "<start_of_turn>"], show_progress=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.train_from_iterator((each[:60] for each in islice(paragraphs(), 3000)), trainer)
    definition = json.loads(tokenizer.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


@pytest.fixture
def library(request, tmp_path):
    if (name := request.param) == "like Gemma's":
        return like_gemma()
    if name.startswith("qwen"):
        name = real_checkpoints.assemble(name, request.getfixturevalue("corpus").parent / "checkpoints", tmp_path / "m")
    backend = AutoTokenizer.from_pretrained(name).backend_tokenizer
    backend.post_processor = None
    return backend


def assert_same_tokens(library, count):
    fast = FastTokenizer.proved(library.to_str(), library, [])
    added = [token.content for token in library.get_added_tokens_decoder().values()]
    texts = [*(each[:400] for each in islice(paragraphs(), count // 2)), *generated(count // 2, added)]
    assert len(texts) == count
    made_fast = 0
    for text in texts:
        ours, theirs = fast.encode(text), library.encode(text, add_special_tokens=False)
        assert ours.ids == theirs.ids, text
        assert list(map(tuple, ours.spans().tolist())) == theirs.offsets, text
        start, end = len(text) // 3, len(text) // 2 + 1
        within = np.flatnonzero([first < end and start < last for first, last in theirs.offsets])
        assert not len(within) or ours.overlapping((start, end)) == (within[0], within[-1] + 1), text
        made_fast += isinstance(ours, WithLengths)
    assert made_fast > count // 2  # The others are compared, or have spans that only the library can tell.


@pytest.mark.parametrize("library", [VOCABULARY, "like Gemma's"], indirect=True)
def test_ids_and_spans_are_the_librarys(library):
    assert_same_tokens(library, 6000)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["qwen3-vl", "qwen3.5", SMOLVLM, "like Gemma's"], indirect=True)
def test_ids_and_spans_are_the_librarys_on_100_000_strings(library):
    assert_same_tokens(library, 100_000)


@pytest.mark.parametrize("kind", ["lower case", "word pieces", "a space in front"])
def test_a_vocabulary_whose_spans_do_not_follow_from_lengths_is_left_to_the_library(kind):
    library = AutoTokenizer.from_pretrained(VOCABULARY).backend_tokenizer
    if kind == "lower case":
        library.normalizer = normalizers.Lowercase()
    elif kind == "word pieces":
        library.model = models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]")
    else:
        library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    assert FastTokenizer.proved(library.to_str(), library, []) is None
