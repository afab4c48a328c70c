"""An audio codec of transformers turns a waveform into codes, [codebooks, frames]."""

import inspect
import math
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from mmprep.encoders.base import SAFE_LOADING, Encoder
from mmprep.errors import UsageError
from mmprep.models.encoder_facts import CodecFacts


class AudioCodec(Encoder):
    noun = "a mono audio codec of transformers, such as kyutai/mimi"

    def load(self, folder: Path) -> None:
        loaded = transformers.AutoModel.from_pretrained(
            folder, dtype=self.dtype, trust_remote_code=False, output_loading_info=True, **SAFE_LOADING
        )
        self._model = self.checked(loaded)
        config = self._model.config
        if not (hasattr(self._model, "encode") and hasattr(self._model, "decode")):
            raise self.refusal(f"the model type {config.model_type} is no codec")
        if getattr(config, "audio_channels", 1) != 1 or getattr(config, "normalize", False):
            raise self.refusal("it takes stereo, or gives scales beside its codes")
        self._extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        self._rate: int = self._extractor.sampling_rate
        self._parameters = inspect.signature(self._model.encode).parameters

    def example(self) -> np.ndarray:
        return _noise(self._rate // 2)

    def forward(self, batch: Sequence[np.ndarray]) -> dict[str, Any]:
        features = [
            self._extractor(self._scaled(each), sampling_rate=self._rate, return_tensors="pt") for each in batch
        ]
        inputs = {
            name: torch.cat([each[name] for each in features]) for name in features[0] if name in self._parameters
        }
        arguments: dict[str, Any] = {
            name: values.to(self.device, self.dtype if values.is_floating_point() else None)
            for name, values in inputs.items()
        }
        # The first codebooks do not depend on the later ones. So all are made where fewer cannot be asked for.
        if "bandwidth" in self._parameters:
            arguments["bandwidth"] = max(self._model.config.target_bandwidths)
        if "num_quantizers" in self._parameters:
            arguments["num_quantizers"] = self.settings.codebooks
        codes = self._model.encode(**arguments).audio_codes
        return {"audio_codes": (codes[0] if codes.ndim == 4 else codes)[:, : self.settings.codebooks]}

    def _scaled(self, samples: np.ndarray) -> np.ndarray:
        if self.settings.peak is None or not samples.any():
            return samples
        return samples / np.abs(samples).max() * np.float32(self.settings.peak)

    def facts(self) -> CodecFacts:
        """Each codec pads in its own way, so the lengths at which a frame is added are found by bisection."""

        def frames(samples: int) -> int:
            return self.run([_noise(samples)])[0]["audio_codes"].shape[1]

        def next_step(samples: int) -> int:
            lengths = range(samples, samples + self._rate // 8)
            return samples + bisect_right(lengths, frames(samples), key=frames)

        config, long = self._model.config, self._rate + 123
        codebooks, long_frames = self.run([_noise(long)])[0]["audio_codes"].shape
        if codebooks < (self.settings.codebooks or 0):
            raise UsageError(f"encode.codebooks is {self.settings.codebooks}, and {self.source.name} has {codebooks}.")
        step = next_step(self._rate // 12)
        hop = next_step(step) - step
        size = getattr(config, "codebook_size", None) or math.prod(config.quantization_levels)
        facts = CodecFacts(self.key, config.model_type, self._rate, codebooks, size, hop, frames(step) * hop - step)
        if facts.frames(long) != long_frames:
            raise self.refusal("its frames have no fixed rate")
        return facts

    @torch.inference_mode()
    def decode(self, stored: np.ndarray) -> tuple[np.ndarray, int]:
        codes = torch.from_numpy(stored.astype(np.int64))[None].to(self.device)
        has_scales = "audio_scales" in inspect.signature(self._model.decode).parameters
        arguments = {"audio_codes": codes[None], "audio_scales": [None]} if has_scales else {"audio_codes": codes}
        samples = self._model.decode(**arguments).audio_values.flatten().float().cpu().numpy()
        return samples, getattr(self._model.config, "output_sampling_rate", self._rate)


def _noise(samples: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.1, 0.1, samples).astype(np.float32)
