"""A tag in a row's text may stand for media, in our spelling or in another model's, or it may only be talked about."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.types import Kind
from mmprep.rows.key_words import key_words, words
from mmprep.rows.media_values import kind_in_key
from mmprep.rows.turns import DraftTurn

OUR_TAG = re.compile(r"<(image|video|audio)>")
ANY_TAG = re.compile(r"<[|｜]?/?[^\W\d][\w:▁-]{0,40}(?: \d{1,3})?[|｜]?/?>|\[/?[A-Za-z_]{3,20}\]")
CLOSING_TAG = r"<[|｜]?/[\w:-]+[|｜]?>|\[/\w+\]|<[|｜]?\w{0,20}(?i:end|eo[sia])\w{0,20}[|｜]?>"
CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)

_END_OF_ELEMENT = re.compile(r"</([\w:-]+)>")
_CALLED_A_TAG = re.compile(
    r"(,? ?(or |and )?<\w+>){0,3}['\"]?\s?(tags?|elements?|tokens?|placeholders?)\b|\s?(标签|元素)", re.IGNORECASE
)
_ABOUT_MARKUP = re.compile(r"\b(html5?|xml|svg|rss|jsx|css)\b|</(div|p|body|a|span)>", re.IGNORECASE)
_OF_ANY_KIND = words("vision visual media")
_CLOSING_WORDS = words("end eos eoi eoa")
# These mark the parts of a chat or of an answer, and never stand for media.
_OF_TEXT = words(
    "think thinking answer tool bbox ref im eot bos eos start end begin endoftext user assistant system br hr"
)
_OF_TASKS = words("mask region seg box obj object loc point depth caption ocr od grounding unk blank name")


class Tag(NamedTuple):
    """One placeholder in a text. It may be several tags, as <|vision_start|><|image_pad|><|vision_end|> is."""

    start: int
    end: int
    text: str


def _without_code(text: str) -> str:
    """Return the text with spaces in place of its code, so that all else keeps its position."""
    return CODE.sub(lambda code: " " * len(code[0]), text)


def with_tags_replaced(text: str, tags: list[Tag], replacement: Callable[[str], str]) -> str:
    pieces, done = [], 0
    for tag in tags:
        pieces += [text[done : tag.start], replacement(tag.text)]
        done = tag.end
    return "".join(pieces) + text[done:]


def tags_in(
    text: str, pattern: re.Pattern[str], is_wanted: Callable[[re.Match[str]], bool] = bool
) -> Iterator[re.Match[str]]:
    """Yield the tags that a text uses, and not those that it quotes as code, talks about, or closes as markup does."""
    prose = _without_code(text)
    if not (tags := list(filter(is_wanted, pattern.finditer(prose)))):
        return  # This spares most texts the searches below.
    closed, is_about_markup = set(_END_OF_ELEMENT.findall(prose)), _ABOUT_MARKUP.search(prose) is not None
    first, last = len(prose) - len(prose.lstrip()), len(prose.rstrip())
    for tag in tags:
        is_within = first < tag.start() and tag.end() < last
        if not (tag[0][1:-1] in closed or _CALLED_A_TAG.match(prose, tag.end()) or (is_about_markup and is_within)):
            yield tag


@lru_cache(1024)
def names_media(tag: str) -> bool:
    return kind_in_key(tag) is not None or not key_words(tag).isdisjoint(_OF_ANY_KIND)


def _closes(tag: str) -> bool:
    return "/" in tag[:3] or not key_words(tag).isdisjoint(_CLOSING_WORDS)


def _wrapped_placeholders(text: str) -> Iterator[Tag]:
    """Yield each run of adjacent tags that name media, and that ends in a closing one."""
    start = end = -1
    for tag in ANY_TAG.finditer(text):
        if not names_media(tag[0]):
            continue
        is_adjacent = start >= 0 and tag.start() - end <= 2 and text[end : tag.start()] in ("", "./")  # as in MiniCPM
        start, end = start if is_adjacent else tag.start(), tag.end()
        if _closes(tag[0]):
            if is_adjacent:
                yield Tag(start, end, text[start:end])
            start = -1


def other_placeholders(text: str) -> list[Tag]:
    """Return, in order, whatever may be a placeholder in another spelling than ours."""
    prose = _without_code(text)
    wrapped = list(_wrapped_placeholders(prose))
    prose = with_tags_replaced(prose, wrapped, lambda tag: " " * len(tag))
    single = [Tag(*found.span(), found[0]) for found in tags_in(prose, ANY_TAG, _may_stand_for_media)]
    return sorted(wrapped + single)


def _may_stand_for_media(found: re.Match[str]) -> bool:
    tag, before = found[0], found.string[found.start() - 1 : found.start()]
    if OUR_TAG.fullmatch(tag) or _closes(tag):
        return False
    if names_media(tag):
        return True
    is_type_parameter = before.isascii() and before.isalnum()  # as in List<String>
    return tag[0] == "<" and len(tag) > 3 and not is_type_parameter and key_words(tag).isdisjoint(_OF_TEXT)


def respell_tags(
    turns: list[DraftTurn], counts: dict[Kind, int], *, media_tags: Collection[str], plain_tags: Collection[str]
) -> None:
    """Write other models' placeholders as ours. `counts` has the number of the row's media of each kind.

    A tag that stands as often as the media without tags is its placeholder if its name or `media_tags` says so.
    Any other that stands as often may be one, and rejects the row.
    """
    places = [
        (turn, at, other_placeholders(part))
        for turn in turns
        if turn.role != "assistant"
        for at, part in enumerate(turn.parts)
        if isinstance(part, str) and ("[" in part or "<" in OUR_TAG.sub("", part))
    ]
    found = Counter(tag.text for *_, tags in places for tag in tags if tag.text not in plain_tags)
    if not found:
        return
    asked = [part for turn in turns if turn.role != "assistant" for part in turn.parts if isinstance(part, str)]
    tagged = {kind for text in asked for kind in OUR_TAG.findall(text)}
    untagged = {kind: count for kind, count in counts.items() if count and kind not in tagged}
    respelled = _respellings(found, untagged, media_tags)
    for turn, at, tags in places:
        turn.parts[at] = with_tags_replaced(str(turn.parts[at]), tags, lambda tag: respelled.get(tag, tag))


def _respellings(found: Counter[str], untagged: dict[Kind, int], media_tags: Collection[str]) -> dict[str, str]:
    """Return our spelling of each tag that stands for media."""
    respelled = {tag: "".join(f"<{kind}>" for kind in OUR_TAG.findall(tag)) for tag in found if OUR_TAG.search(tag)}
    likeliest_first = sorted(found.keys() - respelled.keys(), key=lambda tag: (not kind_in_key(tag), tag))
    for tag in (tag for tag in likeliest_first if names_media(tag) or tag in media_tags):
        kinds = [kind for kind, count in untagged.items() if count == found[tag]]
        named = kind_in_key(tag)
        is_for_video = named == "image" and list(untagged) == ["video"]
        if named in kinds or (len(kinds) == 1 and (named is None or is_for_video)):
            kind = named if named in kinds else kinds[0]
            respelled[tag] = f"<{kind}>"
            del untagged[kind]
        elif named in untagged and tag[0] == "<":
            cause = f"the row has {untagged[named]} {named}(s), and {found[tag]} {tag[:60]} tag(s)"
            fix = f"Give each {named} one tag, or if those are only text, list it in prompt.plain_tags"
            raise RowError(Reason.PLACEHOLDER_MISMATCH, f"{cause}. {fix}.")
    for tag in likeliest_first:
        if not names_media(tag) and tag not in respelled and found[tag] in untagged.values():
            raise RowError(
                Reason.PLACEHOLDER_MISMATCH,
                f"{tag} stands as often as the row has media without tags, and so may be its placeholder. "
                "If it is, list it in prompt.media_tags; if it is only text, in prompt.plain_tags.",
                {"prompt.plain_tags" if key_words(tag) & _OF_TASKS else "prompt.media_tags": [tag]},
            )
    return respelled
