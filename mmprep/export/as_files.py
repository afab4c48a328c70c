"""One version becomes plain media files, and a manifest in JSONL for each split."""

import json
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mmprep.common import json_values
from mmprep.common.arrays import windows
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import SPLITS
from mmprep.dataset.reader import Reader
from mmprep.errors import UsageError
from mmprep.executors.base import usable_cores
from mmprep.export.media_files import SUFFIXES, media_file
from mmprep.export.rows import Row, RowMaker
from mmprep.export.target import Exported, export_folder
from mmprep.io.secrets import without_secrets

_FILES_QUEUED = 256
_TYPED_BYTES = 8 << 20  # `datasets` takes its columns' types from the first 10 MiB of a file.
_SHAREGPT_TAGS = {f"{name}_tag": name for name in ("role", "content", "user", "assistant")} | {
    "observation_tag": "tool"
}


def export_files(reader: Reader, out: str, advance: Callable[[int], None]) -> Exported:
    """`advance` counts media files, and then samples."""
    if reader.family.encoders:
        raise UsageError(
            f"{reader.location} holds codes, latents or embeddings, which no media file can. Leave out --as files."
        )

    def file_of(item: int) -> str:
        key, kind = reader.items.row(item, ["key", "kind"])
        return f"media/{key.hex()[:2]}/{key.hex()}{SUFFIXES[kind]}"

    def write(item: int) -> int:
        target.write(file_of(item), data := media_file(reader, item))
        return len(data)

    with export_folder(reader, out) as target:
        items, sizes = reader.items.distinct[0].tolist(), list[int]()
        with ThreadPoolExecutor(usable_cores()) as threads:
            for window in windows(len(items), _FILES_QUEUED):
                sizes += threads.map(write, items[window])
                advance(len(items[window]))

        maker, entries = RowMaker(reader, file_of), {}
        for split in (split for split in SPLITS if reader.samples(split).rows):
            columns = _write_manifest(target, name := f"{split}.jsonl", _rows(reader, maker, split, advance))
            sizes.append(target.size(name) or 0)
            if entry := _llama_factory_entry(columns):
                entries[split] = {"file_name": name, **entry}
        if entries:
            target.write("dataset_info.json", data := json.dumps(entries, indent=2).encode() + b"\n")
            sizes.append(len(data))
    return Exported(
        target.location, reader.version.fingerprint, reader.version.counts["samples"], len(sizes), sum(sizes)
    )


def _rows(reader: Reader, maker: RowMaker, split: str, advance: Callable[[int], None]) -> Iterator[Row]:
    samples = reader.samples(split)
    repeats = {source.name: source.repeat for source in reader.recipe.sources if split == "train"}
    for sample in range(samples.rows):
        name, extras = map(without_secrets, samples.row(sample, ["id", "extras"]))
        # Rows may have any fields of their own, and one text gives those a type that every reader takes.
        row = {
            "id": name,
            **maker.row(reader.sample_run(split, sample)),
            **({"extras": extras} if extras != "{}" else {}),
        }
        yield from [row] * repeats.get(samples.row(sample, ["source_name"])[0], 1)
        advance(1)


def _write_manifest(target: Folder, name: str, rows: Iterator[Row]) -> set[str]:
    """Write the rows, and return their keys. One that is the first with some key, and would come late, goes first."""
    known: set[tuple[str, ...]] = set()
    with target.temporary() as path, target.temporary() as rest_path:
        with open(path, "wb") as head, open(rest_path, "w+b") as rest:
            for row in rows:
                keys = set(_keys_of(row))
                is_needed_early = rest.tell() > _TYPED_BYTES and not keys <= known
                (head if is_needed_early else rest).write(json_values.dumps(row).encode(errors="replace") + b"\n")
                known |= keys
            rest.seek(0)
            shutil.copyfileobj(rest, head)
        target.adopt(path, name)
    return {key for key, *_ in known}


def _keys_of(value: Any, within: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _keys_of(each, (*within, key))
    elif isinstance(value, list):
        for each in value:
            yield from _keys_of(each, within)
    elif value is not None:
        yield within


def _llama_factory_entry(keys: set[str]) -> dict[str, Any] | None:
    """Return how LLaMA-Factory reads rows with these keys, if it has a form for them."""
    media = {key: key for key in ("images", "videos", "audios") if key in keys}
    if "messages" in keys and not keys & {"ground_truth", "rejected_messages"}:
        sides = {key: key for key in ("chosen", "rejected") if key in keys}
        entry: dict[str, Any] = {
            "formatting": "sharegpt",
            "columns": {"messages": "messages", **sides, **media},
            "tags": _SHAREGPT_TAGS,
        }
        return entry | ({"ranking": True} if sides else {})
    return {"columns": {"prompt": "text"}} if keys <= {"id", "text", "extras"} else None
