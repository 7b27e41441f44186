"""Gathering what a caption says from the records. Its wording is in templates/caption.txt.j2."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from fedduet.backbone.jobs import Student
from fedduet.federation.record import Record, stop_of
from fedduet.paper.frame import rows
from fedduet.paper.latex import Verbatim, escape
from fedduet.paper.measures import Results
from fedduet.paper.request import Section
from fedduet.paper.significance import LEVEL, UNTESTABLE, mark
from fedduet.paper.targets import READINGS

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
)


class Caption(NamedTuple):
    """In plain text. The `brief` follows the section's own words, and the rest stands below."""

    brief: str
    aids: str
    """What a reader needs in order to read the numbers."""
    conditions: str
    """How the runs were made, and how that differs from the Fed-Duet paper."""
    not_comparable: str


def describe(section: Section, cells: pd.DataFrame, results: Results) -> Caption:
    runs, first = results.runs(section.paths), section.parts[0][0]
    records, arms = [run.record for run in runs], list(cells["arm"])
    jobs = [run.job for run in runs]
    in_rows = cells[cells["line"] == cells["arm_label"]]
    ours = [cell.arm.row for cell in rows(in_rows) if cell.ours]
    facts = {
        "section": section,
        "setting": section.setting,
        "first": first,
        "records": records,
        "jobs": jobs,
        "by_size": {(r.run["data"]["name"], r.data["n_train"]): r for r in records}.values(),
        "backbones": list({getattr(job.weights, "whole", job.weights).key for job in jobs}),
        "students": [job.weights for job in jobs if isinstance(job.weights, Student)],
        "imported": sum(run.imported for run in runs),
        "environments": _environments(records),
        "changed_settings": _by_change(section.setting.changed_settings),
        "same_runs": _same_runs(in_rows),
        "papers_choice": next((arm.label for arm in arms if arm.ours), None),
        "has_references": cells["reference"].nunique() > 1,
        "released": first.arms
        and first.follows_reading
        and READINGS[0] not in {a.row for a in arms},
        "ours": section.setting.labels[ours[0]] if ours else None,
        "level": LEVEL,
    }
    if first.each != "round":  # those tables read the first task, whatever followed it
        facts["stops"] = sorted({stop_of(record.run) for record in records} - {""})
    if any(mark(cell.p, cell.lead) == UNTESTABLE for cell in rows(cells)):
        facts["untestable"] = UNTESTABLE
    if (cells["metric"] == "memory_mib").any():
        facts["whole_peaks"] = sum("added_bytes" not in record.memory for record in records)
        facts["on_cpu"] = sum(record.memory["kind"] == "resident" for record in records)
    macros = TEMPLATES.get_template("caption.txt.j2").make_module(facts)
    return Caption(*(" ".join(getattr(macros, name)().split()) for name in Caption._fields))


def as_text(section: Section, caption: Caption) -> str:
    return " ".join(filter(None, [section.caption, *caption[:3]]))


def as_latex(section: Section, caption: Caption) -> dict[str, Verbatim]:
    """The `caption`, the `note` below, and one line for a `comment` beside them."""
    own = " ".join(section.caption.split()) if section.caption_is_latex else escape(section.caption)
    note, comment = f"{caption.aids} {caption.conditions}", ""
    if section.setting.note_in_comment:
        note, comment = caption.aids, caption.conditions
    texts = {"caption": f"{own} {escape(caption.brief)}", "note": escape(note), "comment": comment}
    return {name: Verbatim(text.strip()) for name, text in texts.items()}


def _environments(records: Sequence[Record]) -> dict[str, list[str]]:
    """The distinct values of what no key covers. A resumed run may have several of its own."""
    used = [record.environment for record in records]
    kinds = {
        "precisions": [each["precision"] for each in used],
        "devices": [re.sub(r", \d+ threads", "", each["device"]) for each in used],
    }
    for library in dict.fromkeys(name for each in used for name in each["libraries"]):
        kinds[f"versions of {library}"] = [e["libraries"].get(library, "unknown") for e in used]
    return {
        kind: sorted({part for value in values for part in value.split(" then ")})
        for kind, values in kinds.items()
        if values
    }


def _by_change(changed: dict[str, dict[str, Any]]) -> dict[str, list[str]]:
    """The methods' labels, by their changed settings in words."""
    labels = defaultdict(list)
    for label, settings in changed.items():
        words = [f"{name} unset" if v is None else f"{name}={v}" for name, v in settings.items()]
        if words:
            labels[", ".join(words)].append(label)
    return labels


def _same_runs(cells: pd.DataFrame) -> list[tuple[str, ...]]:
    """The labels of rows that no setting tells apart, within one column."""
    labels = cells.groupby(["part", "across_label", "path"], sort=False)["arm_label"].unique()
    return list(dict.fromkeys(tuple(alike) for alike in labels if len(alike) > 1))
