"""A clip has no tokens. Its frame numbers take their place, so that the later stages need no case of their own."""

from collections.abc import Sequence

import numpy as np

from mmprep import jsonvalues
from mmprep.errors import RowError
from mmprep.manifest.sample import Text
from mmprep.media.types import Plan
from mmprep.text.encode import Tokens


class ClipEncoder:
    def encode(self, samples: Sequence[tuple[Text, Sequence[Plan]]]) -> list[Tokens | RowError]:
        results: list[Tokens | RowError] = []
        for text, plans in samples:
            ids = np.array(plans[0].frame_indices, np.int32)
            nothing = np.zeros(len(ids), np.uint8)
            results.append(
                Tokens(ids, nothing, nothing.astype(bool), (0, len(plans)), details=jsonvalues.loads(text.details))
            )
        return results
