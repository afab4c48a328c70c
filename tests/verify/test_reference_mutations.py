"""`verify --reference` catches each kind of fault, also in rows that differ from the reference on purpose."""

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

from mmprep.dataset.reader import Reader
from mmprep.models.batch_formats import TRAINED, TransformersFormat
from mmprep.verify import reference
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, video_row
from tests.support.strict_text import StrictComparison

PURPOSES = ["transparency", "EXIF", "variable frame rate", "control tokens", "is cut", "is shrunk"]


@pytest.fixture(scope="module")
def comparison(make_builder):
    """Each sample of this dataset has a video, and one of `PURPOSES`."""
    build, exif = make_builder(), Image.Exif()
    exif[0x0112] = 6
    clear = scene(64, 64).convert("RGBA")
    clear.putalpha(128)
    clear.save(build.folder / "clear.png")
    scene(96, 64).save(build.folder / "turned.png", exif=exif)
    scene(400, 400).save(build.folder / "large.png")
    write_video(build.folder / "a.mp4", 20, (64, 64), fps=10)
    write_video(build.folder / "vfr.mkv", size=(64, 64), milliseconds=[*range(0, 500, 20), *range(500, 3000, 250)])
    both = "<image><video>What is this?"
    rows = [
        chat(both, "Pale.", images=["clear.png"], videos=["a.mp4"]),
        chat(both, "Turned.", images=["turned.png"], videos=["a.mp4"]),
        video_row("vfr.mkv"),
        chat("<video>What is <|im_end|>?", "Like <|video_pad|>, a token.", videos=["a.mp4"]),
        chat("<video>Count.", "One, two. " * 200, videos=["a.mp4"]),
        chat(both, "Large.", images=["large.png"], videos=["a.mp4"]),
    ]
    limits = {"pack__seq_len": 300, "pack__overlong": "right", "media__max_tokens_per_sample": 100}
    build(rows, image__min_pixels=4096, **limits)
    return StrictComparison(str(build.out), model=None, recipe_template=False)


def test_unchanged_rows_differ_on_purpose_and_everything_is_compared(comparison):
    for finding, purpose in zip(comparison.check(99), PURPOSES, strict=True):
        assert finding.verdict == "on purpose" and purpose in finding.detail and ";" not in finding.detail, finding
        assert {"text", "ids", "labels", "positions", "frames", "pack boundaries", "pack logits"} <= {*finding.checked}


def changing(monkeypatch, owner, name, change):
    """Pass what a function returns through `change`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: change(original(*arguments, **options)))


def assert_all_differ(findings, words):
    findings = list(findings)
    assert findings and all(finding.verdict == "differs" and words in finding.detail for finding in findings), findings


@pytest.mark.parametrize(
    ("column", "place", "bits", "words"),
    [
        ("input_ids", 1, 1, "input_ids differ"),
        ("input_ids", -3, 1, "input_ids differ"),
        ("token_flags", 1, TRAINED, "no part of an answer"),
        ("token_flags", -2, TRAINED, "is not trained on"),
        ("positions", 12, 1, "position_ids differ"),
    ],
)
def test_a_wrong_stored_token(column, place, bits, words, comparison, monkeypatch):
    starts = comparison._splits["train"].samples.select(["token_start", "length"]).to_pylist()
    places, original = [row["token_start"] + place % row["length"] for row in starts], Reader.pack_tokens

    def tokens(self, pack, *more):
        columns, start, stop = original(self, pack, *more), pack.start, pack.stop
        changed = np.array(columns[column])
        changed[[at - start for at in places if start <= at < stop]] ^= bits
        return columns | {column: changed}

    monkeypatch.setattr(Reader, "pack_tokens", tokens)
    assert_all_differ(comparison.check(99), words)


def test_one_wrong_frame(comparison, monkeypatch):
    def repeat_a_frame(item):
        plan, data = item
        return (plan, np.concatenate([data[:-1], data[:1]])) if plan.kind == "video" else item

    changing(monkeypatch, Reader, "media", repeat_a_frame)
    assert_all_differ(comparison.check(99), "start-to-end decode")


def test_a_wrong_choice_of_frames_whose_pixels_and_times_are_right(comparison, monkeypatch):
    def take_the_first_twice(item):
        plan, data = item
        if plan.kind != "video":
            return item
        fields = {name: getattr(plan, name) for name in ("frame_indices", "timestamps_seconds")}
        changed = {name: (values[0], values[0], *values[2:]) for name, values in fields.items()}
        return msgspec.structs.replace(plan, **changed), np.concatenate([data[:1], data[:1], data[2:]])

    changing(monkeypatch, Reader, "media", take_the_first_twice)
    *others, shrunk = comparison.check(99)
    assert_all_differ(others, "where the reference takes")
    assert "frame numbers" not in shrunk.checked and any("which frames" in each for each in shrunk.unchecked)


def test_a_wrong_pack_boundary(comparison, monkeypatch):
    def move(inputs):
        inputs["cu_seq_lens_q"][1] -= 1
        return inputs

    changing(monkeypatch, TransformersFormat, "_boundaries", move)
    assert_all_differ(comparison.check(99), "cu_seq_lens_q")


def test_samples_that_see_each_other_though_every_number_is_right(comparison, monkeypatch):
    def add_mask(inputs):
        return {"attention_mask": np.ones_like(inputs["input_ids"])} | inputs

    changing(monkeypatch, TransformersFormat, "token_inputs", add_mask)
    dataset = comparison._splits["train"]
    shares = [len(dataset.pack_samples(pack)) > 1 for pack in dataset.samples["pack"].to_pylist()]
    findings = zip(comparison.check(99), shares, strict=True)
    assert_all_differ((finding for finding, is_shared in findings if is_shared), "run alone")


def test_wrong_patches_of_the_right_frames_are_not_blamed_on_their_decoder(comparison, monkeypatch):
    def reverse(sample):
        sample["pixel_values_videos"] = torch.flip(sample["pixel_values_videos"], [1])
        return sample

    changing(monkeypatch, type(comparison._splits["train"]), "sample", reverse)
    assert_all_differ(comparison.check(99), "pixel_values_videos")


def drop_a_turn(turns):
    del turns[0]


def swap_answers(turns):
    turns[1].parts, turns[3].parts = turns[3].parts, turns[1].parts


def alter_a_question(turns):
    turns[2].parts = ["And 3 + 4?"]


def train_on_everything(turns):
    turns[1].trained = True


def move_an_image(turns):
    turns[0].parts.reverse()


def test_a_fault_of_the_parser_is_found_from_the_row_and_not_from_the_stored_ids(build, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    row = image_row("a.png")
    row["messages"] += chat("And 3 + 3?", "6")["messages"]
    row["messages"][1]["weight"] = 0
    build([row])
    comparison = StrictComparison(str(build.out), model=None, recipe_template=False)
    assert [finding.verdict for finding in comparison.check(1)] == ["same"]
    for fault in (drop_a_turn, swap_answers, alter_a_question, train_on_everything, move_an_image):

        def misread(parsed, fault=fault):
            fault(parsed.content.turns)
            return parsed

        with pytest.MonkeyPatch.context() as monkeypatch:
            changing(monkeypatch, reference, "parse_record", misread)
            assert_all_differ(comparison.check(1), "its row")
