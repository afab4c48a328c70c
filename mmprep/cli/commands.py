"""The commands and their flags."""

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Argument, Option

from mmprep.stages.options import BuildOptions, Stage

app = typer.Typer(
    help="Decode, tokenize and pack multimodal training data once, offline.\n\n"
    "Start with: mmprep pack manifest.jsonl --out shards/",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Directory = Annotated[str, Argument(metavar="DIR", help="A dataset's folder.", show_default=False)]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print nothing unless something fails.")]
KeepDays = Annotated[float, Option(min=0, metavar="DAYS", help="Keep versions younger than this, and the last three.")]

_STAGES: dict[Stage, str] = {
    "pack": "Do the whole job, and publish the dataset.",
    "decode": "Read the manifests, and decode their media.",
    "tokenize": "Decode what is missing, then make tokens, labels and positions.",
    "bucket": "Tokenize what is missing, then group the samples.",
}


def _build_command(stage: Stage) -> Callable[..., None]:
    def command(
        manifests: Annotated[
            list[str], Argument(metavar="MANIFEST...", help="JSONL, JSON or Parquet files, folders or globs.")
        ],
        out: Annotated[str, Option("--out", "-o", metavar="DIR", help="The dataset's folder.")],
        recipe: Annotated[str | None, Option(metavar="NAME|FILE", help="A shipped recipe, or a TOML file.")] = None,
        model: Annotated[str | None, Option(metavar="ID|DIR", help="A hub model, or a checkpoint's folder.")] = None,
        seq_len: Annotated[int | None, Option(min=1, metavar="N", help="Tokens in a pack.  [default: 8192]")] = None,
        assignments: Annotated[
            list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a recipe key, as in video.fps=1.")
        ] = None,
        media_root: Annotated[
            list[str] | None, Option(metavar="DIR", help="Look for relative media paths here first.")
        ] = None,
        workers: Annotated[int | None, Option(min=1, metavar="N", help="Processes.  [default: one a core]")] = None,
        max_rejects: Annotated[
            float | None,
            Option(min=0, max=1, metavar="FRACTION", help="Publish nothing above this.  [default: 0.05, or 10 rows]"),
        ] = None,
        limit: Annotated[int | None, Option(min=1, metavar="N", help="Take only the first N rows.")] = None,
        force: Annotated[
            bool, Option("--force", help="Replace a dataset by one for another model, or by a much smaller one.")
        ] = False,
        reuse: Annotated[str | None, Option(metavar="DIR", help="Take decoded media from this dataset.")] = None,
        gc: Annotated[bool, Option("--gc", help="Run `mmprep gc` after publishing.")] = False,
        keep_days: KeepDays = 14,
        as_json: AsJson = False,
        quiet: Quiet = False,
    ) -> None:
        from mmprep.cli.building import build

        options = BuildOptions(
            manifests=tuple(manifests),
            out=out,
            until=stage,
            recipe=recipe,
            model=model,
            seq_len=seq_len,
            assignments=tuple(assignments or ()),
            media_roots=tuple(media_root or ()),
            workers=workers,
            max_rejects=max_rejects,
            limit=limit,
            force=force,
            reuse=reuse,
            gc_keep_days=keep_days if gc else None,
        )
        build(options, as_json=as_json, quiet=quiet)

    return command


for _stage, _help in _STAGES.items():
    app.command(_stage, help=_help)(_build_command(_stage))


@app.command()
def gc(
    directory: Directory,
    keep_days: KeepDays = 14,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be freed, and remove nothing.")] = False,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Remove old versions, and the files that only they need."""
    from mmprep.cli.building import collect_garbage

    collect_garbage(directory, keep_days=keep_days, dry_run=dry_run, as_json=as_json, quiet=quiet)
