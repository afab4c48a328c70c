"""A finding says how one sample compares with the reference, and what that verdict rests on."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["same", "on purpose", "differs", "skipped"]


class MismatchError(Exception):
    """A check has found a sample to be wrong. The message says how."""


@dataclass(frozen=True)
class Finding:
    """`verify --json` prints one of these for each sample."""

    place: str
    verdict: Verdict
    detail: str = ""
    checked: tuple[str, ...] = ()  # what was compared and found right
    unchecked: tuple[str, ...] = ()  # what could not be compared, each with its reason


@dataclass
class Evidence:
    """The checks of one sample write down here what they have done."""

    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    purposes: list[str] = field(default_factory=list)  # the differences that are made on purpose

    def add(self, other: "Evidence") -> None:
        """Take over what another check has written down."""
        self.checked += other.checked
        self.unchecked += other.unchecked
        self.purposes += other.purposes

    def finding(self, place: str, verdict: Verdict, detail: str) -> Finding:
        """Return the finding, which names each thing once."""
        return Finding(place, verdict, detail, tuple(dict.fromkeys(self.checked)), tuple(dict.fromkeys(self.unchecked)))
