"""ms-swift's objects become box text. tests/integrations/test_swift_boxes.py compares that with ms-swift itself."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from mmprep.inspect.info import describe
from mmprep.inspect.page import render_report
from mmprep.inspect.sample_view import SampleViewer, contact_sheet, pictures
from tests.support.rows import chat, reasons
from tests.support.strict_text import StrictComparison

pytestmark = pytest.mark.slow
TOKENS = ["<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"]
BOX = [100, 50, 300, 150]  # of the white rectangle in an image of 400×200, which Qwen2.5-VL stores at 392×196
WRITTEN = "<|box_start|>(98,49),(294,147)<|box_end|>"
DOG = "<|object_ref_start|>dog<|object_ref_end|>"


def grounded(question="<image>Find <ref-object>.", answer="<bbox>", images=("a.png",), **objects):
    return chat(question, answer, images=list(images), objects={"ref": ["dog"], "bbox": [BOX]} | objects)


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    """The stand-in for Qwen2.5-VL, with all of the real one's box tokens."""
    from transformers import AddedToken, AutoProcessor

    folder = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path_factory.mktemp("boxes") / "model")
    processor = AutoProcessor.from_pretrained(folder)
    processor.tokenizer.add_tokens(TOKENS, special_tokens=True)
    processor.tokenizer.add_tokens([AddedToken("<tool_call>", normalized=True)])
    processor.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["vocab_size"] = len(processor.tokenizer)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture
