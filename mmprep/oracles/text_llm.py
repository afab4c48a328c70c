"""A text-only model's pipeline is its tokenizer."""

import transformers

from mmprep.oracles.base import ChatReference


class TextReference(ChatReference):
    loader = transformers.AutoTokenizer
    packages = ()
