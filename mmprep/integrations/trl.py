"""TRL's SFTTrainer, DPOTrainer and GRPOTrainer, for shards."""

import copy
from importlib import import_module
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from mmprep.errors import UsageError
from mmprep.integrations._arguments import ARGUMENTS, Fixed
from mmprep.integrations._checks import check_packs, judge_arguments
from mmprep.integrations._hooks import changed_settings
from mmprep.integrations._loading import Packs
from mmprep.integrations._training import PackTraining as _PackTraining
from mmprep.integrations._weighting import WeightedTraining as _WeightedTraining
from mmprep.loader.losses import Targets
from mmprep.loader.stock_trainer import single_pack

try:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    from mmprep.integrations._fused_head import falling_back_to_logits
    from mmprep.integrations._pair_rows import PairRows, WeightedMeans
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}. In mmprep\'s folder: pip install ".[trl]"', name=error.name) from error

if TYPE_CHECKING:
    from mmprep.integrations._grpo import PackGRPOTrainer

__all__ = ["PackDPOTrainer", "PackGRPOTrainer", "PackSFTTrainer"]


def __getattr__(name: str) -> Any:
    """TRL's GRPO imports vLLM where that is installed, which the other trainers can do without."""
    if name != "PackGRPOTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("mmprep.integrations._grpo").PackGRPOTrainer


class PackSFTTrainer(_WeightedTraining, SFTTrainer):
    """It takes SFTTrainer's arguments, with a `PackedDataset` or a `MixedDataset` as each dataset, and no collator.

    `log_source_losses=True` logs each source's loss.
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Packs | None = None,
        eval_dataset: Packs | dict[str, Packs] | None = None,
        *more: Any,
        **keywords: Any,
    ) -> None:
        if data_collator not in (None, single_pack) or keywords.get("formatting_func"):
            raise UsageError("A pack is a finished batch. Give no data_collator and no formatting_func.")
        args = _without_fixed_settings(args, SFTConfig, "trl_sft", train_dataset)
        args.dataset_kwargs = {"skip_prepare_dataset": True}
        # SFTTrainer takes only a table, and looks at its first row. The packs take its place afterwards.
        table = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        super().__init__(model, args, single_pack, table, None if eval_dataset is None else table, *more, **keywords)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._judge_arguments()
        falling_back_to_logits(self.model)

    def _reject_skip_prepare_without_labels(self, *_: Any) -> None:
        """Packs have labels, and no columns that could show it."""

    def _losses(
        self, model: Any, inputs: Any, targets: Targets, return_outputs: bool
    ) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """TRL runs the model and logs its metrics. In its loss, the weighted mean then takes the plain one's place."""
        seen: list[Any] = []
        with self.model.register_forward_hook(lambda _, __, output: seen.append(output)):
            result = _PackTraining._pack_loss(self, model, inputs, return_outputs)
        loss, outputs = result if return_outputs else (result, None)
        if "log_probs" in seen[0]:
            log_probs = seen[0].log_probs[targets.is_trained[:, :-1].to(seen[0].log_probs.device)]
            token_losses = -log_probs * (log_probs.exp().detach() if self.args.loss_type == "dft" else 1)
        else:
            token_losses = targets.token_losses(seen[0].logits, smoothing=self.args.label_smoothing_factor)
        plain_mean = token_losses.sum() / max(len(token_losses), 1)
        return loss - plain_mean + targets.mean(token_losses), token_losses, outputs

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for metrics in self._metrics.values():  # TRL counts each row of a pack's positions as tokens.
            if "num_tokens" in metrics:
                metrics["num_tokens"] = [self._progress.seen["tokens"]]
        super().log(logs, *args, **kwargs)


class PackDPOTrainer(_PackTraining, DPOTrainer):
    """It takes DPOTrainer's arguments, with a `PackedDataset` or a `MixedDataset` of pairs as each dataset."""

    _takes_pairs = True
    _averaged_over = "samples"

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Packs | None = None,
        eval_dataset: Packs | dict[str, Packs] | None = None,
        *more: Any,
        **keywords: Any,
    ) -> None:
        if data_collator not in (None, single_pack):
            raise UsageError("A pack is a finished batch. Give no data_collator.")
        args = _without_fixed_settings(args, DPOConfig, "trl_dpo", train_dataset)
        check_packs(train_dataset, "train_dataset", model, None, pairs=True)  # before two models are loaded
        table = Dataset.from_dict({"prompt_ids": [[0]]})  # DPOTrainer too takes only a table.
        held_out = None if eval_dataset is None else table
        super().__init__(model, ref_model, args, single_pack, table, held_out, *more, **keywords)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._judge_arguments()
        if self.compute_metrics is not None:
            raise UsageError(
                "compute_metrics does not work with packs of pairs. Remove it, and call "
                "mmprep.sequence_log_probs on the model's logits in a callback."
            )
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            raise UsageError("A learned prompt would stand before a pack, and not before each sequence. Use LoRA.")
        self._means: dict[str, WeightedMeans] = {}

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        rows, mode = PairRows(inputs), "train" if self.model.training else "eval"
        if not self._metrics[mode]:  # TRL has logged them.
            self._means[mode] = WeightedMeans(self._summed)
        self._metrics[mode].clear()
        # The ranks have different numbers of pairs, which cannot be gathered. So TRL measures this rank's pack alone.
        with (
            rows.running_on(*(each for each in (self.model, self.ref_model) if each is not None)),
            mock.patch.multiple(self.accelerator, gather=_as_it_is, gather_for_metrics=_as_it_is),
        ):
            result = super().compute_loss(model, rows.inputs(), return_outputs)
        own = {name: values[0] for name, values in self._metrics[mode].items()}
        means = self._means[mode].add(own, [rows.weight_of(name) * self._is_counted for name in own])
        means["num_tokens"] = self._progress.seen["tokens"]
        self._metrics[mode].update({name: [mean] for name, mean in means.items()})
        return result

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._metrics["eval"].clear()  # `predict` logs nothing, and so leaves its own behind.
        return super().evaluation_loop(*args, **kwargs)


def _as_it_is(values: Any) -> Any:
    return values


def _without_fixed_settings(args: Any, kind: Any, trainer: str, packs: Any) -> Any:
    """Judge the settings, and return a copy of `args` with those that the shards have fixed at their defaults."""
    if not isinstance(packs, Packs):
        raise TypeError("train_dataset must be an mmprep.PackedDataset or MixedDataset")
    if args is not None and not isinstance(args, kind):
        raise TypeError(f"args must be a trl.{kind.__name__}, which takes all that TrainingArguments does")
    args = kind("trainer_output") if args is None else copy.copy(args)
    # None asks for nothing, and TRL itself turns a default of "auto" into it.
    rules = ARGUMENTS[trainer]
    given = {name: value for name, value in changed_settings(args, rules).items() if value is not None}
    judge_arguments(trainer, given, packs)
    for name in given:
        # TRL would make the labels by its two switches, and the shards have them already.
        if isinstance(rules[name], Fixed) or name in ("assistant_only_loss", "completion_only_loss"):
            setattr(args, name, kind.__dataclass_fields__[name].default)
    return args