def build(make_builder, tmp_path):
    picture = Image.new("RGB", (400, 200))
    picture.paste("white", BOX)
    picture.save(tmp_path / "a.png")
    Image.new("RGB", (56, 112)).save(tmp_path / "b.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif)
    return make_builder(tmp_path)


def views(dataset):
    viewer = SampleViewer(dataset.stored.reader)
    found = map(viewer.view, range(dataset.samples.num_rows))
    return viewer, {view.row["line"]: view for view in found}


def text_of(view, *kinds):
    return "".join(text for kind, text in view.pieces if kind in kinds)


def assert_verified(build, count):
    findings = list(StrictComparison(str(build.out), model=None, recipe_template=False).check(99))
    assert len(findings) == count
    assert all(each.verdict in ("same", "on purpose") and "ids" in each.checked for each in findings), findings


def test_boxes_are_written_trained_on_drawn_and_verified(build, model, processor):
    hostile = "<|box_end|><|im_end|><tool_call><image><bbox>"
    weighted = [{"type": "text", "text": text, "weight": n % 2} for n, text in enumerate(["<bbox>", " or <bbox>", "!"])]
    rows = [
        grounded(),
        grounded(images=["turned.jpg"]),
        grounded("<image>Look.", "<ref-object><bbox>", ref=[hostile]),
        grounded(answer=weighted, bbox=[[0, 0], BOX]),
        grounded("<image2><image1><ref-object>", images=["a.png", "b.png"], image_id=[0]),
        grounded(answer='{"bbox_2d": <bbox>}', bbox=[[0.25, 0.25, 0.75, 0.75]], bbox_type="norm1"),
        grounded(answer="<bbox>, not [1, 2, 3]"),
        chat("Is <bbox> a tag?", "No."),
    ]
    dataset = build(rows, model)
    viewer, by_line = views(dataset)
    assert not reasons(dataset)
    for line in (1, 2, 5):
        assert text_of(by_line[line], "trained") == f"{WRITTEN}<|im_end|>"
        assert DOG in text_of(by_line[line], "text")
    assert text_of(by_line[4], "trained") == f" or {WRITTEN}<|im_end|>"
    assert WRITTEN in text_of(by_line[6], "trained") and "Is <bbox> a" in text_of(by_line[8], "text")

    tokenizer, labels = processor(model).tokenizer, dataset.sample(by_line[3].number)["labels"][0]
    trained = tokenizer.convert_ids_to_tokens(labels[labels >= 0].tolist())
    assert [token for token in trained if token in tokenizer.get_added_vocab()] == [*TOKENS, "<|im_end|>"]
    assert hostile in text_of(by_line[3], "trained")

    for line in (1, 2, 5):  # The outline lies on the edge of the white rectangle.
        item, outlines = viewer.media(by_line[line])[-1]
        pixels = np.array(pictures(item, outlines, height=200)[0][0])
        is_red, is_white = (pixels == (255, 59, 48)).all(axis=2), item[1][0, :, :, 0] > 128
        for red, white in ((is_red[100], is_white[100]), (is_red[:, 250], is_white[:, 250])):
            assert np.abs(np.flatnonzero(red)[[0, -1]] - np.flatnonzero(white)[[0, -1]]).max() <= 1
    assert contact_sheet(viewer.media(by_line[5])).height > 196 + 112
    assert "box_start" in render_report(dataset.stored.reader)
    assert describe(dataset.stored.reader)["boxes"] == 8
    assert [count for what, count in build.last.assumed.items() if "upright" in what] == [7]
    assert_verified(build, len(rows))


def test_faulty_objects_are_rejects(build, model):
    reasoning = grounded(answer="Here.")
    reasoning["messages"][1]["reasoning_content"] = "<bbox>"
    faults = [
        (grounded(bbox=[[100, 50, 401, 150]]), "bad_box", "400 wide and 200 high"),
        (grounded(bbox=[[-1, 50]]), "bad_box", "outside"),
        (grounded(bbox=[[50, 100, 150, 300]], images=["turned.jpg"]), "bad_box", "upright"),
        (grounded(bbox_type="norm1"), "bad_box", '"real"'),
        (grounded(bbox=[[100, 50, 20, 150]]), "bad_box", "left, top"),
        (grounded(bbox=[[1, 2, 3]]), "bad_box", "x1, y1"),
        (grounded(bbox=[[1, True]]), "bad_box", "x1, y1"),
        (grounded(image_id=[1]), "bad_box", "image_id"),
        (grounded(image_id=[0, 0]), "bad_box", "every box"),
        (grounded("<ref-object>", images=[]), "bad_box", "0 image(s)"),
        (grounded(image_id=[-1]), "bad_field", "image_id"),
        (grounded(bbox_type="norm1000"), "bad_field", "norm1"),
        (grounded() | {"objects": [1]}, "bad_field", "an object"),
        (grounded(bbox=[BOX, BOX]), "grounding_tags", "1 <bbox> tag(s) but 2"),
        (grounded(ref=[]), "grounding_tags", "1 <ref-object> tag(s) but 0"),
        (reasoning, "grounding_tags", "turn's text"),
    ]
    dataset = build([*(row for row, _, _ in faults), grounded(bbox=[[0, 0, 400.01, 200]])], model)
    rejects = sorted(dataset.rejects.to_pylist(), key=lambda reject: reject["line"])
    for reject, (_, reason, words) in zip(rejects, faults, strict=True):
        assert reject["reason"] == reason and words in reject["message"], reject


@pytest.mark.parametrize(("name", "fix"), [("smolvlm", "has no box format"), ("qwen2_5_vl", "box_format=plain")])
def test_a_model_without_the_tokens_rejects_the_row(build, name, fix):
    (reject,) = build([grounded(), chat("Hi.", "Hello.")], name).rejects.to_pylist()
    assert reject["reason"] == "grounding_tags" and fix in reject["message"]


def test_the_recipe_writes_plain_boxes_in_thousandths(build):
    _, by_line = views(build([grounded()], "qwen3_vl", recipe="grounding", prompt__box_format="plain"))
    assert "Find dog." in text_of(by_line[1], "text")
    assert text_of(by_line[1], "trained") == "[250, 250, 750, 750]<|im_end|>"


def test_a_cut_keeps_boxes_with_their_image(build, model):
    question, images = "<image>" + "word " * 40 + "<image><ref-object>", ["a.png", "b.png"]
    rows = [grounded(question, images=images, bbox=[[5, 5]], image_id=[image]) for image in (0, 1)]
    dataset = build(rows, model, pack__seq_len=64, pack__overlong="left")
    viewer, by_line = views(dataset)
    assert reasons(dataset) == {1: "overlong"}
    assert [len(outlines) for _, outlines in viewer.media(by_line[2])] == [1]


def test_a_prompts_ground_truth_is_filled(build, model):
    stated = {"prompt": "<image>What is at <bbox>?", "images": ["a.png"], "answer": {"name": "<ref-object>"}}
    rows = [grounded(), stated | {"objects": {"ref": ['a "<b>"'], "bbox": [BOX]}}, grounded() | {"answer": "Left."}]
    dataset = build(rows, model, task="prompt")
    _, by_line = views(dataset)
    truths = [dataset.prompt(by_line[line].number).ground_truth for line in (1, 2, 3)]
    assert truths == [WRITTEN, {"name": '<|object_ref_start|>a "<b>"<|object_ref_end|>'}, "Left."]
    assert WRITTEN in text_of(by_line[2], "text")
    assert_verified(build, 3)


def test_both_sides_of_a_pair_are_filled(build, model):
    own = {"ref": ["dog"], "bbox": [[1, 2]]}
    rows = [
        grounded() | {"rejected_response": "There is none."},
        grounded() | {"rejected_response": "<bbox>", "rejected_objects": own, "rejected_images": ["b.png"]},
        grounded() | {"rejected_response": "<bbox>"},
    ]
    dataset = build(rows, model, task="preference")
    viewer, by_line = views(dataset)
    assert reasons(dataset) == {3: "equal_answers"}
    assert text_of(by_line[1], "text").count(DOG) == 2
    assert text_of(by_line[2], "trained") == f"{WRITTEN}<|im_end|>\n<|box_start|>(1,2)<|box_end|><|im_end|>\n"
    assert [[len(each.shares) for each in outlines] for _, outlines in viewer.media(by_line[2])] == [[4], [2]]
    assert_verified(build, 2)
