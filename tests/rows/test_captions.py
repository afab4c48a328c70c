"""Captions and The Cauldron's rows give what the same conversation gives when it is written out as turns."""

from collections import Counter

import pytest

from mmprep.config.loading import load_recipe
from mmprep.verify.findings import MismatchError
from mmprep.verify.text_checks import SourceRow
from tests.rows.test_fields import account, outcome, suggested
from tests.support.building import run, run_json
from tests.support.media import scene
from tests.support.rows import chat, write_rows
from tests.support.strict_text import StrictComparison, check_text

FOX = "A fox runs."
ASK = "prompt.caption_question=Say it."
PAIRS = [{"user": "Who?", "assistant": "A fox.", "source": "vqa"}, {"user": "Where?", "assistant": "Here."}]


def sample(row, *assignments):
    found = account(row, *assignments)
    assert found.error is None, found.error.message
    return found.parsed.content, found.parsed.media, found.parsed.warnings


def checked(row, parsed, *assignments):
    found = account(row, *assignments)
    recipe = load_recipe(name=None, assignments=assignments)
    return check_text(SourceRow(row, found.extras, (), recipe, False), parsed or found.parsed)


@pytest.mark.parametrize(("kind", "path"), [("image", "a.JPG"), ("video", "a.mp4"), ("audio", "a.flac")])
@pytest.mark.parametrize("key", ["text", "caption", "txt"])
def test_a_caption_answers_the_recipes_question(kind, path, key):
    written_out = sample(chat(f"<{kind}>Say it.", FOX, **{kind: path}))
    for media in ({kind: path}, {f"{kind}s": [path]}, {"path": path}, {"file_name": path}):
        assert sample({**media, key: FOX}, ASK, "prompt.placeholders=strict") == written_out
        assert checked({**media, key: FOX}, None, ASK).unchecked == []


def test_the_question_may_place_the_media():
    found = sample({"image": "a.jpg", "text": FOX}, "prompt.caption_question=See <image> now.")
    assert found == sample(chat("See <image> now.", FOX, image="a.jpg"))


def test_a_question_is_drawn_by_the_seed_and_the_caption_alone():
    def drawn(seed, make):
        settings = ('prompt.caption_question=["A", "B", "C"]', f"seed={seed}")
        return [sample(make(n, f"Fox {n}"), *settings)[0].turns[0].parts[1] for n in range(90)]

    first = drawn(0, lambda n, text: {"image": "a.jpg", "text": text})
    assert first == drawn(0, lambda n, text: {"file_name": f"{n}.png", "caption": text, "id": n})
    assert first != drawn(1, lambda n, text: {"image": "a.jpg", "text": text})
    assert min(Counter(first)[question] for question in "ABC") > 15


def test_speech_and_clips_take_a_caption_as_it_stands():
    for key in ("text", "caption", "txt"):
        for media in ({"path": "a.wav"}, {"audios": ["a.wav"]}):
            assert sample({**media, key: FOX}, "task=asr") == sample({"audio": "a.wav", "text": FOX}, "task=asr")
    for key in ("text", "txt", "prompt"):
        for media in ({"path": "a.mp4"}, {"videos": ["a.mp4"]}):
            assert sample({**media, key: FOX}, "task=clips") == sample({"video": "a.mp4", "caption": FOX}, "task=clips")


def test_a_caption_of_audio_keeps_its_segment():
    for segment in ({"offset": 1, "duration": 2}, {"start": "1", "end": "3"}, {"channel": 1}):
        row = {"audio": "a.wav", "text": FOX, **segment}
        assert sample(row)[1:] == sample(row, "task=asr")[1:]


def test_a_videos_prompt_is_a_caption_except_for_the_task_prompt():
    row = {"video": "a.mp4", "prompt": FOX}
    assert sample(row) == sample({"video": "a.mp4", "caption": FOX})
    assert '"prompt"' in account(row).parsed.assumed[0]
    assert checked(row, None).unchecked == []
    assert sample(row, "task=prompt")[0].turns == sample(chat(FOX, video="a.mp4"), "task=prompt")[0].turns
    assert sample(row | {"answer": "Yes."})[0] == sample(chat(FOX, "Yes.", video="a.mp4"))[0]


