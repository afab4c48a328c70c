"""The two promises: programs written against the release keep working, and what it stored opens whole.

These tests use only the public surface. When one fails, fix the code: the fixtures are never made again.
"""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import mmprep
from tests.release import observing
from tests.release.stored import (
    HERE,
    INPUT_FOLDERS,
    RELEASE_COMMIT,
    STORED,
    build_with_release,
    expected_of,
    pack_arguments,
    stored_cases,
)
from tests.support.building import run, run_json, samples_by_id
from tests.support.marks import GPS_MARK, holders, phone_photo
from tests.support.media import line_art, psnr
from tests.support.rows import image_row, write_rows

ROOT = Path(__file__).parents[2]
SECOND_RELEASE_COMMIT = "df7ed3ba9a741d2d5a7480b38c3b1898c07a7746"
each_case = pytest.mark.parametrize("case", stored_cases())
COUNTS = ("published", "rows", "samples", "rejected", "packs", "fill", "splits", "rejects", "warnings")
# In these the release kept one wrong row, which is now rejected for this reason.
CORRECTED = {"qwen2_vl-split-groups": "split_conflict", "qwen3_vl-prompt": "template_error"}
RETIMED = "smolvlm-parquet"  # One of its videos has a time range, whose times now count from its start.
PIXEL_NAMES = re.compile("pixel|^(images|videos?|context)$")
UPGRADE_STEPS = {  # from CHANGELOG.md
    "whisper-asr": ["--set", "audio.language=en"],
    "composed": ["--set", "composed.video_token_id=-300", "--set", "composed.audio_token_id=-400"],
}


def copy_of_inputs(folder):
    for name in INPUT_FOLDERS:
        shutil.copytree(STORED / name, folder / name)
    return folder


def copy_of_dataset(case, folder):
    return shutil.copytree(STORED / "datasets" / case, folder / "datasets" / case)


