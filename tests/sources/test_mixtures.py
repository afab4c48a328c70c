"""A repeated source comes several times in an epoch, and is stored once."""

from collections import Counter

import pytest

import mmprep
from mmprep.errors import UsageError
from mmprep.inspect.info import describe
from mmprep.terminal.text import source_lines
from tests.support.building import erase, files_of, run
from tests.support.media import scene
from tests.support.rows import chat, image_row, write_rows


@pytest.fixture
def mix(build, tmp_path):
    """Return a function that builds six rows of text as the MANIFEST, and then a source of four pictures."""
    for number in range(4):
        scene(64, 64, number).save(tmp_path / f"{number}.png")
    write_rows(build.manifest, [chat("Count.", "word " * number, id=f"text{number}") for number in range(1, 7)])
    rows = [image_row(f"{n}.png", id=f"picture{n}", split="test" if n == 3 else "train") for n in range(4)]
    write_rows(tmp_path / "pictures.jsonl", rows)

    def built(source, **settings):
        (tmp_path / "mix.toml").write_text(f'[[sources]]\npath = "pictures.jsonl"\nname = "pictures"\n{source}')
        return build(recipe=str(tmp_path / "mix.toml"), pack__max_samples=2, **settings)

    return built


def names_in(dataset, packs):
    names = dataset.samples["id"].to_pylist()
    return [names[sample] for pack in packs for sample in dataset.pack_samples(pack)]


ONCE = {f"text{number}": 1 for number in range(1, 7)}


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_an_epoch_has_a_sample_as_often_as_its_source_asks(layout, mix, build):
    mix("", pack__layout=layout)
    stored_once = sum(info.bytes for name, info in files_of(build.out).items() if name.endswith(".safetensors"))
    dataset = mix("repeat = 3", pack__layout=layout)
    assert (build.last.media_decoded, build.last.samples_tokenized, build.last.rows_read) == (0, 0, 0)
    assert sum(info.bytes for name, info in files_of(build.out).items() if name.endswith("tensors")) == stored_once

    expected = ONCE | {f"picture{number}": 3 for number in range(3)}
    assert Counter(names_in(dataset, range(len(dataset)))) == expected
    assert Counter(names_in(dataset, mmprep.PackSampler(dataset))) == expected
    names = dataset.samples["id"].to_pylist()
    assert Counter(names[sample] for (sample,) in mmprep.SampleSampler(dataset, 1)) == expected
    assert all(sample in dataset.pack_samples(pack) for sample, pack in enumerate(dataset.samples["pack"].to_pylist()))
    held_out = mmprep.PackedDataset(build.out, split="validation")
    assert names_in(held_out, range(len(held_out))) == ["picture3"]
    assert build.last.packs + build.last.repeated_packs == len(dataset) + len(held_out)


def assert_shares_are_an_epochs(dataset, sources):
    totals = {name: Counter() for name in ("text", "picture")}
    names = dataset.samples["id"].to_pylist()
    for sample in (sample for pack in range(len(dataset)) for sample in dataset.pack_samples(pack)):
        labels = dataset.sample(sample)["labels"]
        totals[names[sample][:-1]].update(samples=1, tokens=labels.numel(), trained_tokens=int((labels >= 0).sum()))
    for title, count in totals["picture"].items():
        assert sources["pictures"][f"share_of_{title}"] == pytest.approx(count / (count + totals["text"][title]))


def test_the_shares_are_those_of_an_epoch_also_after_an_erasure(mix, build):
    assert_shares_are_an_epochs(mix("repeat = 2"), build.last.sources)
    assert "in an epoch, 2 times over: 50.0% of the samples" in source_lines(build.last.sources)[-1].plain
    erase(build.out, "picture1")
    dataset = mmprep.PackedDataset(build.out)
    assert Counter(names_in(dataset, range(len(dataset)))) == ONCE | {"picture0": 2, "picture2": 2}
    assert_shares_are_an_epochs(dataset, describe(dataset.stored.reader)["sources"])
    run("verify", build.out)


def test_a_curriculum_goes_through_a_source_again(mix):
    dataset = mix("repeat = 2", pack__order="manifest")
    expected = [*ONCE, *["picture0", "picture1", "picture2"] * 2]
    assert names_in(dataset, mmprep.PackSampler(dataset)) == expected
    assert [dataset.samples["id"][sample].as_py() for (sample,) in mmprep.SampleSampler(dataset, 1)] == expected


def test_a_validation_source_is_not_repeated(mix):
    with pytest.raises(UsageError, match="repeat is for training samples"):
        mix('repeat = 2\nsplit = "validation"')
