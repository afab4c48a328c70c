"""`python -m mmprep.integrations.swift sft ARGUMENTS` is `swift sft`, on shards."""

import os
import sys
from typing import Any

from mmprep.errors import UsageError
from mmprep.integrations._arguments import ARGUMENTS
from mmprep.integrations._hooks import Host, exiting_on_errors, open_packs, take_augmentation

__all__: list[str] = []

_HOST = Host("ms-swift", "4.6")
_COMMAND = "sft"  # the one of its commands that is hooked
_RULES = ARGUMENTS["swift"]


def _given(arguments: Any, variables: dict[str, str]) -> dict[str, Any]:
    """Return the table's arguments that the user gave. ms-swift fills others in, so its command line says which."""
    flags = {word[2:].partition("=")[0].replace("-", "_") for word in sys.argv if word.startswith("--")}
    return variables | {name: getattr(arguments, name, None) for name in _RULES if name in flags}


def _pipeline(variables: dict[str, str]) -> Any:
    """Return ms-swift's SFT pipeline, with our data and its own trainer made fit for packs."""
    from mmprep.integrations._checks import judge_arguments
    from mmprep.integrations._swift_trainer import check_sequence_parallel, pack_trainer
    from mmprep.integrations._training import PackTraining

    module = _HOST.find(
        "swift.pipelines.train.sft",
        "SwiftSft._prepare_model_tokenizer",
        "SwiftSft._prepare_dataset",
        "SwiftSft.train",
        "TrainerFactory.get_trainer_cls",
    )
    _HOST.find("swift.template", "Template.register_post_encode_hook")
    augmentation = take_augmentation(sys.argv)
    trainer_class = module.TrainerFactory.get_trainer_cls
    module.TrainerFactory.get_trainer_cls = lambda arguments: pack_trainer(trainer_class(arguments))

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
                augmentation=augmentation,
            )
            judge_arguments("swift", _given(arguments, variables), self._packs[0])
            if self._packs[0] is None:
                raise UsageError("No dataset is named. Give --dataset the folder of the shards.")
            if arguments.sequence_parallel_size > 1:
                check_sequence_parallel(arguments, self._packs)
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
