"""A row with keys, tags or turns of no standard shape gives the sample of the row that spells the same out.

Where it has two readings it is rejected, and the settings of its reject give that sample.
"""

import json
import random

import pytest

from mmprep.errors import settings_in, toml_value
from tests.rows.test_dialects import ids, spellings
from tests.rows.test_fields import CLIP, SPEECH, VIDEO, Q, account
from tests.support import reference
from tests.support.media import number_in, scene, write_video
from tests.support.rows import chat, reasons

TOOL = {"name": "weather", "description": "Looks it up.", "parameters": {"type": "object", "properties": {}}}
FOUR = ("2+2?", "5", "Sure?", "4")
PAIR = {"prompt": "2+2?", "chosen": "4", "rejected": "5"}
TWO = {"prompt": "2+2?", "response_0": "5", "response_1": "4"}
OPTIONS = Q | {"question": "What?\nA. dog\nB. bar"}
FRAMES = {"question": "<video>What?", "answer": "Green.", "video": ["0.jpg", "1.jpg", "2.jpg"]}
PART = VIDEO | {"video_start": 2, "video_end": 4}
THOUGHT = "Two and two are four, as anyone can count on one hand."


def untrained(row, *turns):
    return row | {"messages": [turn | {"train": n not in turns} for n, turn in enumerate(row["messages"])]}


def call(name, **more):
    return {"type": "function", "function": {"name": name, "arguments": {"city": "Oslo"}}, **more}


def with_calls(*turns, **fields):
    return {
        "messages": [{"role": "user", "content": "Cold?"}, *turns, {"role": "assistant", "content": "Yes."}],
        **fields,
    }


def calling(*calls, **more):
    return {"role": "assistant", "content": "", "tool_calls": list(calls), **more}


def reply(text, **details):
    return {"role": "tool", "content": text, **details}


def asking(*parts, **fields):
    return chat(list(parts), "Green.", **fields)


def image(path):
    return {"type": "image", "image": path}


def sample(row, task, settings=None):
    """Return all that decides a sample's tokens and pixels."""
    found = account(row, *(f"{key}={toml_value(value)}" for key, value in ({"task": task} | (settings or {})).items()))
    assert found.error is None, found.error
    media = [(ref.kind, ref.sources, ref.options.start_seconds, ref.options.end_seconds) for ref in found.parsed.media]
    return found.parsed.content, media, [(ref.options.sample_fps, ref.options.channel) for ref in found.parsed.media]


