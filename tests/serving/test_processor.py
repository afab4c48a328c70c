"""The saved processor gives the ids that were trained on, where the checkpoint's own does not."""

import ast
import json
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from mmprep.dataset.reader import Reader, open_folder
from mmprep.errors import UsageError
from mmprep.serving.processor import save_processor
from tests.support.building import run, run_json
from tests.support.checkpoints import QWEN, TEMPLATES, WHISPER
from tests.support.media import chirp, plain_decode, scene, write_sound, write_video
from tests.support.rows import chat, image_row, video_row

MANUAL = (Path(__file__).parents[2] / "docs/guides/serving.md").read_text(encoding="utf-8")
FRAMES, FPS = 70, 10


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    scene(640, 360).save(folder / "large.png")
    scene(60, 90).save(folder / "small.png")
    write_video(folder / "dog.mp4", FRAMES, (320, 192), fps=FPS)
    return folder


def save(build, out=None, model=None):
    reader = Reader(open_folder(str(build.out)))
    return asdict(save_processor(reader, str(out or build.folder / "saved"), model=model))


def codes(saved):
    found = {caveat["code"] for caveat in saved["caveats"]}
    assert all(f"`{code}`" in MANUAL for code in found)
    return found


def trained_ids(dataset, number):
    return dataset.sample(number)["input_ids"][0].tolist()


def served_ids(processor, parts, question, answer, **media):
    content = [*parts, {"type": "text", "text": question}]
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
    text = processor.apply_chat_template(turns, tokenize=False)
    return list(map(int, processor(text=text, **media)["input_ids"][0]))


def image_ids(processor, path):
    return served_ids(processor, [{"type": "image"}], "What is this?", "A picture.", images=[Image.open(path)])


def video_ids(processor, parts, **media):
    return served_ids(processor, parts, "What happens?", "Things move.", **media)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("name", QWEN)
def test_qwen_images(build, processor, media, name):
    paths = [media / "large.png", media / "small.png"]
    dataset = build(list(map(image_row, paths)), name, image__min_pixels=20_000, image__max_pixels=50_000)
    saved = save(build)
    ours = AutoProcessor.from_pretrained(saved["out"])
    for number, path in enumerate(paths):
        assert image_ids(ours, path) == trained_ids(dataset, number) != image_ids(processor(name), path)
    assert codes(saved) == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", QWEN)
@pytest.mark.parametrize(
    "settings",
    [
        {"video__fps": 3, "video__max_frames": 14, "video__total_pixels": 150_000},
        {"video__num_frames": 7, "video__max_frames": 7, "video__max_pixels": 20_000},
    ],
    ids=["rate", "count"],
)
def test_qwen_videos_by_the_manuals_example(build, model, media, monkeypatch, name, settings):
    from qwen_vl_utils import vision_process

    monkeypatch.setattr(vision_process, "FORCE_QWENVL_VIDEO_READER", "decord")
    monkeypatch.chdir(media)
    row = video_row(media / "dog.mp4")
    ours = build([row], name, task="prompt", prompt__enable_thinking=False, **settings).sample(0)
    saved = save(build)

    def example(saved):
        names = {"saved": saved, "model": model(name)}
        (snippet,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
        exec(snippet.replace("max_new_tokens=128", "max_new_tokens=2"), names)
        assert names["output"].shape[1] == names["inputs"]["input_ids"].shape[1] + 2
        return names["inputs"]

    theirs = example(saved)
    assert list(theirs["input_ids"][0]) == ours["input_ids"][0].tolist()
    assert np.array_equal(theirs["video_grid_thw"], ours["video_grid_thw"])
    defaults = example(saved | {"qwen_vl_utils": saved["qwen_vl_utils"] | {"video": {}}})
    assert len(defaults["input_ids"][0]) > ours["input_ids"].shape[1]
    assert codes(saved) == {"video_files", "template_arguments"}

    def grid_of_whole_video(processor):
        frames = np.array(plain_decode(media / "dog.mp4"))
        about = VideoMetadata(total_num_frames=FRAMES, fps=FPS, duration=FRAMES / FPS)
        inputs = processor.video_processor([frames], video_metadata=[about], do_sample_frames=True)
        return int(inputs["video_grid_thw"][0][0])

    assert grid_of_whole_video(AutoProcessor.from_pretrained(saved["out"])) == ours["video_grid_thw"][0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"video__fps": 0.5, "video__max_frames": 3}, {"video__num_frames": 9}])
