"""`verify --reference` finds no fault in right samples of every kind, and says what it has compared."""

import pytest
from PIL import Image

from tests.support.building import run, run_json
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, scene, write_sound, write_video
from tests.support.rows import chat, image_row, video_row
from tests.support.strict_text import StrictComparison

TOKENS = {"text", "ids", "labels", "positions", "pack boundaries"}


def findings(build, **options):
    found = list(StrictComparison(str(build.out), **{"model": None, "recipe_template": False} | options).check(99))
    assert not build.last.rejects and found
    return found


def assert_right(found, checked, verdicts=("same",)):
    assert [each for each in found if each.verdict not in verdicts or not checked <= {*each.checked}] == []


def test_every_dialect_with_tools_and_reasoning(build):
    call = {"name": "add", "arguments": {"a": 1}}
    tools = [{"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}]
    turns = [("human", "Add."), ("function_call", call), ("observation", "1"), ("gpt", "It is 1.")]
    thinking = chat("Why?", "Why?", "Why?", "Why?", system="Be brief.")
    thinking["messages"][1]["weight"], thinking["messages"][3]["reasoning_content"] = 0, "Hm."
    rows = [
        {"conversations": [{"from": role, "value": value} for role, value in turns], "tools": tools},
        thinking,
        {"instruction": "Add.", "input": "2 + 2", "output": 4, "history": [["Hi", "Hello"]]},
        {"prompt": chat("a", "b", "c")["messages"], "completion": "d"},
        {"question": "Is `<video>` a tag?", "answer": "\n Yes. "},
    ]
    build(rows, recipe="tool-use")
    assert_right(findings(build, recipe_template=True), TOKENS | {"pack logits"})


def test_the_validation_split_is_sampled_and_the_command_tallies_what_was_checked(build):
    build([chat(f"{n} + 1?", str(n + 1)) for n in range(30)], split__validation=0.2)
    found = list(StrictComparison(str(build.out), model=None, recipe_template=False).check(3))
    assert [finding.place.startswith("validation") for finding in found] == [False, False, True]
    assert_right(found, TOKENS)


def test_a_source_that_is_no_longer_media_is_skipped(build, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4", 8)
    build([image_row("a.png"), video_row("a.mp4")])
    for name in ("a.png", "a.mp4"):
        (tmp_path / name).write_text("gone")
    assert [(each.verdict, each.checked) for each in findings(build)] == [("skipped", ())] * 2


@pytest.mark.slow
def test_the_command_says_what_was_checked_and_what_was_not(build, mixed_rows):
    build(mixed_rows[:2], None, recipe="composed")
    shown = " ".join(run("verify", build.out, "--reference", 2).stdout.split())
    assert "ids 2" in shown and "pixels 1" in shown and "Not checked in 2 samples: pack logits" in shown
    first, _ = run_json("verify", build.out, "--reference", 2)["reference"]
    assert (first["verdict"], {*first["checked"]}) == ("same", TOKENS - {"text"} | {"words"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_5", "smolvlm", "llava_next"])
def test_images_and_videos_together(name, build, mixed_rows):
    build(mixed_rows, name, **({"image__max_pixels": 1024**2} if name == "smolvlm" else {}))
    found = findings(build)
    assert_right(found, TOKENS | {"pack logits"})
    assert {"pixels", "frames"} <= {*found[4].checked}


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "prompt"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm"])
def test_a_cut_that_drops_media(name, side, task, build, mixed_rows):
    media = {"images": mixed_rows[1]["images"], "videos": mixed_rows[3]["videos"]}
    rows = [
        chat("<image>Who?", "Me. " * 300, "And <video> now?", "You.", **media),
        chat("<video>Who?", "Me. " * 300, "And <image> now?", "You.", **media),
    ]
    build(rows, name, task=task, pack__overlong=side, pack__seq_len=400, image__max_pixels=512**2)
    assert_right(findings(build), {"ids", "positions", "pack logits"}, ["on purpose"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "smolvlm", "llava_next"])
def test_unusual_media(name, build, tmp_path):
    frames = [scene(96, 64, number) for number in range(5)]
    for number, frame in enumerate(frames):
        frame.save(tmp_path / f"{number}.png")
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=500)
    frames[0].convert("L").convert("I;16").save(tmp_path / "deep.png")
    Image.new("LA", (64, 64), (0, 100)).save(tmp_path / "clear.png")
    write_video(tmp_path / "one.mp4", 1)
    write_video(tmp_path / "a.mp4", 120, (96, 64), fps=25)
    write_video(tmp_path / "vfr.mkv", milliseconds=[*range(0, 1000, 20), *range(1000, 6000, 250)])
    window = {"video": "a.mp4", "video_start": 1.01, "video_end": 4.3}
    videos = [[f"{number}.png" for number in range(5)], "a.gif", "one.mp4", "vfr.mkv", window, "a.mp4"]
    rows = [*map(video_row, videos), image_row("deep.png"), image_row("clear.png")]
    build(rows, name, video__snap_seconds=0.3, **({"image__max_pixels": 512**2} if name == "smolvlm" else {}))
    found = findings(build)
    assert_right(found[:6], TOKENS | {"frames"}, ["same", "on purpose"])
    assert_right(found[6:], TOKENS | {"pixels"}, ["on purpose"])


@pytest.mark.slow
def test_speech(build, tmp_path):
    write_sound(tmp_path / "a.flac", chirp(2, 16_000), 16_000, codec="flac")
    rows = [{"audio_filepath": "a.flac", "text": text, "language": "German"} for text in ("Ja", "<|nospeech|>")]
    build([*rows, rows[0] | {"language": "nb-NO"}], WHISPER)
    assert_right(findings(build), {"text", "ids", "labels", "audio", "pack logits"})
    build([chat("<audio>?", "A tone.", audios=["a.flac"]), chat("a", "b")], "qwen2_audio")
    assert_right(findings(build), TOKENS | {"pack logits"})


@pytest.mark.slow
def test_the_audio_track_of_a_silent_video_is_not_missed(build, mixed_rows):
    build(mixed_rows[3:], None, recipe="composed", video__with_audio=True, video__num_frames=2)
    assert_right(findings(build), TOKENS | {"frames"})


@pytest.mark.slow
def test_packed_linear_attention_is_said_to_be_unchecked(build, mixed_rows):
    build(mixed_rows[:2], "qwen3_5", pack__layout="packed")
    assert all("GPU kernels" in each.unchecked[0] and "pack logits" not in each.checked for each in findings(build))
