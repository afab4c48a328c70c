"""`augment_pixels`, against builds of files that were changed in the same way."""

import pickle
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import TrainingArguments

import mmprep
from mmprep.integrations._hooks import open_packs, take_augmentation
from mmprep.integrations.transformers import PackTrainer
from tests.integrations.test_arguments import QUIET
from tests.support import processor_checkpoints
from tests.support.media import psnr, scene
from tests.support.rows import chat, image_row, video_row, write_rows


def flip(frames, _):
    return frames[:, :, ::-1]


def brighten(frames, generator):
    frames //= 2  # The frames are the function's own.
    return frames + generator.integers(128, size=3, dtype=np.uint8)


def media_rows(folder, change):
    """Return rows with a wide image and a lossless video, whose frames have gone through `change`."""
    folder.mkdir()
    Image.fromarray(change(np.asarray(scene(700, 330, 1))[None], None)[0]).save(folder / "wide.png")
    with av.open(str(folder / "clip.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=Fraction(2), width=160, height=96, pix_fmt="bgr0")
        for frame in change(np.stack([scene(160, 96, number) for number in range(4)]), None):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return [image_row(folder / "wide.png"), video_row(folder / "clip.mkv"), chat("2 + 2?", "4")]


def assert_flip_is_that_of_the_files(build, name, *, least_psnr=60, **settings):
    """A resize rounds some pixels otherwise when it is mirrored."""
    rows = [*media_rows(build.folder / "plain", lambda frames, _: frames), *media_rows(build.folder / "flipped", flip)]
    plain = build(rows, name, pack__max_samples=1, pack__order="manifest", **settings)
    ours = mmprep.PackedDataset(build.out, augment_pixels=flip)
    same = mmprep.PackedDataset(build.out, augment_pixels=lambda frames, _: frames)
    for pack in range(len(plain) // 2):
        flipped, expected, unflipped, unchanged = ours[pack], plain[len(plain) // 2 + pack], plain[pack], same[pack]
        assert flipped.keys() == expected.keys()
        for key in (key for key, value in expected.items() if torch.is_tensor(value)):
            assert torch.equal(unchanged[key], unflipped[key])
            if key.startswith("pixel_values"):
                peak = float(expected[key].max() - expected[key].min())
                assert (
                    psnr(flipped[key], expected[key], peak)
                    > least_psnr
                    > 30
                    > psnr(unflipped[key], expected[key], peak)
                )
            else:
                assert torch.equal(flipped[key], expected[key]), key


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", {}),
        ("smolvlm", {"image__max_pixels": 1024**2}),
        ("llava_next", {"least_psnr": 45}),  # Its overview is made of the tiles' picture, and not of the source.
        ("qwen3_vl", {"decode__store": "compact", "least_psnr": 36}),
    ],
    ids=["qwen3_vl", "smolvlm", "llava_next", "compact"],
)
def test_a_flip_equals_a_build_of_flipped_files(name, settings, build):
    assert_flip_is_that_of_the_files(build, name, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["internvl", "glm4v"])  # tiles with an overview, and patches
def test_a_flip_in_a_processors_own_layout(name, build, corpus):
    folder = processor_checkpoints.make(name, build.folder / name, corpus.parent / "checkpoints")
    assert_flip_is_that_of_the_files(build, folder, least_psnr=45, video__num_frames=4)


@pytest.fixture(scope="module")
def shards(make_builder):
    """Four training samples have one picture, and a source that comes twice has it too."""
    build = make_builder()
    scene(64, 64).save(build.folder / "a.png")
    scene(64, 64, 1).save(build.folder / "b.png")
    write_rows(build.folder / "twice.jsonl", [image_row("a.png")])
    (build.folder / "mix.toml").write_text('[[sources]]\npath = "twice.jsonl"\nrepeat = 2')
    rows = [*[image_row("a.png")] * 4, image_row("b.png", split="test")]
    build(rows, recipe=str(build.folder / "mix.toml"), pack__max_samples=1)
    return build.out


def means(batches):
    return [round(float(batch["pixel_values"].double().mean()), 9) for batch in batches]


def test_each_draw_is_seeded_anew_and_resuming_repeats_it(shards):
    dataset = mmprep.PackedDataset(shards, augment_pixels=brighten)
    mixed = mmprep.MixedDataset([pickle.loads(pickle.dumps(dataset))], packs_per_epoch=12)
    sampler, epochs = mmprep.PackSampler(mixed, seed=5), []
    loader = DataLoader(mixed, batch_size=None, sampler=sampler, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        epochs.append(means(loader))
    assert len({*epochs[0], *epochs[1]}) > 20  # of 24, since two may be as bright by chance

    state, rest = sampler.state_dict(consumed=4), []
    for rank in range(2):
        (resumed := mmprep.PackSampler(mixed, rank, 2)).load_state_dict(state)
        rest += means(mixed[pack] for pack in resumed)
    assert sorted(rest) == sorted(epochs[1][4:])

    first = means(dataset)
    dataset.set_epoch(1)
    assert means(dataset) == means(dataset) != first


def test_single_samples_and_trainers_get_it_too(shards, model, tmp_path):
    dataset = mmprep.PackedDataset(shards, augment_pixels=brighten)
    samples = mmprep.SampleDataset(dataset)
    sampler = mmprep.SampleSampler(samples, 1)
    by_sample = means(DataLoader(samples, batch_sampler=sampler, collate_fn=samples.collate))
    assert len(set(by_sample)) == 6 and set(means(map(dataset.sample, range(5)))) < set(by_sample)

    seen, network = [], model()
    network.register_forward_pre_hook(lambda _, __, given: seen.extend(means([given])), with_kwargs=True)
    arguments = TrainingArguments(tmp_path, num_train_epochs=2, **QUIET | {"save_strategy": "steps", "save_steps": 8})
    PackTrainer(network, arguments, train_dataset=dataset).train()
    PackTrainer(network, arguments, train_dataset=dataset).train(str(tmp_path / "checkpoint-8"))
    assert len(set(seen[:12])) > 10 and seen[12:] == seen[8:12]


def test_a_launcher_names_the_function_and_never_augments_what_it_evaluates(shards, tmp_path):
    (tmp_path / "mine.py").write_text("def dark(frames, generator):\n    return frames * 0\n")
    command = ["--model", "m", "--augment_pixels", f"{tmp_path}/mine.py:dark", "--augment_moves_nothing", "false"]
    augmentation = take_augmentation(command)
    assert command == ["--model", "m"] and not augmentation["augment_moves_nothing"]
    assert take_augmentation({"augment_pixels": f"{tmp_path}/mine.py:dark"}) == augmentation
    packs = open_packs([str(shards)], [], wants_split=True, weights=None, world_size=1, augmentation=augmentation)
    trained, held_out = pickle.loads(pickle.dumps(packs))
    assert not trained[0]["pixel_values"].any() and held_out[0]["pixel_values"].any()
    assert means(mmprep.PackedDataset(shards, split="validation", augment_pixels=brighten)) == means(
        mmprep.PackedDataset(shards, split="validation")
    )


def test_both_sides_of_a_pair_and_an_engine_get_the_same_pixels(build, tmp_path):
    scene(256, 256).save(tmp_path / "a.png")
    build([{"prompt": "<image>What?", "chosen": "Grass.", "rejected": "Sky.", "images": ["a.png"]}], task="preference")
    chosen, rejected = mmprep.PackedDataset(build.out, augment_pixels=brighten).pair(0)
    assert torch.equal(chosen["pixel_values"], rejected["pixel_values"])
    stored = build([image_row("a.png")], task="prompt").media(0)[0].data
    dataset = mmprep.PackedDataset(build.out, augment_pixels=brighten)
    (given,) = dataset.prompt(0).multi_modal_data["image"]
    assert given.mean() != stored.mean() and given.mean() / 127.5 - 1 == pytest.approx(means(dataset)[0], abs=1e-6)


@pytest.mark.parametrize("function", [lambda frames, _: frames[:, 1:], lambda frames, _: frames / 2])
def test_another_shape_or_type_is_refused(function, shards):
    with pytest.raises(ValueError, match="must keep the type and the shape"):
        mmprep.PackedDataset(shards, augment_pixels=function)[0]


@pytest.mark.parametrize(
    ("row", "task"),
    [
        (chat("<image>Where?", "<ref-object><bbox>", objects={"ref": ["cat"], "bbox": [[1, 2, 30, 40]]}), "sft"),
        (chat("<image>Where?", '{"bbox_2d": [10, 20, 300, 400]}'), "sft"),
        (chat("<image>Give its bounding box.", "[0.1, 0.2, 0.5, 0.9]"), "prompt"),
        ({"text": "<image>A cat <box>(10, 20), (300, 400)</box>"}, "pretrain"),
    ],
)
def test_boxes_are_refused_unless_nothing_moves(row, task, build, tmp_path):
    scene(64, 64).save(tmp_path / "a.png")
    numbers = {"text": "<image>Sum [1, 2, 30, 40]."} if task == "pretrain" else chat("<image>Sum [1, 2, 30, 40].", "73")
    build([each | {"images": ["a.png"]} for each in (numbers, row)], task=task, prompt__box_format="plain")
    with pytest.raises(mmprep.DatasetError, match=r"train\.jsonl:2 has boxes"):
        mmprep.PackedDataset(build.out, augment_pixels=flip)
    assert len(mmprep.PackedDataset(build.out, augment_pixels=brighten, augment_moves_nothing=True)[0]["pixel_values"])
