"""Boxes in a row's own text. The source is 600×300, and the processor's grid says what size the model sees."""

import json

import pytest

from mmprep.errors import settings_in
from tests.support.media import scene, write_video
from tests.support.rows import chat, reasons, video_row
from tests.support.strict_text import StrictComparison

MODEL, SMALL = "qwen2_5_vl", {"image__max_pixels": 28 * 28 * 50}
# The box from a quarter to a half of the width, and from a half to all of the height
SOURCE = {"l": 150, "t": 150, "r": 300, "b": 300}
SPELLINGS = [
    '```json\n[{{"bbox_2d": [{l}, {t}, {r}, {b}], "label": "2 dogs"}}]\n```',
    '{{"point_2d": [{l}, {t}]}}',
    '{{"boxes": [[{l}, {t}, {r}, {b}, 0.9], [{l}, {t}, {r}, {b}, 0.8]]}}',
    "<|box_start|>({l},{t}),({r},{b})<|box_end|>",
    "<box>{l} {t} {r} {b}</box>",
    "It is at [{l}, {t}, {r}, {b}].",
    "({l},{t}),({r},{b})",
    '<points x1="{l}" y1="{t}" x2="{r}" y2="{b}" alt="dogs">dogs</points>',
    '<div data-bbox="{l} {t} {r} {b}">1999</div>',
    "click(start_box='({l},{t})')",
    "pyautogui.click(x={r}, y={t})",
    "Tap ({r}, {t}).",
]
NO_PLACES = [
    "The vertex is the point (3, 4), so x = 3 and y = 4.",
    "Sorted: [1, 2, 3, 4]",
    '{"bbox": [0.1, 0.2, 0.5, 1]}',
]


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    for name, size in {"a.png": (600, 300), "exact.png": (112, 84), "large.png": (2000, 1000)}.items():
        scene(*size).save(tmp_path / name)


def asked(answer, image="a.png"):
    return chat("<image>Where is it?", answer, images=[image])


def seen(dataset, number=0):
    """Return the box of `SOURCE` in pixels of the picture that the model is given."""
    _, height, width = (14 * dataset.sample(number)["image_grid_thw"][0]).tolist()
    return {"l": width // 4, "t": height // 2, "r": width // 2, "b": height}


def texts(dataset, tokenizer):
    labels = (dataset.sample(number)["labels"][0] for number in range(len(dataset.samples)))
    return [tokenizer.decode(each[each >= 0]).removesuffix("<|im_end|>") for each in labels]


def test_pixels_of_a_resized_image_are_rejected_until_the_recipe_says_which(build, processor):
    answers, tokenizer = [spelling.format(**SOURCE) for spelling in SPELLINGS], processor(MODEL).tokenizer
    unscaled = "[10, 20, 30, 40]"
    rows = [*map(asked, answers + NO_PLACES), asked(unscaled, "exact.png")]
    dataset = build(rows, MODEL, **SMALL)
    assert reasons(dataset) == dict.fromkeys(range(1, len(answers) + 1), "ambiguous_boxes")
    (settings,) = {json.dumps(settings_in(message)) for message in dataset.rejects["message"].to_pylist()}
    dataset = build(None, MODEL, **SMALL, **json.loads(settings))
    scaled = [spelling.format(**seen(dataset)) for spelling in SPELLINGS]
    assert texts(dataset, tokenizer) == [*scaled, *NO_PLACES, unscaled] and scaled != answers
    findings = StrictComparison(str(build.out), model=None, recipe_template=False).check(3)
    assert {each.verdict for each in findings} <= {"same", "on purpose"}
    dataset = build(None, MODEL, **SMALL, prompt__text_boxes="as_written")
    assert texts(dataset, tokenizer) == [*answers, *NO_PLACES, unscaled]


def test_every_text_of_every_task_is_scaled(build, processor):
    box, tokenizer = "[{l}, {t}, {r}, {b}]", processor(MODEL).tokenizer
    source = {"prompt__text_boxes": "source"} | SMALL
    dataset = build(
        [chat(f"<image>What is in {box.format(**SOURCE)}?", images=["a.png"], answer=[*SOURCE.values()])],
        MODEL,
        task="prompt",
        **source,
    )
    scaled = seen(dataset)
    assert dataset.prompt(0).ground_truth == [*scaled.values()]
    assert box.format(**scaled) in tokenizer.decode(dataset.sample(0)["input_ids"][0])
    dataset = build(
        [{"text": f"<image>A dog at {box.format(**SOURCE)}", "images": ["a.png"]}], MODEL, task="pretrain", **source
    )
    assert box.format(**scaled) in texts(dataset, tokenizer)[0]

    calling = asked("")
    call = {"name": "use", "arguments": {"coordinate": [SOURCE["l"], SOURCE["t"]]}}
    calling["messages"][1]["tool_calls"] = [{"type": "function", "function": call}]
    calling["tools"] = [{"type": "function", "function": {"name": "use", "parameters": {}}}]
    later = chat("<image>a", "b", "<image>Where?", box.format(**SOURCE), images=["exact.png", "a.png"])
    either = chat("<image><image>Where?", "[10, 20, 30, 40]", images=["exact.png", "a.png"])
    outside = asked('{"bbox_2d": [0, 0, 700, 300]}')
    dataset = build([calling, later, either, outside], MODEL, recipe="tool-use", **source)
    assert reasons(dataset) == {3: "ambiguous_boxes", 4: "bad_box"}
    assert "[{l}, {t}]".format(**scaled) in texts(dataset, tokenizer)[0]
    assert box.format(**scaled) in texts(dataset, tokenizer)[1]


def test_boxes_on_resized_frames_are_ambiguous_too(build, tmp_path):
    row = video_row(write_video(tmp_path / "a.mp4", 8, (160, 96)))
    boxed = chat("<video>Where?", '{"bbox_2d": [10, 20, 30, 40]}', videos=row["videos"])
    assert reasons(build([row, boxed], MODEL)) == {2: "ambiguous_boxes"}


def test_a_model_that_counts_to_1000_takes_numbers_up_to_that_as_its_own(build, processor):
    rows = [asked(f'{{"bbox_2d": [500, 500, {right}, 1000]}}', "large.png") for right in (900, 1500)]
    dataset = build(rows, "qwen3_vl", **SMALL)
    assert reasons(dataset) == {2: "ambiguous_boxes"}
    dataset = build(rows[1:], "qwen3_vl", **SMALL, **settings_in(dataset.rejects["message"][0].as_py()))
    assert texts(dataset, processor().tokenizer) == ['{"bbox_2d": [250, 500, 750, 1000]}']