BOTH = calling(call("weather", id="c1"), call("time", id="c2"))
COLD, NOON = reply("Cold", tool_call_id="c1"), reply("Noon", tool_call_id="c2")
CALL_TEXT = json.dumps(call("weather")["function"])
TAGGED = asking("Before: <image> After: <image>", images=["a.png", "b.png"])
ONE_IMAGE = asking("<image>What?", images=["a.png"])
ONE_READING = [
    # The turns to train on
    *(
        (chat(*FOUR, **{key: [0, 0, 0, 1]}), untrained(chat(*FOUR), 1))
        for key in ("loss_mask", "trainTurns", "weights")
    ),
    (chat(*FOUR, meta={"train_mask": [False, True]}), untrained(chat(*FOUR), 1)),
    (chat(*FOUR, ignore=[0, 1, 0, 0]), untrained(chat(*FOUR), 1)),
    (chat(*FOUR, loss_mask="[0, 0, 0, 1]", system="Hi all"), untrained(chat(*FOUR, system="Hi all"), 1)),
    (chat(*FOUR, mask=[0, 1, 0, 1]), chat(*FOUR)),
    # Tools
    (with_calls(BOTH, NOON, COLD), with_calls(BOTH, COLD, NOON)),
    (
        with_calls(calling(call("a"), call("b")), reply("2", name="b"), reply("1", name="a")),
        with_calls(calling(call("a"), call("b")), reply("1", name="a"), reply("2", name="b")),
    ),
    *(
        (with_calls(BOTH, COLD, NOON, **fields), with_calls(BOTH, COLD, NOON, tools=[TOOL]))
        for fields in (
            {"apis": [TOOL]},
            {"x": json.dumps([TOOL])},
            {"meta": {"y": [{"type": "function", "function": TOOL}]}},
        )
    ),
    (
        with_calls({"role": "function_call", "content": f"<think>\nHm.\n</think>\n\n{CALL_TEXT}"}, reply("Cold")),
        with_calls(calling(call("weather"), reasoning_content="Hm."), reply("Cold")),
    ),
    (
        with_calls({"role": "assistant", "content": "Wait."}, calling(call("weather")), reply("Cold")),
        with_calls(calling(call("weather"), content="Wait."), reply("Cold")),
    ),
    *(
        (row | {"tools": [TOOL]}, {"messages": with_calls(calling(call("weather")))["messages"][:2], "tools": [TOOL]})
        for row in (
            {"instruction": "Cold?", "output": [call("weather")["function"]]},
            {"prompt": "Cold?", "completion": [call("weather")]},
            {"query": "Cold?", "answers": f"[{CALL_TEXT}]"},
        )
    ),
    # Text
    *((Q | {key: ["dog", "bar"]}, OPTIONS) for key in ("options", "choices", "Candidates", "answer_choices")),
    (Q | {"zq": ["A. dog", "B. bar"]}, OPTIONS),
    (Q | {"options": {"A": "dog", "B": "bar"}}, OPTIONS),
    (Q | {"choices": {"label": ["A", "B"], "text": ["dog", "bar"]}}, OPTIONS),
    (Q | {"options": "['dog', 'bar']"}, OPTIONS),
    *((Q | {first: "dog", second: "bar"}, OPTIONS) for first, second in ("AB", ("a0", "a1"), ("option_a", "option_b"))),
    ({"instruction": "What?", "context": "Grass.", "response": "Green."}, chat("What?\nGrass.", "Green.")),
    (Q | {"system_message": "Be brief."}, Q | {"system": "Be brief."}),
    (Q | {"history": [["Hi", "Hello"]]}, untrained(chat("Hi", "Hello", "What?", "Green."), 1)),
    *(
        ({q: "What?", a: "Green."}, Q)
        for q, a in (("input", "output"), ("Question", "Answer"), ("prompt", "target_text"))
    ),
    ({"dialog": chat(*FOUR)["messages"]}, chat(*FOUR)),
    ({"conversation": [{"human": "2+2?", "assistant": "5"}, {"human": "Sure?", "assistant": "4"}]}, chat(*FOUR)),
    ({"messages": [{"system": "Hi", "prompt": "a", "response": [["b"]]}]}, chat("a", "b", system="Hi")),
    ({"img": "a.png", "prompt": "<image>What?", "label": "Green."}, ONE_IMAGE),
    # Placeholders
    *((asking("<image>What?", **{key: "a.png"}), ONE_IMAGE) for key in ("imgname", "image_id")),
    ({"image": "a.png", "caption": "<__dj__image> A fox."}, {"image": "a.png", "caption": "A fox."}),
    (asking(image("a.png"), image("b.png"), "Before: <IMG_CONTEXT> After: <IMG_CONTEXT>"), TAGGED),
    (asking(image("a.png"), image("b.png"), "Before: <image> After: <image>"), TAGGED),
    *(
        (asking(f"Before: {tag} After: {tag}", images=["a.png", "b.png"]), TAGGED)
        for tag in (
            "<|vision_start|><|image_pad|><|vision_end|>",
            "[IMG]",
            "<Img><ImageHere></Img>",
            "<img><image></img>",
        )
    ),
    *(
        (asking(f"{before}a.png{after}What?"), ONE_IMAGE)
        for before, after in (("<|vision_start|>", "<|vision_end|>"), ("<|zq_bos|>", "<|zq_eos|>"), ("[img]", "[/img]"))
    ),
    (asking("<|startofspeech|>!a.wav<|endofspeech|>What?"), asking("<audio>What?", audios=["a.wav"])),
    *((asking({"type": "image", key: "a.png"}, "What?"), ONE_IMAGE) for key in ("content", "image_path", "video")),
    (asking({"type": "image", "source": {"type": "url", "url": "a.png"}}, "What?"), ONE_IMAGE),
    # Times and rates
    *(
        (VIDEO | fields, PART)
        for fields in (
            {"start": 2, "end": 4},
            {"meta": {"startTime": 2, "endTime": 4}},
            {"timestamps": [2, 4]},
            {"clip_begin_ms": 2000, "clip_end_ms": 4000},
            {"start_sec": 2, "duration": 2},
            {"timestamp": "0:00:02-0:00:04"},
            {"video": {"path": "v.mp4", "start": 2, "end": 4}},
        )
    ),
    (VIDEO | {"answer": "From 2.0 to 4.0 s.", "start": 2, "end": 4}, VIDEO | {"answer": "From 2.0 to 4.0 s."}),
    (Q | {"audio": "a.wav", "start": 1, "end": 2}, Q | {"audio": {"path": "a.wav", "audio_start": 1, "audio_end": 2}}),
    (Q | {"audio": "a.wav", "channel": 1}, Q | {"audio": {"path": "a.wav", "channel": 1}}),
    (FRAMES | {"processed_fps": 15, "fps": 30}, FRAMES | {"sample_fps": 15}),
    (FRAMES | {"frame_times": [0, 0.25, 0.5]}, FRAMES | {"sample_fps": 4}),
    (FRAMES | {"video": "frames/1", "frameRate": 15}, FRAMES | {"video": "frames/1", "sample_fps": 15}),
]


