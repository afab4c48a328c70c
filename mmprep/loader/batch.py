"""A micro-batch."""

import math
from collections.abc import Mapping
from copy import copy
from typing import Any, NoReturn

import torch

from mmprep.models.batch_formats import LOSS_WEIGHTS
from mmprep.models.pixels import Normalization


class Batch(dict[str, Any]):
    """A model's keyword arguments. Not all of them are tensors."""

    _pending: Mapping[str, Normalization] = {}  # by key, for the pixels that were left as uint8
    _generation_keys: tuple[str, ...] | None = None  # set where the samples end as `generate` needs them to
    _withheld: Mapping[str, torch.Tensor] = {}  # the labels and the loss weights, where there are such weights
    _pad_token_id = 0
    _token_keys: tuple[str, ...] = ()  # of a processor's own arguments that have a value for each token

    def __missing__(self, key: str) -> NoReturn:
        if key in self._withheld:
            raise KeyError(f"a batch with loss weights keeps its {key} from the model; use mmprep.loss(logits, batch)")
        raise KeyError(key)

    def with_labels(self) -> "Batch":
        """Return the batch with the `labels` and the `loss_weights` that it keeps from the model, if it has any."""
        batch = copy(self)
        batch.update(self._withheld)
        batch._withheld = {}
        return batch

    def for_generate(self) -> dict[str, Any]:
        """Return the arguments for `model.generate`, of a `SampleDataset` batch of prompts or of speech."""
        if self._generation_keys is None:
            raise ValueError(
                "only a batch from SampleDataset.collate can go to generate, and only if its samples do not end with "
                'their answers; build the dataset with the task "prompt", or for speech "asr"'
            )
        return {key: self[key] for key in self._generation_keys if key in self}

    def for_csm(self, model: Any) -> dict[str, Any]:
        """Return the arguments for a `CsmForConditionalGeneration`, of a batch of the task "tts".

        The model takes text beside waveforms, and not beside codes. So its own tables embed both here.
        """
        if "audio_codes" not in self:
            raise ValueError('only a batch of the task "tts" can go to CSM; build the dataset with --recipe csm')
        model = getattr(model, "module", model)
        frames = model.backbone_model.embed_tokens(self["audio_codes"].transpose(1, 2))
        embeddings = torch.where(self["audio_mask"][..., None], frames, model.embed_text_tokens(self["text_ids"]))
        places = {key: self[key] for key in ("attention_mask", "position_ids") if key in self}
        labels = self["labels"].transpose(1, 2).contiguous()
        return {"inputs_embeds": embeddings, "labels": labels, "use_cache": False, **places}

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Batch":
        """Return the batch with its tensors on `device`. Pixels that were left as uint8 are normalised there."""
        return ready_for_model(moved_batch(self, device, non_blocking=non_blocking))


def as_batch(arguments: Mapping[str, Any], pending: Mapping[str, Normalization]) -> Batch:
    """Return a batch that remembers how the pixels under the keys of `pending` are still to be normalised."""
    batch = Batch(arguments)
    batch._pending = pending
    withhold_weights(batch)
    return batch


def withhold_weights(batch: Batch) -> None:
    """Take the loss weights out of the model's arguments, and the labels too: its own loss would ignore them."""
    if LOSS_WEIGHTS in batch:
        batch._withheld = {key: batch.pop(key) for key in ("labels", LOSS_WEIGHTS) if key in batch}


def ready_for_model(batch: Batch) -> Batch:
    """Return the batch with any pixels that were left as uint8 normalised to float32."""
    ready = copy(batch)
    ready.update({key: normalized(batch[key], terms) for key, terms in batch._pending.items() if key in batch})
    return ready


def moved_batch(batch: Mapping[str, Any], device: torch.device | str | int, *, non_blocking: bool) -> Batch:
    """Return a copy of a batch, with all its tensors on `device`."""
    result = copy(batch) if isinstance(batch, Batch) else Batch(batch)
    result.update(_moved(dict(batch), device, non_blocking=non_blocking))
    result._withheld = _moved(dict(result._withheld), device, non_blocking=non_blocking)
    return result


def _moved(value: Any, device: torch.device | str | int, *, non_blocking: bool) -> Any:
    """Return a tensor on `device`, or a dict with its tensors there. Any other value is returned as it is."""
    if isinstance(value, dict):
        return {key: _moved(item, device, non_blocking=non_blocking) for key, item in value.items()}
    return value.to(device, non_blocking=non_blocking) if isinstance(value, torch.Tensor) else value


def normalized(pixels: torch.Tensor, terms: Normalization) -> torch.Tensor:
    """Return uint8 pixels as normalised float32. Pixels of another type are normalised already."""
    if not isinstance(pixels, torch.Tensor) or pixels.dtype != torch.uint8:
        return pixels
    if pixels.numel() == 0:
        return pixels.float()
    values = pixels.shape[1] // 3 if pixels.ndim == 2 else math.prod(pixels.shape[-2:])
    scale, shift = (torch.tensor(term, device=pixels.device)[:, None] for term in (terms.scale, terms.shift))
    return torch.addcmul(shift, pixels.reshape(-1, 3, values), scale).view(pixels.shape)
