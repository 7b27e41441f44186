"""Our cells beside the printed ones, and the verdict on each claim."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import pandas as pd

from fedduet.paper.claims import CLAIMS, Claim
from fedduet.paper.csv_files import as_csv
from fedduet.paper.frame import rows
from fedduet.paper.printed import printed
from fedduet.paper.request import Key, Section
from fedduet.paper.targets import READINGS
from fedduet.paper.verdicts import Check, Verdict, overall

Measured = Sequence[tuple[Section, pd.DataFrame]]
"""Sections, each with its numbers."""


class Finding(NamedTuple):
    claim: Claim
    verdict: Verdict
    comparable: bool
    checks: list[Check]
    """The weakest first."""
    reading: str = READINGS[0]


def findings(measured: Measured) -> list[Finding]:
    """Each claim for each reading of Fed-Duet."""
    by_name = {section.name: (section, cells) for section, cells in measured}
    found = []
    for claim, reading in product(CLAIMS, READINGS):
        finding = _judge(claim, reading, *by_name[claim.target])
        if finding.verdict == "not run" and claim.fallback in by_name:
            cheaper = claim._replace(target=claim.fallback)
            finding = _judge(cheaper, reading, *by_name[claim.fallback])
        found.append(finding)
    return found


def _judge(claim: Claim, reading: str, section: Section, cells: pd.DataFrame) -> Finding:
    cells = _seen_by(reading, section, cells)
    checks = sorted(
        claim.checks(cells) if len(cells) else (),
        key=lambda check: math.inf if math.isnan(check.margin) else check.margin,
    )
    comparable = section.comparable and section.whole
    return Finding(claim, overall(checks), comparable, checks, reading)


def _seen_by(reading: str, section: Section, cells: pd.DataFrame) -> pd.DataFrame:
    """The cells without the other reading's. `papers_choice` marks those that a claim is about."""
    row = cells["arm"].map(lambda arm: arm.row)
    compares_methods = cells["part"].map(lambda number: not section.parts[number][0].arms)
    choice = cells["arm"].map(lambda arm: arm.ours) | ((row == reading) & compares_methods)
    return cells.assign(papers_choice=choice)[(row == reading) | ~row.isin(READINGS)]


def comparison_csv(measured: Measured) -> bytes:
    def lines() -> Iterator[list[object]]:
        for section, cells in measured:
            for cell in () if section.drawing else rows(cells):
                beside: list[object] = ["", "", ""]
                if theirs := printed(cell.printed_as):
                    beside = [theirs.text, theirs.std, cell.value - float(theirs.text)]
                # A row's mean over a narrowed grid is not the paper's mean.
                same_grid = section.whole or not cell.metric.endswith("_mean")
                comparable = section.comparable and same_grid and cell.printed_as is not None
                ours = [cell.value, cell.std, len(cell.by_seed)]
                yield [*cell.key, *ours, *beside, _flag(comparable)]

    added = ["value", "std", "seeds", "printed", "printed_std", "difference", "comparability"]
    return as_csv([*Key._fields, *added], lines())


def claims_csv(found: Iterable[Finding]) -> bytes:
    header = ["claim", "target", "verdict", "comparability"]
    header += ["check", "check_verdict", "margin", "noise", "reading"]
    lines = []
    for finding in found:
        claim = finding.claim.text, finding.claim.target, finding.verdict, _flag(finding.comparable)
        for check in finding.checks or [Check("")]:
            judged = check.text, check.verdict, check.margin, check.noise
            lines.append([*claim, *judged, finding.reading])
    return as_csv(header, lines)


def _flag(is_comparable: bool) -> str:
    return "comparable" if is_comparable else "not comparable"
