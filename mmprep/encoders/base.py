"""This is the interface of an encoder, with the batching that all share."""

import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers

from mmprep.codes import Reason
from mmprep.encoders.source import EncoderSource
from mmprep.errors import BuildError, RowError, UsageError, first_line
from mmprep.io.retry import is_out_of_memory
from mmprep.models.encoder_facts import EncoderFacts

Input = Any  # float32 [samples], uint8 [T, H, W, 3], or a text
Outputs = dict[str, np.ndarray]  # by the names that plans give them

SAFE_LOADING = {"use_safetensors": True, "local_files_only": True}
_MOST_IN_A_BATCH = 64
# A batch's inputs have at most so many values on a CPU, which gains nothing from more.
_MOST_CPU_VALUES = 1 << 19


class Encoder(ABC):
    """Only inputs of one `batch_key` share a batch. So nothing is padded, and no neighbour changes an item."""

    noun: ClassVar[str]  # in messages

    def __init__(self, source: EncoderSource) -> None:
        self.source, self.settings = source, source.settings
        self.device, self.dtype = _device(source.settings.device), getattr(torch, source.settings.dtype)
        self.key = source.content_key(folder := source.folder())
        self._most_in_a_batch: dict[Hashable, int] = defaultdict(lambda: _MOST_IN_A_BATCH)
        try:
            with _quiet():
                self.load(folder)
        except (OSError, ValueError, KeyError, AttributeError, ImportError, RuntimeError) as error:
            raise self.refusal("it cannot be loaded", error) from error

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Load the model to `device`. Nothing may be unpickled, and no code of the checkpoint's may run."""

    @abstractmethod
    def facts(self) -> EncoderFacts:
        """Try the model, and return what a build must know of it."""

    @abstractmethod
    def example(self) -> Input:
        """Return a small input that any such model takes."""

    @abstractmethod
    def forward(self, batch: Sequence[Input]) -> dict[str, Sequence[torch.Tensor] | torch.Tensor]:
        """Return each output, with an entry for each input."""

    def batch_key(self, data: Input) -> Hashable:
        """Raise `RowError` if the model cannot take this input."""
        return data.shape

    def decode(self, stored: np.ndarray) -> tuple[np.ndarray, int]:
        """Turn what was stored into an input again. Return it with its sample rate, which is 0 for pixels."""
        raise NotImplementedError

    def refusal(self, cause: str, error: Exception | None = None) -> UsageError:
        cause += "" if error is None else f" ({first_line(error)[:200]})"
        fix = f"Name {self.noun}, with weights in safetensors"
        return UsageError(f"encode.{self.source.role} is {self.source.name}, and {cause}. {fix}.")

    def checked(self, loaded: tuple[Any, dict[str, Any]]) -> Any:
        """Return a model that was loaded with `output_loading_info`. The libraries fill missing weights at random."""
        model, about = loaded
        if missing := sorted(key for key in about["missing_keys"] if not key.startswith("pooler.")):
            raise self.refusal(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
        return model.to(self.device).eval()

    def run(self, batch: Sequence[Input]) -> list[Outputs]:
        # On a GPU, convolutions would otherwise round to 10 bits, and speech codes change with rounding.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outputs = self.forward(batch)
        return [{name: _as_stored(values[place]) for name, values in outputs.items()} for place in range(len(batch))]

    def encode(self, inputs: Sequence[Input]) -> list[Outputs | RowError]:
        """Return each input's outputs, or why it has none."""
        results: dict[int, Outputs | RowError] = {}
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for place, data in enumerate(inputs):
            try:
                alike[self.batch_key(data)].append(place)
            except RowError as error:
                results[place] = error
        for key, places in alike.items():
            results.update(zip(places, self._in_batches(key, [inputs[place] for place in places]), strict=True))
        return [results[place] for place in range(len(inputs))]

    def _in_batches(self, key: Hashable, inputs: list[Input]) -> list[Outputs | RowError]:
        """A batch that runs out of memory is halved from then on. One that fails otherwise is tried item by item."""
        results: list[Outputs | RowError] = []
        alone_until = 0
        while (done := len(results)) < len(inputs):
            size = 1 if done < alone_until else self._most_in_a_batch[key]
            if self.device.type == "cpu":
                size = min(size, max(_MOST_CPU_VALUES // np.size(inputs[0]), 1))
            batch = inputs[done : done + size]
            if not isinstance(outcome := self._attempt(batch), RowError):
                results += map(_unless_broken, outcome)
            elif len(batch) == 1:
                self._check_health()
                results.append(outcome)
            elif outcome.reason == Reason.OUT_OF_MEMORY:
                self._most_in_a_batch[key] = len(batch) // 2
            else:
                alone_until = done + len(batch)
        return results

    def _attempt(self, batch: Sequence[Input]) -> list[Outputs] | RowError:
        try:
            return self.run(batch)
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error) or "allocate memory" in str(error):
                fix = 'Ask for fewer frames or pixels, or set encode.dtype = "bfloat16"'
                return RowError(Reason.OUT_OF_MEMORY, f"the encoder has no memory for it even alone. {fix}.")
            return RowError(
                Reason.ENCODE_FAILED, f"the encoder fails on it ({first_line(error)[:200]}). Check its length."
            )

    def _check_health(self) -> None:
        """A fault may be the device's. Every later item would then be rejected for it."""
        if isinstance(outcome := self._attempt([self.example()]), RowError):
            raise BuildError(
                f"{self.source.name} now fails on any input on {self.device}: {outcome.cause.rpartition('. ')[0]}. "
                "Check the device, and run the command again; finished work is kept."
            )


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would draw a bar for each model, and list the weights that an encoder has no use for."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(
            f'encode.device is {name!r}, which torch cannot use ({first_line(error)[:200]}). Use "auto".'
        ) from None


def _as_stored(values: torch.Tensor) -> np.ndarray:
    """Return the values in 16 bits, unless one of them is too large for those."""
    if values.is_floating_point():
        return values.to("cpu", torch.float16 if values.abs().max() < 65_000 else torch.float32).contiguous().numpy()
    return values.cpu().numpy().astype(np.uint16 if values.max() < 1 << 16 else np.int32, order="C")


def _unless_broken(outputs: Outputs) -> Outputs | RowError:
    if all(np.isfinite(values).all() for values in outputs.values()):
        return outputs
    return RowError(Reason.ENCODE_FAILED, 'the encoder gives NaN for it. Check it, and use encode.dtype = "float32".')
