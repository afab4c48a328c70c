"""TRL's DPO loss wants a row for each sequence. The model runs on the pack, and its output is split into rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.utils import FusedCausalLMOutput

from mmprep.integrations._fused_head import of_logits, suits_fused_head
from mmprep.loader.log_probs import sequence_numbers
from mmprep.models.batch_formats import IGNORE

_BY_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # fields of TRL's output


class PairRows:
    """These are the trained tokens of one pack, with a row for each sequence: all chosen ones, then all rejected."""

    def __init__(self, pack: Mapping[str, Any]) -> None:
        self._pack = pack
        self._is_trained = pack["labels"][:, 1:] != IGNORE  # by the place that predicts each token
        self._targets = pack["labels"][:, 1:][self._is_trained]
        self._wants_rows = False  # whether the call under way is for TRL's loss, and not for plain logits
        numbers = sequence_numbers(pack)[:, 1:][self._is_trained]
        self.lengths: list[int] = numbers.unique_consecutive(return_counts=True)[1].tolist()

    def _rows(self, values: torch.Tensor) -> torch.Tensor:
        return pad_sequence(list(values.split(self.lengths)), batch_first=True)

    def inputs(self) -> dict[str, torch.Tensor]:
        """Return the batch that TRL is given. One untrained token stands for each row's prompt."""
        ids, mask = (
            torch.nn.functional.pad(self._rows(values), (1, 0))
            for values in (self._targets, torch.ones_like(self._targets))
        )
        return {"input_ids": ids, "attention_mask": mask, "completion_mask": mask}

    @contextmanager
    def running_on(self, *models: Any) -> Iterator[None]:
        """Within this, each of these models that is called with `inputs` runs on the pack instead."""
        with ExitStack() as hooks:
            for model in models:
                # The hooks of a sharded model must see the pack, so ours stand outside them.
                hooks.enter_context(model.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True))
                hooks.enter_context(model.register_forward_hook(self._after, with_kwargs=True))
            yield

    def _before(self, model: Any, arguments: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._wants_rows = given.get("fused_lm_head", False)
        options = {key: value for key, value in given.items() if key not in ("input_ids", "attention_mask")}
        keywords = options | dict(self._pack)
        if not (self._wants_rows and suits_fused_head(model)):
            keywords = {key: value for key, value in keywords.items() if key not in ("labels", "fused_lm_head")}
        return arguments, keywords

    def _after(self, model: Any, arguments: Any, given: dict[str, Any], output: Any) -> Any:
        if not self._wants_rows:
            return output
        is_trained = self._is_trained
        if "fused_lm_head" in given:
            found = {
                name: values[is_trained.to(values.device)]
                for name in _BY_TOKEN
                if (values := output.get(name)) is not None
            }
        else:
            found = of_logits(output.logits[:, :-1][is_trained.to(output.logits.device)].float(), self._targets)
        rows = {name: self._rows(values) for name, values in found.items()}
        return FusedCausalLMOutput(**rows, aux_loss=output.get("aux_loss"))

    def weight_of(self, metric: str) -> int:
        """Return how many things TRL has averaged to get this metric of the pack."""
        pairs = len(self.lengths) // 2
        chosen, rejected = sum(self.lengths[:pairs]), sum(self.lengths[pairs:])
        tokens = {"entropy": chosen + rejected, "logits/rejected": rejected}
        return (tokens | dict.fromkeys(("logits/chosen", "mean_token_accuracy"), chosen)).get(metric, pairs)


class WeightedMeans:
    """TRL takes the plain mean of its batches' metrics. Packs differ in size, so here they are weighted."""

    def __init__(self, summed: Callable[[list[float]], list[float]]) -> None:
        self._summed = summed  # over the ranks
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._weights: defaultdict[str, float] = defaultdict(float)

    def add(self, values: dict[str, float], weights: list[int]) -> dict[str, float]:
        """Take one pack's metrics, as every rank must at once, and return the means so far."""
        products = [value * weight for value, weight in zip(values.values(), weights, strict=True)]
        sums = self._summed([*products, *weights])
        for name, total, weight in zip(values, sums[: len(values)], sums[len(values) :], strict=True):
            self._totals[name] += total
            self._weights[name] += weight
        return {name: total / self._weights[name] for name, total in self._totals.items()}
