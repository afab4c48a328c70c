"""Before a build starts, a worker tries each encoder that the recipe names, unless an earlier build has."""

from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import msgspec

from mmprep.common.hashing import key_of
from mmprep.common.reporter import Reporter
from mmprep.config.recipe import EncodeSettings
from mmprep.encoders.registry import libraries_of, open_encoder
from mmprep.encoders.source import EncoderSource, find_source
from mmprep.errors import BuildError
from mmprep.executors.base import Executor, Job, Lost
from mmprep.models.encoder_facts import EncoderFacts
from mmprep.pipeline.history import LastBuild
from mmprep.pipeline.work.context import ALGORITHMS


@dataclass(frozen=True)
class TriedEncoders:
    sources: dict[str, EncoderSource] = field(default_factory=dict)  # These two go by role.
    facts: dict[str, EncoderFacts] = field(default_factory=dict)
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)  # See `LastBuild`.
    snapshots: dict[str, str] = field(default_factory=dict)  # each hub repository → its cached folder


def try_encoders(
    settings: EncodeSettings, pinned: dict[str, str], last: LastBuild, executor: Executor, reporter: Reporter
) -> TriedEncoders:
    tried = TriedEncoders()
    for role in settings.roles:
        source, snapshots = find_source(role, settings, pinned, last.checkpoint_folders)
        releases = list(map(version, libraries_of(source)))
        own = msgspec.structs.replace(source.settings, device="")
        key = key_of(ALGORITHMS["encode"], releases, role, source.name, source.commit, source.signature, own).hex()
        if (facts := last.trials.get(key)) is None:
            with reporter.progress(f"Loading the {role} encoder", None, ""):
                facts = ask_encoder(executor, source, _facts)
        tried.sources[role], tried.trials[key] = source, facts
        tried.facts[role] = msgspec.convert(facts, EncoderFacts)
        tried.snapshots.update(snapshots)
    return tried


def ask_encoder(executor: Executor, source: EncoderSource, function: Any, *arguments: Any) -> Any:
    """Return `function(source, *arguments)` from one of the encoders' workers."""
    workers = executor.for_encoders(source.settings.device)
    ((_, result),) = workers.run([Job(_with_threads, (workers.threads, function, source, *arguments))])
    if isinstance(result, Lost):
        fix = 'If memory is short, free some, or set encode.dtype = "bfloat16"'
        raise BuildError(f"The worker that loaded {source.name} was lost ({result.detail}). {fix}.")
    return result


# What follows runs in a worker.


def use_threads(count: int) -> None:
    import torch

    torch.set_num_threads(count)


def _with_threads(count: int, function: Any, *arguments: Any) -> Any:
    use_threads(count)
    return function(*arguments)


def _facts(source: EncoderSource) -> dict[str, Any]:
    encoder = open_encoder(source)
    try:
        return msgspec.to_builtins(encoder.facts())
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, ImportError) as error:
        raise encoder.refusal("it fails on a trial input", error) from error
