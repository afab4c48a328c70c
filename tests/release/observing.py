"""A program written against the release's documented interface, which notes all that it is given.

The notes that the release gave are stored, and today's code must give the same. So this module may use only what the
release's manual names, and what it asks of a dataset must not change.
"""

import hashlib
import json
import math
from itertools import islice

import numpy as np
import torch

import mmprep

SAMPLE_COLUMNS = (
    *("id", "source", "line", "part", "row_hash", "length", "trained_tokens", "image_tokens", "video_tokens"),
    *("audio_tokens", "group", "warnings", "pack", "token_start", "media", "extras", "details"),
)
REJECT_COLUMNS = ("id", "source", "line", "part", "reason", "message", "row_hash", "row")
MEDIA_FIELDS = ("kind", "data", "frame_indices", "timestamps_seconds", "metadata")
PROMPT_FIELDS = ("ground_truth", "raw_prompt_ids", "multi_modal_data", "mm_processor_kwargs")
CHUNK_FIELDS = (
    *("start", "end", "image_grid_thws", "video_grid_thws"),
    *("image_fold_idx", "video_fold_idx", "image_focus_idx", "video_focus_idx"),
)
SAMPLER_OPTIONS = {
    "plain": {},
    "seeded": {"seed": 7},
    "drop_last": {"drop_last": True},
    "round_robin": {"groups": "round_robin"},
}
WORLD_SIZES = (1, 2, 3)

_WHOLE_ARRAY_SIZE = 1024
_SIGNED_SUMS = 8
_VALUE_TOLERANCE = 2e-5


def loader_notes(folder):
    """Return what the loader gives for both splits of a dataset, by the call that gave it."""
    recipe, notes = _recipe_of(folder), {}
    for split in ("train", "validation"):
        calls = _loader_calls(folder, split, task=recipe["task"], has_chunks=bool(recipe["chunks"]["max_tokens"]))
        notes |= {f"{split}.{call}": as_json(value) for call, value in calls}
    return notes


def _recipe_of(folder):
    return json.loads((folder / "dataset.json").read_text())["recipe"]


def _loader_calls(folder, split, *, task, has_chunks):
    dataset = mmprep.PackedDataset(folder, split=split)
    yield "fingerprint", dataset.fingerprint
    yield "samples", dataset.samples.select(SAMPLE_COLUMNS).to_pylist()
    yield "rejects", dataset.rejects.select(REJECT_COLUMNS).to_pylist()

    for pack in range(len(dataset)):
        yield f"dataset[{pack}]", dataset[pack]
        yield f"pack_samples({pack})", dataset.pack_samples(pack)
        if has_chunks:
            chunks = [[_fields(chunk, CHUNK_FIELDS) for chunk in own] for own in dataset.pack_chunks(pack)]
            yield f"pack_chunks({pack})", chunks

    for sample in range(dataset.samples.num_rows):
        yield f"sample({sample})", dataset.sample(sample)
        yield f"media({sample})", [_fields(item, MEDIA_FIELDS) for item in dataset.media(sample)]
        yield f"extras({sample})", dataset.extras(sample)
        if task == "prompt":
            yield f"prompt({sample})", _fields(dataset.prompt(sample), PROMPT_FIELDS)
        if has_chunks:
            yield f"chunks({sample})", [_fields(chunk, CHUNK_FIELDS) for chunk in dataset.chunks(sample)]

    # The samples of one pack can always share a batch, which any two clips cannot.
    singles = mmprep.SampleDataset(dataset)
    for pack in range(len(dataset)):
        yield f"collate({pack})", singles.collate([singles[sample] for sample in dataset.pack_samples(pack)])

    keywords = {"pixels": "uint8", "dummy_media": True, "augment": np.negative, "pad_to": "seq_len"}
    if task == "clips":
        keywords = {"pixels": "uint8"}
    elif not any(item.kind == "audio" for number in range(len(dataset.samples)) for item in dataset.media(number)):
        del keywords["augment"]
    for keyword, value in keywords.items():
        other = mmprep.PackedDataset(folder, split=split, **{keyword: value})
        for pack in range(min(len(other), 2)):
            yield f"{keyword}[{pack}]", other[pack]
            if keyword == "pixels":
                yield f"to_device({pack})", other.to_device(other[pack], "cpu")


def _fields(value, names):
    return {name: getattr(value, name) for name in names}