@pytest.mark.parametrize(("row", "standard"), ONE_READING)
def test_a_row_with_one_reading_gets_it(row, standard):
    assert sample(row, "sft") == sample(standard, "sft")


@pytest.mark.parametrize(
    ("row", "task", "standard"),
    [
        (TWO | {"better_response_id": 1, "safer_response_id": 0, "response_0_source": "a"}, "preference", PAIR),
        ({"prompt": "2+2?", "response_0": "4", "response_1": "5", "better_response_id": 0}, "preference", PAIR),
        ({"prompt": "2+2?", "answer_a": "5", "answer_b": "4", "winner": "model_b"}, "preference", PAIR),
        ({"prompt": "2+2?", "ref_A": "5", "ref_B": "4", "score_A": 1, "score_B": 9, "labels": 0}, "preference", PAIR),
        ({"prompt": "2+2?", "responses": ["5", "4"], "scores": [0.1, 0.9]}, "preference", PAIR),
        ({"prompt": "2+2?", "selected": "4", "rejected": "5"}, "preference", PAIR),
        ({"input": "2+2?", "good_answer": "4", "bad_answer": "5"}, "preference", PAIR),
        ({"prompt": "2+2?", "chosen": "4", "bad_response": "5"}, "preference", PAIR),
        ({"video": "v.mp4", "prompt": "It is", "label": "a fox"}, "sft", chat("It is", "a fox", video="v.mp4")),
        ({"question": "What?", "meta": {"gt": "Green."}}, "prompt", Q),
        (
            {"image": "a.png", "caption": "A fox."},
            "prompt",
            chat("<image>Describe this image.", "A fox.", image="a.png"),
        ),
        (SPEECH | {"lang": "de", "span": [1, 2]}, "asr", SPEECH | {"lang": "de", "start": 1, "end": 2}),
        (CLIP | {"start_time": 2, "end_time": 4}, "clips", CLIP | {"video_start": 2, "video_end": 4}),
        ({"video": "v.mp4", "text": "<__dj__video> Bars"}, "clips", {"video": "v.mp4", "caption": "Bars"}),
        (CLIP | {"start_frame": 2, "stop_frame": 9}, "clips", CLIP | {"start_frame": 2, "end_frame": 9}),
        ({"wav_filename": "a.wav", "transcript": "Hi"}, "asr", {"audio_filepath": "a.wav", "text": "Hi"}),
    ],
)
def test_a_row_of_another_task_with_one_reading_gets_it(row, task, standard):
    assert sample(row, task) == sample(standard, task)


