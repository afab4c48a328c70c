"""A folder stands for its own manifests, for the splits of a dataset, or for the media, speech or text in it."""

import codecs
import os
import re
from dataclasses import replace
from functools import cached_property

from mmprep.errors import UsageError
from mmprep.io import listing
from mmprep.io.locations import absolute
from mmprep.io.types import kind_by_suffix
from mmprep.sources.discovery.dataset_card import Config, default_config, read_configs
from mmprep.sources.discovery.dataset_splits import (
    Splits,
    configured_splits,
    dataset_splits,
    found_in,
    saved_splits,
    sharded_splits,
    splits_by_name,
    stated_splits,
)
from mmprep.sources.discovery.file_names import (
    chosen_among,
    held_out_among,
    is_first_choice,
    is_in_special_folder,
    is_metadata,
    manifests_among,
    refuse_held_out,
    refuse_held_out_documents,
    split_word,
    suffixes,
)
from mmprep.sources.discovery.found import Found, FoundManifest, some_of
from mmprep.sources.formats.sidecar_pairs import Pairing, pair_up, rows_among
from mmprep.sources.formats.speech_lists import speech_lists_among

_HEAD_BYTES = 1 << 16
_SECOND_OBJECT = re.compile(rb"\}[ \t\r]*\n\s*\{")  # Within one object, a comma would stand between them.


