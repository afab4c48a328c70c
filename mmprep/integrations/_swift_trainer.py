"""ms-swift's trainer is made fit for packs, also with its channels and its sequence parallelism."""

from collections.abc import Iterable
from typing import Any
from unittest import mock

from mmprep.errors import UsageError
from mmprep.integrations._loading import Packs
from mmprep.integrations._training import PackTraining
from mmprep.loader.mixing import splits_of

_TEXT_POSITIONS = "text_position_ids"  # ms-swift finds packed samples by these.


def check_sequence_parallel(arguments: Any, datasets: Iterable[Packs | None]) -> None:
    """Refuse what would be wrong when ms-swift splits each batch. Else tell it whether the batches are packed."""
    splits = [stored for packs in datasets if packs is not None for stored in splits_of(packs)]
    layouts = {stored.layout.kind for stored in splits}
    if len(layouts) > 1:
        raise UsageError("sequence_parallel_size needs shards of one layout. Build them with the same pack.layout.")
    if any(stored.family.needs_trial and stored.layout.kind != "packed" for stored in splits):
        raise UsageError("sequence_parallel_size needs positions, which this model's padded batches lack. Remove it.")
    if "packed" in layouts and arguments.attn_impl not in ("flash_attn", "flash_attention_2"):
        raise UsageError(
            "Under sequence_parallel_size, only flash attention keeps packed samples apart. Give --attn_impl "
            "flash_attn, or build again with --set pack.layout=padded, which decodes nothing."
        )
    if arguments.label_smoothing_factor or arguments.loss_type:
        raise UsageError("Remove label_smoothing_factor and loss_type, which do not know of sequence_parallel_size.")
    arguments.padding_free = "packed" in layouts


def pack_trainer(trainer_class: type) -> type:
    class PackSeq2SeqTrainer(PackTraining, trainer_class):
        _whole_pack_labels = 0

        @property
        def _sequence_parallel_size(self) -> int:
            return self.template.sequence_parallel_size

        def _row_fields(self) -> list[str]:
            return ["channel"] if self.args.enable_channel_loss else []

        def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
            """ms-swift splits the labels here, and the tokens as they enter the language model."""
            if self._sequence_parallel_size > 1 or "channel" in inputs:
                rows, width = inputs["input_ids"].shape
                if "position_ids" in inputs:
                    inputs[_TEXT_POSITIONS] = inputs["position_ids"].reshape(-1, rows, width)[0]
                self._whole_pack_labels = int((inputs["labels"] >= 0).sum())
            return super()._prepare_inputs(inputs)

        def _divisor(self, inputs: Any) -> Any:
            """Left to itself, ms-swift would count the labels of every group's pack."""
            return max(self._whole_pack_labels, 1) if self._sequence_parallel_size > 1 else super()._divisor(inputs)

        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if "channel" not in inputs:
                return super().compute_loss(model, inputs, *args, **kwargs)
            is_packed = "attention_mask" not in inputs
            sequences = int((inputs[_TEXT_POSITIONS] == 0).sum()) if is_packed else len(inputs["input_ids"])
            # Dummy media comes last, and has no trained token to add to a channel.
            inputs["channel"] += inputs["channel"][-1:] * (sequences - len(inputs["channel"]))
            with mock.patch.object(self.template, "padding_free", is_packed):
                return super().compute_loss(model, inputs, *args, **kwargs)

    return PackSeq2SeqTrainer
