"""Packs for the trainers, and what the plain model gives for their samples one by one."""

import shutil

import torch

from tests.support.media import scene, write_video
from tests.support.rows import chat


def build_without_sources(build, count, **settings):
    """Build packs of two samples with an image and a video each, and delete the media."""
    (media := build.folder / "media").mkdir()
    rows = []
    for number in range(count):
        scene(64 + 32 * number, 96, number).save(image := media / f"{number}.png")
        video = write_video(media / f"{number}.mp4", 24, (96, 64), fps=12, seed=number)
        answer = ["Yes.", "Bars count up. " * 3, "No, not at all, " * 9][number % 3]
        rows.append(chat(f"<image><video>Number {number}?", answer, images=[str(image)], videos=[str(video)]))
    dataset = build(rows, pack__max_samples=2, image__min_pixels=4096, **settings)
    shutil.rmtree(media)
    return dataset


def plain_loss(network, dataset):
    """Return the mean over all trained tokens, from each sample alone, and leave its gradient in `network`."""
    samples = [dataset.sample(number) for number in range(len(dataset.samples))]
    counts = [(sample["labels"] >= 0).sum() for sample in samples]
    loss = sum(network(**sample).loss * count for sample, count in zip(samples, counts, strict=True)) / sum(counts)
    loss.backward()
    return loss.item()


def gradient_norm(network):
    return torch.cat([each.grad.flatten() for each in network.parameters() if each.grad is not None]).norm().item()


@torch.no_grad()
def moved(network):
    """Return the model with seeded noise on its weights, as a reference model that differs from the policy."""
    generator = torch.Generator().manual_seed(0)
    for weights in network.parameters():
        weights += 0.01 * torch.randn(weights.shape, generator=generator)
    return network


@torch.no_grad()
def plain_dpo(policy, reference, dataset, beta=0.1):
    """Return DPO's means over a dataset's pairs, from each model's own loss on each side alone."""
    sides = [side for number in range(dataset.samples.num_rows) for side in dataset.pair(number)]
    ours, theirs = (
        torch.stack([-network(**side).loss * (side["labels"] >= 0).sum() for side in sides]).view(-1, 2)
        for network in (policy, reference)
    )
    chosen, rejected = (beta * (ours - theirs)).T
    found = {"loss": -torch.nn.functional.logsigmoid(chosen - rejected), "rewards/margins": chosen - rejected}
    return {name: float(values.mean()) for name, values in (found | {"logps/chosen": ours[:, 0]}).items()}


def smoothed(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.2)


def dft(logits, labels):
    """Dynamic fine-tuning weighs each token's loss by its probability."""
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return losses * (-losses).exp().detach()


def token_losses(network, sample, by_token):
    labels = sample["labels"][0, 1:]
    logits = network(**{key: value for key, value in sample.items() if key != "labels"}).logits[0, :-1]
    return by_token(logits[labels >= 0], labels[labels >= 0])


def mean_over_tokens(network, dataset, by_token):
    """Return the mean of another loss than the model's own, as `plain_loss` does."""
    samples = map(dataset.sample, range(len(dataset.samples)))
    loss = torch.cat([token_losses(network, sample, by_token) for sample in samples]).mean()
    loss.backward()
    return loss.item()
