"""One version becomes a dataset of its own, with the same fingerprint and nothing that its samples do not need."""

import os

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import UNSET
from msgspec.structs import replace

from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.compaction import ShardUse, TensorCopier
from mmprep.dataset.index import REJECTS, Tensor, tensors_in, with_column
from mmprep.dataset.paths import changed_texts
from mmprep.dataset.reader import Reader
from mmprep.dataset.rewrite import Changes, rewritten
from mmprep.dataset.shard_reader import ShardReader
from mmprep.dataset.shards import DTYPE_NAMES
from mmprep.dataset.version import publish
from mmprep.export.target import Exported, export_folder


def export_dataset(reader: Reader, out: str) -> Exported:
    catalog = reader.catalog
    with export_folder(reader, out) as target:
        copier = TensorCopier(target)
        use, with_metadata = ShardUse(map(tensors_in, catalog.each_media(["tensors"]))), _strip_files(reader, copier)
        for shard in use.shards:
            if shard in with_metadata or not use.is_whole(reader.folder, shard, catalog.info(shard)):
                copier.copy(reader.folder, shard, use.offsets(shard))
        copier.finish()

        def media(table: pa.Table) -> pa.Table:
            return with_column(copier.relocated(table), "path", changed_texts(table["path"], _name, holding="/"))

        version, lists = rewritten(catalog, target, Changes(media, copier.files, lambda _: REJECTS.empty_table()))
        version = replace(version.with_paths(_name), counts=version.counts_of_samples, replaces=UNSET, inputs="")
        publish(target, version)
    return Exported(target.location, version.fingerprint, version.counts["samples"], len(lists.files), version.size)


def _name(path: str) -> str:
    """Whoever gets the copy has no use for the way to this machine's files. A model on the hub keeps its owner."""
    return os.path.basename(path.rstrip("/")) if path.startswith(("/", "./", "../")) else path


def _strip_files(reader: Reader, copier: TensorCopier) -> set[str]:
    """Store anew each file that an earlier release kept with its metadata. Return the shards that hold those."""
    keepers = pa.array([name for name in CODECS if CODECS[name].keeps_files])
    shards, seen, changed = ShardReader(reader.catalog), set(), set()
    for tensors in map(tensors_in, reader.catalog.each_media(["tensors"])):
        for tensor in (Tensor(**row) for row in tensors.filter(pc.is_in(tensors["encoding"], keepers)).to_pylist()):
            if (place := (tensor.shard, tensor.tensor)) in seen:
                continue
            seen.add(place)
            if clean := CODECS[tensor.encoding].without_metadata(shards.stored(tensor), tuple(tensor.shape)):
                data, encoding = clean.tensor, clean.encoding or tensor.encoding
                copier.add(place, DTYPE_NAMES[data.dtype], data.shape, data.tobytes(), encoding=encoding)
                changed.add(tensor.shard)
    return changed
