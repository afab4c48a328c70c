"""Archives, written by the standard library, and what a build made of them."""

import io
import tarfile
import warnings
import zipfile

from tests.support.media import scene


def picture(seed, kind="PNG", size=(64, 64)):
    scene(*size, seed).save(data := io.BytesIO(), kind)
    return data.getvalue()


def write_zip(path, members, compression=zipfile.ZIP_DEFLATED):
    """`members` are pairs of a name and its bytes."""
    with zipfile.ZipFile(path, "w", compression) as archive, warnings.catch_warnings(action="ignore"):
        for name, data in members:
            archive.writestr(name, data)
    return path


def write_tar(path, members, mode="w"):
    """In place of its bytes, a member may have the type and the target of a link."""
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                member.type, member.linkname = data
                archive.addfile(member)
            else:
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return path


def write_loose(folder, members):
    for name, data in members:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def samples_of(dataset):
    """Return each sample's tokens and media, by its line."""
    return {
        line: (dataset.sample(number)["input_ids"].tolist(), [item.data.tobytes() for item in dataset.media(number)])
        for number, line in enumerate(dataset.samples["line"].to_pylist())
    }
