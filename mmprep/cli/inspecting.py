"""The commands that look into a dataset."""

import json
import os
from pathlib import Path
from typing import Any

from rich.text import Text

from mmprep.cli.output import print_json
from mmprep.common.units import counted, size_text
from mmprep.dataset.folder import REPORT_FILE
from mmprep.dataset.reader import Reader, open_folder
from mmprep.errors import UsageError
from mmprep.inspect.info import chosen_settings, describe, each_reject, write_rejected_rows
from mmprep.io.locations import is_local, parent_of
from mmprep.terminal.text import (
    console,
    duplicate_lines,
    labelled,
    left_out_lines,
    plain,
    source_lines,
    unused_lines,
    warning_lines,
)

_LISTED = 12


def _tally(counts: dict[str, Any], show: Any = "{:,}".format) -> str:
    shown = [f"{name} {show(count)}" for name, count in counts.items() if count]
    return (
        ", ".join(shown[:_LISTED] + ([f"and {len(shown) - _LISTED:,} more"] if len(shown) > _LISTED else [])) or "none"
    )


def info(directory: str, *, version: str | None, as_json: bool, rejects: bool, out: str | None) -> None:
    reader = Reader(open_folder(directory), version)
    if out is not None:
        _write_rejects(reader, out)
    elif as_json:
        print_json(describe(reader) | ({"rejected_rows": list(each_reject(reader))} if rejects else {}))
    elif rejects:
        screen = console(stderr=False)
        for row in each_reject(reader):
            screen.print(
                plain(f"{row['source']}:{row['line']}: "),
                plain(f"[{row['reason']}] ", "yellow"),
                plain(row["message"]),
                sep="",
            )
    else:
        for line in _info_lines(describe(reader)):
            console(stderr=False).print(line)


def _write_rejects(reader: Reader, out: str) -> None:
    if os.path.exists(out):
        raise UsageError(f"{out} exists already. Give --out a new file.")
    written, skipped = write_rejected_rows(reader, out)
    roots = ", ".join(dict.fromkeys(map(parent_of, reader.version.manifests.values())))
    large = f" Left out: {counted(skipped, 'row')} of over 1 MiB, no longer in their manifests." if skipped else ""
    console(stderr=True).print(
        plain(f"Wrote {counted(written, 'row')} to {out}.{large} Their manifests lie in {roots}.")
    )


def _origin_rows(about: dict[str, Any]) -> dict[str, str]:
    """Return the rows that name the model's commits, what it is an adapter of, and the build's transform."""
    others = [f"{commit} of {name}" for name, commit in about["other_revisions"].items()]
    rows = {"Base": about["base_model"], "Revision": ", ".join(filter(None, [about["revision"], *others]))}
    rows["Transform"] = about["transform"]
    return {label: text for label, text in rows.items() if text}


def _info_lines(about: dict[str, Any]) -> list[Text]:
    tokens = dict(about["tokens"])
    total = tokens.pop("total")
    settings = {key: json.dumps(value) for key, value in chosen_settings(about["recipe"]).items()}
    rows = {
        "Model": f"{about['model']} ({about['family']})" if about["model"] else "none",
        **_origin_rows(about),
        "Task": about["task"],
        "Recipe": ", ".join(f"{key}={value if len(value) < 40 else '…'}" for key, value in settings.items()),
        "Samples": f"{about['samples']:,} from {counted(about['rows'], 'row')}: {_tally(about['splits'])}",
        "Packs": f"{about['packs']:,}, {about['layout']}, {about['fill']:.1%} full"
        + (f"; an epoch has {about['repeated_packs']:,} more, as repeats" if about["repeated_packs"] else ""),
        f"{about['unit'].capitalize()}s": f"{total:,}" + (f": {_tally(tokens)}" if about["model"] else ""),
        "Media": _tally(about["media"]) + (f"; {about['boxes']:,} box(es) or point(s)" if about["boxes"] else ""),
        "Size": f"{size_text(about['bytes'])}: {_tally(about['sizes'], size_text)}",
        "Groups": _tally(about["groups"]),
        "Rejects": _tally(about["rejects"]) + (" (list them with --rejects)" if about["rejects"] else ""),
    }
    warnings = warning_lines(about["warnings"], about["warning_examples"]) or [labelled("Warnings", "none")]
    title = f"{about['path']}, version {about['fingerprint']} ({len(about['versions'])} kept)"
    facts = [labelled(label, text) for label, text in rows.items()]
    facts += [*left_out_lines(about["left_out"]), *duplicate_lines(about), *source_lines(about["sources"])]
    return [plain(title, "bold"), *facts, *warnings, *unused_lines(about["unused_fields"])]


def show(
    directory: str, sample: str, *, version: str | None, split: str, by_id: bool, frames: str | None, audio: str | None
) -> None:
    from mmprep.inspect.sample_view import SampleViewer, contact_sheet

    viewer, screen = SampleViewer(Reader(open_folder(directory), version), split), console(stderr=False)
    number, *others = viewer.find(sample, by_id=by_id)
    view = viewer.view(number)
    row = view.row
    screen.print(plain(f"Sample {number}, id {row['id']}", "bold"))
    facts = {"Source": f"{row['source']}:{row['line']}", "Pack": f"{row['pack']:,}"}
    trained = f", of which {row['trained_tokens']:,} are trained on" if row["trained_tokens"] else ""
    facts["Length"] = counted(row["length"], viewer.task.unit) + trained
    facts |= {"Same id": ", ".join(map(str, others[:_LISTED])), "Group": row["group"]}
    for label, text in [
        *facts.items(),
        *(("Warning", each) for each in row["warnings"]),
        *(("Note", f"{k}: {v}") for k, v in view.notes.items()),
    ]:
        if text:
            screen.print(labelled(label, text))
    body, has_colour = Text("\n"), screen.color_system is not None
    for kind, text in view.pieces:
        style = {"text": "", "trained": "black on green", "media": "bold magenta", "heading": "bold"}[kind]
        body += plain(f"⟦{text}⟧" if kind == "trained" and not has_colour else text, style, lines=True)
    screen.print(body)
    if frames is not None:
        if not row["media"]:
            raise UsageError(f"Sample {number} has no media to save.")
        if Path(frames).suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
            raise UsageError(f"--frames {frames}: end the name in .png, .jpg or .webp.")
        contact_sheet(viewer.media(view)).save(frames)
        console(stderr=True).print(plain(f"Saved its frames to {frames}"))
    if audio is not None:
        _save_audio(viewer.media(view), audio)


def _save_audio(items: list[Any], path: str) -> None:
    """Several clips follow one another."""
    import numpy as np

    from mmprep.inspect.previews import wav_file

    if not (sounds := [(plan, data) for (plan, data), _ in items if plan.kind == "audio" and not plan.processed]):
        raise UsageError("This sample has no waveform or codes to save.")
    if Path(path).suffix.lower() != ".wav":
        raise UsageError(f"--audio {path}: end the name in .wav.")
    Path(path).write_bytes(wav_file(np.concatenate([data for _, data in sounds]), sounds[0][0].sample_rate))
    console(stderr=True).print(plain(f"Saved its audio to {path}"))


def report(directory: str, *, version: str | None, out: str | None) -> None:
    from mmprep.inspect.page import render_report

    page = render_report(Reader(open_folder(directory), version))
    out = out or os.path.join(directory if is_local(directory) else "", REPORT_FILE)
    Path(out).write_text(page, encoding="utf-8")
    console(stderr=False).print(plain(f"Wrote {out}"))