def test_smolvlm(build, processor, media, settings):
    rows = [image_row(media / "large.png"), video_row(media / "dog.mp4")]
    dataset = build(rows, "smolvlm", image__max_pixels=1024**2, **settings)
    saved = save(build)
    ours, own = AutoProcessor.from_pretrained(saved["out"]), processor("smolvlm")
    assert image_ids(ours, media / "large.png") == trained_ids(dataset, 0) != image_ids(own, media / "large.png")

    def ids(processor, **more):
        about = VideoMetadata(total_num_frames=FRAMES, fps=FPS, duration=FRAMES / FPS)
        frames = np.array(plain_decode(media / "dog.mp4"))
        return video_ids(processor, [{"type": "video"}], videos=[[frames]], video_metadata=[about], **more)

    assert ids(ours) == trained_ids(dataset, 1) != ids(own, do_sample_frames=True)
    assert codes(saved) == {"vllm_video"}


@pytest.mark.slow
def test_llava_next(build, processor, checkpoint, media):
    template = "Be brief. " + processor("llava_next").chat_template
    rows = [image_row(media / "large.png"), video_row(media / "dog.mp4")]
    dataset = build(rows, "llava_next", video__num_frames=2, prompt__chat_template=template)
    saved = save(build)
    ours, own = AutoProcessor.from_pretrained(saved["out"]), processor("llava_next")
    assert image_ids(ours, media / "large.png") == trained_ids(dataset, 0) != image_ids(own, media / "large.png")
    frames = plain_decode(media / "dog.mp4")
    places = torch.linspace(0, FRAMES - 1, saved["video_frames"]["num_frames"]).round().long()
    images = [Image.fromarray(frames[place]) for place in places]
    assert video_ids(ours, [{"type": "image"}] * len(images), images=images) == trained_ids(dataset, 1)
    assert codes(saved) == {"frames_as_images"}


@pytest.mark.slow
def test_the_audio_families(build, tmp_path):
    path = str(write_sound(tmp_path / "a.wav", chirp(1, 16_000)))
    dataset = build([chat("<audio>What is it?", "A tone.", audios=[path])], "qwen2_audio")
    ours = AutoProcessor.from_pretrained(save(build)["out"])
    audio = [dataset.media(0)[0].data]
    assert served_ids(ours, [{"type": "audio"}], "What is it?", "A tone.", audio=audio) == trained_ids(dataset, 0)

    dataset = build([{"audio": path, "text": "A tone.", "language": "en"}], WHISPER)
    saved = save(build, tmp_path / "whisper")
    features = AutoProcessor.from_pretrained(saved["out"])(audio[0], sampling_rate=16_000)["input_features"]
    assert np.allclose(features, dataset.sample(0)["input_features"], atol=1e-3)
    assert codes(saved) == {"language"} and saved["vllm"] == []


@pytest.mark.slow
def test_a_family_with_no_processor_is_refused(build, checkpoint, media):
    build([chat("Hi", "Hello")], None, composed__tokenizer=checkpoint("qwen3_vl"))
    with pytest.raises(UsageError, match="no processor to save for the composed family"):
        save(build)
    build([{"video": str(media / "dog.mp4"), "caption": "A dog."}], None, task="clips", recipe="clips")
    with pytest.raises(UsageError, match="no processor to save for a task with no model"):
        save(build)


def test_a_trained_models_folder_keeps_its_other_files(build, checkpoint, media, tmp_path):
    template = "Be brief." + TEMPLATES["qwen3_vl"]
    dataset = build([image_row(media / "large.png")], image__max_pixels=50_000, prompt__chat_template=template)
    trained = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "trained")
    (trained / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES["qwen3_vl"]}))
    linked = (trained / "processor_config.json").rename(tmp_path / "linked.json")
    (trained / "processor_config.json").symlink_to(linked)
    before = contents(trained)

    save(build, trained)
    after = contents(trained)
    assert {name for name in after if after[name] != before.get(name)} == {
        *("chat_template.jinja", "chat_template.json"),
        *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    }
    assert linked.read_bytes() == before["processor_config.json"]
    assert image_ids(AutoProcessor.from_pretrained(trained), media / "large.png") == trained_ids(dataset, 0)


