"""A caption file of several lines holds alternatives or one text, and only the recipe can say which."""

import json

import pytest

from mmprep.config.loading import load_recipe
from mmprep.errors import RowError, settings_in
from mmprep.rows.settings import ParseSettings
from mmprep.sources.reading import read_records
from mmprep.sources.readings import TextUse, readings_of
from mmprep.tasks.registry import TASKS
from tests.support.archives import write_loose, write_tar
from tests.support.media import write_video
from tests.support.strict_text import StrictComparison

LINES = ["A fox runs.", "A red animal on grass.", "Something moves."]


@pytest.fixture(params=["folder", "tar"])
def saved(request, tmp_path):
    def save(*members):
        if request.param == "tar":
            return write_tar(tmp_path / "a.tar", members)
        (tmp_path / "set").mkdir()
        write_loose(tmp_path / "set", members)
        return tmp_path / "set"

    return save


def texts(manifest, task, **settings):
    assignments = [f"{key}={json.dumps(value)}" for key, value in (settings | {"task": task}).items()]
    parse = ParseSettings.of(load_recipe(name=None, assignments=assignments))
    (record,) = read_records(str(manifest))
    return [row.fields()["text"] for row in readings_of(record, parse, TextUse.of(TASKS[task].content_type, 9, 1))]


@pytest.mark.parametrize("task", ["clips", "sft", "prompt"])
@pytest.mark.parametrize(
    ("text", "likelier"), [("\r\n".join(LINES), LINES), ("A fox.\n\nIt runs.", ["A fox.\n\nIt runs."])]
)
def test_the_reject_prints_the_likelier_reading(saved, task, text, likelier):
    manifest = saved(("a.mp4", b""), ("a.txt", text.encode()))
    with pytest.raises(RowError) as reject:
        texts(manifest, task)
    assert reject.value.reason == "ambiguous_caption"
    assert texts(manifest, task, **settings_in(reject.value.message)) == likelier


@pytest.mark.parametrize(
    ("task", "settings"), [("asr", {}), ("pretrain", {}), ("sft", {"fields.question": "text"})], ids=str
)
def test_a_transcript_a_document_and_a_question_have_one_reading(saved, task, settings):
    assert texts(saved(("a.wav", b""), ("a.txt", b"One\nand two\n")), task, **settings) == ["One\nand two"]


def test_one_line_and_a_caption_in_json_have_one_reading(saved):
    manifest = saved(("a.mp4", b""), ("a.json", b'{"text": "One\\ntwo"}'), ("b.mp4", b""), ("b.txt", b"\nOne\n\n"))
    parse = ParseSettings.of(load_recipe(name=None))
    assert [len(readings_of(record, parse, TextUse())) for record in read_records(str(manifest))] == [1, 1]


def test_clips_have_the_captions_that_the_setting_asks_for(saved, build, tmp_path):
    video = write_video(tmp_path / "a.mp4", 9).read_bytes()
    options = {"manifests": [saved(("a.mp4", video), ("a.txt", "\n".join(LINES).encode()))], "task": "clips"}
    for choice, captions in {"one_text": ["\n".join(LINES)], "alternatives": LINES}.items():
        dataset = build(None, None, rows__caption_lines=choice, clips__num_frames=5, **options)
        assert sorted(caption for batch in dataset for caption in batch["captions"]) == sorted(captions)
    assert {each.verdict for each in StrictComparison(str(build.out), model=None, recipe_template=False).check(3)} == {
        "same"
    }
