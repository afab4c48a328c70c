"""The tokenize stage takes `Plans`, and makes `Tokens`. It works from content and plans, and never from pixels."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.codes import Reason
from mmprep.common.arrays import KEY_DTYPE, by_windows, mixed_keys, places_of, table_of, taken, to_numpy, windows
from mmprep.common.hashing import key_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import read_table, write_table
from mmprep.errors import BuildError, RowError
from mmprep.executors.base import Job, Lost
from mmprep.executors.supervision import run_bisecting
from mmprep.media.types import Plan, decode_plan
from mmprep.models.base import TOKEN_TYPES
from mmprep.models.batch_formats import TYPE_SHIFT
from mmprep.pipeline.tokenizer_setup import text_encoder
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.plans import Plans
from mmprep.pipeline.work.repeats import first_places, is_own_place
from mmprep.pipeline.work.tokens import MEDIA_COUNTS, TOKENS, Tokens
from mmprep.tasks.base import Task
from mmprep.tasks.registry import TASKS
from mmprep.text.encoded import Encoded
from mmprep.text.encoder import TextEncoder
from mmprep.text.settings import TokenSettings
from mmprep.text.tokenizer import TooManyTokens

_BATCH = 256
_FILE_TOKENS = 1 << 22
_WINDOW = 50_000
_UNWANTED, _UNUSABLE = np.array([b"unwanted", b"unusable"], KEY_DTYPE)  # These stand in the place of keys.


def tokenize(context: Context, ledger: Ledger, settings: TokenSettings) -> Tokens:
    """Encode each distinct candidate that the cache lacks, and reject those that cannot be encoded."""
    settings_key = np.frombuffer(key_of(ALGORITHMS["tokenize"], settings), KEY_DTYPE)
    tokens, firsts = _look_up(context, ledger, settings_key)
    missing = ledger.is_accepted & (tokens.result_of_candidate < 0)
    context.done.samples_tokenized = int(missing.sum())
    if missing.any():
        del tokens
        _encode_missing(context, ledger, settings, settings_key, missing, firsts)
        del firsts
        tokens, _ = _look_up(context, ledger, settings_key)
    is_reject, results = tokens.results.is_set("reason"), tokens.result_of_candidate
    failed = places_of(ledger.is_accepted & taken(is_reject, results)) if len(is_reject) else results[:0]
    is_huge = tokens.column("length", failed) > 0
    _reject_huge(context, ledger, failed[is_huge])
    failed = failed[~is_huge]
    for window in windows(len(failed), _WINDOW):
        causes = tokens.take(failed[window], ["reason", "message"]).to_pydict()
        ledger.reject(failed[window], causes["reason"], causes["message"])
    return tokens


def _look_up(context: Context, ledger: Ledger, settings_key: np.ndarray) -> tuple[Tokens, np.ndarray]:
    """Return what the cache has, and for each accepted candidate a number that it shares with those of its key."""
    names, candidates = context.cache.files(Namespace.TOKENS), ledger.plans.candidates
    cache = FragmentedTable(context.folder, names, TOKENS, kept=[*MEDIA_COUNTS, "loss_weights", "reason"])
    usable_keys = (_usable_keys(fragment, context.recipe.pack.capacity) for fragment in cache)
    wanted_keys = (
        np.where(ledger.is_accepted[candidates.span(number)], _keys(fragment, settings_key), _UNWANTED)
        for number, fragment in enumerate(candidates)
    )
    all_keys, count = chain(usable_keys, wanted_keys), len(cache) + len(candidates)
    firsts = first_places(all_keys, count, context.folder.scratch)[len(cache) :]
    results = by_windows(lambda some: np.where(some < len(cache), some, -1), firsts, dtype=firsts.dtype)
    return Tokens(cache, results), by_windows(lambda some: some - len(cache), firsts, dtype=firsts.dtype)


def _keys(candidates: pa.Table, settings_key: np.ndarray) -> np.ndarray:
    return mixed_keys(to_numpy(candidates["content_key"]), settings_key)


def _usable_keys(results: pa.Table, capacity: int) -> np.ndarray:
    """Tokenizing stops early on text that is far too long. That reject states the tokens so far, and holds only while
    they fit no pack.
    """
    keys, lengths = to_numpy(results["key"]), to_numpy(results["length"])
    keys[to_numpy(results["reason"].is_valid()) & (lengths > 0) & (lengths <= capacity)] = _UNUSABLE
    return keys


def keep_used_tokens(context: Context, tokens: Tokens) -> None:
    """Keep the results that this build rests on, and no others: the tokens of a row that is gone must go too."""
    results, is_used = tokens.results, np.zeros(len(tokens.results) + 1, bool)
    is_used[tokens.result_of_candidate] = True  # The last place takes the -1 of those that have no result.
    for number, name in enumerate(results.names):
        if (own := is_used[results.span(number)]).all():
            context.cache.keep([name])
        elif own.any():
            rest = results.fragment(number).filter(own)
            context.cache.keep([write_table(context.folder, Namespace.TOKENS.prefix(), rest)])


def _encode_missing(
    context: Context,
    ledger: Ledger,
    settings: TokenSettings,
    settings_key: np.ndarray,
    is_missing: np.ndarray,
    firsts: np.ndarray,
) -> None:
    """Add the missing candidates to the cache. One that kills its worker is rejected."""
    one_of_each = places_of(is_missing & is_own_place(firsts))
    jobs = _jobs(context, ledger.plans, settings, settings_key, one_of_each)
    with context.reporter.progress("Tokenizing", len(one_of_each), "samples") as advance:
        for job, result in run_bisecting(context.executor, jobs, _halves):
            advance(len(job.label))
            if isinstance(result, Lost):
                alike = np.flatnonzero(firsts == job.label[0])
                message = (
                    f"the worker died each time it tokenized this row ({result.detail}). "
                    "The next build tries again; shorten the row, or lower --workers if memory is short."
                )
                ledger.reject(alike, [Reason.WORKER_CRASH] * len(alike), [message] * len(alike))
            else:
                context.cache.note_intact(result)


def _reject_huge(context: Context, ledger: Ledger, candidates: np.ndarray) -> None:
    if not len(candidates):
        return
    pack = context.recipe.pack
    message = f"its text alone has more tokens than the limit of {pack.capacity:,}. {context.task.overlong_fix}."
    if pack.overlong == "error":
        raise BuildError(f'{ledger.place(candidates[0])}: {message} (pack.overlong is "error".)')
    ledger.reject(candidates, [Reason.OVERLONG] * len(candidates), [message] * len(candidates))


def _jobs(
    context: Context, plans: Plans, settings: TokenSettings, settings_key: np.ndarray, candidates: np.ndarray
) -> Iterator[Job]:
    """Yield a job for each fragment; or several, where there would otherwise be fewer jobs than workers."""
    encoded_settings = msgspec.msgpack.encode(settings)
    job_size = max(_BATCH, -(-len(candidates) // context.executor.workers))
    for fragment, held in plans.candidates.by_fragment(candidates):
        names = plans.rows.table.names[fragment], plans.candidates.names[fragment]
        keys = _keys(plans.candidates.fragment(fragment), settings_key)
        for window in windows(len(candidates[held]), job_size):
            chosen = candidates[held][window]
            places = chosen - plans.candidates.offsets[fragment]
            shared = (context.folder, encoded_settings, context.recipe.pack.capacity, *names)
            yield Job(_tokenize_candidates, (*shared, places, keys[places].tobytes()), label=chosen)


def _halves(job: Job) -> list[Job]:
    *shared, places, keys = job.arguments
    middle = len(places) // 2
    if not middle:
        return []
    return [
        replace(job, arguments=(*shared, places[:middle], keys[: 16 * middle]), label=job.label[:middle]),
        replace(job, arguments=(*shared, places[middle:], keys[16 * middle :]), label=job.label[middle:]),
    ]


# What follows runs in a worker.


def _tokenize_candidates(
    folder: Folder,
    encoded_settings: bytes,
    max_tokens: int,
    rows_name: str,
    candidates_name: str,
    places: np.ndarray,
    keys: bytes,
) -> list[str]:
    """Add the candidates at `places` of one fragment to the cache; return the files. `keys` has 16 bytes for each."""
    text = text_encoder(folder.location, encoded_settings)
    if text.settings.tokenizer is not None:
        text.tokenizer.max_tokens = max_tokens
    task = TASKS[text.settings.task]
    candidates = read_table(folder, candidates_name).select(["row", "requests", "content"]).take(places)
    # A row may be huge and have thousands of candidates, so it is copied only for those with no content of their own.
    rows = pc.if_else(candidates["content"].is_null(), candidates["row"], None)
    candidates = candidates.append_column("parsed", read_table(folder, rows_name)["parsed"].take(rows))
    results: list[dict[str, Any]] = []
    waiting_tokens, written = 0, []
    for batch in windows(len(candidates), _BATCH):
        # Each step takes the whole batch before the next begins, which keeps its code in the processor's caches.
        inputs = [_inputs(task, candidate) for candidate in candidates[batch].to_pylist()]
        outcomes = [_encode(task, content, plans, text) for content, plans in inputs]
        for number, outcome in enumerate(outcomes, batch.start):
            result = _result(outcome) if isinstance(outcome, Encoded) else outcome
            result["key"] = keys[16 * number : 16 * (number + 1)]
            results.append(result)
            waiting_tokens += len(result.get("input_ids", ()))
        if waiting_tokens >= _FILE_TOKENS or batch.stop == len(candidates):
            written.append(write_table(folder, Namespace.TOKENS.prefix(), table_of(results, TOKENS)))
            results, waiting_tokens = [], 0
    return written


def _inputs(task: Task[Any], candidate: dict[str, Any]) -> tuple[Any, list[Plan]]:
    own_content = candidate["content"]
    content = task.decode_planned(own_content) if own_content else task.decode_parsed(candidate["parsed"]).content
    return content, [decode_plan(each["plan"]) for each in candidate["requests"]]


def _encode(task: Task[Any], content: Any, plans: list[Plan], text: TextEncoder) -> Encoded | dict[str, Any]:
    """Return a candidate's tokens, or the result of its reject."""
    try:
        return task.encode(content, plans, text)
    except RowError as error:
        return {"reason": error.reason, "message": error.message}
    except TooManyTokens as error:
        return {"reason": Reason.OVERLONG, "length": error.count}


def _result(encoded: Encoded) -> dict[str, Any]:
    flags = encoded.types << TYPE_SHIFT | encoded.trained
    positions = np.empty(0, np.int32) if encoded.positions is None else encoded.positions.T.ravel()
    counts_by_type = np.bincount(encoded.types, minlength=4).tolist()
    details, warnings = encoded.details.to_json(), list(map(str, encoded.warnings))
    arrays = encoded.ids.tobytes(), flags.tobytes(), positions.tobytes()
    return {
        "dedup_key": key_of(*arrays, encoded.details.without_provenance().to_json()),
        "input_ids": encoded.ids,
        "token_flags": flags,
        "positions": positions,
        "loss_weights": () if encoded.loss_weights is None else encoded.loss_weights,
        "length": len(encoded.ids),
        "trained_tokens": np.count_nonzero(encoded.trained),
        **{f"{kind}_tokens": counts_by_type[number] for kind, number in TOKEN_TYPES.items()},
        "first_media": encoded.media.start,
        "media_count": len(encoded.media),
        "details": details,
        "warnings": warnings,
    }
