"""The models' own pipelines."""

import inspect
import os
import re

import numpy as np
import torch
from PIL import Image

from tests.support.checkpoints import IS_VERSION_4

os.environ["FORCE_QWENVL_VIDEO_READER"] = "decord"


def with_parts(row, image_settings=None, video_settings=None):
    """Turn a row with tags into messages with content parts."""
    waiting = {kind: iter(row.get(f"{kind}s", ())) for kind in ("image", "video", "audio")}
    settings = {"image": image_settings or {}, "video": video_settings or {}, "audio": {}}

    def part(place, piece):
        if place % 2 == 0:
            return {"type": "text", "text": piece}
        entry = next(waiting[piece])
        return {"type": piece, **settings[piece], **(entry if isinstance(entry, dict) else {piece: entry})}

    def parts(turn):
        pieces = re.split("<(image|video|audio)>", turn["content"]) if turn["role"] == "user" else [turn["content"]]
        return [part(place, piece) for place, piece in enumerate(pieces) if piece]

    return [turn | {"content": parts(turn)} for turn in row["messages"]]


def qwen_inputs(processor, row, *, image=None, video=None, **template_options):
    """Return the output of qwen-vl-utils and the processor, at the documented limits, and the videos' metadata."""
    from qwen_vl_utils import process_vision_info

    patch = processor.image_processor.patch_size
    cell = (2 * patch) ** 2
    image = {"min_pixels": processor.image_processor.size["shortest_edge"], "max_pixels": 1024 * cell} | (image or {})
    video = {"max_frames": 128, "min_pixels": 4 * cell, "total_pixels": 4096 * cell} | (video or {})
    messages = with_parts(row, image, video)
    images, videos = process_vision_info(messages, return_video_metadata=True, image_patch_size=patch)
    metadata = [about for _, about in videos or ()]
    timing = {"video_metadata": [dict(about) for about in metadata], "do_sample_frames": False}
    if IS_VERSION_4:  # Later ones work this out from the metadata.
        timing["fps"] = [len(about["frames_indices"]) / about["total_num_frames"] * about["fps"] for about in metadata]
    inputs = processor(
        text=processor.apply_chat_template(messages, tokenize=False, **template_options),
        images=images,
        videos=videos and [frames for frames, _ in videos],
        do_resize=False,
        return_tensors="pt",
        **(timing if videos else {}),
    )
    return inputs, metadata


def smolvlm_inputs(processor, row, **options):
    from transformers.video_utils import load_video

    messages = with_parts(row | {"images": [Image.open(path) for path in row.get("images", ())]})
    if not row.get("videos"):
        return processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", **options
        ), []
    frames, about = load_video(
        row["videos"][0], backend="pyav", sample_indices_fn=processor.video_processor.sample_frames
    )
    text = processor.apply_chat_template(messages, tokenize=False, **options)
    inputs = processor(
        text=text, videos=[[frames]], video_metadata=[about], do_sample_frames=False, return_tensors="pt"
    )
    return inputs, [{"frames_indices": np.asarray(about.frames_indices).tolist()}]


def assert_same_inputs(ours, theirs, *, std):
    """Pixels must be within 40 dB, and everything else equal."""
    from tests.support.media import psnr

    assert ours.keys() - {"labels"} == set(theirs.keys())
    for key, value in theirs.items():
        assert ours[key].dtype == value.dtype, key
        if key.startswith("pixel_values"):
            assert psnr(ours[key], value, peak=1 / std) >= 40, key
        else:
            assert torch.equal(ours[key], value), key


def rope_positions(model, inputs):
    """Return the three rows of M-RoPE that the model gives one sample."""
    known = inspect.signature(model.model.get_rope_index).parameters
    return model.model.get_rope_index(**{key: value for key, value in inputs.items() if key in known})[0][:, 0]


def has_rounded_seconds(inputs):
    """In transformers 4, Qwen2.5-VL rounds a time step down to whole seconds, so it is no oracle for positions."""
    return IS_VERSION_4 and "second_per_grid_ts" in inputs


def sample_spans(dataset, pack, batch):
    """Yield each sample of a pack with the index that picks its tokens from the batch."""
    starts = batch.get("cu_seq_lens_q")
    if starts is None and "attention_mask" not in batch:  # Some versions of transformers get only the positions.
        starts = torch.nonzero(batch["position_ids"].flatten(0, -2)[0] == 0)
    for place, sample in enumerate(dataset.pack_samples(pack)):
        length = dataset.samples["length"][sample].as_py()
        row, start = (place, 0) if starts is None else (0, int(starts[place]))
        yield sample, (row, slice(start, start + length))


@torch.no_grad()
def assert_packs_equal_samples_alone(model, dataset):
    assert any(len(dataset.pack_samples(pack)) > 1 for pack in range(len(dataset)))
    for pack in range(len(dataset)):
        batch = dataset[pack]
        output = model(**batch)
        assert output.loss.isfinite()
        for sample, span in sample_spans(dataset, pack, batch):
            alone = dataset.sample(sample)
            assert torch.equal(batch["labels"][span], alone.pop("labels")[0])
            if has_rounded_seconds(alone):
                alone["position_ids"] = batch["position_ids"][(slice(None), *span)][:, None]
            assert (output.logits[span] - model(**alone).logits[0]).abs().max() < 1e-4


def trained_texts(tokenizer, labels):
    """Return the text of each run of trained tokens."""
    labels = labels.flatten().numpy()
    runs = np.split(labels, np.flatnonzero(np.diff(labels >= 0)) + 1)
    return [tokenizer.decode(run.tolist()) for run in runs if run[0] >= 0]


@torch.no_grad()
def pack_and_sample_losses(model, dataset):
    """Return the first pack's loss, and the mean over its trained tokens of its samples' losses alone."""
    samples = [dataset.sample(sample) for sample in dataset.pack_samples(0)]
    assert len(samples) > 1
    counts = [int((sample["labels"] >= 0).sum()) for sample in samples]
    alone = np.average([float(model(**sample).loss) for sample in samples], weights=counts)
    return float(model(**dataset[0]).loss), alone
