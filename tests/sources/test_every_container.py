"""One small dataset, written in every container by that container's own library, gives the same samples."""

import csv
import shutil
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import datasets
import lhotse
import numpy as np
import pytest
import webdataset

from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, scene, write_sound
from tests.support.rows import write_rows

pytestmark = pytest.mark.slow

TEXTS = ['A "fox", at rest; café.', "007", "Two lines,\nand\ta tab."]


@dataclass
class Data:
    kind: str
    files: list[Path]

    def rows(self, key=None):
        return [{key or self.kind: file.name, "text": text} for file, text in zip(self.files, TEXTS, strict=True)]

    def copy_to(self, folder):
        shutil.copytree(self.files[0].parent, folder, dirs_exist_ok=True)
        return folder

    def table(self):
        """The media's column has a name that says nothing, so only the schema can tell what it holds."""
        media = [{"bytes": file.read_bytes(), "path": file.name} for file in self.files]
        feature = {"image": datasets.Image, "audio": datasets.Audio}[self.kind](decode=False)
        return datasets.Dataset.from_dict({"thing": media, "text": TEXTS}).cast_column("thing", feature)


def write_csv(path, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


# Each of these writes the dataset into an empty folder, and returns its name and its media roots.


def as_jsonl(data, folder):
    return write_rows(data.copy_to(folder) / "rows.jsonl", data.rows()), ()


def as_clone(data, folder):
    (folder / "data").mkdir()
    data.table().to_parquet(folder / "data/train-00000-of-00001.parquet")
    data.table().to_parquet(folder / "data/test-00000-of-00001.parquet")
    return folder, ()


def as_saved_to_disk(data, folder):
    datasets.DatasetDict(train=data.table(), test=data.table()).save_to_disk(folder, num_shards={"train": 2})
    return folder, ()


def as_folder_with_csv(data, folder):
    for split in ("train", "test"):
        write_csv(data.copy_to(folder / split) / "metadata.csv", data.rows("file_name"))
    return folder, ()


def as_folder_with_parquet(data, folder):
    datasets.Dataset.from_list(data.rows("file_name")).to_parquet(data.copy_to(folder) / "metadata.parquet")
    return folder, ()


def as_csv(data, folder):
    return write_csv(data.copy_to(folder) / "rows.csv", data.rows("path"), delimiter=";"), ()


def as_tsv(data, folder):
    return write_csv(data.copy_to(folder) / "rows.tsv", data.rows(), dialect="excel-tab", quoting=csv.QUOTE_ALL), ()


def as_sidecars(data, folder):
    for file, text in zip(data.files, TEXTS, strict=True):
        Path(shutil.copy(file, folder)).with_suffix(".txt").write_text(f"{text}\n", encoding="utf-8")
    return folder, ()


def as_webdataset(data, folder):
    with webdataset.ShardWriter(str(folder / "shard-%03d.tar"), maxcount=2, verbose=0) as writer:
        for file, text in zip(data.files, TEXTS, strict=True):
            writer.write({"__key__": file.stem, file.suffix[1:]: file.read_bytes(), "txt": text})
    return folder / "shard-{000..001}.tar", ()


def as_zip(data, folder):
    with zipfile.ZipFile(folder / "media.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in data.files:
            archive.write(file, file.name)
    return write_rows(folder / "rows.jsonl", data.rows()), (str(folder / "media.zip"),)


def as_tar(data, folder):
    with tarfile.open(folder / "media.tar", "w") as archive:
        for file in data.files:
            archive.add(file, file.name)
    return write_rows(folder / "rows.jsonl", data.rows()), (str(folder / "media.tar"),)


def as_lhotse_cuts(data, folder):
    cuts = [lhotse.Recording.from_file(file).to_cut() for file in data.files]
    for cut, text in zip(cuts, TEXTS, strict=True):
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=text)]
    lhotse.CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")
    return folder / "cuts.jsonl.gz", ()


WRITERS = [as_clone, as_saved_to_disk, as_folder_with_csv, as_folder_with_parquet, as_csv, as_tsv, as_sidecars]
WRITERS += [as_webdataset, as_zip, as_tar]
CASES = [*((kind, writer) for kind in ("image", "audio") for writer in WRITERS), ("audio", as_lhotse_cuts)]


@pytest.fixture(scope="module")
def batches_from(make_builder, tmp_path_factory):
    """Return a function that builds one kind's dataset from one container, and returns its batches."""
    images, sounds = tmp_path_factory.mktemp("images"), tmp_path_factory.mktemp("sounds")
    for number in range(len(TEXTS)):
        scene(96 + 32 * number, 64, number).save(images / f"{number}.png")
        write_sound(sounds / f"{number}.wav", chirp(1 + number / 2, 16_000, start_hertz=200 + 100 * number))
    data = {"image": Data("image", sorted(images.iterdir())), "audio": Data("audio", sorted(sounds.iterdir()))}

    def batches(kind, writer):
        name, roots = writer(data[kind], tmp_path_factory.mktemp(writer.__name__))
        build = make_builder()
        model = {"model": WHISPER, "audio__language": "en"} if kind == "audio" else {}
        dataset = build(manifests=[name], media_roots=roots, rows__caption_lines="one_text", **model)
        assert (build.last.samples, build.last.rejects) == (len(TEXTS), {})
        return [dict(dataset[number]) for number in range(len(dataset))]

    return batches


@pytest.fixture(scope="module")
def from_loose_files(batches_from):
    return {kind: batches_from(kind, as_jsonl) for kind in ("image", "audio")}


@pytest.mark.parametrize(("kind", "writer"), CASES)
def test_the_samples_are_those_of_loose_files(kind, writer, batches_from, from_loose_files):
    for batch, expected in zip(batches_from(kind, writer), from_loose_files[kind], strict=True):
        assert batch.keys() == expected.keys() >= {"labels", "pixel_values" if kind == "image" else "input_features"}
        assert [key for key in expected if not np.array_equal(batch[key], expected[key])] == []
