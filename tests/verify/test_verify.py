import base64
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from mmprep.dataset.reader import Reader, open_folder
from mmprep.dataset.rewrite import Changes, rewritten
from mmprep.dataset.version import publish
from mmprep.verify.files import verify
from tests.support.building import run
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, line_art, scene, write_sound, write_video
from tests.support.rows import chat, image_row, video_row
from tests.support.strict_text import StrictComparison


def damaged(out):
    return verify(open_folder(out), lambda _: None).damaged


def flip(path, draw):
    data = bytearray(path.read_bytes())
    data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
    path.write_bytes(data)


def findings(build, **options):
    found = StrictComparison(str(build.out), **{"model": None, "recipe_template": False} | options).check(99)
    return [(finding.verdict, finding.detail) for finding in found]


@pytest.mark.slow
def test_one_flipped_bit_in_any_file_is_named_and_the_next_build_fixes_it(build, mixed_rows, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    inline = image_row("data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode())
    build.out.mkdir()
    fingerprint, draw = build([*mixed_rows, inline]).fingerprint, random.Random(0)
    names = [
        str(path.relative_to(build.out))
        for path in build.out.rglob("*")
        if path.is_file() and path.stat().st_size and path.name[0] != "."
    ]
    assert len(names) > 18 and not damaged(build.out)
    for name in names:
        copy = shutil.copytree(build.out, tmp_path / "copy")
        flip(copy / name, draw)
        assert list(damaged(copy)) == (
            [] if name in ("work/layout", "work/origin.json") else [name]
        )  # Neither can harm.
        assert build(out=copy).fingerprint == fingerprint and not damaged(copy), name
        shutil.rmtree(copy)


def test_the_command_exits_non_zero_and_names_each_file(build, mixed_rows):
    build(mixed_rows)
    assert "are intact" in run("verify", build.out).stdout
    paths = [next(build.out.glob(pattern)) for pattern in ("media/*", "packs/*")]
    for path in paths:
        flip(path, random.Random(1))
    shown = run("verify", build.out, code=1).stdout
    assert all(str(path) in shown for path in paths)


def test_an_index_that_disagrees_with_its_shards(build, mixed_rows):
    build(mixed_rows)

    def shifted(media):
        rows = media.to_pylist()
        rows[-1]["tensors"][0]["offset"] += 1
        return pa.Table.from_pylist(rows, media.schema)

    reader = Reader(open_folder(build.out))
    publish(reader.folder, rewritten(reader.catalog, reader.folder, Changes(media=shifted))[0])
    assert [name[:12] for name in damaged(build.out)] == ["index/media-"]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "smolvlm", "llava_next"])
def test_the_reference_agrees(name, build, mixed_rows):
    build(mixed_rows[:4], name, **({"task": "prompt"} if name == "qwen3_vl" else {}))
    assert findings(build) == [("same", "")] * 4


def test_the_reference_agrees_on_sound_and_clips(build, mixed_rows, tmp_path):
    sound = str(write_sound(tmp_path / "a.flac", chirp(2, 44_100), 44_100, codec="flac"))
    for rows, name, settings in (
        ([{"audio_filepath": sound, "offset": 0.5, "text": "Salut", "language": "fr"}], WHISPER, {}),
        ([chat("<audio>?", "A tone.", audios=[sound])], "qwen2_audio", {}),
        ([mixed_rows[0], chat("<audio>?", "A tone.", audios=[sound])], None, {"recipe": "composed"}),
        (
            [{"video": mixed_rows[3]["videos"][0], "caption": "Bars"}],
            None,
            {"task": "clips", "clips__context_frame": True},
        ),
    ):
        shutil.rmtree(build.out, ignore_errors=True)
        build(rows, name, **settings)
        assert findings(build) == [("same", "")] * len(rows)


@pytest.mark.slow
def test_the_reference_catches_another_template(build, mixed_rows, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    template = (model / "chat_template.jinja").read_text()
    build(mixed_rows[:2], model, prompt__chat_template="Hello" + template)
    assert {verdict for verdict, _ in findings(build)} == {"differs"}
    assert findings(build, recipe_template=True) == [("same", "")] * 2
    build(None, model)
    (model / "chat_template.jinja").write_text("Hello" + template)
    assert "another chat template" in run("verify", build.out, "--reference", 2, code=1).stdout


def test_the_reference_holds_images_to_45_decibels(build, tmp_path):
    pixels = np.array(line_art(330, 900))
    Image.fromarray(pixels).save(tmp_path / "tall.png")
    Image.fromarray(pixels[:320, :320]).save(tmp_path / "kept.png")
    build([image_row("tall.png"), image_row("kept.png")], image__max_pixels=150_000)
    assert [verdict for verdict, _ in findings(build)] == ["same"] * 2
    Image.fromarray(pixels[:320, :320] ^ 2).save(tmp_path / "kept.png")
    verdict, detail = findings(build)[1]
    assert verdict == "differs" and "42 dB" in detail


def test_the_reference_says_where_we_differ_on_purpose_and_catches_changed_pixels(build, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    scene(400, 300).save(tmp_path / "turned.jpg", exif=exif)
    scene(400, 300).save(tmp_path / "plain.jpg")
    write_video(tmp_path / "vfr.mkv", milliseconds=[*range(0, 1000, 20), *range(1000, 6000, 250)])
    write_video(tmp_path / "a.mp4")
    build([image_row("turned.jpg"), video_row("vfr.mkv"), image_row("plain.jpg"), video_row("a.mp4")])
    scene(400, 300, 1).save(tmp_path / "plain.jpg")
    write_video(tmp_path / "a.mp4", seed=1)
    found = findings(build)
    assert [verdict for verdict, _ in found] == ["on purpose"] * 2 + ["differs"] * 2
    assert "EXIF" in found[0][1] and "variable frame rate" in found[1][1]


def test_a_wrong_frame_from_their_decoder_is_said_to_be_theirs(build, corpus):
    build([video_row(corpus / "llamafactory/data/mllm_demo_data/2.avi")])
    assert findings(build) == [("on purpose", "their decoder gives other frames than a start-to-end decode")]


def test_damage_in_an_earlier_version_alone_has_a_fix_that_works(build, mixed_rows):
    first = build(mixed_rows[1:2]).fingerprint
    shard = next((build.out / "media").iterdir())
    build(mixed_rows[3:4])
    flip(shard, random.Random(0))
    said = run("verify", build.out, code=1).stderr
    earlier = build.out / f"versions/{first}.json"
    assert "the current version is intact" in said and str(earlier) in said
    earlier.unlink()
    run("gc", build.out)
    run("verify", build.out)
