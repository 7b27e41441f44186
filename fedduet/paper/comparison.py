"""Our cells beside the printed ones, and the verdict on each claim."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from fedduet.paper.caption import comparable
from fedduet.paper.cell_specs import Key
from fedduet.paper.cells import Cell, as_csv, fill
from fedduet.paper.claims import CLAIMS, Claim
from fedduet.paper.measures import Results
from fedduet.paper.output import Section
from fedduet.paper.printed import printed
from fedduet.paper.targets import READINGS
from fedduet.paper.verdicts import Check, Verdict, overall


class Filled:
    """A section with its numbers."""

    def __init__(self, section: Section, results: Results) -> None:
        self.section, self.comparable = section, comparable(section)
        self.parts = [(part, fill(specs, results)) for part, specs in section.parts]
        self.cells = [cell for _, cells in self.parts for cell in cells]

    @cached_property
    def whole(self) -> bool:
        """Whether it has the paper's methods, datasets, partitions and tasks, and no other grid."""
        plan = self.section.plan
        return all(
            set(part.methods) <= set(plan.config.methods or part.methods)
            and (part.each == "dataset" or set(plan.datasets(part.datasets)) == set(part.datasets))
            and set(plan.choices("partitions", part.partitions)) == set(part.partitions)
            and set(plan.choices("tasks", part.tasks)) == set(part.tasks)
            for part, _ in self.parts
        )

    def is_comparable(self, cell: Cell) -> bool:
        """A row's mean over a narrowed grid is not the paper's mean."""
        is_mean = cell.spec.key.metric.endswith("_mean")
        return self.comparable and cell.spec.printed_as is not None and (self.whole or not is_mean)


class Finding(NamedTuple):
    claim: Claim
    verdict: Verdict
    comparable: bool
    checks: list[Check]
    """The weakest first."""
    reading: str = READINGS[0]


def findings(sections: Iterable[Filled]) -> list[Finding]:
    """Each claim for each reading of Fed-Duet."""
    by_name, found = {section.section.name: section for section in sections}, []
    for claim, reading in product(CLAIMS, READINGS):
        section = by_name[claim.target]
        cells = list(_seen_by(reading, section))
        checks = sorted(
            claim.checks(cells) if cells else (),
            key=lambda check: math.inf if math.isnan(check.margin) else check.margin,
        )
        found.append(
            Finding(claim, overall(checks), section.comparable and section.whole, checks, reading)
        )
    return found


def _seen_by(reading: str, section: Filled) -> Iterator[Cell]:
    """The cells without the other reading's, and with this one as the paper's own method."""
    for part, cells in section.parts:
        for cell in cells:
            arm = cell.spec.arm
            if arm.row == reading and not part.arms:
                yield replace(cell, spec=replace(cell.spec, arm=replace(arm, ours=True)))
            elif arm.row == reading or arm.row not in READINGS:
                yield cell


def comparison_csv(sections: Iterable[Filled]) -> bytes:
    def rows() -> Iterator[list[object]]:
        for section in sections:
            for cell in () if section.section.target.drawing else section.cells:
                theirs = printed(cell.spec.printed_as)
                beside = (
                    [theirs.text, theirs.std, cell.value - float(theirs.text)]
                    if theirs
                    else [""] * 3
                )
                ours = [cell.value, cell.std, len(cell.values)]
                yield [*cell.spec.key, *ours, *beside, _flag(section.is_comparable(cell))]

    added = ["value", "std", "seeds", "printed", "printed_std", "difference", "comparability"]
    return as_csv([*Key._fields, *added], rows())


def claims_csv(found: Iterable[Finding]) -> bytes:
    header = [
        "claim",
        "target",
        "verdict",
        "comparability",
        "check",
        "check_verdict",
        "margin",
        "noise",
        "reading",
    ]
    rows = (
        [
            f.claim.text,
            f.claim.target,
            f.verdict,
            _flag(f.comparable),
            c.text,
            c.verdict,
            c.margin,
            c.noise,
            f.reading,
        ]
        for f in found
        for c in f.checks or [Check("")]
    )
    return as_csv(header, rows)


def _flag(is_comparable: bool) -> str:
    return "comparable" if is_comparable else "not comparable"
