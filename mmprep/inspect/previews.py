"""Stored codes and latents are decoded by their own model, so that people can hear and see them."""

import base64
import io
import wave

import numpy as np
from msgspec.structs import replace

from mmprep.dataset.reader import Reader
from mmprep.encoders.registry import encoder_of
from mmprep.media.types import View
from mmprep.models.base import Item


def decoded(reader: Reader, item: Item, *, latent_frames: int | None = None) -> Item:
    """Return an encoded item as a waveform or as pixels. `latent_frames` keeps only the start of a clip."""
    plan, data = item
    role = plan.encoder_role
    encoder = encoder_of(role, reader.recipe.encode, reader.version.model.commits, reader.family.encoders[role].key)
    data, sample_rate = encoder.decode(data if plan.kind == "audio" else data[:, :, :latent_frames])
    if plan.kind == "audio":
        return replace(plan, encoded=None, sample_rate=sample_rate, samples=len(data)), data
    frames, times = plan.frame_indices[: len(data)], plan.timestamps_seconds[: len(data)]
    views = (View((data.shape[1:3],)),)
    return replace(plan, encoded=None, views=views, frame_indices=frames, timestamps_seconds=times), data


def wav_file(samples: np.ndarray, sample_rate: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, sample_rate, len(samples), "NONE", ""))
        sound.writeframes(np.rint(samples * 32768).clip(-32768, 32767).astype("<i2").tobytes())
    return file.getvalue()


def sound_uri(item: Item, *, most_seconds: int) -> str:
    plan, samples = item
    data = wav_file(samples[: most_seconds * plan.sample_rate], plan.sample_rate)
    return "data:audio/wav;base64," + base64.b64encode(data).decode()
