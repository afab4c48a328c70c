import av
import numpy as np
import pytest

from mmprep.media import audio
from mmprep.media.types import MediaFile, Plan
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, plain_sound, write_sound, write_video
from tests.support.rows import reasons, warning_codes


def speech(path, **fields):
    return {"audio_filepath": str(path), "text": "Hi.", "language": "en", **fields}


def waveform(dataset, sample=0):
    return dataset.media(sample)[0].data


@pytest.mark.parametrize(
    ("name", "codec", "rate", "error"),
    [
        ("a.wav", "pcm_s16le", 16_000, 2e-5),
        ("a.wav", "pcm_u8", 16_000, 1e-2),
        ("a.wav", "pcm_s24le", 8000, 1e-3),
        ("a.flac", "flac", 44_100, 1e-3),
        ("a.mp3", "libmp3lame", 22_050, 3e-2),
        ("a.opus", "libopus", 48_000, 3e-2),
    ],
)
def test_offsets_are_exact_to_the_sample(name, codec, rate, error, build, tmp_path):
    """The tone is known at every rate. One sample early or late would be an error of 0.1."""
    path = write_sound(tmp_path / name, chirp(9, rate, start_hertz=700), rate, codec=codec)
    dataset = build([speech(path), speech(path, offset=3.0003125, duration="1.5"), speech(path, offset=8)], WHISPER)
    whole, middle, end = (waveform(dataset, number) for number in range(3))
    assert whole.dtype == np.float32 and len(whole) == 9 * 16_000
    assert np.array_equal(middle, whole[48_005:72_005]) and np.array_equal(end, whole[128_000:])
    assert np.abs(middle - chirp(9, 16_000, start_hertz=700)[48_005:72_005]).mean() < error


def test_resampling_leaves_no_alias(build, tmp_path):
    write_sound(tmp_path / "a.wav", 0.5 * np.sin(2 * np.pi * 8600 * np.arange(48_000) / 48_000), 48_000)
    assert np.abs(waveform(build([speech("a.wav")], WHISPER))[500:-500]).max() < 1e-3


def test_a_mix_down_or_one_channel(build, tmp_path):
    channels, _ = plain_sound(write_sound(tmp_path / "a.wav", [chirp(1, 16_000), chirp(1, 16_000, start_hertz=900)]))
    write_sound(tmp_path / "mono.wav", chirp(1, 16_000))
    assert np.abs(waveform(build([speech("a.wav"), speech("mono.wav")], WHISPER)) - channels.mean(axis=0)).max() < 2e-5
    dataset = build(None, WHISPER, audio__channel=1)
    assert np.array_equal(waveform(dataset), channels[1]) and reasons(dataset) == {2: "no_such_channel"}


def test_segments_of_one_file_cost_one_pass(tmp_path, monkeypatch):
    path = write_sound(tmp_path / "a.flac", chirp(40, 16_000), codec="flac")
    file, opened, real = MediaFile("audio", str(path), path.stat().st_size), [], audio.open_container
    probe = audio.probe_audio(file)
    monkeypatch.setattr(audio, "open_container", lambda file: opened.append(file) or real(file))
    plans = {n: Plan("audio", sample_rate=16_000, first_sample=(39 - n) * 15_000, samples=20_000) for n in range(40)}
    segments, plain = dict(audio.decode_audio(file, probe, plans)), plain_sound(path)[0][0] * 32768
    assert len(opened) == 1
    assert all(np.array_equal(segments[n], plain[plan.first_sample :][:20_000]) for n, plan in plans.items())


def test_sound_that_is_too_long_short_or_absent(build, tmp_path):
    write_sound(tmp_path / "long.wav", chirp(62, 8000), 8000)
    flac = write_sound(tmp_path / "a.flac", chirp(9, 16_000), codec="flac")
    (tmp_path / "half.flac").write_bytes(flac.read_bytes()[: flac.stat().st_size // 2])
    rows = [speech(flac, offset=8, duration=5), speech("long.wav"), speech(flac, offset=9), speech("half.flac")]
    dataset = build([*rows, speech(write_video(tmp_path / "silent.mp4"))], WHISPER)
    assert reasons(dataset) == {2: "audio_too_long", 3: "empty_window", 4: "media_damaged", 5: "no_audio"}
    assert warning_codes(dataset, 0) == {"audio_ends_early"}
    dataset = build(None, WHISPER, audio__overlong="cut", decode__store="jpeg")
    assert len(waveform(dataset, 1)) == 480_000 and warning_codes(dataset, 1) == {"audio_cut"}
    assert (build.last.media_decoded, build.table("media")["nbytes"][1].as_py()) == (1, 960_000)


def test_sound_that_is_cut_off_or_has_a_hole(build, tmp_path):
    rows = []
    for name, codec in (("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.mka", "flac"), ("a.opus", "libopus")):
        data = write_sound(tmp_path / name, chirp(9, 48_000), 48_000, codec=codec).read_bytes()
        half = len(data) // 4 * 2
        rest = bytes(2000) + data[half + 2000 :] if name == "a.opus" else b""
        (tmp_path / f"bad-{name}").write_bytes(data[:half] + rest)
        rows += [speech(name), speech(f"bad-{name}")]
    dataset = build(rows, WHISPER)
    assert [warning_codes(dataset, number) for number in range(7)] == [set(), {"cut_off"}] * 3 + [set()]
    assert reasons(dataset) == {8: "media_damaged"}


def test_a_gap_in_a_sound_track_is_a_warning(build, tmp_path):
    whole = write_sound(tmp_path / "whole.mka", chirp(6, 16_000), codec="flac")
    with av.open(str(whole)) as source, av.open(str(tmp_path / "gap.mka"), "w") as target:
        copy = target.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size and not 2 < packet.pts * packet.time_base < 3:
                packet.stream = copy
                target.mux(packet)
    assert warning_codes(build([speech("gap.mka")], WHISPER), 0) == {"sound_gap"}


def test_an_mp4_has_one_length_under_every_pyav(build, tmp_path):
    """An AAC packet holds 1,024 samples, and the first is the encoder's delay."""
    path = write_sound(tmp_path / "a.m4a", chirp(1.01, 16_000), codec="aac")
    with av.open(str(path)) as container:
        packets = sum(1 for packet in container.demux() if packet.size)
    assert len(waveform(build([speech(path)], WHISPER))) == 1024 * (packets - 1)
