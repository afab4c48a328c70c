"""Plans that overlap are spread over several passes through their file, so that memory stays bounded."""

import heapq
from dataclasses import dataclass, field

from mmprep.media.types import Plan

PASS_BYTES = 256 << 20  # the most that the unfinished arrays of one pass take, unless a single plan needs more


@dataclass
class _Pass:
    plans: dict[int, Plan] = field(default_factory=dict)
    unfinished: list[tuple[int, int]] = field(default_factory=list)  # a heap of each open plan's end and bytes
    held_bytes: int = 0

    def has_room(self, start: int, nbytes: int, pass_bytes: int) -> bool:
        while self.unfinished and self.unfinished[0][0] < start:
            self.held_bytes -= heapq.heappop(self.unfinished)[1]
        return not self.unfinished or self.held_bytes + nbytes <= pass_bytes


def bounded_passes(plans: dict[int, Plan], pass_bytes: int) -> list[dict[int, Plan]]:
    """Split one file's plans, which are keyed by their numbers, into passes.

    A plan's array is held from its first frame or sample to its last. If there is room for two arrays, the windows
    0-5, 1-6, 2-7 and 6-9 make the passes [0-5, 1-6, 6-9] and [2-7]. Plans that do not overlap make one pass.
    """
    passes: list[_Pass] = []
    for number, plan in sorted(plans.items(), key=lambda item: _extent(item[1])):
        (start, end), nbytes = _extent(plan), plan.nbytes
        chosen = next((each for each in passes if each.has_room(start, nbytes, pass_bytes)), None)
        if chosen is None:
            passes.append(chosen := _Pass())
        chosen.plans[number] = plan
        chosen.held_bytes += nbytes
        heapq.heappush(chosen.unfinished, (end, nbytes))
    return [each.plans for each in passes]


def _extent(plan: Plan) -> tuple[int, int]:
    if plan.kind == "audio":
        return plan.first_sample, plan.first_sample + plan.samples
    return min(plan.frame_indices), max(plan.frame_indices)
