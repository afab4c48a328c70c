import av
import numpy as np
import pytest

from mmprep.errors import settings_in
from mmprep.io.types import MediaFile
from mmprep.media import audio
from mmprep.media.types import Plan
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, plain_sound, write_floats, write_packets, write_sound, write_video
from tests.support.rows import chat, reasons, warning_codes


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
    assert settings_in(dataset.rejects["message"][0].as_py()) == {"audio.channel": 0}
    assert np.array_equal(waveform(build(None, WHISPER, audio__channel=0), 1), plain_sound(tmp_path / "mono.wav")[0][0])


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
    rows = [speech(flac, offset=5, duration=4.3), speech("long.wav"), speech(flac, offset=9), speech("half.flac")]
    rows += [speech(write_video(tmp_path / "silent.mp4")), speech(flac, offset=8, duration=5)]
    dataset = build([*rows, speech(flac, offset=8, duration=1.3)], WHISPER)
    expected = ["audio_too_long", "empty_window", "media_damaged", "no_audio", "ends_early", "ends_early"]
    assert reasons(dataset) == dict(enumerate(expected, 2))
    assert len(waveform(dataset)) == 4 * 16_000 and not warning_codes(dataset, 0)
    row = chat("<audio>What is this?", "A tone.", audios=["long.wav"])
    dataset = build([row], "qwen2_audio", audio__overlong="cut", decode__store="jpeg")
    assert len(waveform(dataset)) == 480_000 and warning_codes(dataset, 0) == {"audio_cut"}
    assert (build.last.media_decoded, build.table("media")["nbytes"][0].as_py()) == (1, 960_000)


