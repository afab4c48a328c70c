"""A sample of a Lhotse cut is held to the cut itself, with none of the code that turned the cut into rows."""

from typing import Any

from mmprep.rows.parsed import ParsedRow, Transcript
from mmprep.verify.findings import MismatchError

_SECONDS = 0.011


def check_supervision(cut: dict[str, Any], number: int, parsed: ParsedRow[Any]) -> None:
    """Raise `MismatchError` unless a sample has the text, the times and the channel of this supervision of a cut."""
    if not cut.get("supervisions") or not cut.get("recording"):
        return  # The row is no cut.
    supervision, content, (audio,) = cut["supervisions"][number], parsed.content, parsed.media[:1]
    text = content.text if isinstance(content, Transcript) else "".join(map(str, content.turns[-1].parts))
    if text != str(supervision["text"]):
        raise MismatchError("its text is not that of its supervision")
    start, duration = audio.options.start_seconds or 0, audio.options.duration_seconds or 0
    if max(abs(start - cut["start"] - supervision["start"]), abs(duration - supervision["duration"])) > _SECONDS:
        raise MismatchError("its audio does not have the times of its supervision")
    files = [each["channels"] for each in cut["recording"]["sources"] if each["source"] == audio.sources[0].path]
    place = audio.options.channel
    heard = [channels if place is None else channels[place : place + 1] for channels in files]
    allowed = [each if isinstance(each, list) else [each] for each in (cut["channel"], supervision.get("channel") or 0)]
    if not any(set(channels) == set(allowed[0]) & set(allowed[1]) for channels in heard):
        raise MismatchError("its audio is not on the channel of its supervision")
