import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from qwen_vl_utils import vision_process

from mmprep.config.checkpoint import find_checkpoint
from mmprep.config.recipe import ImageSettings, VideoSettings
from mmprep.media.video.timeline import spread_indices
from mmprep.models.choosing import detect_family
from mmprep.models.qwen.geometry import fit_to_grid, frame_count

sides = st.integers(1, 6000)


@settings(max_examples=500)
@given(sides, sides, st.sampled_from([28, 32]), st.integers(1000, 70_000), st.integers(70_000, 2_000_000))
def test_sizes_equal_smart_resize(height, width, unit, least, most):
    assume(max(height, width) <= 200 * min(height, width))
    theirs = vision_process.smart_resize(height, width, unit, least, most)
    assume(min(theirs))
    assert fit_to_grid((height, width), unit=unit, min_pixels=least, max_pixels=most) == theirs


@settings(max_examples=300)
@given(st.integers(2, 100_000), st.floats(1, 120), st.floats(0.1, 30), st.integers(4, 300))
def test_frame_counts_equal_smart_nframes(frames, rate, fps, most):
    ours, _ = frame_count(
        frames=frames, fps=rate, settings=VideoSettings(fps=fps, min_frames=4, max_frames=most), step=2
    )
    assert ours == vision_process.smart_nframes({"fps": fps, "max_frames": most}, frames, rate)


@settings(max_examples=500)
@given(st.integers(0, 10_000), st.integers(1, 500_000), st.integers(1, 768))
def test_frame_indices_equal_torch_linspace(first, span, count):
    theirs = torch.linspace(first, first + span, count).round().long().tolist()
    assert spread_indices(first=first, last=first + span, count=count) == theirs


def test_smolvlm_tile_counts_equal_its_processors(checkpoint, processor):
    family = detect_family(find_checkpoint(checkpoint("smolvlm")))
    for height in range(20, 5000, 61):
        for width in (33, 640, 1500, 4097):
            tiles = processor("smolvlm").image_processor.get_number_of_image_patches(height, width)[0]
            assert family.plan_image((height, width), ImageSettings(), 1.0).shape[0] == tiles
