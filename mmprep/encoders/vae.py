"""A VAE of diffusers turns pixels into latents: the mean and the log-variance, [2, channels, T, H, W]."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

from mmprep.config.checkpoint import Checkpoint
from mmprep.encoders.base import SAFE_LOADING, Encoder
from mmprep.models.encoder_facts import VaeFacts

_SIDE = 64  # Every VAE's spatial ratio divides this.
_TRIAL_FRAMES = 25  # It is 4n + 1, 6n + 1 and 8n + 1.


class Vae(Encoder):
    """One for images takes a clip frame by frame."""

    noun = "a VAE of diffusers, or a pipeline that has one"

    def load(self, folder: Path) -> None:
        folder = folder / "vae" if self.source.parts else folder
        name = Checkpoint(self.source.name, folder).config.get("_class_name", "")
        if not name.startswith(("Autoencoder", "AsymmetricAutoencoder")) or not hasattr(diffusers, name):
            raise self.refusal(f"it is no autoencoder that diffusers {diffusers.__version__} knows")
        loaded = getattr(diffusers, name).from_pretrained(folder, output_loading_info=True, **SAFE_LOADING)
        self._model = torch.nn.Module.to(self.checked(loaded), self.dtype)
        self._takes_video = any(isinstance(layer, torch.nn.Conv3d) for layer in self._model.modules())

    def example(self) -> np.ndarray:
        return np.zeros((1, _SIDE, _SIDE, 3), np.uint8)

    def forward(self, batch: Sequence[np.ndarray]) -> dict[str, Any]:
        frames = torch.from_numpy(np.stack(batch)).to(self.device)
        pixels = (frames.permute(0, 4, 1, 2, 3).float() / 127.5 - 1).to(self.dtype).contiguous()
        if self._takes_video:
            return {"latents": self._moments(pixels)}
        return {"latents": torch.stack([self._moments(each) for each in pixels.unbind(2)], 3)}

    def _moments(self, pixels: torch.Tensor) -> torch.Tensor:
        if (posterior := getattr(self._model.encode(pixels), "latent_dist", None)) is None:
            raise self.refusal("it gives no mean and variance")
        return torch.stack([posterior.mean, posterior.logvar], 1)

    def facts(self) -> VaeFacts:
        frames = _TRIAL_FRAMES if self._takes_video else 2
        _, channels, steps, side, _ = self.run([self.example().repeat(frames, 0)])[0]["latents"].shape
        shift, scale = self._normalization(channels)
        return VaeFacts(self.key, channels, _SIDE // side, (frames - 1) // (steps - 1), shift, scale)

    def _normalization(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Some state a mean and a deviation for each channel, as settings or as weights, and others two numbers."""
        config, buffers = self._model.config, dict(self._model.named_buffers(recurse=False))
        mean, deviation = (
            buffers[name].float().flatten().tolist() if name in buffers else config.get(name)
            for name in ("latents_mean", "latents_std")
        )
        factor = config.get("scaling_factor")
        if mean is None or deviation is None:
            if factor is None:
                return (), ()
            mean, deviation = [config.get("shift_factor") or 0.0] * channels, [1.0] * channels
        if len(mean) != channels:
            return (), ()
        return tuple(map(float, mean)), tuple((factor or 1) / each for each in deviation)

    @torch.inference_mode()
    def decode(self, stored: np.ndarray) -> tuple[np.ndarray, int]:
        mean = torch.tensor(stored[0])[None].to(self.device, self.dtype)
        if self._takes_video:
            pixels = self._model.decode(mean).sample
        else:
            pixels = torch.stack([self._model.decode(each).sample for each in mean.unbind(2)], 2)
        frames = (pixels[0].permute(1, 2, 3, 0).float() + 1) * 127.5
        return frames.round().clamp(0, 255).byte().cpu().contiguous().numpy(), 0
