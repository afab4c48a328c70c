"""`python -m mmprep.integrations.swift sft ARGUMENTS` is `swift sft`, on shards."""

import os
import sys
from typing import Any
from unittest import mock

from mmprep.errors import UsageError
from mmprep.integrations._arguments import ARGUMENTS
from mmprep.integrations._hooks import Host, exiting_on_errors, open_packs

__all__: list[str] = []

_HOST = Host("ms-swift", "4.6")
_COMMAND = "sft"  # the one of its commands that is hooked
_RULES = ARGUMENTS["swift"]


def _given(arguments: Any, variables: dict[str, str]) -> dict[str, Any]:
    """Return the table's arguments that the user gave. ms-swift fills others in, so its command line says which."""
    flags = {word[2:].partition("=")[0].replace("-", "_") for word in sys.argv if word.startswith("--")}
    return variables | {name: getattr(arguments, name, None) for name in _RULES if name in flags}


def _with_channels(trainer_class: type) -> type:
    """Return ms-swift's trainer, made fit for packs and for `--enable_channel_loss`."""
    from mmprep.integrations._training import PackTraining

    class PackSeq2SeqTrainer(PackTraining, trainer_class):
        def _row_fields(self) -> list[str]:
            return ["channel"] if self.args.enable_channel_loss else []

        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if "channel" not in inputs:
                return super().compute_loss(model, inputs, *args, **kwargs)
            is_packed, sequences = "attention_mask" not in inputs, len(inputs["input_ids"])
            if is_packed:  # ms-swift finds its samples by these, if its template says that it packs.
                inputs["text_position_ids"] = inputs["position_ids"].reshape(-1, inputs["input_ids"].shape[1])[:1]
                sequences = int((inputs["text_position_ids"] == 0).sum())
            # Dummy media comes last, and has no trained token to add to a channel.
            inputs["channel"] += inputs["channel"][-1:] * (sequences - len(inputs["channel"]))
            with mock.patch.object(self.template, "padding_free", is_packed):
                return super().compute_loss(model, inputs, *args, **kwargs)

    return PackSeq2SeqTrainer


def _pipeline(variables: dict[str, str]) -> Any:
    """Return ms-swift's SFT pipeline, with our data and its own trainer made fit for packs."""
    from mmprep.integrations._checks import judge_arguments
    from mmprep.integrations._training import PackTraining

    module = _HOST.find(
        "swift.pipelines.train.sft",
        "SwiftSft._prepare_model_tokenizer",
        "SwiftSft._prepare_dataset",
        "SwiftSft.train",
        "TrainerFactory.get_trainer_cls",
    )
    _HOST.find("swift.template", "Template.register_post_encode_hook")
    trainer_class = module.TrainerFactory.get_trainer_cls
    module.TrainerFactory.get_trainer_cls = lambda arguments: _with_channels(trainer_class(arguments))

    class PackSft(module.SwiftSft):  # type: ignore[name-defined]
        def _prepare_model_tokenizer(self, **options: Any) -> None:
            """The shards are opened here, so that a mistake is found before the model is loaded."""
            arguments = self.args
            self._packs = open_packs(
                arguments.dataset,
                arguments.val_dataset,
                wants_split=arguments.split_dataset_ratio > 0,
                weights=arguments.interleave_prob,
                world_size=arguments.training_args.world_size,
            )
            judge_arguments("swift", _given(arguments, variables), self._packs[0])
            if self._packs[0] is None:
                raise UsageError("No dataset is named. Give --dataset the folder of the shards.")
            super()._prepare_model_tokenizer(**options)

        def _prepare_dataset(self) -> Any:
            # The template would rewrite each batch, and drop arguments that keep its samples apart.
            self.template.register_post_encode_hook = lambda models: None
            self.template.packing = self.template.padding_free = False
            return self._packs

        def train(self, trainer: Any) -> Any:
            if not isinstance(trainer, PackTraining):
                raise _HOST.moved("a pipeline that takes its trainer from TrainerFactory")
            return super().train(trainer)

    return PackSft()


def _train() -> None:
    with exiting_on_errors():
        variables = {name: os.environ[name] for name in _RULES if name.isupper() and name in os.environ}
        # `swift sft` does these two before it imports torch.
        _HOST.find("swift.cli.utils", "try_use_single_device_mode").try_use_single_device_mode()
        _HOST.find("swift.cli.sft", "try_init_unsloth").try_init_unsloth()
        _pipeline(variables).main()


def _main() -> None:
    with exiting_on_errors():
        if sys.argv[1:2] != [_COMMAND]:
            raise UsageError("Run: python -m mmprep.integrations.swift sft --model MODEL --dataset SHARDS ...")
        _HOST.find("swift.cli.main", "cli_main").cli_main({_COMMAND: "mmprep.integrations.entries.train_swift"})


if __name__ == "__main__":
    _main()
