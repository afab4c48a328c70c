"""A part of a video is timed as it is when it is cut out and served."""

import numpy as np
from transformers.video_utils import VideoMetadata

from tests.support.building import run
from tests.support.media import plain_decode, write_video
from tests.support.rows import video_row


def test_smolvlm_counts_a_ranges_times_from_its_start(build, processor, tmp_path):
    path = write_video(tmp_path / "a.mp4", 70, (64, 48), fps=10)
    dataset = build([video_row({"video": str(path), "video_start": 2, "video_end": 4.95})], "smolvlm")
    cut, smolvlm = np.array(plain_decode(path)[20:50]), processor("smolvlm")
    turns = [
        {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What happens?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Things move."}]},
    ]
    about = VideoMetadata(total_num_frames=30, fps=10, duration=3.0)
    text = smolvlm.apply_chat_template(turns, tokenize=False)
    served = smolvlm(text=text, videos=[[cut]], video_metadata=[about], do_sample_frames=True)["input_ids"][0]
    assert dataset.sample(0)["input_ids"][0].tolist() == list(served)
    assert dataset.media(0)[0].frame_indices == [20, 34, 49]
    shown = run("show", build.out, 0).stdout
    assert all(f"from 00:0{second}:" in shown for second in range(3))
