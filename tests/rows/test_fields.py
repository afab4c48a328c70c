"""Every key of a row is used, or reported; and one that the sample needs is never passed over."""

import base64
import copy
import json
import random
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmprep.config.loading import load_recipe
from mmprep.rows.records import TextRecord
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.parsing import account_for
from tests.rows.test_dialects import ids, spellings
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, number_in, scene, write_sound, write_video
from tests.support.reference import trained_texts
from tests.support.rows import chat, reasons, warning_codes

Q = {"question": "What?", "answer": "Green."}
VIDEO = {"question": "<video>What?", "answer": "Green.", "video": "v.mp4"}
SPEECH = {"audio_filepath": "a.wav", "text": "Hallo"}
CLIP = {"video": "v.mp4", "caption": "Bars"}
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(60)).decode()


def account(row, *assignments):
    settings = ParseSettings.of(load_recipe(name=None, assignments=assignments))
    return account_for(TextRecord(1, json.dumps(row)), settings)


def outcome(row, *assignments):
    """Return the reject's reason, or the warnings' codes."""
    found = account(row, *assignments)
    return found.error.reason if found.error else {warning.code for warning in found.parsed.warnings} - {"tags_added"}


def suggested(message):
    """Return the assignments of the flags that end a message, as a shell would pass them."""
    return shlex.split(message.partition("This builds it: ")[2])[1::2]


def answer_of(*parts, **flags):
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": list(parts), **flags}]}


