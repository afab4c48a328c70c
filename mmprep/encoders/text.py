"""A caption becomes an embedding for each of its tokens, [tokens, width]."""

import inspect
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from mmprep.codes import Reason
from mmprep.config.checkpoint import PIPELINE_FILE, Checkpoint
from mmprep.encoders.base import SAFE_LOADING, Encoder
from mmprep.errors import RowError
from mmprep.models.encoder_facts import TextFacts


class TextModel(Encoder):
    """An encoder of transformers gives its last hidden states."""

    noun = "a text encoder of transformers, or a pipeline of diffusers that has one"

    def load(self, folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        has_own_class = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # T5 then loads no decoder.
        loader = transformers.AutoModelForTextEncoding if has_own_class else transformers.AutoModel
        model = self._model_in(folder, loader)
        self._model = getattr(model, "text_model", model)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def _model_in(self, folder: Path, loader: Any) -> Any:
        options = {"dtype": self.dtype, "trust_remote_code": False, "output_loading_info": True, **SAFE_LOADING}
        return self.checked(loader.from_pretrained(folder, **options))

    def example(self) -> str:
        return "A dog runs."

    def batch_key(self, data: str) -> Hashable:
        if (tokens := self._length(data)) > (most := self._tokenizer.model_max_length):
            cause = f"it has {tokens:,} tokens, and the text encoder takes {most:,}"
            raise RowError(
                Reason.OVERLONG, f"{cause}. Shorten it, or name a pipeline, which cuts it as it does in use."
            )
        return tokens

    def _length(self, text: str) -> int:
        return len(self._tokenizer(text).input_ids)

    def forward(self, batch: Sequence[str]) -> dict[str, Any]:
        ids = self._tokenizer(list(batch), return_tensors="pt").input_ids.to(self.device)
        return {"text_embeddings": self._model(input_ids=ids).last_hidden_state}

    def facts(self) -> TextFacts:
        empty, outputs = (self.run([text])[0] for text in ("", self.example()))
        if not len(empty["text_embeddings"]):
            raise self.refusal("it gives nothing for the empty caption")
        return TextFacts(self.key, outputs["text_embeddings"].shape[1], len(outputs.get("pooled_text_embeddings", ())))


class PipelineText(TextModel):
    """A pipeline's own `encode_prompt` runs, since each cleans, wraps and cuts a caption in its own way."""

    def load(self, folder: Path) -> None:
        import diffusers

        index = Checkpoint(self.source.name, folder).json(PIPELINE_FILE)
        pipeline = getattr(diffusers, index["_class_name"])
        if diffusers.DiffusionPipeline not in getattr(pipeline, "__mro__", ()):
            raise self.refusal(f"{index['_class_name']} is no pipeline")
        parts: dict[str, Any] = {
            name: None if isinstance(index.get(name), list | None) else index[name]
            for name, parameter in inspect.signature(pipeline).parameters.items()
            if name in index or parameter.default is parameter.empty
        }
        for name in self.source.parts:
            loader = getattr(transformers, index[name][1])
            if name.startswith("tokenizer"):
                parts[name] = loader.from_pretrained(folder / name, trust_remote_code=False)
            else:
                parts[name] = self._model_in(folder / name, loader)
        self._pipeline, self._tokenizer = pipeline(**parts), parts["tokenizer"]
        self._pipeline.set_progress_bar_config(disable=True)
        taken, in_use = (inspect.signature(each).parameters for each in (pipeline.encode_prompt, pipeline.__call__))
        options = {"device": self.device, "do_classifier_free_guidance": False, "num_images_per_prompt": 1}
        options |= {"prompt_2": None, "prompt_3": None}
        if "max_sequence_length" in in_use:  # `encode_prompt` may have another default than generating has.
            options["max_sequence_length"] = in_use["max_sequence_length"].default
        self._options = {name: value for name, value in options.items() if name in taken}

    def batch_key(self, data: str) -> Hashable:
        return self._length(data)

    def _outputs(self, batch: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """Return the padded embeddings, and any mask and pooled vectors. Pipelines differ in the order of these."""
        returned = self._pipeline.encode_prompt(prompt=list(batch), **self._options)
        tensors = [each for each in (returned if isinstance(returned, tuple) else [returned]) if each is not None]
        are_tensors = all(isinstance(each, torch.Tensor) for each in tensors)
        if not are_tensors or len(embeddings := [each for each in tensors if each.ndim == 3]) != 1:
            raise self.refusal("it does not make one sequence of embeddings of a caption")
        flat = [each for each in tensors if each.ndim == 2]
        masks = (each.bool() for each in flat if not each.is_floating_point())
        return embeddings[0], next(masks, None), next((each for each in flat if each.is_floating_point()), None)

    def forward(self, batch: Sequence[str]) -> dict[str, Any]:
        embeddings, mask, pooled = self._outputs(batch)
        is_kept = embeddings.any(dim=2) if mask is None else mask
        outputs = {"text_embeddings": [own[kept] for own, kept in zip(embeddings, is_kept, strict=True)]}
        return outputs if pooled is None else outputs | {"pooled_text_embeddings": list(pooled)}

    def facts(self) -> TextFacts:
        facts = super().facts()
        with torch.inference_mode():
            embeddings, mask, _ = self._outputs([self.example()])
        return TextFacts(facts.key, facts.width, facts.pooled_width, embeddings.shape[1] if mask is None else 0)
