"""Latents are drawn from their stored mean and log-variance, and normalised as their VAE says."""

from collections.abc import Mapping

import torch

from mmprep.errors import DatasetError
from mmprep.models.encoder_facts import VaeFacts


def normalized_latents(
    batch: Mapping[str, torch.Tensor], vae: VaeFacts, *, draw: bool, generator: torch.Generator | None
) -> torch.Tensor:
    if not vae.scale:
        raise DatasetError('This VAE does not say how its latents are normalised. Use "latent_mean" as its model does.')
    latents = batch["latent_mean"]
    if draw:
        device = latents.device if generator is None else generator.device
        noise = torch.randn(latents.shape, generator=generator, device=device).to(latents)
        latents = latents + torch.exp(0.5 * batch["latent_logvar"]) * noise
    shift, scale = (latents.new_tensor(values).view(-1, 1, 1, 1) for values in (vae.shift, vae.scale))
    return (latents - shift) * scale