def pack(folder, case, **options):
    """Build a case in `folder` with today's code, and return the summary."""
    arguments = pack_arguments(folder, case, **options) + UPGRADE_STEPS.get(case, [])
    return run_json(*arguments, cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def counts_of(summary):
    return {key: summary[key] for key in COUNTS}


def assert_same_counts(case, ours, theirs):
    if case not in CORRECTED:
        assert counts_of(ours) == counts_of(theirs)
        return
    assert ours["rejected"] == theirs["rejected"] + 1 and CORRECTED[case] in ours["rejects"]
    assert (ours["rows"], ours["samples"]) == (theirs["rows"], theirs["samples"] - 1)


def still_made(notes):
    """Leave out the notes on the sampler with `every_rank`, which is gone."""
    return {name: note for name, note in notes.items() if not name.startswith("every_rank")}


def without_idle_augment(notes, found):
    """Leave out the notes on `augment` for a dataset with no audio, which now refuses it."""
    has_audio = any(name.startswith("train.augment") for name in found)
    return {name: note for name, note in notes.items() if has_audio or ".augment" not in name}


def assert_same(found, expected):
    lines = list(observing.differences(found, expected))
    assert not lines, f"{len(lines)} differences from the release. The first are:\n" + "\n".join(lines[:10])


@each_case
def test_the_loader_gives_the_same_batches(case):
    found = observing.loader_notes(STORED / "datasets" / case)
    assert_same(found, without_idle_augment(expected_of(case)["loader"], found))


@each_case
def test_samplers_give_the_same_orders_and_states(case):
    dataset, expected = STORED / "datasets" / case, expected_of(case)
    assert_same(observing.order_notes(dataset), still_made(expected["orders"]))
    assert_same(observing.saved_states(dataset), still_made(expected["states"]))


@each_case
def test_the_releases_sampler_states_resume(case):
    expected = expected_of(case)
    assert_same(
        observing.resumed_notes(STORED / "datasets" / case, still_made(expected["states"])),
        still_made(expected["resumed"]),
    )


@pytest.mark.slow
@each_case
def test_a_stored_dataset_passes_verify(case, tmp_path):
    run("verify", copy_of_dataset(case, tmp_path))


@each_case
def test_a_stored_recipe_opens_as_it_was(case):
    """`mmprep processor` and `verify --reference` start from it."""
    reader = mmprep.PackedDataset(STORED / "datasets" / case).stored.reader
    assert reader.recipe.pack.seq_len == reader.version.layout.seq_len


def without_pixels(note, name=""):
    """Keep only the type and the shape of each array of pixels."""
    if isinstance(note, list):
        return [without_pixels(each, name) for each in note]
    if not isinstance(note, dict):
        return note
    if "type" in note and ("uint8" in note["type"] or ("float" in note["type"] and PIXEL_NAMES.search(name))):
        return note["type"]
    return {key: without_pixels(value, name if key == "tuple" else key) for key, value in note.items()}


def assert_near_pixels(dataset, released):
    for split in ("train", "validation"):
        ours, theirs = (mmprep.PackedDataset(folder, split=split) for folder in (dataset, released))
        for sample in range(ours.samples.num_rows):
            for item, released_item in zip(ours.media(sample), theirs.media(sample), strict=True):
                assert item.kind == "audio" or psnr(item.data, released_item.data) >= 40


def assert_same_content(dataset, released, expected):
    """A reject's message may be worded better today, a manifest has a short name, and the fingerprint is another.

    Pixels are resized otherwise, and so are only near to those of `released`.
    """
    assert_near_pixels(dataset, released)
    found, expected = without_pixels(observing.loader_notes(dataset)), without_pixels(expected)
    for notes in (found, expected):
        for reject in (*notes["train.rejects"], *notes["validation.rejects"]):
            del reject["message"]
        for table in ("train.rejects", "validation.rejects", "train.samples", "validation.samples"):
            for row in notes[table]:
                row["source"] = row["source"].removeprefix(f"{HERE}/manifests/")
        for name in [name for name in notes if "fingerprint" in name]:
            del notes[name]
    assert_same(found, without_idle_augment(expected, found))


@pytest.mark.slow
@each_case
def test_a_rerun_with_the_stored_recipe_gives_the_same_content(case, tmp_path):
    dataset, expected = copy_of_dataset(case, copy_of_inputs(tmp_path)), expected_of(case)
    summary = pack(tmp_path, case, with_recipe=False)
    assert summary.keys() >= expected["summary"].keys()
    assert_same_counts(case, summary, expected["summary"])
    if case not in CORRECTED and case != RETIMED:
        assert_same_content(dataset, STORED / "datasets" / case, expected["loader"])


def test_the_cases_cover_every_task_and_family_of_the_release():
    layouts = [json.loads(path.read_text())["layout"] for path in STORED.glob("datasets/*/dataset.json")]
    assert len(layouts) == len(stored_cases())
    assert {layout["task"] for layout in layouts} == {"sft", "prompt", "asr", "clips"}
    assert {layout["family"]["name"] for layout in layouts} == {
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm", "llava_next"),
        *("qwen2_audio", "whisper", "composed", "clips"),
    }


def test_the_comparison_allows_rounding_and_nothing_more():
    pixels = mmprep.PackedDataset(STORED / "datasets/qwen3_vl-chunks").sample(6)["pixel_values_videos"].numpy()
    one_level_off = pixels.copy()
    one_level_off[3, 5] += 2 / 255

    def differs(changed):
        return any(observing.differences(observing.as_json(changed), observing.as_json(pixels)))

    assert not differs(np.nextafter(pixels, np.float32(2)))
    assert differs(one_level_off) and differs(pixels[::-1]) and differs(pixels.astype(np.float64))


def package_at(commit, folder):
    """Return the folder of a release's package, taken from git."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    archive = subprocess.run(["git", "archive", commit, "mmprep"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the release's commit {commit[:7]} is not in this checkout")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "mmprep"


@pytest.fixture(scope="module")
def release_package(tmp_path_factory):
    return package_at(RELEASE_COMMIT, tmp_path_factory.mktemp("release"))


@pytest.mark.slow
@each_case
def test_a_fresh_build_has_the_releases_content(case, release_package, tmp_path):
    """Both build here and now, because another FFmpeg or Pillow may give other pixels than the stored ones."""
    theirs = build_with_release(release_package, copy_of_inputs(tmp_path / "release"), case)
    ours = pack(copy_of_inputs(tmp_path / "today"), case)
    assert_same_counts(case, ours, theirs)
    if case not in CORRECTED and case != RETIMED:
        released = tmp_path / "release/datasets" / case
        assert_same_content(tmp_path / "today/datasets" / case, released, observing.loader_notes(released))


OBSERVE_THE_SECOND_RELEASE = """
import json, sys
from pathlib import Path
import mmprep
from tests.release import observing

package, cases, found = sys.argv[1], json.loads(sys.argv[2]), {}
assert mmprep.__file__.startswith(package)
for case, (manifest, recipe, settings) in cases.items():
    out = Path("datasets", case)
    mmprep.pack(manifest, out, recipe=recipe, settings=settings, media_root="media")
    states = observing.saved_states(out)
    resumed = observing.resumed_notes(out, states)
    found[case] = [observing.loader_notes(out), observing.order_notes(out), states, resumed]
Path("found.json").write_text(json.dumps(found))
"""


@pytest.mark.slow
def test_what_the_second_release_stored_in_format_2_opens_whole(tmp_path):
    package, folder = package_at(SECOND_RELEASE_COMMIT, tmp_path), copy_of_inputs(tmp_path / "project")
    pairs = [{"prompt": f"<image>{n}?", "chosen": "Yes.", "rejected": "No.", "image": "wide.jpg"} for n in range(20)]
    write_rows(folder / "pairs.jsonl", pairs)
    write_rows(folder / "documents.jsonl", [{"text": f"Document {n}. " * 9 * n} for n in range(1, 9)])
    vision, compact = "recipes/qwen2_vl-split-groups.toml", {"decode.store": "compact"}
    plain = {"bucket.group_by": "source_name", "pack.seq_len": 256}
    cases = {
        "video": ("manifests/qwen3_vl-chunks.jsonl", "recipes/qwen3_vl-chunks.toml", compact),
        "audio": ("manifests/whisper-asr.jsonl", "recipes/whisper-asr.toml", compact),
        "pairs": ("pairs.jsonl", vision, plain | {"task": "preference"}),
        "documents": ("documents.jsonl", vision, plain | {"task": "pretrain"}),
    }
    environment = os.environ | {"PYTHONPATH": f"{package.parent}{os.pathsep}{ROOT}", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", "-c", OBSERVE_THE_SECOND_RELEASE, package, json.dumps(cases)]
    subprocess.run(command, cwd=folder, env=environment, check=True)

    for case, (batches, orders, states, resumed) in json.loads((folder / "found.json").read_text()).items():
        dataset = folder / "datasets" / case
        assert json.loads((dataset / "dataset.json").read_text())["format_version"] == 2
        found = observing.loader_notes(dataset)
        assert_same(found, without_idle_augment(batches, found))
        assert_same(observing.order_notes(dataset), orders)
        assert_same(observing.resumed_notes(dataset, states), resumed)
        run("verify", dataset)
        run("export", dataset, "--out", copy := tmp_path / f"{case}-exported")
        assert samples_by_id(copy) == samples_by_id(dataset)
        assert_same(observing.resumed_notes(copy, states), resumed)


BUILD_COMPACT_WITH_THE_SECOND_RELEASE = """
import json, sys
import numpy as np
import mmprep

assert mmprep.__file__.startswith(sys.argv[1])
mmprep.pack("rows.jsonl", "shards", model=sys.argv[2], settings={"decode.store": "compact", **json.loads(sys.argv[3])})
dataset = mmprep.PackedDataset("shards")
np.savez("pixels", *(dataset.media(number)[0].data for number in range(len(dataset.samples))))
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("error:An image that is stored as its file")
@pytest.mark.parametrize(("model", "settings"), [("qwen3_vl", {"image.max_pixels": 70_000}), ("llava_next", {})])
def test_images_that_the_second_release_kept_as_files_give_the_pixels_that_they_gave(
    model, settings, checkpoint, tmp_path
):
    """It shrank large JPEGs while decoding them, and then resized them in one of two ways."""
    package, turned = package_at(SECOND_RELEASE_COMMIT, tmp_path), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    files = {"even.jpg": (2400, 2000), "odd.jpg": (2403, 2001), "turned.jpg": (2403, 2001), "small.png": (90, 60)}
    for name, size in files.items():
        options = {"exif": turned} if name == "turned.jpg" else {}
        line_art(30, 20).resize(size, Image.Resampling.NEAREST).save(tmp_path / name, quality=10, **options)
    write_rows(tmp_path / "rows.jsonl", list(map(image_row, files)))
    script = [BUILD_COMPACT_WITH_THE_SECOND_RELEASE, package, checkpoint(model), json.dumps(settings)]
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    subprocess.run([sys.executable, "-P", "-c", *script], cwd=tmp_path, env=environment, check=True)
    run("export", tmp_path / "shards", "--out", tmp_path / "copy")

    expected = list(np.load(tmp_path / "pixels.npz").values())
    for folder in (tmp_path / "shards", tmp_path / "copy"):
        assert sum(path.stat().st_size for path in folder.glob("media/*")) < sum(each.nbytes for each in expected) / 1.5
        dataset = mmprep.PackedDataset(folder)
        for number, pixels in enumerate(expected):
            assert np.array_equal(dataset.media(number)[0].data, pixels)


READ_WITH_THE_SECOND_RELEASE = """
import hashlib, pickle, sys
import mmprep

assert mmprep.__file__.startswith(sys.argv[1])
for manifest in ("both.jsonl", "one.jsonl"):
    mmprep.pack(manifest, "shards", model=sys.argv[2], settings={"decode.store": "compact"}, force=True)
job = pickle.dumps(mmprep.PackedDataset("shards"))
for _ in range(2):  # as a DataLoader's workers open it again in each epoch
    print(hashlib.sha1(pickle.loads(job)[0]["pixel_values"].numpy()).hexdigest(), flush=True)
    sys.stdin.readline()
"""


@pytest.mark.slow
def test_a_rerun_upgrades_a_folder_while_the_second_release_trains_on_it(checkpoint, tmp_path):
    package, out = package_at(SECOND_RELEASE_COMMIT, tmp_path), tmp_path / "shards"
    for name, orientation in (("a.jpg", 6), ("b.jpg", 1)):
        (tmp_path / name).write_bytes(phone_photo(orientation=orientation))
    write_rows(tmp_path / "both.jsonl", [image_row("a.jpg"), image_row("b.jpg")])
    write_rows(tmp_path / "one.jsonl", [image_row("a.jpg")])
    command = [sys.executable, "-P", "-c", READ_WITH_THE_SECOND_RELEASE, package, checkpoint("qwen3_vl")]
    options = {"env": os.environ | {"PYTHONPATH": str(package.parent)}, "stdin": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, **options) as job:
        first_epoch, released = job.stdout.readline(), mmprep.PackedDataset(out)
        run("export", out, "--out", tmp_path / "copy")
        assert holders(out, GPS_MARK) and not holders(tmp_path / "copy", GPS_MARK)
        assert samples_by_id(tmp_path / "copy") == samples_by_id(out)
        run("pack", "one.jsonl", "--out", out, "--gc", cwd=tmp_path)
        assert json.loads((out / "dataset.json").read_text())["format_version"] == 3
        assert job.communicate("\n\n")[0] == first_epoch != ""
    assert samples_by_id(out, version=released.fingerprint) == samples_by_id(tmp_path / "copy")
    assert psnr(mmprep.PackedDataset(out).media(0)[0].data, released.media(0)[0].data) >= 45

    # Once no job can be reading them, the released versions are compacted too, and a reader of today follows.
    run("pack", "one.jsonl", "--out", out, "--seq-len", 4000, "--gc", "--keep-days", 0, cwd=tmp_path)
    assert hashlib.sha1(released[0]["pixel_values"].numpy()).hexdigest() == first_epoch.strip()
    run("pack", "one.jsonl", "--out", out, "--seq-len", 5000, "--gc", "--keep-days", 0, cwd=tmp_path)
    assert not holders(out, GPS_MARK)
