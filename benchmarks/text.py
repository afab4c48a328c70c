"""The whole command on chats and on long documents, against `tokenizers` alone on their text, and against datatrove."""

import shutil
from functools import partial
from importlib.util import find_spec
from itertools import islice

import tokenizers
from transformers import AutoProcessor

from benchmarks.common import show, timed
from tests.support.prose import passages
from tests.support.rows import chat, write_rows

CHATS, TURN_CHARACTERS = 20_000, 190
DOCUMENTS, DOCUMENT_CHARACTERS = 1000, 40_000


def bare_tokenizers(definition, texts):
    tokenizer = tokenizers.Tokenizer.from_file(str(definition))  # A new one has nothing in its cache.
    return timed(lambda: sum(len(tokenizer.encode(text, add_special_tokens=False).ids) for text in texts))


def with_datatrove(bench, manifest, definition):
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer
    from loguru import logger

    logger.remove()
    shutil.rmtree(out := bench.scratch / "datatrove", ignore_errors=True)
    reader = JsonlReader(str(manifest.parent), glob_pattern=manifest.name)
    writer = DocumentTokenizer(str(out), str(definition), eos_token="<|endoftext|>", shuffle_documents=False)
    return timed(lambda: writer.run(reader.run()))


def against_peers(bench, name, rows, texts, *flags):
    manifest = write_rows(bench.scratch / f"{name}.jsonl", rows)
    bench.command(manifest, *flags, "--limit", "1")  # After this, the machine has met the model.
    definition = shutil.copy(next(bench.out.glob("tokenizer/*.json")), bench.scratch / "tokenizer.json")
    peers = [partial(bare_tokenizers, definition, texts)]
    if name == "documents" and find_spec("datatrove"):
        peers.append(partial(with_datatrove, bench, manifest, definition))
    ours, bare, *datatrove = bench.medians(partial(bench.command, manifest, *flags), *peers)
    return (
        f"{len(rows):,} {name}, {bench.summary.tokens / 1e6:.1f} million tokens",
        *(ours.cpu, bare.cpu, ours.cpu / bare.cpu),
        ours.cpu / datatrove[0].cpu if datatrove else "",
    )


def two_workers(bench, chats):
    """Each worker loads the tokenizers for itself, which takes seconds. So the longer build repeats the chats."""
    rows = []
    for copies in (1, 10):
        numbered = [
            chat(f"{copy}. {row['messages'][0]['content']}", *(turn["content"] for turn in row["messages"][1:]))
            for copy in range(copies)
            for row in chats
        ]
        manifest = write_rows(bench.scratch / "many.jsonl", numbered)
        one, two = (bench.command(manifest, workers=count) for count in (1, 2))
        rows.append((f"{len(numbered):,}", one.wall, two.wall, one.wall / two.wall))
    show("Workers, in wall seconds of one run", ("Chats", "One", "Two", "Speed-up"), rows)


def run(bench):
    turns = passages(TURN_CHARACTERS)
    chats = [chat(*islice(turns, (2, 2, 4)[number % 3])) for number in range(bench.count or CHATS)]
    processor = AutoProcessor.from_pretrained(bench.model)
    rendered = [processor.apply_chat_template(row["messages"], tokenize=False) for row in chats]
    documents = list(islice(passages(DOCUMENT_CHARACTERS), bench.count or DOCUMENTS))
    rows = [
        against_peers(bench, "chats", chats, rendered),
        against_peers(bench, "documents", [{"text": text} for text in documents], documents, "--set=task=pretrain"),
    ]
    show("Text", ("", "mmprep: CPU s", "tokenizers: CPU s", "Ratio", "Against datatrove"), rows)
    two_workers(bench, chats)
