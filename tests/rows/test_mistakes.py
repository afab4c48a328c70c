"""Rows and files that are nearly right: each is read as it was meant, or gets the fix."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mmprep.errors import UsageError
from tests.support.checkpoints import WHISPER
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, reasons


def test_a_field_named_like_a_question_does_not_take_its_place(build):
    rows = [
        chat("q", "a"),
        {"problem": "q", "instruction": "brief", "answer": "a"},
        {"prompt": "q", "query": "words", "completion": "a"},
        {"instruction": "q", "output": "a", "question": {"__mmprep_type__": "uuid", "value": 5}},
    ]
    dataset = build(rows)
    assert len({str(dataset.sample(number)["input_ids"].tolist()) for number in range(4)}) == 1
    assert [list(dataset.extras(number)) for number in range(4)] == [[], ["instruction"], ["query"], ["question"]]


def test_each_reject_names_its_fix(build, tmp_path):
    write_video(tmp_path / "a.mp4")
    fixes = {
        "[INFO] exporting rows": "JSON object",
        '{"problem": "q", "answer": "a",}': "Remove that comma",
        json.dumps({"problem": "q", "answer": ["a", "b"]}): "task=prompt",
        json.dumps({"data": [chat("a", "b")]}): "Save that list alone",
        json.dumps({"video": "a.mp4", "QA": [{"question": "q", "answer": "a"}]}): "a row for each with the media",
        json.dumps(image_row("a.mp4")): 'under "videos"',
    }
    messages = build([*fixes, chat("a", "b")]).rejects["message"].to_pylist()
    assert all(fix in message for fix, message in zip(fixes.values(), messages, strict=True)), messages


def test_frames_in_any_still_format_are_one_video_within_the_recipes_limits(build, tmp_path):
    for number in range(4):
        scene(96, 64, number).save(tmp_path / f"{number}.webp")
    names = [f"{number}.webp" for number in range(4)]
    entries = [names, [{"path": name} for name in names], {"video": names, "min_pixels": 3_000_000}]
    dataset = build(
        [chat("<video>a", "b", video=entry, sample_fps=1) for entry in entries], video__total_pixels=300_000
    )
    assert len(set(dataset.samples["video_tokens"].to_pylist())) == 1 and not reasons(dataset)


def test_a_tiff_of_wide_integers_keeps_its_values(build, tmp_path):
    Image.fromarray(np.full((256, 256), 200, np.int32)).save(tmp_path / "a.tif")
    assert (build([image_row("a.tif")]).media(0)[0].data == 200).all()


def test_times_that_python_cannot_hold_are_kept_as_text(build, tmp_path):
    columns = {"problem": ["q"], "answer": ["a"], "days": pa.array([[2**30]], pa.list_(pa.date32()))}
    pq.write_table(pa.table(columns | {"at": pa.array([1], pa.timestamp("ns"))}), tmp_path / "a.parquet")
    extras = build(manifests=[tmp_path / "a.parquet"]).extras(0)
    assert isinstance(extras["days"][0], str) and str(extras["at"]).startswith("1970-01-01")


def test_half_a_surrogate_pair_in_utf16_costs_its_row_alone(build):
    lines = [json.dumps(chat(text, "b"), ensure_ascii=False) for text in ("\ud83d", "a")]
    build.manifest.write_bytes("\n".join(lines).encode("utf-16", "surrogatepass"))
    assert reasons(build()) == {1: "bad_encoding"}


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        (WHISPER, {"pack.layout": "packed"}, "Remove pack.layout"),
        (WHISPER, {"pack.align": 512}, "pack.align"),
        (WHISPER, {"pack.overlong": "right"}, "Remove pack.overlong"),
        ("qwen3_vl", {"bucket.budget": 100}, "--seq-len"),
        (None, {"task": "clips", "video.snap_seconds": 1}, "Remove it"),
        (None, {"task": "clips", "clips.table.a": 1, "clips.table.a.b": 2}, "clips.table.a.b"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(model, settings, words, build):
    with pytest.raises(UsageError, match=words):
        build([chat("a", "b")], model, **settings)


def test_bucket_max_samples_holds_for_packs_too(build):
    assert len(build([chat(str(number), "b") for number in range(6)], bucket__max_samples=2)) == 3
