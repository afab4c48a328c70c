"""A folder of speech may list its recordings in files that no suffix marks as manifests."""

from mmprep.io import listing, locations
from mmprep.sources.formats import kaldi
from mmprep.sources.formats.base import OpenManifest
from mmprep.sources.formats.speech_lists import SPEECH_LISTS

_OF_A_CHAPTER = (".trans.txt", ".trans.tsv")  # as LibriSpeech and LibriTTS have them
_LIST_SUFFIXES = (".txt", ".list", ".lst", ".csv", ".tsv")
_FILES_TRIED = 20  # A folder of documents may have a million text files.
_HEAD_BYTES = 4096


def speech_lists_among(folder: str, paths: list[str]) -> list[str]:
    """Return those of a folder's files that list recordings with their transcripts."""
    if by_name := kaldi.transcripts_among(paths) or [path for path in paths if path.endswith(_OF_A_CHAPTER)]:
        return by_name
    candidates = [path for path in paths if path.lower().endswith(_LIST_SUFFIXES)]
    outermost = sorted(candidates, key=lambda path: path.count("/"))[:_FILES_TRIED]
    if not any(_is_speech_list(listing.joined(folder, path)) for path in outermost):
        return []
    return [path for path in candidates if _is_speech_list(listing.joined(folder, path))]


def _is_speech_list(location: str) -> bool:
    with locations.open_location(location) as stream:
        return SPEECH_LISTS.recognises(OpenManifest(location, stream, stream.read(_HEAD_BYTES)))