def sampler_makers(folder):
    """Return, by name, functions that make each kind of sampler from a rank, a world size and keywords."""
    train, validation = (mmprep.PackedDataset(folder, split=split) for split in ("train", "validation"))
    mixed = mmprep.MixedDataset([train, validation if len(validation) else train], [3, 1], packs_per_epoch=12)
    singles = mmprep.SampleDataset(train)
    makers = {
        "packs": lambda **keywords: mmprep.PackSampler(train, **keywords),
        "mixed": lambda **keywords: mmprep.PackSampler(mixed, **keywords),
    }
    if _recipe_of(folder)["task"] != "clips":  # Clips of several shapes have no SampleSampler.
        makers["samples"] = lambda **keywords: mmprep.SampleSampler(singles, batch_size=2, **keywords)
    return makers


def order_notes(folder):
    """Return the orders of two epochs, for each kind of sampler, setting, world size and rank."""
    notes = {}
    for kind, make in sampler_makers(folder).items():
        for title, options in SAMPLER_OPTIONS.items():
            for world_size in WORLD_SIZES:
                for rank in range(world_size):
                    sampler = make(rank=rank, world_size=world_size, **options)
                    notes[f"{kind} {title} {rank}/{world_size}"] = [_epoch(sampler, epoch) for epoch in (0, 1)]
    return notes


def _epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    return {"steps": len(sampler), "order": list(sampler), "repeated": sampler.repeated, "dropped": sampler.dropped}


def saved_states(folder):
    """Return sampler states from within an epoch: after a step on two ranks, and after one more on a single rank."""
    states = {}
    for kind, make in sampler_makers(folder).items():
        for title, options in SAMPLER_OPTIONS.items():
            first = make(rank=0, world_size=2, **options)
            first.set_epoch(1)
            list(islice(first, 1))
            states[f"{kind} {title} once"] = first.state_dict()

            second = make(rank=0, world_size=1)
            second.load_state_dict(first.state_dict())
            list(islice(second, 1))
            states[f"{kind} {title} twice"] = second.state_dict()
    return as_json(states)


def resumed_notes(folder, states):
    """Return what follows each of `states` at each world size: the rest of its epoch, the state then, and the next."""
    makers, notes = sampler_makers(folder), {}
    for name, state in states.items():
        make = makers[name.split()[0]]
        for world_size in WORLD_SIZES:
            for rank in range(world_size):
                sampler = make(rank=rank, world_size=world_size)
                sampler.load_state_dict(state)
                rest, state_then = list(sampler), sampler.state_dict()
                notes[f"{name} {rank}/{world_size}"] = {"rest": rest, "state": state_then, "next": _epoch(sampler, 2)}
    return as_json(notes)


def as_json(value):
    """Return `value` in a form that JSON can hold, and that keeps the types and shapes of arrays."""
    if isinstance(value, torch.Tensor):
        return _array_as_json("tensor", value.numpy())
    if isinstance(value, np.ndarray | np.generic):
        return _array_as_json("numpy", np.asarray(value))
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return {"tuple": [as_json(item) for item in value]}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    return value


def _array_as_json(library, array):
    """Return a small array whole, a large one of integers as a hash, and a large one of floats as a few sums.

    Each sum adds all the values with pseudo-random signs. Rounding errors mostly cancel in it, while a value that has
    changed or moved shows.
    """
    about = {"type": f"{library} {array.dtype} {list(array.shape)}"}
    if array.size <= _WHOLE_ARRAY_SIZE:
        return about | {"values": array.ravel().tolist()}
    if array.dtype.kind != "f":
        return about | {"hash": hashlib.sha256(array.tobytes()).hexdigest()[:16]}
    # Unlike NumPy's generators, a hash is sure to give the same bits in every version.
    random_bytes = np.frombuffer(hashlib.shake_128(b"signs").digest(_SIGNED_SUMS * array.size), np.uint8)
    signs = np.where(random_bytes & 1, 1.0, -1.0).reshape(_SIGNED_SUMS, array.size)
    # With this divisor, independent errors of some size in the values make an error of about that size in a sum.
    sums = signs @ array.ravel().astype(np.float64) / math.sqrt(array.size)
    return about | {"signed_sums": sums.round(7).tolist()}


def differences(found, expected, path=""):
    """Yield a line for each place where two notes differ. Only floats may differ, and only by rounding."""
    if isinstance(found, dict) and isinstance(expected, dict):
        if found.keys() != expected.keys():
            yield f"{path}: only one side has {sorted(found.keys() ^ expected.keys())}"
        for key in found:
            if key in expected:
                yield from differences(found[key], expected[key], f"{path}/{key}")
    elif isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        for number, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, f"{path}/{number}")
    elif not _is_same_value(found, expected):
        yield f"{path}: {found!r:.200}, and the release gave {expected!r:.200}"


def _is_same_value(found, expected):
    if isinstance(found, float) and isinstance(expected, float):
        return abs(found - expected) <= _VALUE_TOLERANCE
    return isinstance(found, type(expected)) and found == expected