def test_sound_that_is_cut_off_or_has_a_hole(build, tmp_path):
    rows = []
    for name, codec in (("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.mka", "flac"), ("a.opus", "libopus")):
        data = write_sound(tmp_path / name, chirp(9, 48_000), 48_000, codec=codec).read_bytes()
        half = len(data) // 4 * 2
        rest = bytes(2000) + data[half + 2000 :] if name == "a.opus" else b""
        (tmp_path / f"bad-{name}").write_bytes(data[:half] + rest)
        rows += [speech(name), speech(f"bad-{name}"), speech(f"bad-{name}", offset=1, duration=2)]
    data = write_sound(tmp_path / "a.mkv", chirp(9, 16_000), codec="flac", with_video=True).read_bytes()
    (tmp_path / "bad.mkv").write_bytes(data[: len(data) // 2])
    dataset = build([*rows, speech("bad.mkv")], WHISPER)
    assert reasons(dataset) == dict.fromkeys((2, 5, 8, 13), "ends_early") | dict.fromkeys((11, 12), "media_damaged")
    for whole in (0, 2, 4):
        assert np.array_equal(waveform(dataset, whole + 1), waveform(dataset, whole)[16_000:48_000])


def packets_of(sound, size=256):
    return [(start / 16_000, sound[start : start + size]) for start in range(0, len(sound), size)]


@pytest.mark.parametrize(
    "is_lost",
    [lambda number: 125 <= number < 250, lambda number: number < 400 and number % 20 >= 16],
    ids=["a hole of 2 s", "many of 64 ms"],
)
def test_audio_is_placed_by_its_timestamps(is_lost, build, tmp_path):
    sound = chirp(10, 16_000)
    write_packets(tmp_path / "a.mka", [each for number, each in enumerate(packets_of(sound)) if not is_lost(number)])
    dataset = build([speech("a.mka"), speech("a.mka", offset=7, duration=1)], WHISPER)
    played = np.where([is_lost(place // 256) for place in range(len(sound))], 0, sound)
    assert np.abs(waveform(dataset) - played).max() < 1e-4 and not warning_codes(dataset, 0)
    assert np.abs(waveform(dataset, 1) - sound[112_000:128_000]).max() < 1e-4


def test_jitter_moves_nothing_and_an_overlap_is_dropped(build, tmp_path):
    sound, random = chirp(6, 16_000), np.random.default_rng(0)
    jittered = [(time + random.uniform(0, 0.03), samples) for time, samples in packets_of(sound, 3200)]
    jittered[9] = jittered[9][0] + 0.12, jittered[9][1]
    write_packets(tmp_path / "jitter.mka", jittered)
    overlapping = packets_of(sound, 3200)
    overlapping[9] = overlapping[9][0], sound[9 * 3200 :][:4800]
    write_packets(tmp_path / "overlap.mka", overlapping)
    dataset = build([speech("jitter.mka"), speech("overlap.mka")], WHISPER)
    assert all(np.abs(waveform(dataset, number) - sound).max() < 1e-4 for number in range(2))


def test_joined_recordings_play_one_after_the_other(build, tmp_path):
    path = write_sound(tmp_path / "a.ts", chirp(3, 48_000), 48_000, codec="mp2")
    (tmp_path / "twice.ts").write_bytes(2 * path.read_bytes())
    dataset = build([speech("a.ts"), speech("twice.ts")], WHISPER)
    assert len(waveform(dataset, 1)) == 2 * len(waveform(dataset))


def test_an_offset_into_a_video_counts_from_its_first_picture(build, tmp_path):
    write_sound(tmp_path / "a.mkv", chirp(4, 16_000), with_video=True, delay=2)
    dataset = build([speech("a.mkv", offset=3, duration=1)], WHISPER)
    assert np.abs(waveform(dataset) - chirp(4, 16_000)[16_000:32_000]).max() < 1e-4


def test_channels_that_cancel_are_not_mixed(build, tmp_path):
    sound, second = chirp(3, 16_000), np.arange(48_000) // 16_000
    write_sound(tmp_path / "a.wav", [sound, -sound])
    write_sound(tmp_path / "weaker.flac", [-0.8 * sound * (second > 0), sound * (second > 0)], codec="flac")
    write_sound(tmp_path / "part.wav", [sound, np.where(second == 1, -sound, sound)])
    write_sound(tmp_path / "a.mp3", [sound, -sound], codec="libmp3lame")
    rows = [speech(name, offset=1, duration=1) for name in ("a.wav", "weaker.flac", "part.wav", "a.mp3")]
    dataset = build(rows, WHISPER)
    assert all(np.abs(waveform(dataset, number) - sound[16_000:32_000]).mean() < 0.03 for number in range(4))


@pytest.mark.parametrize(
    ("name", "codec", "peak"),
    [("a.wav", "pcm_f32le", 2.8), ("a.wav", "pcm_f64le", 23_000), ("a.mp3", "libmp3lame", 2.8)],
)
def test_floats_past_full_scale_are_scaled(name, codec, peak, build, tmp_path):
    path = write_floats(tmp_path / name, chirp(2, 16_000) * np.linspace(0, peak / 0.4, 32_000), codec=codec)
    dataset, decoded = build([speech(name), speech(name, offset=0.5, duration=0.5)], WHISPER), plain_sound(path)[0][0]
    assert np.abs(waveform(dataset)[:32_000] - decoded[:32_000] / np.abs(decoded).max()).max() < 0.015
    assert np.array_equal(waveform(dataset, 1), waveform(dataset)[8000:16_000])


def test_a_loud_mp3_quiet_floats_and_a_click_keep_their_level(build, tmp_path):
    loud = write_sound(tmp_path / "a.mp3", 0.99 * np.sign(chirp(2, 16_000)), codec="libmp3lame")
    quiet = write_floats(tmp_path / "quiet.wav", chirp(2, 16_000))
    click = write_floats(tmp_path / "click.wav", np.where(np.arange(32_000) == 99, 1e6, chirp(2, 16_000)))
    dataset = build(list(map(speech, (loud, quiet, click))), WHISPER)
    assert plain_sound(loud)[0].max() > 1
    for number, path in enumerate((loud, quiet, click)):
        assert np.abs(waveform(dataset, number) - plain_sound(path)[0][0].clip(-1, 1)).max() < 1e-4


def test_an_mp4_has_one_length_under_every_pyav(build, tmp_path):
    """An AAC packet holds 1,024 samples, and the first is the encoder's delay."""
    path = write_sound(tmp_path / "a.m4a", chirp(1.01, 16_000), codec="aac")
    with av.open(str(path)) as container:
        packets = sum(1 for packet in container.demux() if packet.size)
    assert len(waveform(build([speech(path)], WHISPER))) == 1024 * (packets - 1)
