"""Parquet and Arrow files, as `datasets` and pyarrow write them, give their rows and keep their media in place."""

import gzip
import io
import os
import random

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from pyarrow import feather

from mmprep.config.recipe import Recipe
from mmprep.errors import BuildError
from mmprep.io import locations
from mmprep.io.containers.table_values import close_container, read_cell
from mmprep.rows.settings import ParseSettings
from mmprep.sources.formats import table
from mmprep.sources.reading import read_records, slices_of
from mmprep.tasks.parsing import account_for
from tests.support.building import run
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, scene
from tests.support.rows import reasons

FORMS = pytest.mark.parametrize("form", ["parquet", "arrow"])


@pytest.fixture(autouse=True)
def closed():
    yield
    close_container()
    table.close_table()


def saved(folder, form, columns, **features):
    """Return the file that `datasets` writes of these columns."""
    dataset = datasets.Dataset.from_dict(columns)
    for name, feature in features.items():
        dataset = dataset.cast_column(name, feature)
    if form == "parquet":
        dataset.to_parquet(folder / "train.parquet", batch_size=3)
        return folder / "train.parquet"
    dataset.save_to_disk(folder / "saved")
    return next(folder.glob("saved/*.arrow"))


def picture(seed, size=(32, 32)):
    scene(*size, seed).save(data := io.BytesIO(), "PNG")
    return {"bytes": data.getvalue(), "path": f"{seed}.png"}


def parsed(path, **recipe):
    settings = ParseSettings.of(Recipe(**{"task": "sft"} | recipe))
    return [account_for(record, settings) for record in read_records(str(path))]


def media_of(account):
    assert account.error is None, account.error.message
    return [(ref.kind, ref.sources[0].data or ref.sources[0].path) for ref in account.parsed.media]


def blobs(count=40):
    draw = random.Random(0)
    sizes = [[draw.choice([1, 30, 5000, 200_000]) for _ in range(number % 4)] for number in range(count)]
    return pa.Table.from_pylist(
        [
            {
                "n": n,
                "kind": "ab"[n % 2],
                "images": [{"bytes": b"\x89PNG" + draw.randbytes(size), "path": None} for size in own],
            }
            for n, own in enumerate(sizes)
        ]
    )


def write_stream(rows, path):
    with pa.ipc.new_stream(str(path), rows.schema) as writer:
        writer.write_table(rows, 17)


