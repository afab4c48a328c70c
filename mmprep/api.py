"""The build is offered here, to Python programs and to the command line alike."""

import numbers
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from gc import set_threshold
from typing import TYPE_CHECKING, Any

from mmprep.common.reporter import Reporter
from mmprep.errors import StorageError, TooManyRejects, UsageError
from mmprep.executors.base import Executor, fill_standard_descriptors, import_modules, usable_cores
from mmprep.executors.local import LocalExecutor
from mmprep.pipeline.options import BuildOptions
from mmprep.terminal.progress import TerminalReporter
from mmprep.terminal.summary import print_summary

if TYPE_CHECKING:
    from mmprep.pipeline.summary import Summary

Location = str | os.PathLike[str]
# Imported at the start, this does not count against the time limit of a worker's first file.
_WARM_UP = ("mmprep.pipeline.warm_up",)


def pack(
    manifests: Location | Iterable[Location] | None = None,
    out: Location | None = None,
    *,
    model: Location | None = None,
    revision: str | None = None,
    recipe: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    seq_len: int | None = None,
    media_root: Location | Iterable[Location] | None = None,
    transform: str | None = None,
    workers: int | None = None,
    max_rejects: float | None = None,
    limit: int | None = None,
    force: bool = False,
    reuse: Location | None = None,
    dry_run: bool = False,
    ray: str | None = None,
    allow_http: bool = False,
    gc: bool = False,
    keep_days: float = 14,
    quiet: bool = True,
) -> "Summary":
    """Build a dataset in `out` and publish it, as `mmprep pack` does. Return the fields of `--json` as attributes.

    It works in any thread, and leaves the caller's signal handlers, output and Ray session alone. The keywords that
    are not listed here are the command's flags.

    Args:
        manifests: one or several files, folders or globs. They may be left out if the recipe has sources.
        out: the dataset's folder, which must be given.
        settings: recipe keys with their values, as in `{"video.fps": 1}`. They are what `--set` gives.
        quiet: False prints the progress and the summary on stderr.

    Raises:
        MmprepError: nothing was published, and the message names the cause and the fix. After too many rejects, the
            error has the build's `summary`.
    """
    for name, count in (("seq_len", seq_len), ("workers", workers), ("limit", limit)):
        _check_number(name, count, numbers.Integral, least=1)
    _check_number("max_rejects", max_rejects, numbers.Real, least=0, most=1)
    _check_number("keep_days", keep_days, numbers.Real, least=0)
    if not isinstance(settings, Mapping | None):
        raise UsageError(f'settings is {settings!r}. Give a dict, as in settings={{"video.fps": 1}}.')
    options = BuildOptions(
        manifests=() if manifests is None else _locations("manifests", manifests),
        out=_location("out", out),
        model=None if model is None else _location("model", model),
        revision=revision,
        recipe=None if recipe is None else _location("recipe", recipe),
        settings=dict(settings or {}),
        seq_len=None if seq_len is None else int(seq_len),
        media_roots=() if media_root is None else _locations("media_root", media_root),
        transform=None if transform is None else _location("transform", transform),
        workers=None if workers is None else int(workers),
        max_rejects=max_rejects,
        limit=None if limit is None else int(limit),
        force=force,
        reuse=None if reuse is None else _location("reuse", reuse),
        dry_run=dry_run,
        ray=ray,
        allow_http=allow_http,
        gc_keep_days=keep_days if gc else None,
    )
    summary = run(options, Reporter() if quiet else TerminalReporter(quiet=False))
    if not quiet:
        print_summary(summary)
    if summary.error:
        causes = [
            f"{count:,} {reason}, such as {summary.examples[reason]}" for reason, count in summary.rejects.items()
        ]
        raise TooManyRejects("\n".join([summary.error, *causes]), summary)
    return summary


def run(options: BuildOptions, reporter: Reporter, *, owns_process: bool = False) -> "Summary":
    """Start the workers, build, and stop them. Where there are too many rejects, the summary has an `error`.

    `owns_process` says that the build is all that this process does, so that it may set libraries up for itself.
    """
    try:
        fill_standard_descriptors()
        with closing(_executor(options)) as executor:
            if owns_process:
                os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle threads would spin as NumPy starts.
                set_threshold(50_000)  # Imports make many objects, and the driver makes little garbage.
            import_modules(_WARM_UP)  # Local workers do their own imports meanwhile.
            from mmprep.pipeline.run import run_build

            return run_build(options, executor, reporter)
    except BrokenPipeError:
        raise  # Whoever read the output has gone, which is no fault of the storage.
    except OSError as error:
        raise StorageError.of(error) from error


def _executor(options: BuildOptions) -> Executor[Any]:
    if options.ray is not None and not options.dry_run:  # A dry run's folder is a temporary one on this machine.
        from mmprep.executors.cluster import RayExecutor

        return RayExecutor(options.ray, options.workers, preload=_WARM_UP)
    executor = LocalExecutor(options.workers or usable_cores(), preload=_WARM_UP)
    executor.start(1)  # A small build needs no more. Others start as soon as there are jobs for them.
    return executor


def _location(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be given as text or as a path, and not as {type(value).__name__}.")
    return os.fsdecode(value)


def _locations(name: str, value: Any) -> tuple[str, ...]:
    is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return tuple(_location(name, each) for each in (value if is_several else [value]))


def _check_number(name: str, value: Any, kind: type, *, least: float, most: float | None = None) -> None:
    number: Any = value
    if value is None or (isinstance(value, kind) and number >= least and (most is None or number <= most)):
        return
    noun = "a whole number" if kind is numbers.Integral else "a number"
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise UsageError(f"{name} is {value!r}. Give {noun} {bounds}.")
