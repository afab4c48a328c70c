"""Many windows of one file cost bounded memory, and damage costs one pass and not one for each."""

import errno

import av
import numpy as np
import pytest

from mmprep.config.recipe import DecodeSettings
from mmprep.errors import RowError
from mmprep.io import retry
from mmprep.io.types import MediaFile
from mmprep.media import audio, container
from mmprep.media.decode import decode
from mmprep.media.passes import bounded_passes
from mmprep.media.probe import probe
from mmprep.media.types import Plan, View
from mmprep.media.video import pyav_backend
from tests.support.media import chirp, number_in, plain_sound, write_sound, write_video


def file_of(kind, path):
    return MediaFile(kind, str(path), path.stat().st_size)


def windows(size, starts, length):
    return [Plan("video", size, (View((size,)),), frame_indices=tuple(range(n, n + length))) for n in starts]


def segments(starts, length, rate=16_000):
    return [Plan("audio", sample_rate=rate, first_sample=start, samples=length) for start in starts]


def until_damage(items):
    found = {}
    with pytest.raises(RowError) as raised:
        for item in items:
            found[item.number] = item.data
    assert raised.value.reason == "media_damaged"
    return found


def packet_places(path):
    with av.open(str(path)) as opened:
        return [packet.pos for packet in opened.demux() if packet.size]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 16
    path.write_bytes(data)


def test_overlapping_plans_are_spread_over_passes(tmp_path):
    video = file_of("video", write_video(tmp_path / "a.mp4", 40))
    plans = windows((64, 96), range(20), 10)
    room = 3 * plans[0].nbytes
    for each in bounded_passes(dict(enumerate(plans)), room):
        assert max(sum(index in plan.frame_indices for plan in each.values()) for index in range(40)) <= 3
    found = {
        item.number: tuple(map(number_in, item.data))
        for item in decode([video], probe(video, "pyav"), plans, pass_bytes=room)
    }
    assert found == {number: plan.frame_indices for number, plan in enumerate(plans)}
    assert len(bounded_passes(dict(enumerate(windows((64, 96), range(0, 400, 10), 10))), room)) == 1


def test_overlapping_segments_are_spread_over_passes(tmp_path):
    sound = file_of("audio", write_sound(tmp_path / "a.wav", chirp(3, 16_000)))
    plans, plain = segments(range(0, 9000, 1000), 30_000), plain_sound(sound.location)[0][0] * 32768
    room = 3 * plans[0].nbytes
    assert len(bounded_passes(dict(enumerate(plans)), room)) == 3
    found = {item.number: item.data for item in decode([sound], probe(sound, "pyav"), plans, pass_bytes=room)}
    assert all(np.array_equal(found[n], plain[1000 * n :][:30_000]) for n in range(9))


@pytest.mark.parametrize(
    "error",
    [MemoryError(), OSError(errno.ENOMEM, "No memory"), OSError("out of memory when reading image file")],
)
def test_running_out_of_memory_is_not_blamed_on_the_disk_or_the_file(error):
    def fail():
        raise error

    reject = retry.result_or_error(fail, DecodeSettings(retries=0))
    assert reject.reason == "out_of_memory" and "disk" not in reject.message
    assert reject.reason not in retry.PERMANENT_REASONS and retry.is_transient(error)


def test_a_cut_flac_is_read_once(tmp_path, monkeypatch):
    path = write_sound(tmp_path / "a.flac", chirp(60, 16_000), codec="flac")
    plain = plain_sound(path)[0][0] * 32768
    path.write_bytes(path.read_bytes()[: packet_places(path)[420] + 99])
    file, opened = file_of("audio", path), []
    probed = probe(file, "pyav")
    monkeypatch.setattr(audio, "open_container", lambda file: opened.append(file) or container.open_container(file))
    found = until_damage(decode([file], probed, segments(range(0, 960_000, 16_000), 16_000)))
    assert len(opened) == 1 and sorted(found) == list(range(30))
    assert all(np.array_equal(data, plain[16_000 * n :][:16_000]) for n, data in found.items())


@pytest.mark.parametrize("keyframe_distance", [20, 1000])
def test_windows_of_a_damaged_video_cost_few_passes(keyframe_distance, tmp_path, monkeypatch):
    options = {"g": str(keyframe_distance), "bf": "0", "qp": "5", "sc_threshold": "0"}
    path = write_video(tmp_path / "a.mp4", 200, options=options)
    data, at = path.read_bytes(), packet_places(path)[105] + 30
    path.write_bytes(data[:at] + bytes(80) + data[at + 80 :])
    file, packets, real = file_of("video", path), [], pyav_backend.checked_frames
    probed, plans = probe(file, "pyav"), windows((64, 96), range(0, 200, 4), 4)
    monkeypatch.setattr(pyav_backend, "checked_frames", lambda *both: packets.append(1) or real(*both))
    found = until_damage(decode([file], probed, plans))
    lost = range(26, 30 if keyframe_distance == 20 else 50)
    assert set(found) == set(range(50)) - set(lost) and len(packets) < 400
    assert all(tuple(map(number_in, data)) == plans[n].frame_indices for n, data in found.items())


@pytest.mark.parametrize("frame", [0, 1, 7])
@pytest.mark.parametrize("byte", [0, 2, 4, 200])
def test_a_flipped_bit_in_a_flac_frame_or_its_header(frame, byte, tmp_path):
    path = write_sound(tmp_path / "a.flac", chirp(9, 16_000), codec="flac")
    flip(path, packet_places(path)[frame] + byte)
    with pytest.raises(RowError):
        list(decode([file := file_of("audio", path)], probe(file, "pyav"), segments([20_000], 16_000)))


@pytest.mark.parametrize("share", [0.3, 0.7])
@pytest.mark.parametrize(("name", "codec"), [("a.mka", "flac"), ("a.wv", "wavpack"), ("a.ac3", "ac3")])
def test_a_flipped_bit_in_other_audio_with_checksums(name, codec, share, tmp_path):
    path = write_sound(tmp_path / name, chirp(2, 48_000), 48_000, codec=codec)
    flip(path, int(path.stat().st_size * share))
    with pytest.raises(RowError, match="damaged"):
        probe(file_of("audio", path), "pyav")


def test_a_flipped_bit_in_the_first_page_of_an_ogg(tmp_path):
    path = write_sound(tmp_path / "a.opus", chirp(3, 48_000), 48_000, codec="libopus")
    flip(path, 2000)
    with pytest.raises(RowError, match="checksum"):
        probe(file_of("audio", path), "pyav")


@pytest.mark.parametrize("threads", [1, 2])
def test_a_flipped_bit_in_ffv1(threads, tmp_path):
    path = write_video(tmp_path / "a.mkv", 12, codec="ffv1", options={"level": "3"})
    flip(path, packet_places(path)[6] + 500)
    file = file_of("video", path)
    assert not until_damage(decode([file], probe(file, "pyav"), windows((64, 96), [0], 12), threads=threads))
