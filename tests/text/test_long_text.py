"""A text that is tokenized in windows has the tokens that the library gives it in one call."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from mmprep.text.document import tokens_with_spans
from mmprep.text.settings import TokenizerInfo
from mmprep.text.tokenizer import Tokenizer as Ours

PIECES = ["the ", "cat", " sat", "1234567", "a", " ", "\n", "日本語", "🙂", "é", "--", "<s>"]
SPLITTERS = {
    "bytes": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "three digits": pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated"),
    "no words": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
}


@pytest.fixture(scope="module", params=SPLITTERS)
def library(request):
    tokenizer, random = Tokenizer(models.BPE()), np.random.default_rng(0)
    tokenizer.pre_tokenizer = SPLITTERS[request.param]
    texts = ["".join(np.repeat(random.choice(PIECES, 9), random.integers(1, 5, 9))) for _ in range(300)]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=120, special_tokens=["<s>"]))
    return tokenizer


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 2, 7, 90, 1500])), min_size=10, max_size=40))
def test_windows_give_the_tokens_of_the_whole(library, runs):
    text = "".join(piece * count for piece, count in runs)
    ours = tokens_with_spans(Ours(library.to_str(), TokenizerInfo("", {}, 0, (), ())), text, window=2048)
    whole = library.encode(text)
    assert ours[:, 0].tolist() == whole.ids and list(map(tuple, ours[:, 1:].tolist())) == whole.offsets
