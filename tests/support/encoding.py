"""Encoding conversations in this process, with any chat template and a tokenizer that has a token for each byte."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import tokenizers
from msgspec import to_builtins

from mmprep.common import json_values
from mmprep.models.no_model import NoModel
from mmprep.rows.parsed import Conversation, Turn
from mmprep.text.chat import ChatEncoder
from mmprep.text.settings import TokenizerInfo, TokenSettings
from mmprep.text.tokenizer import Tokenizer

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
# What real tokenizers have as single tokens, among the things that their templates write.
_TOKEN = re.compile(
    r"<\|[\w\"]+\|>|<\|\w+>|<\w+\|>|<｜[\w▁]+｜>|</?(?:think|tool_call|assistant)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
)


def trl_templates():
    """Return the folder of the templates that trl ships, which is found without importing it."""
    spec = find_spec("trl")
    return spec and Path(spec.origin).parent / "chat_templates"


class TextOnly(NoModel, frozen=True, kw_only=True, tag="text_only"):
    def media_token_ids(self):
        return {}


class Encoder:
    def __init__(self, template, *, special=SPECIAL, **settings):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        self.backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
        self.backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self.backend.decoder = tokenizers.decoders.ByteLevel()
        self.backend.add_special_tokens(sorted({*special.values(), *_TOKEN.findall(template)}))
        info = TokenizerInfo("", special, 0, (), ())
        unset = {"response_prefix": "", "enable_thinking": None, "language": "", "cut": None, "chunking": None}
        settings = TokenSettings(
            task="sft", family=to_builtins(TextOnly()), tokenizer=info, chat_template=template, **unset | settings
        )
        self.chat = ChatEncoder(Tokenizer(self.backend.to_str(), info), TextOnly(), settings)

    def decode(self, ids):
        return self.backend.decode(list(map(int, ids)), skip_special_tokens=False)

    def train(self, *turns):
        """Return the sample's text, the text of each run of its trained tokens, and its warnings' codes."""
        encoded = self.chat.for_training(Conversation(list(turns)), [])
        runs = groupby(zip(encoded.ids, encoded.trained, strict=True), key=lambda pair: pair[1])
        trained = [self.decode(token for token, _ in run) for is_trained, run in runs if is_trained]
        return self.decode(encoded.ids), trained, [str(warning.code) for warning in encoded.warnings]

    def trained(self, *turns):
        return self.train(*turns)[1]

    def prompt(self, *turns):
        return self.chat.for_generation(Conversation(list(turns)), [])[0]


def system(text):
    return Turn("system", [text])


def user(text):
    return Turn("user", [text])


def assistant(text, *calls, **fields):
    """Each of `calls` is a tool's name."""
    listed = [
        {"type": "function", "id": f"call0000{number}", "function": {"name": name, "arguments": {"city": "Oslo"}}}
        for number, name in enumerate(calls)
    ]
    return Turn("assistant", [text], tool_calls=json_values.dumps(listed) if calls else "", **fields)


def reply(text, number=0):
    return Turn("tool", [text], details={"tool_call_id": f"call0000{number}"})
