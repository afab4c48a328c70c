import av
import numpy as np

from mmprep.io.types import MediaFile
from mmprep.media.probe import probe
from mmprep.media.types import Plan
from mmprep.verify import plain_decode
from tests.support.media import chirp, write_sound


def test_a_file_whose_tags_are_not_utf8_opens(tmp_path):
    whole, path = write_sound(tmp_path / "a.mkv", chirp(1, 16_000), with_video=True), tmp_path / "tagged.mkv"
    with av.open(str(whole)) as source, av.open(str(path), "w") as target:
        copies = [target.add_stream_from_template(stream) for stream in source.streams]
        for tagged in (target, *copies):
            tagged.metadata["title"] = "Caf?"
        for packet in source.demux():
            if packet.size:
                packet.stream = copies[packet.stream_index]
                target.mux(packet)
    assert path.read_bytes().count(b"Caf?") == 3
    path.write_bytes(path.read_bytes().replace(b"Caf?", "Café".encode("latin-1")))
    video, audio = (probe(MediaFile(kind, str(path), path.stat().st_size), "pyav") for kind in ("video", "audio"))
    assert (video.frames, audio.samples) == (10, 16_000)
    assert len(plain_decode.plain_video(str(path), Plan("video"))[1]) == 10
    channels, _ = plain_decode.plain_audio(str(path), Plan("audio", sample_rate=16_000))
    assert np.abs(channels - chirp(1, 16_000)).max() < 1e-4
