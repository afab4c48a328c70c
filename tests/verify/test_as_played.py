"""Where media is stored as a player has it, and not as the model's pipeline would, the reports know."""

from fractions import Fraction

import numpy as np
import pytest

from mmprep.dataset.reader import Reader, open_folder
from mmprep.serving.processor import save_processor
from tests.support import colours
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, scene, write_floats, write_interlaced, write_packets, write_sound, write_video
from tests.support.rows import image_row, video_row
from tests.support.strict_text import StrictComparison

pytestmark = pytest.mark.slow


def assert_on_purpose(build, purposes):
    findings = list(StrictComparison(str(build.out), model=None, recipe_template=False).check(99))
    assert len(findings) == len(purposes)
    assert not [finding for finding in findings if finding.verdict not in ("same", "on purpose")]
    details = [finding.detail for finding in sorted(findings, key=lambda finding: finding.place)]
    assert all(purpose in detail for purpose, detail in zip(purposes, details, strict=True)), details


def caveats(build):
    saved = save_processor(Reader(open_folder(str(build.out))), str(build.folder / "saved"), model=None)
    return {caveat.code for caveat in saved.caveats}


def test_colours(build, tmp_path):
    picture = scene(96, 64)
    colours.write_hdr(tmp_path / "a.mp4", (np.asarray(picture) / 200) ** 2.4, colours.HLG)
    picture.save(tmp_path / "a.jpg", icc_profile=colours.rgb_profile(colours.PROPHOTO, 1.8))
    picture.convert("CMYK").save(tmp_path / "b.jpg", icc_profile=colours.cmyk_profile())
    build([video_row("a.mp4"), image_row("a.jpg"), image_row("b.jpg"), video_row(["a.jpg", "b.jpg"])])
    assert_on_purpose(build, ["sRGB"] * 4)
    assert "colours" in caveats(build)


def test_audio(build, tmp_path):
    sound = chirp(3, 16_000)
    write_packets(tmp_path / "hole.mka", [(0, sound[:16_000]), (2, sound[32_000:])])
    write_floats(tmp_path / "loud.wav", 7 * sound)
    write_sound(tmp_path / "inverted.wav", [sound, -sound])
    write_sound(tmp_path / "part.wav", [sound, np.where(np.arange(48_000) < 16_000, sound, -sound)])
    write_sound(tmp_path / "late.mkv", sound, with_video=True, delay=1)
    names = ("hole.mka", "loud.wav", "inverted.wav", "part.wav", "late.mkv")
    build([{"audio": name, "text": "Hi.", "language": "en", "offset": 1.5} for name in names], WHISPER)
    assert_on_purpose(build, ["timestamps", "scaled", "cancel", "cancel", ""])
    assert caveats(build) >= {"audio_timestamps", "audio_gain", "audio_channel"}


def test_clips(build, tmp_path):
    write_interlaced(tmp_path / "a.mp4")
    write_video(tmp_path / "b.mp4", 2, (1280, 720))
    write_video(tmp_path / "c.mp4", 2, prepare=lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2)))
    write_video(tmp_path / "d.mp4", milliseconds=[0, 100, 200, 300, 400, 500, 1500])
    rows = [{"video": f"{name}.mp4", "caption": "A clip."} for name in "abcd"]
    build(rows, None, task="clips", clips__resolution=256, clips__context_frame=True)
    assert_on_purpose(build, ["deinterlaced", "BT.709", "square", "real time"])