def write_new_dictionaries(rows, path):
    batches = [each.set_column(1, "kind", each["kind"].dictionary_encode()) for each in rows.to_batches(7)]
    with pa.ipc.new_stream(str(path), batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def write_large_types(rows, path):
    kind = pa.large_list(pa.struct({"bytes": pa.large_binary(), "path": pa.string()}))
    write_stream(rows.set_column(2, "images", rows["images"].cast(kind)), path)


WRITERS = {
    "stream": write_stream,
    "dictionaries": write_new_dictionaries,
    "large types": write_large_types,
    "file": lambda rows, path: feather.write_feather(rows, path, "uncompressed", chunksize=17),
    "compressed": lambda rows, path: feather.write_feather(rows, path, chunksize=17),
    "parquet": lambda rows, path: pq.write_table(rows, path, row_group_size=17),
}


@pytest.mark.parametrize("remote", [False, True], ids=["local", "object"])
@pytest.mark.parametrize("name", WRITERS)
def test_every_value_is_found_again_at_its_address(name, remote, tmp_path):
    write, rows, location = WRITERS[name], blobs(), str(tmp_path / "table")
    write(rows, location)
    if remote:
        location = f"memory://{location}"
        locations.filesystem(location).pipe(location, (tmp_path / "table").read_bytes())
    pieces = list(slices_of(location, 6))
    records = sorted((record for piece in pieces[::-1] for record in piece.records()), key=lambda each: each.line)
    assert [record.line for record in records] == list(range(1, 41))
    assert [record.fields() for record in records] == rows.to_pylist()
    if name == "dictionaries":  # Such a stream cannot be entered, so the driver reads it.
        assert not any(record.addresses for record in records)
        return
    for record in records:
        for image in record.values["images"]:
            container, address = record.addresses[id(image["bytes"])]
            assert read_cell(container, address, lambda _: True) == image["bytes"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_workers_cannot_open_is_carried_to_them(name, tmp_path):
    WRITERS[name](rows := blobs(), path := tmp_path / "table")
    (tmp_path / "table.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    pieces = [*slices_of(str(path), workers_see_it=False), *slices_of(str(tmp_path / "table.gz"))]
    path.unlink()
    records = [record for piece in pieces for record in piece.records()]
    assert [record.fields() for record in records] == rows.to_pylist() * 2
    assert not any(record.addresses for record in records)


def test_slicing_parquet_reads_no_value(tmp_path, monkeypatch):
    rows = pa.table({"image": [random.Random(n).randbytes(300_000) for n in range(51)]})
    WRITERS["parquet"](rows, tmp_path / "table")
    location, sizes, read_range = f"memory://{tmp_path}/table", [], locations.read_range
    locations.filesystem(location).pipe(location, (tmp_path / "table").read_bytes())
    monkeypatch.setattr(locations, "read_range", lambda *where: sizes.append(where[2]) or read_range(*where))
    assert sum(piece.slice.rows for piece in slices_of(location)) == 51
    assert 0 < sum(sizes) < rows.nbytes / 20


@pytest.mark.parametrize("name", ["stream", "parquet"])
def test_a_change_gives_new_stamps_and_stops_old_slices(name, tmp_path):
    path, write = tmp_path / "table", WRITERS[name]
    write(pa.table({"image": [b"a" * 5000]}), path)
    (old,), before = slices_of(str(path)), path.stat()
    assert next(slices_of(str(path))).slice.digest == old.slice.digest
    write(pa.table({"image": [b"b" * 5000]}), path)
    os.utime(path, ns=(0, before.st_mtime_ns + 1))
    assert next(slices_of(str(path))).slice.digest != old.slice.digest
    with pytest.raises(BuildError, match="changed while it was read"):
        list(old.records())


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_off_is_named(name, tmp_path):
    WRITERS[name](blobs(), path := tmp_path / "table")
    os.truncate(path, path.stat().st_size - 1000)
    with pytest.raises(BuildError, match="table cannot be read to its end"):
        list(read_records(str(path)))


def test_two_streams_in_one_file_are_not_taken_for_the_first(tmp_path):
    write_stream(blobs(4), path := tmp_path / "table")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(BuildError, match="more data follows"):
        list(read_records(str(path)))


@FORMS
def test_declared_columns_are_media_in_their_order(form, tmp_path):
    one, two, three = map(picture, range(3))
    columns = {"zebra": [one, None], "question": ["Q"] * 2, "answer": ["A"] * 2}
    (loose := tmp_path / "a.png").write_bytes(one["bytes"])
    columns["pages"] = [[two, three], [{"bytes": None, "path": str(loose)}]]
    path = saved(tmp_path, form, columns, zebra=datasets.Image(), pages=datasets.List(datasets.Image()))
    full, sparse = parsed(path)
    assert media_of(full) == [("image", each["bytes"]) for each in (one, two, three)] and not full.extras
    assert media_of(sparse) == [("image", str(loose) if form == "parquet" else one["bytes"])]  # Saving embeds it.
    mapped = parsed(path, fields={"images": ("pages", "zebra")})[0]
    assert media_of(mapped) == [("image", each["bytes"]) for each in (two, three, one)]


@pytest.mark.parametrize(("task", "feature"), [("asr", datasets.Audio), ("clips", datasets.Video)])
def test_other_tasks_find_their_column(task, feature, tmp_path):
    columns = {"take": [{"bytes": b"12345", "path": None}], "text" if task == "asr" else "caption": ["Hello"]}
    (account,) = parsed(saved(tmp_path, "parquet", columns, take=feature(decode=False)), task=task)
    assert media_of(account) == [(feature.__name__.lower(), b"12345")]


def test_a_repeat_counts_once_and_an_answer_is_no_input(tmp_path):
    columns = {"image": [picture(0)] * 2, "decoded": [picture(0), None], "answer_image": [None, picture(1)]}
    features = dict.fromkeys(columns, datasets.Image())
    path = saved(tmp_path, "parquet", columns | {"question": ["Q"] * 2, "answer": ["A"] * 2}, **features)
    repeated, given_away = parsed(path)
    assert len(media_of(repeated)) == 1
    assert given_away.error.reason == "unused_media"


@FORMS
def test_a_class_is_given_by_its_name(form, tmp_path):
    label = datasets.ClassLabel(names=["cat", "dog"])
    columns = {"question": ["Q"] * 3, "answer": [1, 0, -1], "tags": [[0, 1]] * 3}
    path = saved(tmp_path, form, columns, answer=label, tags=datasets.List(label))
    rows = [record.fields() for record in read_records(str(path))]
    assert [row.get("answer") for row in rows] == ["dog", "cat", None] and rows[0]["tags"] == ["cat", "dog"]
    assert parsed(path)[2].error is not None


@FORMS
@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", (900,)), ("float64", (900,)), ("int16", (900,)), ("float32", (2, 900))]
)
def test_a_waveform_keeps_its_numbers(form, dtype, shape, tmp_path):
    array = (np.random.default_rng(0).uniform(-1, 1, shape) * (30_000 if dtype == "int16" else 1)).astype(dtype)
    kind = datasets.List(datasets.Value(dtype))
    feature = {"array": datasets.List(kind) if array.ndim > 1 else kind, "sampling_rate": datasets.Value("int64")}
    sounds = [{"array": array.tolist(), "sampling_rate": rate} for rate in (22_050, 0)]
    path = saved(tmp_path, form, {"speech": sounds, "text": ["Hello"] * 2}, speech=feature)
    good, bad = parsed(path, task="asr")
    ((_, data),) = media_of(good)
    found, rate = soundfile.read(io.BytesIO(data), dtype=dtype)
    assert rate == 22_050 and np.array_equal(found.T, array)
    assert bad.error.reason == "bad_media_entry"
    ((container, address),) = next(read_records(str(path))).addresses.values()
    assert read_cell(container, address, lambda _: True) == data


@pytest.mark.slow
@FORMS
def test_small_images_are_built_in_place(form, build, tmp_path):
    pictures = [picture(seed, (64, 64)) for seed in range(8)]
    pictures[5]["bytes"] = pictures[5]["bytes"][:100]
    columns = {"photo": pictures, "question": ["What?"] * 8, "answer": ["This."] * 8}
    path = saved(tmp_path, form, columns, photo=datasets.Image())
    given = {"manifests": [path], "image__min_pixels": 4096}
    dataset = build(**given)
    assert list(reasons(dataset)) == [6] and not list(build.out.glob("work/inline/*"))
    for number, line in enumerate(dataset.samples["line"].to_pylist()):
        assert np.array_equal(dataset.media(number)[0].data[0], scene(64, 64, line - 1))
    assert build.summary(**given).rows_read == 0
    os.utime(path)
    again = build.summary(**given)
    assert (again.rows_read, again.media_decoded, again.fingerprint) == (8, 0, dataset.fingerprint)
    reusing = build.summary(**given, out=tmp_path / "other", reuse=str(build.out), limit=4)
    assert (reusing.rows, reusing.media_reused, reusing.media_decoded) == (4, 4, 0)
    if form == "arrow":  # It takes long, and reads both forms through the same records.
        assert "skipped" not in run("verify", build.out, "--reference", 2).stdout


@pytest.mark.slow
def test_a_waveform_gives_the_samples_of_its_file(build, tmp_path):
    array = np.asarray(chirp(1, 22_050), np.float32).ravel()
    soundfile.write(data := io.BytesIO(), array, 22_050, "FLOAT", format="WAV")
    (tmp_path / "a.wav").write_bytes(data.getvalue())
    path = saved(tmp_path, "arrow", {"speech": [{"array": array, "sampling_rate": 22_050}], "text": ["Hello"]})
    ours = build(manifests=[path], task="asr", model=WHISPER, audio__language="en").media(0)[0].data.copy()
    theirs = build([{"audio": str(tmp_path / "a.wav"), "text": "Hello", "language": "en"}], task="asr", model=WHISPER)
    assert np.array_equal(ours, theirs.media(0)[0].data)