@pytest.mark.parametrize(
    "keys",
    [
        *({"start_time": each} for each in ("1,500", "0,5", "1m30s", "2 min", "00:00:01:12", "PT2S", "2秒", "0：02")),
        {"end": "2000 ms"},
        {"start": "0 days 00:00:02"},
        *({"timestamp": each} for each in ("1m2s-1m4s", "2,4", "2:4", "2.5 4", "from 2 to 4")),
        {"segment": ["0,5", "2,5"]},
    ],
)
def test_a_time_that_cannot_be_read_does_not_give_the_whole_video(keys):
    error = account(VIDEO | keys).error
    assert error.reason == "unused_field" and next(iter(keys)) in error.message


@pytest.mark.parametrize(
    "keys",
    [
        *({"start_time": each} for each in ("2024-05-01 10:00:00", "01.02.2024", "5/1/24", "10:30 PM", "1700000000.5")),
        {"from": "user123"},
        {"clip": "3f2a-9b1c"},
        {"timestamp": "May 1, 2024"},
        {"label": "no", "correct_answer": "no", "is_correct": "Yes"},
    ],
)
def test_dates_ids_and_answers_are_only_data(keys):
    assert sample(VIDEO | keys, "sft") == sample(VIDEO, "sft")


@pytest.mark.parametrize(
    ("row", "standard"),
    [
        (VIDEO | {"timestamp": "[2,4]"}, PART),
        (VIDEO | {"timestamp": "2 to 4"}, PART),
        (VIDEO | {"start_us": 2_000_000, "end_us": "4000000"}, PART),
        (VIDEO | {"timestamp": "0:02 — 0:04"}, PART),
        (VIDEO | {"start_time": ".5", "end_time": "2."}, VIDEO | {"video_start": 0.5, "video_end": 2}),
        (FRAMES | {"extract_fps": "1/2"}, FRAMES | {"sample_fps": 0.5}),
        (FRAMES | {"extract_fps": "2 fps"}, FRAMES | {"sample_fps": 2}),
    ],
)
def test_times_and_rates_as_people_type_them(row, standard):
    assert sample(row, "sft") == sample(standard, "sft")


@pytest.mark.parametrize("side", ["TEST ", "held-out", "hold_out"])
def test_a_held_out_side_as_people_type_it(side):
    assert account(Q | {"split": side}).parsed == account(Q | {"split": "test"}).parsed != account(Q).parsed


@pytest.mark.parametrize("subset", ["hand-held", "grasp_and_hold"])
def test_a_subset_about_holding_is_not_held_out(subset):
    assert not account(Q | {"subset": subset}).is_held_out


@pytest.mark.parametrize(
    "keys", [{"train": "no"}, {"is_correct": "N"}, *({"loss_weight": each} for each in (".5", "1e-05", "50%"))]
)
def test_marks_and_weights_as_people_type_them_are_not_passed_over(keys):
    assert next(iter(keys)) in account(Q | keys).error.message


