"""Large JPEG photographs, and the JPEG store."""

import numpy as np

import mmprep
from benchmarks.common import SETTINGS, qwen_vl_utils, show, timed
from tests.support.media import psnr, scene
from tests.support.rows import image_row, video_row


def run(bench):
    paths = [str(bench.scratch / f"photo-{number}.jpg") for number in range(16)]
    for number, path in enumerate(paths):
        scene(3264, 2448, number).save(path, quality=92)
    rows, reference = [image_row(path) for path in paths], qwen_vl_utils()

    def fetch():
        return [reference.fetch_image({"image": path, "max_pixels": 1024 * 32 * 32}, 16) for path in paths]

    ours, theirs = bench.medians(lambda: bench.build(rows, {}), lambda: timed(fetch))
    bench.build(rows, {}, until="pack")
    dataset = mmprep.PackedDataset(bench.out)
    worst = min(psnr(dataset.media(number)[0].data[0], picture) for number, picture in enumerate(fetch()))
    show(
        f"{len(paths)} JPEGs of 8 megapixels, to 1,024 tokens",
        ("mmprep: CPU s", "qwen-vl-utils: CPU s", "Ratio", "Lowest PSNR: dB"),
        [(ours.cpu, theirs.cpu, theirs.cpu / ours.cpu, float(worst))],
    )

    stores = {}
    for store in ("raw", "jpeg"):
        settings = SETTINGS | {"pack.seq_len": 16_384, "decode.store": store}
        bench.build([video_row(path) for path in bench.videos], settings, workers=2, until="pack")
        dataset = mmprep.PackedDataset(bench.out)
        frames = [dataset.media(sample)[0].data for sample in range(len(bench.videos))]
        size = sum(path.stat().st_size for path in bench.out.glob("media/*")) / 2**20
        stores[store] = frames, size, min(timed(lambda dataset=dataset: sum(map(len, dataset))).cpu for _ in range(5))
    (raw, raw_size, raw_cpu), (jpeg, jpeg_size, jpeg_cpu) = stores.values()
    show(
        "The videos, stored raw and as JPEG",
        ("Raw: MiB", "JPEG: MiB", "Ratio", "Lowest PSNR: dB", "Epoch, raw: CPU s", "Epoch, JPEG: CPU s"),
        [(raw_size, jpeg_size, raw_size / jpeg_size, float(np.min(list(map(psnr, raw, jpeg)))), raw_cpu, jpeg_cpu)],
    )