class DataFolder:
    """This is a folder that the user has named, as `name`. It is listed no further than it has to be."""

    def __init__(self, location: str, name: str) -> None:
        self.location, self.name = location, name

    @cached_property
    def _names(self) -> list[str]:
        return listing.names_in(self.location)

    @cached_property
    def _paths(self) -> list[str]:
        return listing.Tree(self.location).paths

    @cached_property
    def _pairing(self) -> Pairing:
        return pair_up(self._paths)

    def find(self) -> Found:
        """Read a folder that may or may not be a dataset's. Without a card, the manifests in it come first."""
        if splits := saved_splits(self.location, self._names):
            return found_in(self.location, splits)
        configs = read_configs(self.location)
        if configs is not None:
            return self.find_dataset(configs)
        if self.has_own_manifests():
            return self.own_manifests()
        own = [name for name in manifests_among(self._names) if not self._is_one_object(name)]
        if own and not any(map(is_first_choice, own)):  # Whisper writes a.tsv beside a.srt.
            subtitled = {pair.name for pair in pair_up(self._names).pairs if pair.subtitles}
            own = [name for name in own if os.path.splitext(name)[0] not in subtitled]
        if any(map(is_first_choice, own)):
            return self.own_manifests()  # This refuses their mix of splits.
        if stated_splits(listing.files_matching(self.location, "data/*-*.parquet")):
            return self.find_dataset([])
        if own:
            return self._plain(chosen_among(own, self.name))
        if found := self._of_media() or self._of_speech():
            return found
        if "train" in stated_splits(self._lists_of_rows()):
            return self.find_dataset([])
        return self._of_documents() or self.own_manifests()

    def find_dataset(self, configs: list[Config]) -> Found:
        """Read the folder as the top of a Hugging Face dataset, or as a part of one."""
        if configs:
            found = self.find_config(default_config(configs, self.name))
            others = [config.name for config in configs if not config.is_default] if len(configs) > 1 else []
            note = f"{self.name}: only its default config is read, and not {some_of(others)}."
            return replace(found, notes=[note, *found.notes]) if others else found
        if splits := saved_splits(self.location, self._names) or sharded_splits(self.location):
            return found_in(self.location, splits)
        self._refuse_script()
        lists = self._lists_of_rows()
        is_listed = any(split_word(os.path.basename(path)) for path in lists) or not any(map(is_metadata, self._paths))
        if not (lists and is_listed) and (of_media := self._of_media()):
            return of_media
        if not any(map(is_first_choice, lists)) and (of_speech := self._of_speech()):
            return of_speech
        if not lists and (pairing := rows_among(self._paths)) and pairing.are_documents:
            documents = [pair.name for pair in pairing.pairs if not is_in_special_folder(pair.name)]
            return self._by_split(dataset_splits(self.name, documents), [])
        manifests = lists or [path for path in manifests_among(self._paths) if not is_in_special_folder(path)]
        if not (chosen := chosen_among(manifests, self.name)):
            raise self._nothing_to_read()
        passed_over = sorted({*lists, *filter(is_metadata, self._paths)} - set(chosen))
        self._refuse_shared_metadata(chosen)
        return self._by_split(dataset_splits(self.name, chosen), self._passed_over(chosen, passed_over))

    def find_config(self, config: Config) -> Found:
        folder = DataFolder(listing.joined(self.location, config.folder), listing.joined(self.name, config.folder))
        if listing.kind_at(folder.location) != "folder":
            raise UsageError(f"{self.name} lacks {config.folder}, which its card lists. Download the whole dataset.")
        if config.row_choices:
            raise UsageError(
                f"The card of {self.name} takes only some rows of its files, by `{config.row_choices[0]}`, which is "
                "not followed. Load it with `datasets` and give the folder that save_to_disk writes, or name the files."
            )
        if not config.patterns:
            return folder.find_dataset([])
        return found_in(folder.location, configured_splits(folder.location, config))

    @cached_property
    def _preferred(self) -> list[str]:
        return list(filter(is_first_choice, self._names))

    def has_own_manifests(self) -> bool:
        """Say whether JSON or Parquet files of rows lie directly in the folder, with no held-out one among others."""
        return not all(map(self._is_one_object, self._preferred)) and not held_out_among(self._preferred)

    def own_manifests(self) -> Found:
        return self._plain(self._preferred)

    def _is_one_object(self, name: str) -> bool:
        """Say whether a file is a single JSON object, as settings and sidecars are, and so not a list of rows."""
        if not name.lower().endswith(".json"):
            return False
        if name in self._json_sidecars:
            return True
        location = listing.joined(self.location, name)
        return listing.kind_at(location) == "file" and not _has_rows(listing.start_of(location, _HEAD_BYTES))

    @cached_property
    def _json_sidecars(self) -> set[str]:
        """The first JSON file that is named like a media file speaks for all such, since there may be a million."""
        pairs = [pair for pair in pair_up(self._names).pairs if pair.media and pair.fields]
        if not pairs:
            return set()
        head = listing.start_of(listing.joined(self.location, pairs[0].fields[0]), _HEAD_BYTES)
        return set() if _has_rows(head) else {name for pair in pairs for name in pair.fields}

    def _plain(self, names: list[str]) -> Found:
        if not names:
            raise self._nothing_to_read()
        paths = [os.path.join(self.location, name) for name in names]
        refuse_held_out(self.name, paths)
        texts = [path for pair in pair_up(self._names).pairs if pair.media for path in pair.texts]
        notes = self._passed_over(names, sorted(set(manifests_among(self._names)) - set(names)) + texts)
        self._refuse_shared_metadata(names)
        return Found([FoundManifest(path) for path in paths], notes)

    def _refuse_shared_metadata(self, chosen: list[str]) -> None:
        """For `datasets`, a metadata file above train/ and test/ describes both, and each row has its file's split."""
        shared = next((path for path in chosen if is_metadata(path) and "/" not in path), None)
        if shared is None:
            return
        splits = stated_splits([f"{os.path.dirname(path)}/" for path in self._paths if kind_by_suffix(path)])
        if held_out := sorted({*splits.get("validation", ()), *splits.get("test", ())}):
            raise UsageError(
                f"{self.name} has one {shared} for all its splits, so the rows for {some_of(held_out)} would be "
                f"trained on. Give each split's folder a {shared} of its own. To read every row, name that file."
            )

    def _of_media(self) -> Found | None:
        """Return the metadata files of an imagefolder and its like, or else the folders of media with sidecars."""
        if metadata := [path for path in self._paths if is_metadata(path) and not is_in_special_folder(path)]:
            self._refuse_shared_metadata(metadata)
            notes = self._passed_over(metadata, self._lists_of_rows()) + self._unlisted(metadata)
            return self._by_split(dataset_splits(self.name, chosen_among(metadata, self.name)), notes)
        if not any(pair.has_media_and_text for pair in self._pairing.pairs) or self._sidecars_are_manifests():
            return None
        return self._of_pairs(self._pairing, "neither media nor sidecars")

    def _of_speech(self) -> Found | None:
        lists = speech_lists_among(self.location, [path for path in self._paths if not is_in_special_folder(path)])
        if len(lists) == 1 and "/" not in lists[0]:
            return Found([FoundManifest(listing.joined(self.location, lists[0]))])
        return self._by_split(splits_by_name(lists), []) if lists else None

    def _of_documents(self) -> Found | None:
        pairing = rows_among(self._paths)
        if pairing is None or not pairing.are_documents:
            return None
        if len(self._lists_of_rows()) >= len(pairing.pairs):
            return None  # The text files only describe those.
        found = self._of_pairs(pairing, "no text files")
        for manifest in found.manifests:
            if manifest.split != "validation":
                paths = (listing.joined(self.location, pair.name) for pair in pairing.pairs)
                within = f"{manifest.location.rstrip('/')}/"
                refuse_held_out_documents(self.name, [path for path in paths if path.startswith(within)])
        return found

    def _of_pairs(self, pairing: Pairing, what_others_are: str) -> Found:
        """Return the folder itself, or those within it if they are its splits."""
        pairs, notes = pairing.pairs, []
        if pairing.others:
            notes.append(f"{self.name}: these are {what_others_are}, and are left out: {some_of(pairing.others)}.")
        tops = sorted({pair.name.rpartition("/")[0].partition("/")[0] for pair in pairs})
        is_split = len(tops) > 1 and all(top and split_word(top) == top.lower() for top in tops)
        for top in tops if is_split else [""]:
            folders = {os.path.dirname(pair.name) for pair in pairs if not top or pair.name.startswith(f"{top}/")}
            refuse_held_out(self.name, [f"{listing.joined(self.location, folder).rstrip('/')}/" for folder in folders])
        found = (
            self._by_split(splits_by_name(tops), notes) if is_split else Found([FoundManifest(self.location)], notes)
        )
        return replace(
            found, manifests=[replace(each, media_folder=absolute(each.location)) for each in found.manifests]
        )

    def _sidecars_are_manifests(self) -> bool:
        """JSON files that each name their own media are whole rows, and need nothing from the folder."""
        pairs = [pair for pair in self._pairing.pairs if pair.has_media_and_text]
        if any(pair.texts or pair.subtitles or "/" in pair.name for pair in pairs):
            return False
        head = listing.start_of(listing.joined(self.location, pairs[0].fields[0]), _HEAD_BYTES)
        return os.fsencode(pairs[0].media[0]) in head

    def _unlisted(self, metadata: list[str]) -> list[str]:
        """Return a note on the media that has no metadata file in its folder or above it."""
        covered = tuple(path.removesuffix(os.path.basename(path)) for path in metadata)
        media = [path for pair in self._pairing.pairs for path in pair.media if not path.startswith(covered)]
        return (
            [f"{self.name}: no metadata file lies with {some_of(media)}; unlisted media is left out."] if media else []
        )

    def _by_split(self, splits: Splits, notes: list[str]) -> Found:
        found = found_in(self.location, splits)
        return replace(found, notes=[*found.notes, *notes])

    def _lists_of_rows(self) -> list[str]:
        """Return the manifests at any depth, without metadata files, sidecars and settings."""
        sidecars = {path for pair in self._pairing.pairs if pair.media for path in pair.fields}
        paths = (path for path in manifests_among(self._paths) if path not in sidecars and not is_metadata(path))
        return [path for path in paths if not is_in_special_folder(path) and not self._is_one_object(path)]

    def _passed_over(self, chosen: list[str], others: list[str]) -> list[str]:
        """Return a note on the files that could have been read in place of the chosen ones."""
        note = f"{self.name}: its rows are read from {some_of(chosen)}, and not from {some_of(others)}."
        return [note] if others else []

    def _refuse_script(self) -> None:
        """`datasets` took a script for a dataset's own if it had the dataset's name. A clone may have another."""
        own_name = os.path.basename(os.path.abspath(self.location)).partition("@")[0]
        for name in self._names:
            if name.endswith(".py") and (
                name == f"{own_name}.py"
                or b"BasedBuilder" in listing.start_of(listing.joined(self.location, name), _HEAD_BYTES)
            ):
                raise UsageError(
                    f"{self.name} is made by its script {name}, and mmprep runs no dataset's code. Give the hub's "
                    "Parquet copy, hf://datasets/OWNER/NAME@refs/convert/parquet/CONFIG, if there is one; or load it "
                    "yourself and give the folder that save_to_disk writes; or name its data files."
                )

    def _nothing_to_read(self) -> UsageError:
        self._refuse_script()
        if media := [path for pair in self._pairing.pairs for path in pair.media]:
            return UsageError(
                f"The folder {self.name} holds media, such as {media[0]}, but no text for it. Put a .txt file of the "
                "same name beside each, or subtitles, or a metadata.csv with a file_name column, or name the manifest."
            )
        return UsageError(
            f"The folder {self.name} holds no file that ends in {', '.join(suffixes())}, .txt or .md. "
            "Name the manifest itself."
        )


def _has_rows(head: bytes) -> bool:
    """Say whether a JSON file is an array, or has several objects. What is not UTF-8 is left to its reader."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    return not text.startswith(b"{") or b"\0" in text or bool(_SECOND_OBJECT.search(text))
