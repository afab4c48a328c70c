"""A preference pair is one sample of two sequences: the chosen conversation, and then the rejected one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmprep.codes import Reason
from mmprep.config.recipe import Recipe
from mmprep.errors import RowError, UsageError
from mmprep.media.types import Plan
from mmprep.models.base import Arrays, Family
from mmprep.models.batch_formats import Arrangement, TransformersFormat
from mmprep.models.pixels import PixelOutput
from mmprep.models.planning import PlanSettings, Probed
from mmprep.rows import conversation, pairs
from mmprep.rows.pairs import answers_of, read_pair
from mmprep.rows.parsed import Pair, ParsedRow
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.base import Planned, SequenceSpan, StoredSamples, Task
from mmprep.tasks.chat import ChatTask, plan_conversation
from mmprep.tasks.grounding import renumbered
from mmprep.tasks.text_boxes import with_boxes_noted
from mmprep.text.encoded import Details, Encoded
from mmprep.text.encoder import TextEncoder
from mmprep.text.settings import Cut


class PairDetails(Details):
    chosen_tokens: int  # The sample's tokens and its media begin with those of the chosen side.
    chosen_media: int


class Preference(Task[Pair]):
    content_type = Pair
    details_type = PairDetails
    field_names = (*conversation.FIELD_NAMES, *pairs.FIELD_NAMES, "rejected_objects")
    default_model = ChatTask.default_model
    batch_formats = (TransformersFormat,)
    can_pack = True
    takes_loss_weights = False
    sequence_names = ("chosen", "rejected")
    overlong_fix = f"Both sides count. {ChatTask.overlong_fix}"

    def resolve(self, recipe: Recipe) -> Recipe:
        if recipe.pack.align or recipe.chunks.is_set:
            raise UsageError("pack.align and [chunks] work on single sequences, and a pair has two. Remove them.")
        return recipe

    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Pair]:
        parsed = read_pair(row, settings)
        turns = [*parsed.content.chosen.turns, *parsed.content.rejected.turns]
        if any(turn.trained and turn.loss_weight != 1 for turn in turns):
            raise RowError(Reason.BAD_PAIR, "an answer has a loss weight, and a pair's loss takes none. Remove it.")
        return parsed

    def plan(
        self, content: Pair, media: list[Probed], family: Family, settings: PlanSettings
    ) -> dict[int, Planned | RowError]:
        """Each side is planned as if it were alone. Media that they share gives equal requests, and so one item."""
        first = content.chosen_media
        chosen = plan_conversation(content.chosen, [each for each in media if each.number < first], family, settings)
        own = [replace(each, number=each.number - first) for each in media if each.number >= first]
        rejected = plan_conversation(content.rejected, own, family, settings)
        if chosen.shape_key != rejected.shape_key:
            cause = "its two sides have media of other kinds or shapes, which this model cannot take in one batch"
            raise RowError(Reason.BAD_PAIR, f"{cause}. Give both sides media alike.")
        files = [[each.content_ids for each in side.media] for side in (chosen, rejected)]
        has_same_media = files[0] == files[1] and chosen.plans == rejected.plans
        if has_same_media and answers_of(chosen.content) == answers_of(rejected.content):
            raise RowError(Reason.EQUAL_ANSWERS, "its chosen and its rejected answer are the same. Leave the row out.")
        pair = Pair(chosen.content, rejected.content, len(chosen.plans), has_same_media)
        media, plans = chosen.media + rejected.media, chosen.plans + rejected.plans
        return {0: Planned(pair, media, plans, chosen.warnings + rejected.warnings, chosen.shape_key)}

    def encode(self, content: Pair, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        sides = [(content.chosen, plans[: content.chosen_media]), (content.rejected, plans[content.chosen_media :])]
        chosen, rejected = whole = [text.chat.for_preference(*side, cut=None) for side in sides]
        cut = text.settings.cut
        if cut is not None and len(chosen.ids) + len(rejected.ids) > cut.max_tokens:
            cuts = _cuts(cut, len(chosen.ids), len(rejected.ids))
            chosen, rejected = (text.chat.for_preference(*side, cut=own) for side, own in zip(sides, cuts, strict=True))
            for before, after in zip(whole, (chosen, rejected), strict=True):
                _check_cut(before, after, cut)
        if content.has_same_media and np.array_equal(chosen.ids, rejected.ids):
            cause = "its two sides have the same tokens, since the chat template or a cut drops what differs"
            raise RowError(Reason.EQUAL_ANSWERS, f"{cause}. Raise --seq-len, or leave the row out.")
        chosen, rejected = (
            with_boxes_noted(chosen, content.chosen, text),
            with_boxes_noted(rejected, content.rejected, text),
        )
        return _one_after_the_other(chosen, rejected, text.family.position_rows)

    def sequences(self, details: PairDetails, length: int, media_count: int) -> list[SequenceSpan]:
        return [
            SequenceSpan(slice(0, details.chosen_tokens), slice(0, details.chosen_media)),
            SequenceSpan(slice(details.chosen_tokens, length), slice(details.chosen_media, media_count)),
        ]

    def collate(self, samples: StoredSamples, family: Family, arrangement: Arrangement, output: PixelOutput) -> Arrays:
        """Lay out all the chosen sides, then all the rejected ones, and last any dummies."""
        sequences = self.split(samples)
        count = 2 * len(samples.load_details())
        ordered = [*sequences[0:count:2], *sequences[1:count:2], *sequences[count:]]
        return super().collate(StoredSamples.joined(ordered), family, arrangement, output)


PREFERENCE = Preference()


def _cuts(cut: Cut, *lengths: int) -> list[Cut]:
    """Return a cut for each side, so that both fit together.

    On the left both lose the same start, so they keep one prompt. On the right, the longer side yields first.
    """
    if cut.side == "left":
        dropped = -(-(sum(lengths) - cut.max_tokens) // 2)
        limits = [length - dropped for length in lengths]
    else:
        limits = [max(cut.max_tokens // 2, cut.max_tokens - min(lengths))] * 2
    if min(limits) < 2:
        raise _cannot_be_cut(cut, "nothing of one side")
    return [Cut(cut.side, limit) for limit in limits]


def _check_cut(whole: Encoded, left: Encoded, cut: Cut) -> None:
    if len(left.media) < len(whole.media):
        raise _cannot_be_cut(cut, "it without some of its media")
    if cut.side == "left" and left.trained.sum() < whole.trained.sum():
        raise _cannot_be_cut(cut, "nothing of its prompt")


def _cannot_be_cut(cut: Cut, what: str) -> RowError:
    return RowError(Reason.OVERLONG, f"a cut to {cut.max_tokens:,} tokens would leave {what}. Raise --seq-len.")


def _one_after_the_other(chosen: Encoded, rejected: Encoded, position_rows: int) -> Encoded:
    sides = (chosen, rejected)
    ids, types, trained = (
        np.concatenate([getattr(side, name) for side in sides]) for name in ("ids", "types", "trained")
    )
    joined = Encoded(ids, types, trained, range(len(chosen.media) + len(rejected.media)))
    if position_rows:  # Even without media they are stored, since they start again at the rejected side.
        counting = [np.tile(np.arange(len(side.ids), dtype=np.int32), (position_rows, 1)) for side in sides]
        own = [plain if side.positions is None else side.positions for side, plain in zip(sides, counting, strict=True)]
        joined.positions = np.concatenate(own, axis=1)
    boxes = [*(chosen.details.boxes or ()), *renumbered(rejected.details.boxes, len(chosen.media))]
    joined.details = PairDetails(len(chosen.ids), len(chosen.media), boxes=boxes or None)
    joined.details.has_written_boxes = chosen.details.has_written_boxes or rejected.details.has_written_boxes
    joined.warnings = list(dict.fromkeys(chosen.warnings + rejected.warnings))
    return joined