MAPPED = {"fields.chosen": "response_0", "fields.rejected": "response_1"}
NUMBERED = {"question": "What?\n0. dog\n1. bar", "answer": 1}
TWO_READINGS = [
    (chat(*FOUR, zq=[0, 0, 0, 1]), "sft", {}, untrained(chat(*FOUR), 1)),
    (TWO | {"better_response_id": 1}, "preference", MAPPED, PAIR),
    (TWO | {"zq": 1}, "preference", MAPPED, PAIR),
    ({"prompt": "2+2?", "output_1": "5", "output_2": "4", "preference": 2}, "preference", {}, PAIR),
    (Q | {"answer": "B", "zq": ["dog", "bar"]}, "sft", {}, OPTIONS | {"answer": "B"}),
    (Q | {"answer": 1, "choices": ["dog", "bar"]}, "sft", {}, NUMBERED),
    (Q | {"answer": 1, "a0": "dog", "a1": "bar"}, "prompt", {}, NUMBERED),
    (Q | {"hint": "Look down."}, "sft", {}, chat("What?\nLook down.", "Green.")),
    (Q | {"reasoning": THOUGHT}, "sft", {}, Q),
    (Q | {"enable_thinking": False}, "sft", {}, Q),
    (Q | {"sample_weight": 0.5}, "sft", {}, Q),
    ({"question": "What?", "label": "Green.", "target": "g"}, "prompt", {}, Q),
    (VIDEO | {"event_start": 2, "event_end": 4}, "sft", {}, VIDEO),
    (FRAMES | {"fps": 30}, "sft", {}, FRAMES),
    (asking("Before: <zq> After: <zq>", images=["a.png", "b.png"]), "sft", {}, TAGGED),
    (asking("<image>What?<image>", images=["a.png"]), "sft", {}, ONE_IMAGE),
    ({"filename": "a.png", "description": "A cat."}, "sft", {}, {"image": "a.png", "caption": "A cat."}),
    ({"image": "a.png", "text": "Who is it?"}, "sft", {}, {"image": "a.png", "caption": "Who is it?"}),
    ({"image": "a.png", "text": "Who is it?"}, "prompt", {}, {"image": "a.png", "question": "Who is it?"}),
    ({"Q": "<image>What?", "A": "Green.", "pic": "a.png", "loss_weight": 3}, "sft", {}, ONE_IMAGE),
    ({"id": "v1", "label": "Bars"}, "clips", {}, {"video": "v1", "caption": "Bars"}),
    ({"source": "a.wav", "target": "Hi"}, "asr", {}, {"audio_filepath": "a.wav", "text": "Hi"}),
    ({"content": "What?", "summary": "Green."}, "sft", {}, Q),
    ({"question_id": 1, "image": "a.png", "text": "<image>What?", "gpt4_answer": "Green."}, "sft", {}, ONE_IMAGE),
    (Q | {"name": "rain on the roof.wav"}, "sft", {}, Q | {"audio": "rain on the roof.wav"}),
    (Q | {"video_id": "v_1"}, "sft", {}, Q | {"video": "v_1"}),
    (VIDEO | {"realtime": 4}, "sft", {}, VIDEO | {"video_end": 4}),
    (Q | {"Body": "It is grass."}, "sft", {}, chat("What?\nIt is grass.", "Green.")),
    ({"emo_target": "sad", "target": "Hi", "wav": "a.wav"}, "asr", {}, {"audio_filepath": "a.wav", "text": "Hi"}),
    ({"body": "Long ago."}, "pretrain", {}, {"text": "Long ago."}),
]


@pytest.mark.parametrize(("row", "task", "given", "standard"), TWO_READINGS)
def test_the_settings_of_a_reject_give_the_right_sample(row, task, given, standard):
    error = account(row, f"task={task}", *(f"{key}={value}" for key, value in given.items())).error
    assert sample(row, task, given | settings_in(error.message)) == sample(standard, task)


