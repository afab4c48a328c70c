"""The report finds bad samples."""

import re
import shutil

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from mmprep.dataset.reader import Reader, open_folder
from mmprep.inspect.dead_media import find_dead_media
from mmprep.inspect.page import render_report
from mmprep.inspect.repeated_answers import find_repeated_answers
from mmprep.inspect.sample_view import SampleViewer, pictures
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, psnr, scene, write_sound, write_video
from tests.support.rows import chat, image_row, video_row

REFUSAL = "I am sorry, but I cannot see <b>any</b> video in your message."


def write_frames(path, frames):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=5, width=160, height=128, options={"g": "7"})
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return str(path)


def with_dot(background, x):
    picture = background.copy()
    ImageDraw.Draw(picture).rectangle((x, 60, x + 4, 64), "red")
    return picture


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 12, (128, 160, 3), np.uint8))


def reader_of(build):
    return Reader(open_folder(build.out))


def faults(build):
    reader = reader_of(build)
    paths = reader.items.table["path"].to_pylist()
    found = find_dead_media(reader).items
    return {paths[item].rpartition("/")[2]: fault for fault, items in found.items() for item in items}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", {}),
        ("qwen3_vl", {"decode__store": "compact"}),
        pytest.param("smolvlm", {"image__max_pixels": 1024**2}, marks=pytest.mark.slow),
        pytest.param("llava_next", {}, marks=pytest.mark.slow),
    ],
)
def test_blank_and_frozen_media_is_told_from_media_with_little_in_it(name, settings, build, tmp_path):
    still, white = scene(160, 128), Image.new("RGB", (160, 128), "white")
    videos = {
        "dark.mp4": map(noise, range(20)),
        "frozen.mp4": [still] * 20,
        "dot.mp4": [with_dot(still, 5 * step) for step in range(20)],
        "from black.mp4": [noise(0)] * 5 + [still] * 10 + [noise(0)] * 5,
    }
    rows = [video_row(write_frames(tmp_path / file, frames)) for file, frames in videos.items()]
    for file, picture in {"white.png": white.resize((300, 100)), "speck.png": with_dot(white, 9)}.items():
        picture.save(tmp_path / file)
        rows.append(image_row(file))
    build(rows, name, **settings)
    assert faults(build) == {"dark.mp4": "blank", "frozen.mp4": "frozen", "white.png": "blank"}


def test_silence_and_repeated_transcripts_are_found(build, tmp_path):
    rows = [
        {"audio_filepath": str(write_sound(tmp_path / f"{n}.wav", loudness * chirp(1, 16_000))), "text": text}
        for n, (loudness, text) in enumerate([(0, "Thanks for watching"), (0.02, "Hello"), (1, "Thanks for watching")])
    ]
    build(rows, WHISPER, task="asr", audio__language="en")
    (answer,) = find_repeated_answers(SampleViewer(reader_of(build))).answers
    assert faults(build) == {"0.wav": "silent"} and answer.copies == 2 and answer.text.endswith("Thanks for watching")


@pytest.mark.parametrize(("task", "ending"), [("sft", "<|im_end|>"), ("prompt", "")])
def test_a_long_answer_is_not_hidden_by_short_ones_that_stand_more_often(task, ending, build):
    rows = [chat(f"Question {n}?", "ABCDEFGHIJKL"[n % 12]) for n in range(120)]
    rows += [chat(f"Look {n}", f"Turn {n}", "And?", REFUSAL) for n in range(4)]
    dataset = build(rows, task=task, split__validation=0.1)
    answers = find_repeated_answers(SampleViewer(reader_of(build))).answers
    texts = [rows[line - 1]["messages"][-1]["content"] + ending for line in dataset.samples["line"].to_pylist()]
    assert REFUSAL + ending in [answer.text for answer in answers]
    assert all((each.copies, each.sample) == (texts.count(each.text), texts.index(each.text)) for each in answers)


def test_a_tiled_image_is_shown_whole(build, tmp_path):
    scene(600, 300).save(tmp_path / "a.png")
    build([image_row("a.png")], "smolvlm", image__max_pixels=1024**2)
    ((picture, caption),) = pictures(reader_of(build).media(0), height=150)
    assert caption == "1×2 tiles" and psnr(picture, scene(600, 300).resize(picture.size)) > 28


@pytest.mark.slow
def test_three_bad_samples_are_found_among_ten_thousand_in_a_browser(build, tmp_path):
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    videos = [str(write_video(tmp_path / f"{n}.mp4", 20, seed=n)) for n in range(40)]
    rows = [chat("<video>What happens?", f"Thing {n} moves.", videos=[videos[n % 40]]) for n in range(10_000)]
    rows[1234] = video_row(write_frames(tmp_path / "black.mp4", [Image.new("RGB", (160, 128))] * 20), id="black")
    rows[8765] = video_row(write_frames(tmp_path / "frozen.mp4", [scene(160, 128)] * 20), id="frozen")
    for n in range(7, 10_000, 400):
        rows[n] = chat(f"<video>What is at {n}?", REFUSAL, videos=[videos[0]])
    rows[50] = chat("No tag?", "So one is added, with a warning and many words.", videos=[videos[0]], id="untagged")
    rows[60] = chat("<video>Short?", "x", videos=[videos[0]], id="short")
    build(rows)
    (tmp_path / "report.html").write_text(render_report(reader_of(build)))

    quiet = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        page = browser.new_page()
        page.goto((tmp_path / "report.html").as_uri())

        def shown(group):
            return [re.match(r"\d+ (\S+)", text)[1] for text in page.locator(f"#{group} article").all_inner_texts()]

        assert (shown("blank"), shown("frozen")) == (["black"], ["frozen"])
        assert (shown("warning-tags_added"), shown("fewest-trained")[0]) == (["untagged"], "short")
        assert page.locator("#blank details pre").text_content() == "black"
        assert page.locator("#answers td").all_inner_texts()[:2] == ["25", REFUSAL + "<|im_end|>"]
        browser.close()


def test_bad_rows_are_listed_by_id_where_that_names_them_alone(build, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "black.png")
    rows = [image_row("black.png", id=name) for name in ("alone", "shared", "# odd")]
    build([*rows, image_row("black.png"), chat("q", "a", id="shared")])
    listed = re.search("</summary><pre>(.*?)</pre>", render_report(reader_of(build)), re.DOTALL)[1]
    assert listed.splitlines() == ["alone", *(f"train.jsonl:{line}" for line in (2, 3, 4))]