@pytest.mark.slow
def test_the_wrong_folder_or_model_is_refused_and_left_alone(build, checkpoint, tmp_path):
    build([chat("Hi", "Hello")])
    other_family = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "other")
    grown = AutoProcessor.from_pretrained(checkpoint("qwen3_vl"))
    grown.tokenizer.add_tokens(["<|new|>"])
    grown.tokenizer.save_pretrained(tmp_path / "grown")
    for out, words in [
        (other_family, "holds a 'qwen2_vl' model"),
        (tmp_path / "grown", "another vocabulary"),
        (Path(checkpoint("qwen3_vl")), "would change the next build"),
    ]:
        before = contents(out)
        with pytest.raises(UsageError, match=words):
            save(build, out)
        assert contents(out) == before
    for out, words in [(build.out, "is a dataset"), (build.manifest, "not a local folder")]:
        with pytest.raises(UsageError, match=words):
            save(build, out)
    changed = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "changed")
    grown.image_processor.image_mean = [0.1] * 3
    grown.save_pretrained(changed)
    with pytest.raises(UsageError, match="in: normalization"):
        save(build, model=str(changed))
    assert not (build.folder / "saved").exists()


@pytest.mark.slow
def test_a_checkpoints_code_is_not_run(build, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "with_code")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((folder / "processor_config.json").read_text())
    settings["auto_map"] = {"AutoProcessor": "own.Processor"}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    build([chat("Hi", "Hello")])
    saved = contents(Path(save(build, model=str(folder))["out"]))
    assert not (tmp_path / "ran").exists() and "own.py" not in saved and b"own." not in saved["processor_config.json"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "settings", "expected"),
    [
        ({"max_pixels": 8000}, {}, {"row_settings"}),
        ({"video_start": 2}, {}, {"row_settings"}),
        ({}, {"media__max_tokens_per_sample": 50}, {"row_settings", "media_shrunk"}),
        ({}, {"chunks__focus_size": 2}, {"chunk_grids"}),
        ({}, {"decode__store": "jpeg", "video__snap_seconds": 1}, {"lossy_storage", "snapped_frames"}),
        ({}, {"prompt__chat_template": "{{ strftime_now('%Y') }}" + TEMPLATES["qwen3_vl"]}, {"date"}),
        (
            {},
            {"prompt__chat_template": TEMPLATES["qwen3_vl"].replace("<|im_end|>", "").replace("<|im_start|>", "#")},
            {"end_token_added"},
        ),
    ],
)
def test_only_the_caveats_that_apply_are_given(build, media, entry, settings, expected):
    build([video_row({"video": str(media / "dog.mp4"), **entry})], **settings)
    assert codes(save(build)) == {"video_files", *expected}


@pytest.mark.slow
def test_a_turned_image_and_another_spelling_of_video_are_noticed(build, media, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    scene(90, 60).save(tmp_path / "turned.jpg", exif=exif)
    build([image_row(tmp_path / "turned.jpg"), video_row(media / "dog.mp4")])
    plain_call = transformers.Qwen3VLProcessor.__call__

    def with_outer_pair(self, text, **more):
        return plain_call(self, text=f"<|vision_start|>{text}<|vision_end|>", **more)

    monkeypatch.setattr(transformers.Qwen3VLProcessor, "__call__", with_outer_pair)
    assert codes(save(build)) == {"video_files", "exif", "video_spelling"}


@pytest.mark.slow
def test_the_command_prints_arguments_that_can_be_pasted(build, media, tmp_path):
    first = build([video_row(media / "dog.mp4")], video__fps=1, prompt__enable_thinking=False).fingerprint
    build(video__fps=3)
    out = tmp_path / "it's $HOME; a folder"
    saved = run_json("processor", build.out, "--out", out, "--version", first)
    assert saved["qwen_vl_utils"]["video"]["fps"] == 1
    printed = run("processor", build.out, "--out", out, "--version", first).stdout
    assert ast.literal_eval(re.search("^  video: (.*)", printed, re.MULTILINE)[1]) == saved["qwen_vl_utils"]["video"]
    words = shlex.split(re.search("vllm serve MODEL (.*)", printed)[1])
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert words == saved["vllm"] and Path(flags["--chat-template"]).read_text() == TEMPLATES["qwen3_vl"]
    assert json.loads(flags["--default-chat-template-kwargs"]) == {"enable_thinking": False}
