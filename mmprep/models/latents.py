"""A diffusion model takes a VAE's latents in place of pixels, and a text encoder's embeddings in place of captions."""

from msgspec.structs import replace

from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.models.encoder_facts import EncoderFacts, TextFacts, VaeFacts
from mmprep.models.no_model import NoModel


class Latents(NoModel, frozen=True, kw_only=True, tag="diffusion"):
    title = "a diffusion model"

    vae: VaeFacts | None
    text: TextFacts | None
    keeps_pixels: bool

    @property
    def encoders(self) -> dict[str, EncoderFacts]:
        found: dict[str, EncoderFacts | None] = {"video": self.vae, "text": self.text}
        return {role: facts for role, facts in found.items() if facts is not None}

    def resolve(self, recipe: Recipe) -> Recipe:
        """Refuse frame counts and sizes that the VAE cannot take. It would drop frames or pixels without a word."""
        if self.vae is None:
            return recipe
        clips, step, side = recipe.clips, self.vae.temporal_ratio, self.vae.spatial_ratio
        if step > 1 and not clips.frame_counts:
            raise UsageError(f"This VAE takes {step}n + 1 frames. Set clips.num_frames, and not clips.every_frame.")
        for count in clips.frame_counts:
            if extra := (count - 1) % step:
                nearest = f"{count - extra} or {count - extra + step}"
                raise UsageError(f"clips.num_frames has {count}, and this VAE takes {step}n + 1 frames. Use {nearest}.")
        if (clips.multiple or side) % side:
            raise UsageError(f"clips.multiple is {clips.multiple}, and this VAE takes multiples of {side}. Use one.")
        return replace(recipe, clips=replace(clips, multiple=clips.multiple or side))
