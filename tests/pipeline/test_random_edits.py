"""After any history of edits, collections and erasures, a folder has the content of a build from nothing."""

import random
import shutil
from itertools import count, islice

import pytest

from mmprep.dataset.reader import open_folder
from mmprep.dataset.version import all_versions, load_version
from mmprep.packing import blocks
from mmprep.pipeline.gc import collect
from mmprep.verify.files import verify
from tests.release.stored import STORED
from tests.support.building import erase, samples_by_id
from tests.support.marks import holders, marked_picture
from tests.support.rows import chat, image_row

STEPS = ("append", "insert", "remove", "edit", "repaint", "exclude", "readmit", "erase", "erase file", "gc", "no work")


class History:
    def __init__(self, build, seed):
        self.build, self.draw, self.numbers = build, random.Random(seed), count()
        self.marks = {number: marked_picture(build.folder / f"{number}.png", number) for number in range(12)}
        self.rows, self.excluded, self.erased, self.erased_marks = self.new_rows(150), [], set(), []

    def new_rows(self, how_many):
        rows = []
        for number in islice(self.numbers, how_many):
            name, kind = f"row-{number:04}", self.draw.random()
            picture = f"{self.draw.randrange(13)}.png"  # The last is missing.
            rows.append(image_row(picture, id=name) if kind < 0.2 else chat(name, "word " * int(60 * kind), id=name))
        return rows

    def take(self, step):
        at, out = self.draw.randrange(len(self.rows)), self.build.out
        if step in ("append", "insert"):
            at = at if step == "insert" else len(self.rows)
            self.rows[at:at] = self.new_rows(5)
        elif step == "remove":
            del self.rows[at : at + 4]
        elif step == "edit":
            self.rows[at]["messages"][1]["content"] += " More."
        elif step == "repaint":
            number = self.draw.choice(sorted(self.marks))
            self.marks[number] = marked_picture(self.build.folder / f"{number}.png", 100 + self.draw.randrange(10**6))
        elif step == "exclude":
            self.excluded.append(self.rows[at]["id"])
        elif step == "readmit":
            self.excluded = self.excluded[1:]
        elif step == "erase":
            self.erased.add(name := self.draw.choice(sorted(samples_by_id(out))))
            erase(out, name)
        elif step == "erase file":
            self.erased_marks.append(self.marks.pop(number := self.draw.choice(sorted(self.marks))))
            erase(out, self.build.folder / f"{number}.png")
        elif step == "gc":
            collect(open_folder(out), keep_days=0, dry_run=False)
        else:
            for name in ("rows", "media", "shards"):
                shutil.rmtree(out / "work" / name)

    def built(self, rows=None, **options):
        (listed := self.build.folder / "bad.txt").write_text("\n".join(self.excluded))
        return self.build(rows, seq_len=256, split__validation=0.15, rows__exclude=str(listed), **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_edits_end_where_a_clean_build_does(seed, build, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "LEAST_SAMPLES", 25)
    monkeypatch.setattr(blocks, "LEAST_PACKS_WITH_POOL", 2)
    monkeypatch.setattr("mmprep.pipeline.stages.read.SLICE_ROWS", 40)
    shutil.copytree(STORED / "datasets/qwen3_vl-chunks", build.out)  # So the first build is an upgrade.
    history, released = History(build, seed), samples_by_id(build.out)
    first = load_version(open_folder(build.out)).fingerprint
    history.built(history.rows)
    assert samples_by_id(build.out, version=first) == released

    for number, step in enumerate(history.draw.sample(STEPS * 2, 2 * len(STEPS))):
        history.take(step)
        ours = history.built(history.rows)
        (clean := tmp_path / f"clean-{number}").mkdir()
        (clean / ".mmprep").touch()
        if (build.out / "erased.json").exists():
            shutil.copy(build.out / "erased.json", clean)
        assert history.built(out=clean).fingerprint == ours.fingerprint, step
        assert (samples := samples_by_id(build.out)) == samples_by_id(clean), step
        assert not samples.keys() & {*history.erased, *history.excluded}
        folder = open_folder(build.out)
        assert not verify(folder, lambda _: None).damaged, step
        assert not any(holders(build.out, mark) for mark in history.erased_marks)
        for version in all_versions(folder, load_version(folder))[0] if step.startswith(("erase", "gc")) else ():
            assert not samples_by_id(build.out, version=version.fingerprint).keys() & history.erased
        shutil.rmtree(clean)
    assert len(list(build.out.glob("packs/*"))) > 3
