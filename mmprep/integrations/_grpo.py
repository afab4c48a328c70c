"""TRL's GRPO runs on stored prompts.

TRL carries each prompt's images from its rollout to its loss, and has two methods for all that a processor does. Here
a reference to the stored sample travels as the one image of its prompt, and those two methods read the shards.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from mmprep.errors import DatasetError, UsageError
from mmprep.integrations._arguments import ARGUMENTS
from mmprep.integrations._checks import check_devices, judge_arguments
from mmprep.integrations._fused_head import falling_back_to_logits
from mmprep.integrations._hooks import Host, changed_settings
from mmprep.integrations._prompt_rows import STORED, PromptRows, StoredPrompt
from mmprep.loader.compatibility import check_model
from mmprep.loader.dataset import PackedDataset

_HOST = Host("trl", "1.21")
_HOOKS = ("_tokenize_prompts", "_get_image_inputs", "_generate_and_score_completions")


class PackGRPOTrainer(GRPOTrainer):
    """It takes GRPOTrainer's arguments, with a `PackedDataset` of the task "prompt" as each dataset.

    A reward function is given each row's `ground_truth`, its `id` and its other fields.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: PackedDataset | None = None,
        eval_dataset: PackedDataset | dict[str, PackedDataset] | None = None,
        processing_class: Any = None,
        **keywords: Any,
    ) -> None:
        _HOST.find("trl", *(f"GRPOTrainer.{name}" for name in _HOOKS))
        for name in filter(keywords.get, ("tools", "rollout_func", "environment_factory")):
            raise UsageError(f"{name} has TRL make prompts of its own, and not the stored ones. Remove it.")
        self._all_rows: list[PromptRows] = []
        self._drawn: list[StoredPrompt] = []
        self._reads = 0
        training = self._rows_of(train_dataset, "train_dataset")
        args = _checked_arguments(args, training.dataset)
        if not training.dataset.stored.family.media_token_ids().get("image"):  # TRL takes a processor for a VLM's.
            processing_class = getattr(processing_class, "tokenizer", processing_class)

        # GRPOTrainer takes only a table, and looks at its first row. The stored prompts take its place afterwards.
        table = Dataset.from_list([{"prompt": [{"role": "user", "content": ""}]}])
        held_out = None if eval_dataset is None else table
        super().__init__(model, reward_funcs, args, table, held_out, processing_class, **keywords)
        self.train_dataset, self.eval_dataset = training, eval_dataset
        check_devices(self)
        self._check(training)
        for each in eval_dataset.values() if isinstance(eval_dataset, dict) else filter(None, [eval_dataset]):
            self._check(self._rows_of(each, "eval_dataset"))
        if self.args.ddp_find_unused_parameters is None:  # A step with no media leaves the encoder unused.
            self.args.ddp_find_unused_parameters = True

        # A token that stands for media, or opens some, would not match the prompt's media if the model wrote it.
        suppressed = sorted({*(self.generation_config.suppress_tokens or ()), *training.control_ids()})
        self.generation_config.suppress_tokens = self.generation_kwargs["suppress_tokens"] = suppressed or None
        for each in filter(None, (self.model, self.ref_model)):
            falling_back_to_logits(each, temperature=self.temperature)

    def _rows_of(self, dataset: Any, name: str) -> PromptRows:
        if not isinstance(dataset, PackedDataset):
            raise TypeError(f"{name} is a {type(dataset).__name__}; it must be an mmprep.PackedDataset")
        stored = dataset.stored
        if not stored.task.ends_with_generation_prompt:
            task = f'{stored.reader.location} has the task "{stored.layout.task}"'
            raise DatasetError(f"{task}, and GRPO needs prompts. Build it with --set task=prompt.")
        if not len(dataset):
            raise DatasetError(
                f"{name} has no prompts. For a validation split, build with --set split.validation=0.01."
            )
        if not any(rows.dataset is dataset for rows in self._all_rows):
            self._all_rows.append(PromptRows(dataset, number=len(self._all_rows)))
        return next(rows for rows in self._all_rows if rows.dataset is dataset)

    def _check(self, rows: PromptRows) -> None:
        check_model(rows.dataset.stored, self.model, self.processing_class)
        is_sharded = self.is_fsdp_enabled or getattr(self.args.deepspeed_plugin, "zero_stage", 0) == 3
        if is_sharded and not rows.use_the_same_encoders():
            raise UsageError(
                "Sharded ranks must run the same encoders, and these prompts differ in their kinds of media. "
                "Use DDP or ZeRO-2, or train on one kind at a time."
            )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]  # type: ignore[index]
        self._eval_dataloaders: dict[str, Any] = {}  # Trainer would keep one for all datasets that have no name.
        return super().get_eval_dataloader(self._rows_of(eval_dataset, "eval_dataset"))

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        turn = {"seed": self.args.seed, "epoch": int(self.state.epoch or 0)}
        self._drawn = [replace(row[STORED], **turn) for row in inputs]
        with self._reading_the_shards():
            return super()._generate_and_score_completions(
                [{key: value for key, value in row.items() if key != STORED} for row in inputs]
            )

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self._reading_the_shards():
            return super().compute_loss(*args, **kwargs)

    @contextmanager
    def _reading_the_shards(self) -> Iterator[None]:
        """A later TRL may go round our methods. The model would then run without its media, and raise nothing."""
        before = self._reads
        yield
        if self._reads == before:
            raise _HOST.moved("a GRPOTrainer that takes all its media from _get_image_inputs")

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], list[list[StoredPrompt]]]:
        ids = [self._all_rows[each.dataset].token_ids(each) for each in self._drawn]
        return ids, [[each] for each in self._drawn]

    def _get_image_inputs(self, images: list[list[StoredPrompt]], input_ids: torch.Tensor) -> dict[str, Any]:
        self._reads += 1
        prompts = [prompt for (prompt,) in images]
        return self._all_rows[prompts[0].dataset].model_arguments(prompts, input_ids, self.model.dtype)


def _checked_arguments(args: Any, dataset: PackedDataset) -> Any:
    if args is not None and not isinstance(args, GRPOConfig):
        raise TypeError("args must be a trl.GRPOConfig, which takes all that TrainingArguments does")
    args = GRPOConfig("trainer_output") if args is None else copy.copy(args)
    judge_arguments("trl_grpo", changed_settings(args, ARGUMENTS["trl_grpo"]), dataset)
    args.remove_unused_columns = args.log_multimodal = False
    args.shuffle_dataset = args.shuffle_dataset and not dataset.stored.is_ordered
    return args
