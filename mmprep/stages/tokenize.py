"""Tokenize: each distinct text and set of plans that has no tokens yet → work/tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mmprep import jsonvalues
from mmprep.errors import RowError
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.families import family_from_settings
from mmprep.families.base import TOKEN_TYPES
from mmprep.families.speech import Whisper
from mmprep.hashing import key_of
from mmprep.manifest.sample import decode_sample, decode_text
from mmprep.media.types import decode_plan
from mmprep.stages.context import ALGORITHMS, Build
from mmprep.stages.ledger import Ledger
from mmprep.store import schemas
from mmprep.store.cache import Cache
from mmprep.store.folder import Folder
from mmprep.store.folders import open_folder
from mmprep.store.tables import KEY, KEY_DTYPE, FragmentedTable, read_table, table_of, write_table
from mmprep.text.clips import ClipEncoder
from mmprep.text.encode import Encoder, TextSettings, Tokens
from mmprep.text.tokenizer import Tokenizer, TokenizerInfo
from mmprep.text.transcript import TranscriptEncoder

_BATCH = 256
_FILE_TOKENS = 1 << 22
_WINDOW = 50_000

TOKENS = pa.schema(
    {
        "key": KEY,
        "digest": KEY,  # of the result
        "input_ids": pa.large_list(pa.int32()),
        "token_flags": pa.large_list(pa.uint8()),
        "positions": pa.large_list(pa.int32()),  # [tokens, rows]; empty where they only count up
        **dict.fromkeys(("length", "trained_tokens", "image_tokens", "video_tokens", "audio_tokens"), pa.int32()),
        **dict.fromkeys(("first_media", "media_count"), pa.int32()),
        "details": schemas.TEXT,
        "warnings": schemas.WARNINGS,
        "reason": pa.string(),
        "message": schemas.TEXT,
    }
)


class Setup(msgspec.Struct, frozen=True):
    """Everything but the sample that tokens depend on."""

    tokenizer: TokenizerInfo | None  # None for clips
    family: dict[str, Any]
    settings: TextSettings


@dataclass(frozen=True)
class Tokenized:
    records: FragmentedTable
    stored_at: np.ndarray  # for each entry, its row in `records`, or -1

    def column(self, name: str, entries: np.ndarray) -> np.ndarray:
        return self.records.column(name)[self.stored_at[entries]]


def tokenize(build: Build, ledger: Ledger, setup: Setup) -> Tokenized:
    salt = np.frombuffer(key_of(ALGORITHMS["tokenize"], setup), np.uint64)
    keys = (ledger.plans.entries.column("text_key").view(np.uint64).reshape(-1, 2) ^ salt).view(KEY_DTYPE).ravel()
    cache = Cache(build.folder, "tokens", TOKENS)
    stored_at = cache.find(keys)
    missing = np.flatnonzero(ledger.alive & (stored_at < 0))
    build.done["samples_tokenized"] += len(missing)
    if len(missing):
        missing = np.sort(missing[np.unique(keys[missing], return_index=True)[1]])
        with build.reporter.progress("Tokenizing", len(missing), "samples") as advance:
            for task, _ in run_or_stop(build.executor, _tasks(build, ledger, setup, keys, missing)):
                advance(task.label)
        cache = Cache(build.folder, "tokens", TOKENS)
        stored_at = cache.find(keys)
    tokenized = Tokenized(cache.records, stored_at)
    alive = np.flatnonzero(ledger.alive)
    files = np.unique(np.searchsorted(cache.records.offsets, stored_at[alive], "right") - 1)
    build.used.update(cache.records.names[number] for number in files.tolist())
    failed = alive[cache.records.is_set("reason")[stored_at[alive]]]
    for start in range(0, len(failed), _WINDOW):
        entries = failed[start : start + _WINDOW]
        ledger.reject(entries, *cache.records.take(stored_at[entries], ["reason", "message"]).to_pydict().values())
    return tokenized


def _tasks(build: Build, ledger: Ledger, setup: Setup, keys: np.ndarray, missing: np.ndarray) -> Iterator[Job]:
    entries, encoded = ledger.plans.entries, msgspec.msgpack.encode(setup)
    share = max(_BATCH, -(-len(missing) // build.executor.workers))
    bounds = np.searchsorted(missing, entries.offsets)
    for number, names in enumerate(zip(ledger.rows.parts.names, entries.names, strict=True)):
        for start in range(bounds[number], bounds[number + 1], share):
            chosen = missing[start : min(start + share, bounds[number + 1])]
            arguments = (build.folder, encoded, *names, chosen - entries.offsets[number], keys[chosen].tobytes())
            yield Job(_tokenize_entries, arguments, label=len(chosen))


@lru_cache(1)
def _encoder(location: str, encoded: bytes) -> Encoder | TranscriptEncoder | ClipEncoder:
    setup = msgspec.msgpack.decode(encoded, type=Setup)
    if setup.tokenizer is None:
        return ClipEncoder()
    tokenizer = Tokenizer(open_folder(location).read(setup.tokenizer.file).decode(), setup.tokenizer)
    family = family_from_settings(setup.family)
    if isinstance(family, Whisper):
        return TranscriptEncoder(tokenizer, multilingual=family.multilingual, language=setup.settings.language or "en")
    return Encoder(tokenizer, family, setup.settings)


def _tokenize_entries(folder: Folder, setup: bytes, rows: str, plans: str, chosen: np.ndarray, keys: bytes) -> None:
    encoder = _encoder(folder.location, setup)
    entries = read_table(folder, plans).select(["row", "media", "text"]).take(chosen)
    samples = read_table(folder, rows)["sample"].take(entries["row"])
    records: list[dict[str, Any]] = []
    tokens = 0
    for start in range(0, len(chosen), _BATCH):
        batch = zip(
            samples[start : start + _BATCH].to_pylist(), entries[start : start + _BATCH].to_pylist(), strict=True
        )
        inputs = [
            (
                decode_text(entry["text"]) if entry["text"] else decode_sample(sample).text,
                [decode_plan(each["plan"]) for each in entry["media"]],
            )
            for sample, entry in batch
        ]
        for number, result in enumerate(encoder.encode(inputs), start):
            records.append({"key": keys[16 * number : 16 * number + 16]} | _record(result))
            tokens += records[-1].get("length", 0)
        if tokens >= _FILE_TOKENS or start + _BATCH >= len(chosen):
            write_table(folder, "work/tokens/", table_of(records, TOKENS))
            records, tokens = [], 0


def _record(result: Tokens | RowError) -> dict[str, Any]:
    if isinstance(result, RowError):
        return {"reason": result.reason, "message": result.message}
    flags = result.types << schemas.TYPE_SHIFT | result.trained
    positions = np.empty(0, np.int32) if result.positions is None else result.positions.T.ravel()
    by_type = np.bincount(result.types, minlength=4).tolist()
    details, warnings = jsonvalues.dumps(result.details), list(map(str, result.warnings))
    return {
        "digest": key_of(result.ids.tobytes(), flags.tobytes(), positions.tobytes(), details, warnings),
        "input_ids": result.ids,
        "token_flags": flags,
        "positions": positions,
        "length": len(result.ids),
        "trained_tokens": np.count_nonzero(result.trained),
        **{f"{kind}_tokens": by_type[number] for kind, number in TOKEN_TYPES.items()},
        "first_media": result.media[0],
        "media_count": result.media[1] - result.media[0],
        "details": details,
        "warnings": warnings,
    }