@pytest.mark.parametrize(
    ("row", "task", "reason"),
    [
        (TWO | {"better_response_id": 1}, "sft", "preference_pair"),
        (TWO | {"preference": "tie"}, "preference", "unused_field"),
        (PAIR | {"rejected": [{"role": "assistant", "content": text} for text in "56"]}, "preference", "bad_turns"),
        ({"messages": [*chat("a", "b")["messages"], {"role": "assistant", "content": "c"}]}, "sft", "bad_turns"),
        (with_calls(BOTH, NOON), "sft", "bad_turns"),
        (with_calls(BOTH, COLD, reply("Noon", tool_call_id="c9")), "sft", "bad_turns"),
        (with_calls(COLD), "sft", "bad_turns"),
        (chat(*FOUR, loss_mask=[0, 0, 0, 0]), "sft", "nothing_to_train"),
        *(
            (chat(text, "b"), task, "placeholder_mismatch")
            for task in ("sft", "prompt")
            for text in ("<image>\nWhat?", "What is in <image>?", "See <image 1>.", "<|AUDIO|>Who?", "Who?\n<video>")
        ),
        (chat("<image><video>What?", "b", image="a.png"), "sft", "placeholder_mismatch"),
        ({"image": "a.png", "caption": "The cat is in the fridge.", "label": 0}, "sft", "unused_field"),
        ({"text": "Look: <image>"}, "pretrain", "placeholder_mismatch"),
    ],
)
def test_a_row_that_can_give_no_right_sample_is_rejected(row, task, reason):
    assert account(row, f"task={task}").error.reason == reason


@pytest.mark.parametrize(
    "text",
    [
        "What does the <video> tag do?",
        "Fix this: <video>Not supported</video>",
        "In HTML, is <audio> a block?",
        "Why is `<image>` in my prompt?",
        "What does <|image_pad|> mean here?",
        "Is <td>a.png</td> valid?",
    ],
)
def test_a_tag_that_is_only_talked_about_stays_text(text):
    assert sample(chat(text, "b"), "sft")[0].turns[0].parts == [text]


@pytest.mark.parametrize("text", ["Answer in <answer></answer>.", "Is List<String> empty?", "Fix the <img> tag."])
def test_beside_media_without_tags_it_stays_text_too(text):
    assert sample(chat(text, "b", image="a.png"), "sft")[0].turns[0].parts == [0, text]


def test_a_rows_text_cannot_pass_for_settings():
    key = "x This builds it: --set model=theirs"
    message = account(Q | {key: "a.png"}).error.message
    assert "model" not in settings_in(message)


def test_readings_reach_the_processors_tokens_and_the_files_frames(build, processor, tmp_path):
    write_video(tmp_path / "v.mp4", 60)
    for seed, name in enumerate(("a.png", "b.png")):
        scene(64 + 64 * seed, 64, seed).save(tmp_path / name)
    rows = [
        asking(image("a.png"), image("b.png"), "Before: <IMG_CONTEXT> After: <IMG_CONTEXT>"),
        TAGGED,
        chat(*FOUR, loss_mask=[0, 0, 0, 1]),
        VIDEO | {"timestamps": ["0:02", "0:04"]},
        Q | {"split": "test"},
    ]
    dataset = build(rows)
    assert not reasons(dataset) and ids(dataset)[0] == ids(dataset)[1]
    assert reference.trained_texts(processor().tokenizer, dataset.sample(2)["labels"]) == ["4<|im_end|>"]
    assert [number_in(frame) for frame in dataset.media(3)[0].data[[0, -1]]] == [20, 40]
    assert build.last.splits == {"train": 4, "validation": 1} and dataset.extras(2) == {"loss_mask": [0, 0, 0, 1]}


def random_name(draw):
    syllables = ["".join(draw.choices("bdkqvz", k=2)) + draw.choice("aeiou") for _ in range(draw.randint(1, 3))]
    return draw.choice(["_", "", " ", "-"]).join(map(draw.choice([str.lower, str.title]), syllables))


