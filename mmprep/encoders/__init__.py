"""Neural encoders make speech codes, latents and text embeddings. Only their own modules import torch."""
