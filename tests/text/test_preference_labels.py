"""A side of a pair is trained on what TRL takes for its completion: all that follows the generation prompt."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from mmprep.rows.parsed import Conversation
from tests.support.encoding import SPECIAL, Encoder, assistant, trl_templates, user

NAMES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_1", "gemma3", "phi3", "nemotron_3_nano"]


@pytest.mark.parametrize("name", NAMES)
def test_labels_start_where_the_whole_departs_from_the_prompt(name):
    template = (trl_templates() / f"{name}.jinja").read_text(encoding="utf-8")
    turns, encoder = [user("Q"), assistant("A", trained=False), user("And?"), assistant("Yes.")], Encoder(template)
    messages = [{"role": turn.role, "content": turn.parts[0]} for turn in turns]

    def ids(messages, **options):
        (text,), _ = render_jinja_template([messages], chat_template=template, **SPECIAL, **options)
        return encoder.backend.encode(text).ids

    prompt, whole = ids(messages[:-1], add_generation_prompt=True), ids(messages)
    encoded = encoder.chat.for_preference(Conversation(turns), [], cut=None)
    assert encoded.ids.tolist() == whole
    assert encoded.trained.tolist() == [whole[:stop] != prompt[:stop] for stop in range(1, len(whole) + 1)]