@pytest.mark.parametrize(
    "row",
    [
        {"image": "a.jpg", "prompt": FOX},
        {"video": "a.mp4", "prompt": "And then? Be brief."},
        {"video": "a.mp4", "prompt": "Describe the video."},
    ],
)
def test_a_prompt_that_may_be_a_question_needs_the_users_word(row):
    error = account(row).error
    assert error.reason == "nothing_to_train" and "fields.caption" in error.message
    assert error.settings == ({"fields.caption": "prompt"} if row["prompt"] == FOX else {"task": "prompt"})
    assert sample(row, "fields.caption=prompt")[0].turns[1].parts == [row["prompt"]]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"image": "a.jpg", "text": "Name the animal.", "answer": "A fox."}, "unknown_shape"),
        ({"image": "a.jpg", "text": "Name the animal.", "question_id": 3}, "unknown_shape"),
        ({"video": "a.mp4", "prompt": "The animal is", "answer": None}, "nothing_to_train"),
        ({"audio": "a.wav", "text": "Hi", "source_lang": "de", "target_lang": "en"}, "bad_language"),
        ({"image": "a.jpg", "text": "<image>Name it."}, "nothing_to_train"),
        ({"image": "a.jpg", "text": "Who is it?"}, "ambiguous_caption"),
        ({"audio": "a.wav", "text": "Who is it?"}, set()),
        ({"image": "a.jpg", "text": " "}, "nothing_to_train"),
        ({"image": "a.jpg", "caption": ["One.", "Two."]}, "bad_field"),
        ({"video": "a.mp4", "caption": FOX, "start_frame": 5, "end_frame": 9}, "unknown_shape"),
        ({"image": "a.jpg", "text": FOX, "mask": "masks/b.png"}, "unused_media"),
        ({"text": FOX}, "unknown_shape"),
        ({"images": ["a.jpg"], "texts": [{"user": "Who?"}, *PAIRS]}, "bad_field"),
    ],
)
def test_what_is_no_caption_is_not_taken_for_one_in_silence(row, expected):
    assert outcome(row) == expected


@pytest.mark.parametrize(
    ("more", "assignment"),
    [
        ({"gold": "Yes."}, "fields.answer=gold"),
        ({"meta": {"gold": "Yes."}}, "fields.completion=meta.gold"),
        ({"answer": "Yes."}, 'rows.plain_fields=["answer"]'),
    ],
)
def test_a_prompt_keeps_the_answer_that_the_recipe_finds(more, assignment):
    found = sample({"video": "a.mp4", "prompt": FOX} | more, assignment)
    assert found == sample(chat(FOX, "Yes.", video="a.mp4"))


def test_media_under_another_key_gets_a_mapping():
    row = {"picture": "a.jpg", "text": FOX}
    assert sample(row, *suggested(account(row).error.message)) == sample({"image": "a.jpg", "text": FOX})


def test_the_cauldrons_pairs_are_one_conversation():
    row = {"images": ["a.jpg", "b.jpg"], "texts": PAIRS}
    assert sample(row) == sample(chat("<image><image>Who?", "A fox.", "Where?", "Here.", images=row["images"]))
    assert account(row).unused_fields == ("texts.source",)
    assert checked(row, None).unchecked == []
    assert sample(row, "task=prompt")[0].ground_truth == '"Here."'


@pytest.mark.parametrize(
    ("row", "wrong"),
    [
        ({"image": "a.jpg", "text": FOX}, chat("<image>Say it.", "A dog.", image="a.jpg")),
        ({"image": "a.jpg", "text": FOX}, chat("<image>Tell it.", FOX, image="a.jpg")),
        ({"images": ["a.jpg"], "texts": PAIRS}, chat("<image>Who?", "A fox.", image="a.jpg")),
    ],
)
def test_the_second_reader_notices_another_sample(row, wrong):
    with pytest.raises(MismatchError):
        checked(row, account(wrong).parsed, ASK)


@pytest.mark.slow
def test_the_summary_states_the_default_question(build):
    scene(64, 64).save(build.folder / "a.png")
    write_rows(build.manifest, [{"path": "a.png", "text": FOX}, {"images": ["a.png"], "texts": PAIRS}])
    summary = run_json(*build.command())
    ((statement, rows),) = summary["assumed"].items()
    assert "Describe this image." in statement and rows == 1
    assert summary["samples"] == 2 and summary["warnings"] == {}
    assert "Describe this image." in " ".join(run(*build.command()).stderr.split())
    findings = StrictComparison(str(build.out), model=None, recipe_template=False, transform=None).check(8)
    assert {finding.verdict for finding in findings} == {"same"}
