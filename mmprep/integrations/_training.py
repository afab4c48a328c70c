"""This mixin makes any subclass of transformers' Trainer train on packs."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from mmprep.errors import DatasetError, UsageError
from mmprep.integrations._arguments import ARGUMENTS
from mmprep.integrations._checks import check_devices, check_packs, judge_arguments, say
from mmprep.integrations._hooks import changed_settings
from mmprep.integrations._loading import (
    COUNTED,
    COUNTS,
    CountedPacks,
    Draw,
    Packs,
    Replica,
    TrainingDraws,
    all_draws,
    loader_of,
    shared_draws,
)
from mmprep.loader.batch import Batch
from mmprep.loader.mixing import splits_of
from mmprep.models.batch_formats import LOSS_WEIGHTS

_WEIGHT = "mmprep_weight"  # a batch's share of its step's loss, from `get_batch_samples` to `training_step`
_SAVED_AS = "mmprep"  # in a checkpoint's trainer_state.json, among the callbacks' states
_DEFAULT_BATCH_SIZE = 8
_LOGGED = ("samples", "tokens", "trained_tokens")

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class _Progress(TrainerCallback):
    """This tells the sampler the epoch, and keeps the counts and the order of packs in each checkpoint."""

    def __init__(self) -> None:
        self.draws: TrainingDraws
        self.seen = dict.fromkeys(_LOGGED, 0)
        self.samples_before = 0  # those of the runs that this one resumes

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = state.stateful_callbacks.get(_SAVED_AS) if state.global_step else None
        if state.global_step and not args.ignore_data_skip:
            self._check_order(saved)
        self.seen = dict(saved["seen"]) if saved else dict.fromkeys(_LOGGED, 0)
        self.samples_before = self.seen["samples"]
        steps_per_epoch = math.ceil(len(self.draws) / args.gradient_accumulation_steps)
        self.draws.epoch = state.global_step // steps_per_epoch - 1

    def _check_order(self, saved: dict[str, Any] | None) -> None:
        fix = "or set ignore_data_skip=True to begin the epoch anew."
        if saved is None:
            raise DatasetError(
                f"This checkpoint was not trained on packs by mmprep. Resume with its own trainer, {fix}"
            )
        for key, now in self.draws.order.items():
            if key == "order_format" and saved["order"].get(key, 1) != now:
                raise DatasetError(
                    f"The release that wrote this checkpoint drew these packs in another order. Resume with it, {fix}"
                )
            if (before := saved["order"].get(key, now)) != now:
                how = f'Open that with PackedDataset(path, version="{before[0]}")' if key == "versions" else "Set that"
                raise DatasetError(
                    f"This checkpoint was trained with {key} {before}, and this run has {now}, so it would repeat "
                    f"some packs and skip others. {how}, {fix}"
                )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.draws.epoch += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.num_input_tokens_seen = self.seen["tokens"]
        state.stateful_callbacks[_SAVED_AS] = {"order": self.draws.order, "seen": dict(self.seen)}


class PackTraining(_Trainer):
    """Put this before the trainer among a class's bases.

    The trainer's own `compute_loss` gives the mean over one pack's trained tokens. That is weighted here, so the
    step's loss is right also for the models that ignore `num_items_in_batch`.
    """

    label_smoother: Any
    _takes_pairs: ClassVar[bool] = False
    _takes_weights: ClassVar[bool] = False
    _averaged_over: ClassVar[str] = "loss_weight"  # Of `COUNTED`, this is what the trainer's loss is a mean over.
    _names_sources = False  # whether each batch is to name its samples' sources

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_devices(self)
        if isinstance(self.train_dataset, Packs | None):
            self._judge_arguments()
        if (size := self.args.per_device_train_batch_size) not in (1, _DEFAULT_BATCH_SIZE):
            say(
                f"per_device_train_batch_size={size} has no effect: a device takes one pack at a time. "
                "For larger steps, raise gradient_accumulation_steps, or build again with a higher --seq-len."
            )
        self.args.per_device_train_batch_size = self.args.per_device_eval_batch_size = self._train_batch_size = 1
        if self.args.ddp_find_unused_parameters is None:  # A pack with no media leaves the encoder unused.
            self.args.ddp_find_unused_parameters = True
        if not self.is_deepspeed_enabled:  # Some versions of Trainer leave it to divide the loss a second time.
            self.accelerator.gradient_accumulation_steps = 1
        self.args.average_tokens_across_devices = False  # Trainers would multiply the loss by the number of ranks.
        if self.label_smoother is not None:
            self.label_smoother = _smoother_for(self.model, self.label_smoother)
        self.label_names = ["labels"]  # Trainer cannot find them through some wrappers.
        self._progress, self._weight = _Progress(), 1.0
        self._checked: list[Packs] = []
        self._is_counted = True  # False for a pack that only fills a step of an evaluation
        self._evaluated = dict.fromkeys(("loss", *COUNTED), 0.0)
        self.add_callback(self._progress)

    def _judge_arguments(self) -> None:
        judge_arguments("transformers", changed_settings(self.args, ARGUMENTS["transformers"]), self.train_dataset)

    @property
    def _sequence_parallel_size(self) -> int:
        return 1

    @property
    def _replica(self) -> Replica:
        size = self._sequence_parallel_size
        return Replica(self.args.process_index // size, self.args.world_size // size)

    def _row_fields(self) -> list[str]:
        """Return the fields of the rows that the trainer wants in each batch."""
        return []

    def _packs(self, packs: Any, name: str) -> Packs:
        if not any(packs is each for each in self._checked):
            self._checked.append(check_packs(packs, name, self.model, self.processing_class, pairs=self._takes_pairs))
            for stored in () if self._takes_weights else splits_of(packs):
                stored.refuse_loss_weights("this trainer")
        return packs

    def _loader(self, packs: Packs, draws: Iterable[list[Draw]]) -> DataLoader[Batch]:
        return loader_of(CountedPacks(packs, self._row_fields(), names_sources=self._names_sources), draws, self.args)

    def _summed(self, values: list[float]) -> list[float]:
        """Return each value's sum over all replicas."""
        if self.args.world_size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self.args.device)
        return (self.accelerator.reduce(tensor, "sum") / self._sequence_parallel_size).tolist()

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if any(getattr(value, "dtype", None) == torch.uint8 for value in inputs.values()):
            inputs = self._checked[-1].to_device(inputs, self.args.device)
        prepared, positions = super()._prepare_inputs(dict(inputs)), inputs.get("position_ids")
        if positions is not None and positions.is_floating_point():
            if self.is_fsdp_enabled and (self.args.bf16 or self.args.fp16):
                raise UsageError(
                    "This model's positions are floats, which FSDP's mixed precision would round. Use DDP or DeepSpeed."
                )
            prepared["position_ids"] = positions.to(self.args.device)  # For DeepSpeed, Trainer rounds every float.
        if LOSS_WEIGHTS in inputs:
            prepared[LOSS_WEIGHTS] = inputs[LOSS_WEIGHTS].to(self.args.device)
        return prepared

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        has_no_label = "labels" in inputs and not (inputs["labels"] >= 0).any()
        result = self._pack_loss(model, inputs, return_outputs)
        loss = result[0] if return_outputs else result
        if has_no_label:  # as in a part of a document that is all media, which earlier releases stored
            loss = loss.nan_to_num(0.0)  # The mean over no tokens is no number, and its gradient is 0.
        return (loss * self._weight, result[1]) if return_outputs else loss * self._weight

    def _pack_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        """Return the trainer's own loss on one pack."""
        if self.label_smoother is not None or self.compute_loss_func is not None:  # Trainer takes the labels out.
            inputs |= self._without_labels(inputs)
        divisor = self._divisor(inputs)
        return super().compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=divisor)

    def _divisor(self, inputs: Any) -> Any:
        """Return the pack's number of trained tokens, if the loss must be told it, as a user's function must."""
        return None if self.compute_loss_func is None else (inputs["labels"] >= 0).sum()

    def _without_labels(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments from which the model makes logits, and no loss."""
        arguments = {key: value for key, value in inputs.items() if key != "labels"}
        if self.model.config.is_encoder_decoder:
            arguments["decoder_input_ids"] = _decoder_inputs(inputs["labels"], self.model.config)
        return arguments

    # Training

    def get_train_dataloader(self, *_: Any, **__: Any) -> DataLoader[Batch]:
        packs = self._packs(self.train_dataset, "train_dataset")
        # A mistake in the evaluation's data should not wait for the first evaluation.
        held_out = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"": self.eval_dataset}
        for each in held_out.values():
            if each is not None:
                self._packs(each, "eval_dataset")
        self._progress.draws = TrainingDraws(packs, self.args, self._replica)
        return self._loader(packs, self._progress.draws)

    def num_examples(self, dataloader: Any) -> int:
        return sum(stored.epoch_size for stored in splits_of(dataloader.dataset.packs))

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, *_: Any) -> tuple[list[Batch], None]:
        batches = list(islice(epoch_iterator, num_batches))
        counts = [batch.pop(COUNTS) for batch in batches]
        totals = dict(zip(COUNTED, self._summed([sum(each[name] for each in counts) for name in COUNTED]), strict=True))
        for name in _LOGGED:
            self._progress.seen[name] += int(totals[name])
        for batch, own in zip(batches, counts, strict=True):  # Gradients are then averaged over the ranks.
            batch[_WEIGHT] = own[self._averaged_over] / (totals[self._averaged_over] or 1) * self._replica.total
        return batches, None

    def training_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._weight = inputs.pop(_WEIGHT)
        self.current_gradient_accumulation_steps = 1  # Trainer divides by this, and the weight has done that.
        try:
            return super().training_step(model, inputs, *args, **kwargs)
        finally:
            self._weight = 1.0

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        seen = self._progress.seen
        if "loss" in logs or "train_runtime" in logs:
            logs |= {f"{name}_seen": count for name, count in seen.items()}
        if logs.get("train_runtime"):
            samples = seen["samples"] - self._progress.samples_before
            logs["train_samples_per_second"] = round(samples / logs["train_runtime"], 3)
        super().log(logs, *args, **kwargs)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Batch]:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        if self.compute_metrics is not None:
            return self.get_test_dataloader(eval_dataset)
        packs = self._packs(eval_dataset, "eval_dataset")
        return self._loader(packs, shared_draws(packs, *self._replica))

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Batch]:
        """Predictions of packs differ in shape and cannot be gathered, so every rank makes them all."""
        packs = self._packs(test_dataset, "eval_dataset")
        return self._loader(packs, all_draws(packs, self._replica.number))

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        counts = inputs.pop(COUNTS)
        self._is_counted = counts["samples"] > 0
        try:
            loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
        finally:
            self._is_counted = True
        for name, value in (counts | {"loss": float(loss) * counts[self._averaged_over]}).items():
            self._evaluated[name] += value
        return loss, *rest

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._evaluated = dict.fromkeys(self._evaluated, 0.0)
        self.gather_function = lambda values: values  # Trainer puts its own back after the loop.
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        totals = dict(zip(self._evaluated, self._summed(list(self._evaluated.values())), strict=True))
        output.metrics[f"{metric_key_prefix}_loss"] = totals["loss"] / (totals[self._averaged_over] or 1)
        output.metrics[f"{metric_key_prefix}_samples"] = int(totals["samples"])
        return output._replace(num_samples=int(totals["samples"]))


def _smoother_for(model: Any, smoother: Callable[..., Any]) -> Callable[..., Any]:
    """Trainer shifts the labels only for the models in its table of causal ones. The others would learn to copy."""
    shifts = not model.config.is_encoder_decoder

    def smoothed(outputs: Any, labels: torch.Tensor, **options: Any) -> Any:
        return smoother(outputs, labels, **options | {"shift_labels": shifts})

    return smoothed


def _decoder_inputs(labels: torch.Tensor, config: Any) -> torch.Tensor:
    """Return what an encoder-decoder model makes of its labels, where it is not given them."""
    ids = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return ids.masked_fill(ids < 0, config.pad_token_id)
