"""These are the inputs. The first that recognises a manifest reads it."""

from mmprep.common.registry import Registry
from mmprep.inputs.base import Input

INPUTS: Registry[Input] = Registry(
    "input",
    {
        "sidecars": "mmprep.inputs.sidecars:SIDECARS",  # It takes folders, whatever they are called, so it is first.
        "webdataset": "mmprep.inputs.webdataset:WEBDATASET",
        "parquet": "mmprep.inputs.parquet:PARQUET",
        "arrow": "mmprep.inputs.arrow:ARROW",
        "subtitles": "mmprep.inputs.subtitles:SUBTITLES",
        "kaldi": "mmprep.inputs.kaldi:KALDI",
        "speech_list": "mmprep.inputs.speech_lists:SPEECH_LISTS",
        "documents": "mmprep.inputs.documents:DOCUMENTS",
        "csv": "mmprep.inputs.csv_file:CSV",
        "json_object": "mmprep.inputs.json_object:JSON_OBJECT",
        "json": "mmprep.inputs.json_array:JSON",
        "jsonl": "mmprep.inputs.jsonl:JSONL",  # It recognises everything, so it stays last.
    },
)