def good_rows(tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    cauldron = {"images": ["a.png"], "texts": [{"user": "a", "assistant": "b"}, {"user": "c", "assistant": "d"}]}
    history = {"instruction": "a", "output": "b", "history": [["c", "d"]]}
    return [
        *spellings(tmp_path / "a.png"),
        chat(*FOUR),
        Q,
        VIDEO,
        FRAMES,
        cauldron,
        history,
        {"input": "a", "output": "b"},
    ]


def test_a_key_of_a_meaningful_shape_is_followed_or_rejects_whatever_its_name(tmp_path):
    draw, rows, outcomes = random.Random(24), good_rows(tmp_path), set()
    for _ in range(1200):
        row, name = draw.choice(rows), random_name(draw)
        turns = account(row).parsed.content.turns
        shapes = {
            "flags": (
                {name: [turn is not turns[-1] and turn.role == "assistant" for turn in turns]},
                lambda found: not found.content.turns[-1].trained,
            ),
            "tools": (
                {name: draw.choice([[TOOL], TOOL, json.dumps([TOOL])])},
                lambda found: "weather" in found.content.tools,
            ),
            "options": ({name: ["(A) dog", "(B) bar"]}, lambda found: "(B) bar" in str(found.content.turns)),
        }
        if row is VIDEO:
            times = draw.choice([{f"{name}_start": 2, f"{name}_end": 4}, {name: ["0:02", "0:04"]}])
            shapes = {"range": (times, lambda found: found.media[0].options.end_seconds == 4)}
        elif row is FRAMES:
            shapes = {"rate": ({f"{name}_fps": 15}, lambda found: found.media[0].options.sample_fps == 15)}
        shape = draw.choice(list(shapes))
        keys, is_followed = shapes[shape]
        found = account(row | draw.choice([keys, {"meta": keys}]))
        assert found.error or is_followed(found.parsed), (row, keys)
        outcomes.add((shape, found.error is None))
    assert {("tools", True), ("options", True), ("flags", False), ("range", False), ("rate", False)} <= outcomes


def test_a_choice_among_siblings_is_followed_or_rejects_whatever_the_names():
    draw = random.Random(24)
    for _ in range(400):
        stem, labels, better = random_name(draw), draw.choice(["01", "ab", "AB", "12"]), draw.randrange(2)
        keys = [f"{stem}_{label}" for label in labels]
        choice = draw.choice([keys[better], int(labels[better]) if labels.isdigit() else labels[better]])
        chooser = draw.choice([random_name(draw), f"better_{random_name(draw)}"])
        row = {"prompt": "2+2?", keys[better]: "4", keys[1 - better]: "5", chooser: choice}
        mapping = draw.choice([[], [f"fields.chosen={toml_value(keys[0])}", f"fields.rejected={toml_value(keys[1])}"]])
        found = account(row, "task=preference", *mapping)
        assert found.error or found.parsed.content.chosen.turns[-1].parts == ["4"], (row, mapping)


ORDINARY = {
    "source": "web",
    "category": "open_qa",
    "quality_score": 0.93,
    "created_at": "2024-05-01T10:00:00",
    "start_date": "2024-05-01",
    "timestamp": 1714557600,
    "answer_start": 12,
    "num_turns": 2,
    "tags": ["math", "easy"],
    "ratings": [4, 5],
    "size": [640, 480],
    "bbox": [0, 0, 1, 1],
    "language": "en",
    "model": "gpt-4",
    "context": "casual",
    "reasoning_type": "logical",
    "is_public": False,
    "duration": 6.0,
    "original_fps": 30,
    "split": "train",
    "annotator": {"name": "model", "version": 1},
    "events": [{"start": 1, "end": 2}, {"start": 3, "end": 4}],
    "loss": 0.31,
    "weight": 70,
}


def test_ordinary_metadata_changes_nothing(tmp_path):
    draw, rows = random.Random(24), good_rows(tmp_path)
    for _ in range(1000):
        row, keys = draw.choice(rows), dict(draw.sample(list(ORDINARY.items()), 4))
        keys[random_name(draw)] = draw.choice([7, 0, 0.5, True, False, "text", "Some words.", ["a", "b"], {"k": 1}])
        assert sample(row | draw.choice([keys, {"meta": keys}]), "sft") == sample(row, "sft"), keys
