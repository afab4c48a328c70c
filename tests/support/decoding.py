from mmprep.io.types import MediaFile
from mmprep.media.decode import decode
from mmprep.media.probe import probe
from mmprep.media.types import Plan, View


def frames_at_full_size(path, choose, **options):
    """`choose` turns the frame count into lists of frame numbers. Return the probe, and each list with its frames."""
    file = MediaFile("video", str(path), path.stat().st_size)
    found = probe(file, "pyav")
    plans = [
        Plan("video", found.size, (View((found.size,)),), frame_indices=tuple(each)) for each in choose(found.frames)
    ]
    return found, [(plans[item.number].frame_indices, item) for item in decode([file], found, plans, **options)]
