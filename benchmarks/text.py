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


def measure(bench, name, rows, texts, *flags):
    every, one = (write_rows(bench.scratch / f"{len(some)}.jsonl", some) for some in (rows, rows[:1]))
    bench.command(one, *flags)
    definition = shutil.copy(next(bench.out.glob("tokenizer/*.json")), bench.scratch / "tokenizer.json")
    builds = [partial(bench.command, each, *flags, workers=workers) for workers in (1, 2) for each in (every, one)]
    peers = [partial(bare_tokenizers, definition, texts)]
    if flags and find_spec("datatrove"):
        peers.append(partial(with_datatrove, bench, every, definition))
    whole, start, whole_of_two, start_of_two, bare, *datatrove = bench.medians(*builds, *peers)
    bench.command(every, *flags, workers=2)
    return (
        f"{len(rows):,} {name}, {bench.summary.tokens / 1e6:.1f} million tokens",
        whole.cpu,
        bare.cpu,
        whole.cpu / bare.cpu,
        whole.cpu / datatrove[0].cpu if datatrove else "",
        (whole.wall - start.wall) / (whole_of_two.wall - start_of_two.wall),
        whole.wall / whole_of_two.wall,
    )


def run(bench):
    turns = passages(TURN_CHARACTERS)
    chats = [chat(*islice(turns, (2, 2, 4)[number % 3])) for number in range(bench.count or CHATS)]
    processor = AutoProcessor.from_pretrained(bench.model)
    rendered = [processor.apply_chat_template(row["messages"], tokenize=False) for row in chats]
    documents = list(islice(passages(DOCUMENT_CHARACTERS), bench.count or DOCUMENTS))
    rows = [
        measure(bench, "chats", chats, rendered),
        measure(bench, "documents", [{"text": text} for text in documents], documents, "--set=task=pretrain"),
    ]
    columns = ("mmprep: CPU s", "tokenizers: CPU s", "Ratio", "Against datatrove")
    show("Text", ("", *columns, "Two workers' speed-up", "The same, with start-up"), rows)
