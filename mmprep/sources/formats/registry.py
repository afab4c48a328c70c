"""These are the inputs. The first that recognises a manifest reads it."""

from mmprep.common.registry import Registry
from mmprep.sources.formats.base import Input

INPUTS: Registry[Input] = Registry(
    "input",
    {
        "sidecars": "mmprep.sources.formats.sidecars:SIDECARS",  # It takes every folder, so it is first.
        "webdataset": "mmprep.sources.formats.webdataset:WEBDATASET",
        "table": "mmprep.sources.formats.table:TABLES",
        "subtitles": "mmprep.sources.formats.subtitles:SUBTITLES",
        "kaldi": "mmprep.sources.formats.kaldi:KALDI",
        "speech_list": "mmprep.sources.formats.speech_lists:SPEECH_LISTS",
        "documents": "mmprep.sources.formats.sidecars:DOCUMENTS",
        "csv": "mmprep.sources.formats.csv_file:CSV",
        "json_object": "mmprep.sources.formats.json_array:JSON_OBJECT",
        "json": "mmprep.sources.formats.json_array:JSON",
        "jsonl": "mmprep.sources.formats.jsonl:JSONL",  # It recognises everything, so it stays last.
    },
)