@pytest.fixture
def media(tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    scene(128, 64, 1).save(tmp_path / "b.png")
    write_video(tmp_path / "v.mp4", 60)
    return tmp_path


def test_media_under_other_tools_keys_and_tags_gives_the_standard_rows_sample(build, media):
    one, two = Q | {"images": ["a.png"]}, chat("<image>One", "a", "<image>Two", "b", images=["b.png", "a.png"])
    inline = base64.b64encode((media / "a.png").read_bytes()).decode()
    ollama = chat("What?", "Green.")
    ollama["messages"][0]["images"] = [inline]
    indexed = chat("", "a", "", "b", images=["a.png", "b.png"])
    for turn, index, text in zip(indexed["messages"][::2], (1, 0), ("One", "Two"), strict=True):
        turn["content"] = [{"type": "image", "index": index}, {"type": "text", "text": text, "index": None}]
    pairs = [
        *((Q | {key: "a.png"}, one) for key in ("image_path", "file_name", "image_url", "img_file")),
        (Q | {"video_path": "v.mp4"}, Q | {"videos": ["v.mp4"]}),
        (Q | {"question": "<img>a.png</img>What?"}, one),
        (ollama, one),
        (chat("<image2>One", "a", "<image1>Two", "b", images=["a.png", "b.png"]), two),
        (chat("<image 1>One", "a", "<image 2>Two", "b", image_1="b.png", image_2="a.png", image_3=None), two),
        (indexed, two),
    ]
    dataset = build([row for pair in pairs for row in pair])
    assert not reasons(dataset) and ids(dataset)[::2] == ids(dataset)[1::2]
    for number in range(0, 2 * len(pairs), 2):
        ours, standard = dataset.media(number), dataset.media(number + 1)
        assert ours and all(np.array_equal(a.data, b.data) for a, b in zip(ours, standard, strict=True))
    assert dataset.extras(0) == {"image_path": "a.png"} and not build.last.unused_fields


def test_a_video_r1_row_has_its_video_and_its_ground_truth(build, media):
    row = {"problem": "What?", "data_type": "video", "path": "v.mp4", "solution": "A"}
    dataset = build([row, {"problem": "Why?"}], recipe="rl-video")
    assert dataset.prompt(0).ground_truth == "A" and [item.kind for item in dataset.media(0)] == ["video"]
    assert "no_ground_truth" in warning_codes(dataset, 1) - warning_codes(dataset, 0)


def test_a_parquet_image_column_of_another_name_is_rejected_with_a_mapping_that_works(build, media):
    picture = {"bytes": (media / "a.png").read_bytes(), "path": None}
    pq.write_table(pa.Table.from_pylist([Q | {"figure": picture}, Q]), media / "a.parquet")
    dataset = build(manifests=[media / "a.parquet"])
    assert reasons(dataset) == {1: "unused_media"} and build.last.unused_fields == {"figure.bytes": 1}
    assert suggested(dataset.rejects["message"][0].as_py()) == ["fields.images=figure"]
    assert len(build(manifests=[media / "a.parquet"], fields__images="figure").media(0)) == 1


@pytest.mark.parametrize(
    ("row", "task", "files"),
    [
        (Q | {"pic": "a.png"}, "sft", ["a.png"]),
        (Q | {"x y": ["a.png", "dir/b c.JPG"]}, "sft", ["a.png", "dir/b c.JPG"]),
        (Q | {"meta": {"figure": "https://host/a.png?size=1"}}, "sft", ["https://host/a.png?size=1"]),
        (Q | {"image": "a.png", "second": "b.png"}, "sft", ["a.png", "b.png"]),
        (Q | {"image": "images/1.png", "mask": "masks/1.png"}, "sft", ["images/1.png", "masks/1.png"]),
        (Q | {"image": "a.png", "recording": "a.wav"}, "sft", ["a.png", "a.wav"]),
        (Q | {"blob": PNG}, "sft", [""]),
        (Q | {"blob": f"data:image/png;base64,{PNG}"}, "sft", [""]),
        (Q | {"source": "a.png"}, "sft", ["a.png"]),
        (chat([{"type": "image"}, "Who?"], "I", pic="a.png"), "sft", ["a.png"]),
        (
            {"messages": [{"role": "user", "content": "a", "shot": "a.png"}, {"role": "gpt", "content": "b"}]},
            "sft",
            ["a.png"],
        ),
        ({"Q": "Who?", "A": "I", "pic": "a.png", "duration": 3, "id": "x"}, "sft", ["a.png"]),
        ({"dialog": [{"who": "user", "says": "Hello"}, {"who": "bot", "says": "Hi there"}]}, "sft", []),
        ({"recording": "a.flac", "transcript": "Hi", "id": "7"}, "asr", ["a.flac"]),
        ({"movie": "v.mp4", "caption": "Bars", "id": "7"}, "clips", ["v.mp4"]),
    ],
)
def test_a_suggested_mapping_reads_the_row_with_all_its_media(row, task, files):
    error = account(row, f"task={task}").error
    mapped = account(row, f"task={task}", *suggested(error.message))
    assert suggested(error.message) and mapped.error is None
    assert [source.path for ref in mapped.parsed.media for source in ref.sources] == files


@pytest.mark.parametrize(
    ("row", "task", "words"),
    [
        ({"images": ["a.png"], "score": 1}, "sft", "fit no known shape"),
        ({"duration": 3.5, "answer": "a"}, "sft", "fit no known shape"),
        ({"chosen": "a", "rejected": "b"}, "sft", 'task = "preference"'),
        ({"v_1": {"duration": 3, "sentences": ["a"]}, "v_2": {"duration": 4, "sentences": []}}, "sft", "keyed by id"),
    ],
)
def test_no_mapping_is_suggested_where_none_would_be_right(row, task, words):
    message = account(row, f"task={task}").error.message
    assert words in message and "--set fields" not in message


PAIR = {"chosen": {"from": "gpt", "value": "x"}, "rejected": {"from": "gpt", "value": "y"}}
CHANGED = [
    ({"prompt": "3+4?", "completion": "9", "label": False}, "sft", "marked_untrained"),
    (chat("a", "b", kto_tag="False"), "sft", "marked_untrained"),
    (chat("a", "b", loss_weight=0), "sft", "marked_untrained"),
    (chat("a", "b", "c", **PAIR), "sft", "preference_pair"),
    (chat("a", "b", rejected_response="c"), "sft", "preference_pair"),
    (answer_of("b", train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "sft", "unused_field"),
    (answer_of("b", refusal="I will not."), "sft", "unused_field"),
    (Q | {"question": "![chart](a.png) What?"}, "sft", "unused_media"),
    (Q | {"question": '<img src="a.png">What?'}, "sft", "unused_media"),
    (Q | {"question": "a.png\nWhat?"}, "sft", "unused_media"),
    (CLIP | {"depth": "d.mp4"}, "clips", "unused_media"),
    (SPEECH | {"source_lang": "en", "target_lang": "de"}, "asr", "bad_language"),
    (SPEECH | {"task": "translate", "language": "en"}, "asr", "bad_language"),
    (Q | {"image_id": 42}, "sft", "unused_media"),
    (Q | {"is_correct": False}, "sft", "marked_untrained"),
    (Q | {"meta": {"answerIsWrong": True}}, "sft", "marked_untrained"),
    (Q | {"sample_weight": 0.5}, "sft", "unused_field"),
    (answer_of("b", loss=2), "sft", "unused_field"),
    (answer_of("b", mask=True), "sft", "unused_field"),
    (VIDEO | {"use_audio_in_video": True}, "sft", "unused_field"),
    (VIDEO | {"start_frame": 3, "end_frame": 9}, "sft", "unused_field"),
    (VIDEO | {"frame_indices": [3, 9]}, "sft", "unused_field"),
    (VIDEO | {"timestamp": 3.5}, "sft", "unused_field"),
    (VIDEO | {"video": {"path": "v.mp4", "resized_height": 280}}, "sft", "unused_field"),
    (Q | {"images": ["a.png", "b.png"], "image_order": [1, 0]}, "sft", "unused_field"),
    (SPEECH | {"offset": 1, "start": 2}, "asr", "unused_field"),
]


@pytest.mark.parametrize(("row", "task", "expected"), CHANGED)
def test_a_key_that_changes_the_meaning_is_acted_on_unless_declared_plain(row, task, expected):
    found = account(row, f"task={task}")
    assert found.error.reason == expected and "rows.plain_fields" in found.error.message
    keys = json.dumps([*found.unused_fields, *(row if found.error else ()), "options"])
    assert outcome(row, f"task={task}", f"rows.plain_fields={keys}") == set()


@pytest.mark.parametrize(
    ("row", "task"),
    [
        (Q | {"score": 0.5, "label": "grass", "weight": 70, "rejected": False, "split": "train", "start": 3}, "sft"),
        (Q | {"source": "https://host/page.html", "source_url": "https://host/a.jpg", "language": "de"}, "sft"),
        (Q | {"caption": "A scan of cat.png", "note": "Made from a.jpg and b.jpg", "code": "a.py"}, "sft"),
        (Q | {"image": "a.png", "url": "https://host/1.jpg", "file_name": "a.png", "image_id": 3}, "sft"),
        (Q | {"images": ["0.jpg", "1.jpg"], "video_path": "v.mp4"}, "sft"),
        (VIDEO | {"video": ["0.jpg", "1.jpg"], "from": "v.mp4", "duration": 9, "thumbnail": "t.jpg"}, "sft"),
        (Q | {"question": "Dog or bar? (A) dog (B) bar", "options": ["dog", "bar"]}, "sft"),
        (Q | {"question": "Why is `![a](a.png)` or <p><img src='a.png'></p> blank? Is it a.png"}, "sft"),
        ({"prompt": "3+4?", "completion": "7", "label": True}, "sft"),
        (Q | {"chosen": "a", "rejected": "b", "label": False}, "prompt"),
        (SPEECH | {"channel": "BBC", "lang": "de", "locale": "de-DE", "target_lang": "de", "video": "v.mp4"}, "asr"),
        (CLIP | {"aesthetic": 5.5, "source_video": "film.mp4", "url": "https://host/v.mp4"}, "clips"),
    ],
)
def test_ordinary_metadata_stays_quiet(row, task):
    assert outcome(row, f"task={task}") == set()


def test_unused_keys_are_counted_at_every_level(build, media):
    parts = [
        {"type": "image_url", "image_url": {"url": "a.png", "detail": "high"}},
        {"type": "text", "text": "a", "x": 1},
    ]
    rich = {"messages": [{"role": "user", "content": parts, "at": 5}, {"role": "gpt", "content": "b"}], "score": 1}
    rows = [rich, Q | {"score": 2, "meta": {"kind": "k", "tags": [{"name": "n"}]}, "none": None, "hint": "Look."}]
    build(
        [row | {"meta": {"kind": "k"} | row.get("meta", {})} for row in rows],
        bucket__group_by="meta.kind",
        prompt__template="{{ content }}{{ hint | default('') }}",
    )
    nested = ("messages.at", "messages.content.x", "messages.content.image_url.detail", "meta.tags.name")
    assert build.last.unused_fields == {"score": 2} | dict.fromkeys(nested, 1)


def test_a_part_of_a_video(build, media):
    rows = [
        VIDEO | {"start": 2, "end": 4},
        VIDEO | {"video": {"path": "v.mp4", "start_time": 2, "end_time": 4}},
        chat([{"type": "video", "video": "v.mp4"}, "What?"], "Green.", video_start=2, video_end=4),
        VIDEO | {"video_start": 4, "video_end": 22},
        VIDEO | {"video_start": 4, "video_end": 6.05},
    ]
    dataset = build(rows)
    assert reasons(dataset) == {4: "ends_early"} and not build.last.warnings
    for number in range(3):
        frames = dataset.media(number)[0].data
        assert (number_in(frames[0]), number_in(frames[-1])) == (20, 40)
    clip = build([CLIP | {"start_frame": 10, "end_frame": 14}], None, task="clips").media(0)[0]
    assert list(map(number_in, clip.data)) == [10, 11, 12, 13]


def test_each_piece_of_an_answer_has_its_own_flag(build, processor):
    def text(words, **flags):
        return {"type": "text", "text": words, **flags}

    def calling(says, calls):
        call = {"role": "tool_call", "content": json.dumps({"name": "f", "arguments": {"x": 1}}), "loss": calls}
        row = chat("a", "Let me see.", tools=[{"name": "f"}])
        return row | {"messages": [row["messages"][0], row["messages"][1] | {"loss": says}, call]}

    rows = [
        answer_of(text("It is 9.", train=False), text(" No, it is 7.")),
        answer_of(text("It is 9."), text(" No, it is 7.", train=True), train=False),
        calling(True, False),
        calling(False, True),
    ]
    dataset = build(rows, recipe="tool-use")
    found = ["".join(trained_texts(processor().tokenizer, dataset.sample(n)["labels"])) for n in range(4)]
    assert found[:2] == [" No, it is 7.<|im_end|>"] * 2 and found[2].strip() == "Let me see."
    assert found[3].strip().startswith("<tool_call>") and found[3].endswith("</tool_call><|im_end|>")


def test_a_null_is_meant_in_json_and_absent_where_a_schema_added_it(build, processor, tmp_path):
    def row(arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": arguments}]}
        tools = [{"name": "f", "parameters": {"default": None, "type": "object"}}]
        return {"messages": [{"role": "user", "content": "a"}, call], "tools": tools}

    def text(dataset):
        return processor().tokenizer.decode(dataset.sample(0)["input_ids"][0])

    as_json = text(build([row({"deep": None})], recipe="tool-use"))
    assert '{"deep": null}' in as_json and '"default": null' in as_json
    pq.write_table(pa.Table.from_pylist([row({"x": 1}), row({"y": 2})]), tmp_path / "a.parquet")
    as_table = text(build(manifests=[tmp_path / "a.parquet"], recipe="tool-use"))
    assert '{"x": 1}' in as_table and "null" not in as_table


def test_speech_rows_get_whispers_own_labels_and_their_own_audio(build, processor, tmp_path):
    left, right = chirp(4, 16_000), chirp(4, 16_000, start_hertz=900)
    write_sound(tmp_path / "a.wav", np.stack([left, right]))
    write_sound(tmp_path / "cut.wav", left[:48_000])
    timed = "<|0.00|> Hallo<|1.02|><|1.50|> Welt<|2.40|>"
    cases = [
        ({"locale": "de"}, "german", "transcribe"),
        ({"language": "German"}, "german", "transcribe"),
        ({"language": "de", "task": "translate"}, "german", "translate"),
        ({"source_lang": "fr", "target_lang": "en-GB"}, "french", "translate"),
        ({"text": timed, "lang": "en"}, "english", "transcribe"),
    ]
    parts = [{"start": 2, "end": 3, "channel": 1}, {"audio_filepath": "cut.wav", "begin_time": 2, "end_time": 5}]
    rows = [SPEECH | fields for fields in (*(fields for fields, *_ in cases), *parts, {"text": "<|0.01|>a"})]
    dataset, tokenizer = build(rows, WHISPER, audio__language="de"), copy.deepcopy(processor(WHISPER).tokenizer)
    for number, (_, language, task) in enumerate(cases):
        tokenizer.set_prefix_tokens(language, task, predict_timestamps=rows[number]["text"] == timed)
        assert dataset.sample(number)["labels"][0].tolist() == tokenizer(rows[number]["text"]).input_ids[1:]
    np.testing.assert_allclose(dataset.media(5)[0].data, right[32_000:48_000], atol=1e-4)
    np.testing.assert_allclose(dataset.media(6)[0].data, left[:48_000], atol=1e-4)
    assert reasons(dataset) == {8: "bad_field"} and not build.last.warnings


def objects_in(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [each for child in children for each in objects_in(child)]


def files_of(parsed):
    return sorted(source.data or source.path.encode() for ref in parsed.media for source in ref.sources)


@pytest.mark.parametrize("task", ["sft", "prompt", "asr", "clips"])
def test_a_renamed_or_added_key_changes_nothing_or_is_reported_and_never_loses_media(task, media):
    conversations = [
        *spellings(media / "a.png"),
        *(
            Q | fields
            for fields in ({"image": "a.png"}, {"image_path": "a.png"}, {"audios": ["a.wav"], "video": "v.mp4"})
        ),
        VIDEO | {"video": {"path": "v.mp4", "video_start": 1, "fps": 1}, "system": "Be brief."},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "images": ["a.png", "b.png"]},
        answer_of({"type": "text", "text": "a", "train": False}, {"type": "text", "text": "b"}),
    ]
    rows = {
        "asr": [
            SPEECH | {"offset": 1, "duration": 2, "language": "de"},
            {"path": "a.mp3", "sentence": "a", "locale": "fr"},
        ],
        "clips": [
            CLIP | {"start_frame": 3},
            CLIP | {"t2w_windows": [{"start_frame": 0, "end_frame": 9, "caption": "a"}]},
        ],
    }.get(task, conversations)
    draw, settings = random.Random(task), ParseSettings.of(load_recipe(name=None, assignments=[f"task={task}"]))
    values = [1, True, "text", "c.png", ["d.mp4"], {"deep": "e.wav"}, [], {"a": [{"b": 0.5}]}]
    for _ in range(1500):
        good = json.loads(json.dumps(draw.choice(rows)))
        expected = account_for(TextRecord(1, json.dumps(good)), settings).parsed
        holder, key = draw.choice(objects_in(good)), draw.choice(["zq", "Extra Field", "v2", "datum"])
        added = draw.choice(values)
        holder[key] = value = holder.pop(draw.choice(list(holder))) if draw.random() < 0.6 else added
        found = account_for(TextRecord(1, json.dumps(good)), settings)
        if found.error is None:
            is_reported = any(key in path.split(".") for path in found.unused_fields)
            is_still_read = value is not added and found.parsed == expected  # as a part's file is, under any key
            is_used = bool(found.inferences) or len(files_of(found.parsed)) > len(files_of(expected))
            assert is_reported or is_still_read or is_used or (value is None and found.parsed == expected), good
            assert set(files_of(found.parsed)) >= set(files_of(expected)), good
