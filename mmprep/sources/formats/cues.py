"""The cues of a subtitle file become plain words with their times, and are joined into windows for speech."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from mmprep.codes import Reason
from mmprep.errors import RowError

_TOUCHING_MS = 100  # Cues that are this close, or overlap by so little, follow each other at once.
_MOST_TOKENS = 430  # Whisper's decoder takes 448, of which five are control tokens.
_TIMING = re.compile(r"\s*(-?\d+:\d.*-->|\d+:\d+:\d+[,.]\d+\s+\W*\d+:\d)")
_VTT_BLOCK = re.compile(r"(NOTE|STYLE|REGION|WEBVTT)(\s|$)")
_NOT_SAID = re.compile(r"<[\d:.]+>|<rt>.*?(</rt>|(?=</ruby>))")  # a word's own time, and how a kanji is read
_MARKS_OF_DIRECTION = dict.fromkeys(map(ord, "\u200e\u200f\u202a\u202b\u202c\ufeff"))


@dataclass(frozen=True)
class Cue:
    start_ms: int
    end_ms: int
    lines: tuple[str, ...]
    markup: str = ""  # its text as it is written

    @property
    def text(self) -> str:
        return " ".join(self.lines)


def cues_of(subtitles: str) -> list[Cue]:
    """Return what is said in an SRT or WebVTT file, once, and in order. Raise `RowError` for a broken file."""
    cues = sorted((cue for cue in _written_cues(subtitles) if cue.lines), key=lambda cue: cue.start_ms)
    cues = _without_repeats(cues)
    overlaps = sum(one.end_ms > following.start_ms + _TOUCHING_MS for one, following in pairwise(cues))
    if overlaps > max(len(cues) / 2, 2):  # Automatic captions stay on the screen while the next are said.
        cues[:-1] = [replace(one, end_ms=min(one.end_ms, following.start_ms)) for one, following in pairwise(cues)]
    return cues


def _written_cues(subtitles: str) -> Iterator[Cue]:
    """pysubs2 would take WebVTT's comments and the names of its cues for text, so it is given one cue at a time."""
    lines = re.split(r"\r\n?|\n", subtitles)
    starts = [at for at, line in enumerate(lines) if _TIMING.match(line)]
    is_vtt = subtitles.lstrip().startswith("WEBVTT")
    for start, end in pairwise([*starts, len(lines)]):
        body = lines[start + 1 : end]
        names_next_cue = body and (body[-1].strip().isdigit() or (is_vtt and len(body) > 1 and not body[-2].strip()))
        if end < len(lines) and names_next_cue:
            body.pop()
        first, *later = "\n".join(body).split("\n\n")
        blocks = [first, *(block for block in later if not (is_vtt and _VTT_BLOCK.match(block.lstrip())))]
        yield _cue(lines[start], "\n".join(blocks), start + 1)


def _cue(timing: str, markup: str, line: int) -> Cue:
    from pysubs2 import SSAFile  # Only subtitles need it.

    # In SRT, the number of the next cue follows. Without one, a last line such as "1984" would be taken for it.
    written = f"{timing}\n{_NOT_SAID.sub('', markup).strip()}\n\n0\n"
    events = SSAFile.from_string(written, format_="srt").events or SSAFile.from_string(written, format_="vtt").events
    if len(events) != 1 or events[0].end < events[0].start:
        raise RowError(
            Reason.BAD_FIELD,
            f"the cue on line {line} has no start and later end. Write them as in 00:00:01,000 --> 00:00:02,500.",
        )
    plain = html.unescape(events[0].plaintext).translate(_MARKS_OF_DIRECTION)
    lines = (" ".join(each.split()) for each in plain.split("\n"))
    return Cue(events[0].start, events[0].end, tuple(filter(None, lines)), markup.strip())


def _carried_lines(before: Cue, cue: Cue) -> int:
    """Return how many of a cue's first lines are the last of the cue that it follows at once."""
    if cue.start_ms > before.end_ms + _TOUCHING_MS:
        return 0
    return next((count for count in range(len(cue.lines), 0, -1) if before.lines[-count:] == cue.lines[:count]), 0)


def _without_repeats(cues: list[Cue]) -> list[Cue]:
    """Rolling captions show a line again above the next, and karaoke shows it again for each word that it marks.

    In any other file, a speaker has repeated those words.
    """
    of_several_lines = [(before, cue) for before, cue in pairwise(cues) if len(cue.lines) > 1]
    rolled = sum(0 < _carried_lines(before, cue) < len(cue.lines) for before, cue in of_several_lines)
    is_rolling = 2 * rolled > len(of_several_lines)
    kept = cues[:1]
    for before, cue in pairwise(cues):
        carried = _carried_lines(before, cue)
        is_marked_anew = cue.markup != before.markup and "<" in cue.markup + before.markup
        is_shown_again = cue.lines == before.lines and carried and (is_marked_anew or cue.start_ms == before.start_ms)
        new_lines = cue.lines[carried:] if is_rolling or is_shown_again else cue.lines
        if new_lines:
            kept.append(replace(cue, lines=new_lines))
        else:
            kept[-1] = replace(kept[-1], end_ms=max(kept[-1].end_ms, cue.end_ms))
    return kept


def windows_of(cues: list[Cue], longest_ms: int) -> list[Cue]:
    """Join cues into windows that are as long as may be. A cue that is too long alone stays so, to be rejected."""
    windows: list[Cue] = []
    for run in _overlapping_runs(cues):
        joined = _joined([windows[-1], run]) if windows else None
        if joined and joined.end_ms - joined.start_ms <= longest_ms and _estimated_tokens(joined.text) <= _MOST_TOKENS:
            windows[-1] = joined
        else:
            windows.append(run)
    return windows


def _overlapping_runs(cues: list[Cue]) -> Iterator[Cue]:
    """Cues that overlap are never parted: either window would have words of the other in its audio."""
    run: list[Cue] = []
    end_ms = 0
    for cue in cues:
        if run and cue.start_ms >= end_ms - _TOUCHING_MS:
            yield _joined(run)
            run = []
        run.append(cue)
        end_ms = max(end_ms, cue.end_ms)
    if run:
        yield _joined(run)


def _joined(cues: list[Cue]) -> Cue:
    return Cue(cues[0].start_ms, max(cue.end_ms for cue in cues), tuple(line for cue in cues for line in cue.lines))


def _estimated_tokens(text: str) -> float:
    """Err on the high side. Half a minute of Hindi takes more tokens than the decoder has, and of English far fewer."""
    ascii_characters = len(text.encode("ascii", "ignore"))
    other_bytes = len(text.encode(errors="replace")) - ascii_characters
    return ascii_characters / 2 + other_bytes * 2 / 3
