"""TRL's SFTTrainer, for packs."""

import copy
from typing import Any

from mmprep.errors import UsageError
from mmprep.integrations._checks import report_fixed
from mmprep.integrations._hooks import changed_settings
from mmprep.integrations._loading import Packs
from mmprep.integrations._training import PackTraining as _PackTraining
from mmprep.runtime.samples import single_pack

try:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install TRL with: pip install 'mmprep[trl]'", name=error.name) from error

__all__ = ["PackSFTTrainer"]

# TRL's settings that the shards have fixed, each with the recipe's key that decides in its place.
_FIXED = {
    "max_length": "pack.seq_len",
    "truncation_mode": "pack.overlong",
    "packing": "pack.layout",
    "eval_packing": "pack.layout",
    "padding_free": "pack.layout",
    "pad_to_multiple_of": "pack.align",
    "chat_template_path": "prompt.chat_template",
    "assistant_only_loss": "prompt.train_on",
    "completion_only_loss": "prompt.train_on",
    "dataset_text_field": "",
}


class PackSFTTrainer(_PackTraining, SFTTrainer):
    """It takes SFTTrainer's arguments, with a `PackedDataset` or a `MixedDataset` as each dataset, and no collator."""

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
        if not isinstance(train_dataset, Packs):
            raise TypeError("train_dataset must be an mmprep.PackedDataset or MixedDataset")
        if data_collator not in (None, single_pack) or keywords.get("formatting_func"):
            raise UsageError("A pack is a finished batch. Give no data_collator and no formatting_func.")
        if args is not None and not isinstance(args, SFTConfig):
            raise TypeError("args must be a trl.SFTConfig, which takes all that TrainingArguments does")
        args = SFTConfig("trainer_output") if args is None else copy.copy(args)
        given = changed_settings(args, _FIXED)
        report_fixed(given, _FIXED, train_dataset)
        for name in given:
            setattr(args, name, SFTConfig.__dataclass_fields__[name].default)
        args.dataset_kwargs = {"skip_prepare_dataset": True}
        # SFTTrainer takes only a table, and looks at its first row. The packs take its place afterwards.
        table = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        super().__init__(model, args, single_pack, table, None if eval_dataset is None else table, *more, **keywords)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset

    def _reject_skip_prepare_without_labels(self, *_: Any) -> None:
        """Packs have labels, and no columns that could show it."""

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for metrics in self._metrics.values():  # TRL counts each row of a pack's positions as tokens.
            if "num_tokens" in metrics:
                metrics["num_tokens"] = [self._progress.seen["tokens"]]
        super().log(logs, *args, **kwargs)
